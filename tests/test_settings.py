"""How settings are read and refused, and the defaults that depend on the host."""

import codecs
import json
import logging
import os
import platform
import re
import tempfile
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ucm.connector.keys import memos
from ucm.kernels.host_memory import has_unified_memory
from ucm.metrics import METRICS, MISS_REASONS
from ucm.settings import PARSERS, SettingError, Settings, read_settings
from ucm.store import host
from ucm.store.config import DeviceCache, size_tiers
from ucm.store.host import memory_limit

fuzz = settings(max_examples=400, derandomize=True, database=None, deadline=None)


def read(environ=None, **given):
    return read_settings(given, environ or {})


@pytest.mark.parametrize(
    "typed, size",
    [
        ("8GiB", 8 << 30),
        (" 8 gib ", 8 << 30),
        ("8Gi", 8 << 30),
        ("8 gb", 8 * 10**9),
        ("8\u00a0GB", 8 * 10**9),
        ("8G", 8 * 10**9),
        ("1.5TiB", 3 << 39),
        ("500 MB", 5 * 10**8),
        (8589934592, 8 << 30),
        ("8589934592", 8 << 30),
        ("8_589_934_592", 8 << 30),
        (8e9, 8 * 10**9),
        (0, 0),
        ("0GiB", 0),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert read(disk_size=typed).disk_size == size


@pytest.mark.parametrize(
    "key, value, cause",
    [
        ("cpu_size", 8, 'add a unit, such as "8GiB"'),
        ("disk_size", "0.5", "add a unit"),
        ("cpu_size", "1,5 GB", "cannot read '1,5 GB'"),
        ("cpu_size", "-1GiB", "cannot read"),
        ("cpu_size", "8 gigs", "no unit of size"),
        ("cpu_size", 0, "cannot be 0"),
        ("cpu_size", "true", "cannot read 'true'"),
        ("cpu_size", True, "cannot read 'true'"),
        ("cpu_size", float("nan"), "cannot read"),
        ("cpu_size", ["8GiB"], "not a list"),
        ("chunk_tokens", 2.5, "whole number"),
        ("chunk_tokens", 0, "whole number"),
        ("load_timeout", "1h", "from 10ms to 600s"),
        ("disk_path", 7, "must be a path"),
        ("disk_path", "s3://bucket", "not a URL"),
        ("disk_path", ["/a", "/a/"], "different ones"),
        ("namespace", "x" * 2000, "at most 1024"),
        ("cpu_sise", "8GiB", "the nearest is cpu_size"),
        ("config_file", "/no/such/file", "No such file"),
    ],
)
def test_a_bad_setting_names_the_key_and_the_cause(key, value, cause):
    with pytest.raises(SettingError, match=f"{key}.*{re.escape(cause)}"):
        read(**{key: value})


def test_paths_times_and_text(monkeypatch):
    monkeypatch.setenv("HOME", "/home/a b")
    parsed = read(disk_path="~/kv cache", load_timeout="500ms", namespace=True, chunk_tokens="512")
    assert parsed.disk_path == ("/home/a b/kv cache",)
    assert (parsed.load_timeout, parsed.namespace, parsed.chunk_tokens) == (0.5, "true", 512)


YAML = "# Ours\ncpu_size: 8 GiB\nnamespace: 1.10\nmodel_id: no\ndisk_path:\n  - /kv é\ndisk_size:\n"
JSON = json.dumps(
    {"cpu_size": 8 << 30, "namespace": "1.10", "model_id": "no", "disk_path": "/kv é"}, indent="\t"
)


@pytest.mark.parametrize("text", [YAML, JSON], ids=["yaml", "json"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(text, newline, encoding, tmp_path):
    file = tmp_path / "ucm settings"
    file.write_bytes(text.replace("\n", newline).encode(encoding))
    expected = Settings(cpu_size=8 << 30, namespace="1.10", model_id="no", disk_path=("/kv é",))
    assert read(config_file=str(file)) == expected


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"cpu_size: 1GiB\ncpu_size: 2GiB", "sets cpu_size twice"),
        (b"ucm:\n  cpu_size: 1GiB", "line 2 is nested"),
        (b"cpu_size=1GiB", "key: value"),
        (b"[" * 60_000, "config_file"),
        (b"#" * 70_000, "larger than 64 KiB"),
        (b"namespace: caf\xe9", "utf-8"),
        (codecs.BOM_UTF8 + b"disk_sise: 0", "in config_file is unknown; the nearest is disk_size"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_the_cause(data, cause, tmp_path):
    file = tmp_path / "ucm.yaml"
    file.write_bytes(data)
    with pytest.raises(SettingError, match=cause):
        read(config_file=str(file))


def test_settings_beat_variables_which_beat_the_file(tmp_path):
    file = tmp_path / "ucm.yaml"
    file.write_text("cpu_size: 1GiB\ndisk_size: 1GiB\nnamespace: file")
    environ = {"UCM_CONFIG_FILE": str(file), "UCM_CPU_SIZE": "2GiB", "UCM_DISK_SIZE": "2GiB"}
    parsed = read(environ, cpu_size="3GiB")
    assert (parsed.cpu_size, parsed.disk_size, parsed.namespace) == (3 << 30, 2 << 30, "file")


def test_a_misspelt_variable_is_an_error_and_another_programs_is_not():
    assert read({"UCM_LOG_LEVEL": "warn", "UCM_SERVICE_HOST": "x", "UCM_PORT": "1"}) == Settings()
    with pytest.raises(SettingError, match="UCM_CPUSIZE is unknown; the nearest is cpu_size"):
        read({"UCM_CPUSIZE": "1GiB"})


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
) | st.from_regex(r"[\d_.,e+-]{1,8} ?[kmgtibs]{0,3}", fullmatch=True)


@fuzz
@given(st.sampled_from([key for key in PARSERS if key != "config_file"]), junk)
def test_any_value_is_read_or_refused_by_name(key, value):
    try:
        parsed = read(**{key: value})
    except SettingError as error:
        assert key in str(error)
    else:
        again = getattr(parsed, key)
        assert read(**{key: again}) == parsed


@fuzz
@given(
    st.binary(max_size=40) | st.text("cpu_size:[]{}&*!|>-'\"\n\t 8G", max_size=40).map(str.encode)
)
def test_any_file_is_read_or_refused(data):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        try:
            assert isinstance(read(config_file=f"/proc/self/fd/{file.fileno()}"), Settings)
        except SettingError as error:
            assert "config_file" in str(error)


def test_the_defaults_fit_the_host():
    tiers = size_tiers(Settings())
    assert 0 < tiers.cpu_size <= memory_limit() / 10 and tiers.disk_size > 0
    assert tiers.disk_path == (os.path.join(os.environ["XDG_CACHE_HOME"], "ucm"),)
    assert size_tiers(Settings(disk_size=0)).disk_path == ()


@pytest.mark.parametrize("cache_home", [None, "~/cache", "$HOME/.cache", "off", "/tmp/a:/tmp/b"])
def test_without_a_usable_default_folder_there_is_no_disk_tier(
    cache_home, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", cache_home or "")
    monkeypatch.setattr(os, "getuid", lambda: 987_654)  # A user without a passwd entry.
    monkeypatch.setattr(logging.getLogger("vllm.ucm"), "handlers", [caplog.handler])
    assert size_tiers(Settings()).disk_path == () and "UCM has no disk tier" in caplog.text
    with pytest.raises(SettingError, match=r"disk_path: (the home folder|XDG_CACHE_HOME)"):
        size_tiers(Settings(disk_size=1 << 30))
    assert memos.recall_or_compute([memos.home_folder()], "file", lambda _: "new", True) == "new"
    assert not list(tmp_path.iterdir())


def test_an_error_spells_out_a_terminal_escape():
    with pytest.raises(SettingError, match=r"setting \\x1b\[2j is unknown"):
        read(**{"\x1b[2J": 1})


@pytest.mark.parametrize(
    "allowed, installed, visible, cache, pool, warns",
    [
        (2048, 8, 8, (60, 1), 120, False),
        (2048, 8, 8, (5, 1), 32, False),
        (2048, 8, 8, (140, 1), 128, True),  # Seven more engines may come.
        (2048, 8, 1, (140, 1), 128, True),  # They may come in other containers too.
        (2048, 0, 0, (140, 1), 128, True),
        (2048, 8, 8, (480, 8), 960, False),
        (200, 8, 1, (60, 1), 100, False),
        (200, 8, 4, (60, 1), 25, True),
        (2048, 0, 0, (60, 0), 32, False),
    ],
)
def test_the_default_pool_follows_the_cache_on_the_devices(
    allowed, installed, visible, cache, pool, warns, monkeypatch, caplog
):
    monkeypatch.setattr(host, "physical_memory", lambda: 2048 << 30)
    monkeypatch.setattr(host, "memory_limit", lambda: allowed << 30)
    monkeypatch.setattr(host, "installed_accelerators", lambda: installed)
    monkeypatch.setattr(host, "visible_accelerators", lambda: visible)
    monkeypatch.setattr(logging.getLogger("vllm.ucm"), "handlers", [caplog.handler])
    tiers = size_tiers(Settings(disk_size=0), DeviceCache(cache[0] << 30, cache[1]))
    assert tiers.cpu_size == pool << 30 and ("Raise cpu_size" in caplog.text) == warns


@pytest.mark.parametrize("is_integrated, pool", [(1, 4), (0, 64)])
def test_a_gpu_that_uses_the_hosts_memory_gets_a_small_pool(is_integrated, pool, monkeypatch):
    """A fake stands in for the GPU of a machine such as the DGX Spark."""
    fake_gpu = SimpleNamespace(is_integrated=is_integrated)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: fake_gpu)
    monkeypatch.setattr(host, "physical_memory", lambda: 128 << 30)
    monkeypatch.setattr(host, "memory_limit", lambda: 128 << 30)
    monkeypatch.setattr(host, "installed_accelerators", lambda: 1)
    device_cache = DeviceCache(90 << 30, 1, has_unified_memory())
    assert size_tiers(Settings(disk_size=0), device_cache).cpu_size == pool << 30
    assert size_tiers(Settings(disk_size=0, cpu_size=1 << 30), device_cache).cpu_size == 1 << 30


def test_accelerators_are_counted_on_the_bus_and_in_the_container(tmp_path):
    kinds = ["0x030200 0x10de", "0x030000 0x10de", "0x120000 0x19e5"]
    others = ["0x030000 0x1a03", "0x068000 0x10de"]  # A management chip's display, and NVSwitch.
    for number, device in enumerate(kinds + others):
        folder = tmp_path / f"sys/bus/pci/devices/{number}"
        folder.mkdir(parents=True)
        for name, text in zip(("class", "vendor"), device.split(), strict=True):
            (folder / name).write_text(text + "\n")
    (tmp_path / "dev/dri").mkdir(parents=True)
    for name in ("nvidia0", "nvidia5", "nvidiactl", "nvidia-uvm", "dri/renderD128"):
        (tmp_path / "dev" / name).touch()
    assert (host.installed_accelerators(tmp_path), host.visible_accelerators(tmp_path)) == (3, 2)


@pytest.mark.parametrize("kind", ["overlay", "ext4"])
def test_a_folder_on_the_layer_of_a_container_is_told_from_a_volume(kind, tmp_path):
    device = tmp_path.stat().st_dev
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/mountinfo").write_text(
        "1 0 999:1 / / rw - overlay overlay rw\n"
        f"2 1 {os.major(device)}:{os.minor(device)} / /data rw shared:1 - {kind} overlay rw\n"
    )
    assert host.is_on_overlay(str(tmp_path), tmp_path) == (kind == "overlay")


def test_what_the_host_cannot_give_stops_start_up(tmp_path):
    with pytest.raises(SettingError, match=r"cpu_size: 1024 TiB is more than 90%"):
        size_tiers(read(cpu_size="1PiB"))
    (tmp_path / "file").touch()
    with pytest.raises(SettingError, match=r"disk_path: .*file is not a folder"):
        size_tiers(read(disk_path=str(tmp_path / "file")))


@pytest.mark.parametrize(
    "line, file",
    [("0::/pod/box", "pod/memory.max"), ("4:memory:/pod/box", "memory/pod/memory.limit_in_bytes")],
)
def test_the_limit_of_a_parent_cgroup_counts(line, file, tmp_path):
    files = {"proc/self/cgroup": line, "sys/fs/cgroup/pod/box/memory.max": "max"}
    for name, text in (files | {f"sys/fs/cgroup/{file}": "12345678"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limit(tmp_path) == 12345678


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE) == list(PARSERS)
    assert {field.name for field in fields(Settings)} == set(PARSERS) - {"config_file"}


def test_the_manual_has_the_defaults_that_do_not_depend_on_the_host():
    manual = (Path(__file__).parents[1] / "docs/settings.md").read_text()
    stated = dict(re.findall(r"^\| `(\w+)` \| `?([\d.]+(?: \w+)?|auto)`? \|", manual, re.MULTILINE))
    assert stated.keys() >= {f.name for f in fields(Settings) if f.default}
    assert read(**stated) == Settings()


def test_the_manual_lists_every_metric_and_reason():
    manual = (Path(__file__).parents[1] / "docs/metrics.md").read_text()
    assert re.findall(r"^\| `ucm_(\w+?)(?:_total)?` \|", manual, re.MULTILINE) == list(METRICS)
    manual = (Path(__file__).parents[1] / "docs/troubleshooting.md").read_text()
    assert all(f"| `{reason}` |" in manual for reason in MISS_REASONS)


@pytest.mark.parametrize(
    "template",
    ['{"namespace": TEXT}', '{\n\t"namespace": TEXT,\n}', "namespace: TEXT"],
    ids=["json", "json with a tab and a last comma", "yaml with a value from json"],
)
def test_a_file_may_escape_an_emoji_as_json_does(template, tmp_path):
    file = tmp_path / "ucm.json"
    file.write_text(template.replace("TEXT", r'"\ud83c\udfa8 caf\u00e9"'))
    assert read_settings({"config_file": file}).namespace == "🎨 café"


def test_a_list_of_folders_may_escape_an_emoji_but_not_half_of_one():
    assert read({"UCM_DISK_PATH": json.dumps(["/🎨"])}).disk_path == ("/🎨",)
    with pytest.raises(SettingError, match="UCM_DISK_PATH: must be valid text"):
        read({"UCM_DISK_PATH": r'["/\ud83c"]'})


@pytest.mark.parametrize(
    "typed",
    [
        "/a,/b",
        "/a, /b",
        "/a:/b",
        "/a;/b",
        "/a /b",
        '["/a", "/b"]',
        "['/a','/b']",
        "[/a, /b]",
        '"/a,/b"',
    ],
)
def test_a_list_of_folders_as_people_type_it_into_a_variable(typed):
    assert read({"UCM_DISK_PATH": typed}).disk_path == ("/a", "/b")


@pytest.mark.parametrize(
    "typed, advice",
    [
        *(
            (word, "a disk_size of 0 turns")
            for word in (False, "false", "off", "None", "0", "true")
        ),
        *((text, r'write one like \["/mnt/a", "/mnt/b"\]') for text in ("a,b", "a:b", "/a,b")),
        ("[[/a]]", "cannot read that list"),
        ("$HOME/kv", "no shell has read"),
    ],
)
def test_what_is_hardly_meant_as_a_folders_name_is_refused_with_the_way_to_write_it(typed, advice):
    with pytest.raises(SettingError, match=f"disk_path: .*{advice}"):
        read(disk_path=typed)


@pytest.mark.parametrize("name", ["false", "a,b", "a:b", '["/a", "/b"]'])
def test_such_a_name_is_taken_from_a_list_and_where_it_holds_chunks(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read(disk_path=[name]).disk_path == (str(tmp_path / name),)
    (tmp_path / name / "v1/00").mkdir(parents=True)
    (tmp_path / name / f"v1/00/{'0' * 64}.ucm").touch()
    assert read({"UCM_DISK_PATH": name}).disk_path == (str(tmp_path / name),)


def test_the_settings_for_audits_and_traces():
    assert read(audit_rate="1%").audit_rate == read(audit_rate=0.01).audit_rate == 0.01
    assert read(earlier_generation=" 0A1B2C3D").earlier_generation == "0a1b2c3d"
    bad = [("audit_rate", v) for v in (5, "nan", "-1%", True)]
    for key, value in [*bad, ("earlier_generation", "latest"), ("trace_path", "off")]:
        with pytest.raises(SettingError, match=key):
            read(**{key: value})
