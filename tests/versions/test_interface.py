"""UCM's connector against the base class of whichever version is installed."""

import inspect
import logging
import subprocess
import sys

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from tests.sim.versions import MINOR
from tests.versions.overrides import BASES, OURS
from ucm.connector import UCMConnector, compat, register
from ucm.connector.diagnostics import doctor

OVERRIDES = sorted(name for name in OURS if any(hasattr(base, name) for base in BASES))


def parameters(kind, name):
    member = inspect.getattr_static(kind, name)
    if isinstance(member, property):
        return "a property"
    member = getattr(member, "__func__", member)
    return [(p.name, p.kind) for p in inspect.signature(member).parameters.values()]


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_takes_the_same_parameters(name):
    base = next(base for base in BASES if hasattr(base, name))
    assert parameters(UCMConnector, name) == parameters(base, name)


def test_no_abstract_method_is_left_and_the_constructor_fits():
    assert not inspect.isabstract(UCMConnector)
    theirs = parameters(compat.Connector, "__init__")
    assert parameters(UCMConnector, "__init__")[: len(theirs)] == theirs


if MINOR >= 32:

    def test_no_hook_has_been_renamed():
        later = {"unregister_kv_caches", "restore_kv_caches", "may_load_async"}
        later = later | {"supports_transfer_polling"} if MINOR < 35 else set()
        own = {"patch", "rank_layout", "run_jobs", "why_declined"}
        assert OURS - set(OVERRIDES) == own | later


def test_the_plugin_registers_once_however_often_it_is_loaded():
    register()
    register()
    assert KVConnectorFactory._registry["UCMConnector"]() is UCMConnector


@pytest.mark.parametrize("version, warned", [(compat.VERSION, False), ("0.99.0", True)])
def test_an_untested_version_gets_a_warning(version, warned, monkeypatch):
    lines, log = [], logging.Logger("warnings")
    log.warning = lambda text, *args: lines.append(text % args)
    monkeypatch.setattr(compat, "VERSION", version)
    compat.warn_if_untested(log)
    assert [f"not with {version}" in line for line in lines] == [True] * warned


def test_a_version_without_what_ucm_needs_is_refused(tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = '0.7.3'")
    command = [sys.executable, "-c", "from ucm.connector import UCMConnector"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "UCM does not support vLLM 0.7.3: No module named 'vllm.distributed'" in result.stderr


if MINOR < 11:

    def test_the_v0_engine_is_refused(monkeypatch):
        monkeypatch.setenv("VLLM_USE_V1", "0")
        register()
        with pytest.raises(ValueError, match="set VLLM_USE_V1=1"):
            KVConnectorFactory._registry["UCMConnector"]()


def test_doctor_tries_the_patches():
    ((_, verdict, patches, _),) = doctor.check_patches()
    assert verdict == "ok" and "shutdown" in patches and ("idle steps" in patches) == (MINOR < 32)
