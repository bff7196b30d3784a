"""Fails when the installed vLLM has a kind of cache, a hook or an environment variable that nobody
has looked at."""

import re
from pathlib import Path

import pytest
import vllm

from tests.versions.overrides import BASES, OURS
from ucm.connector import support
from ucm.connector.keys import variables

# These are base classes, of which vLLM makes no instances.
ABSTRACT = {"KVCacheSpec", "SingleTypeKVCacheManager", "UniformTypeKVCacheSpecs"}
ABSTRACT |= {"ComponentSpec", "ConvComponentSpec", "MultiComponentSpec"}  # Pieces of a page.

# Hooks that UCM leaves as vLLM has them, by the reason.
DEFAULTS = {
    "vLLM keeps these for the connector": (
        "clear_connector_metadata",
        "has_connector_metadata",
        "role",
    ),
    "a job's result travels in the worker's metadata": ("get_finished", "get_finished_count"),
    "the scheduler side asks the ranks itself": (
        "get_handshake_metadata",
        "on_kv_cache_ready",
        "set_xfer_handshake_metadata",
        "set_xfer_handshake_metadata_pp_aware",
    ),
    "KV events come from the scheduler side": ("get_kv_connector_kv_cache_events",),
    "a save holds its blocks, and the cache manager leads to their pool": (
        "bind_gpu_block_pool",
        "handle_preemptions",
        "register_finished_partial_tail",
    ),
    "no copy is part of the forward pass": (
        "finish_forward",
        "requires_piecewise_for_cudagraph",
        "reset_capture_state",
    ),
    "the kernels take any layout, in the worker's own process": (
        "get_mem_pool_context",
        "get_required_kvcache_layout",
        "kv_cache_access",
        "prefer_cross_layer_blocks",
        "register_cross_layers_kv_cache",
        "set_host_xfer_buffer_ops",
    ),
    "a hit loads the groups that vLLM prefix-caches, all to one token": (
        "get_loadable_window_group_ids",
        "get_loaded_kv_cache_group_ids",
        "get_loaded_kv_cache_group_ids_for_prefix",
        "load_range_alignment",
        "supports_load_range",
        "update_state_after_alloc_for_range",
        "supports_divergent_local_hybrid_hits",
    ),
    "a load waits for the model's stream": ("has_unordered_loads",),
    "a process checkpoint could not bring the store back, so vLLM refuses one": (
        "checkpoint_prepare",
        "checkpoint_restore",
        "supports_checkpoint",
    ),
    "UCM does what the default promises": (
        "supports_lookahead_block_hashes",
        "supports_sleep_mode",
    ),
    "a tail fills only part of a block": ("only_restores_canonical_kv",),
    "a replay that the model does not choose itself is approximate": (
        "requests_sliding_window_replay",
    ),
}


def kinds_in(folder):
    """Find the classes that descend from vLLM's specs and managers. A model's module may not be
    importable without a GPU, so this reads the source."""
    bases = {}
    for path in folder.rglob("*.py"):
        for name, listed in re.findall(rb"(?m)^class (\w+)\(([^)]*)\)", path.read_bytes()):
            bases.setdefault(name.decode(), set()).update(re.findall(r"\w+", listed.decode()))
    kinds = set(ABSTRACT)
    while more := {name for name in bases.keys() - kinds if bases[name] & kinds}:
        kinds |= more
    return {kind for kind in kinds - ABSTRACT if not kind.startswith("_")}


def test_every_spec_and_manager_is_cached_or_declined():
    kinds = kinds_in(Path(vllm.__file__).parent)
    assert "FullAttentionManager" in kinds
    assert kinds - support.KNOWN == set()


def test_a_new_subclass_anywhere_would_be_noticed(tmp_path):
    (tmp_path / "a.py").write_text("class New(\n    kinds.Old,\n): ...")
    (tmp_path / "b.py").write_text("class Old(KVCacheSpec): ...\nclass Other(Spec): ...")
    assert kinds_in(tmp_path) == {"New", "Old"}


@pytest.mark.parametrize("base", BASES, ids=lambda base: base.__name__)
def test_every_hook_is_implemented_or_left_for_a_reason(base):
    left = {name for names in DEFAULTS.values() for name in names}
    assert {name for name in vars(base) if not name.startswith("_")} - OURS - left == set()


def test_every_environment_variable_is_keyed_or_harmless():
    names = vllm.envs.environment_variables.keys()
    assert "VLLM_HOST_IP" in names and not variables.KEYED & variables.HARMLESS
    assert names - variables.KEYED - variables.HARMLESS == set()


def test_a_variable_that_nobody_has_classified_is_keyed_while_it_is_set(monkeypatch):
    monkeypatch.setitem(vllm.envs.environment_variables, "VLLM_NEW", str)
    assert variables.keyed_variables() == {}
    monkeypatch.setenv("VLLM_NEW", "1")
    assert variables.keyed_variables() == {"VLLM_NEW": "1"}
