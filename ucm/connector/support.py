"""Decides whether UCM can cache an engine's KV, and whether it may load synchronously."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm.connector import compat
from ucm.connector.compat import CacheGroup

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The kinds of cache are listed by exact class name, because a subclass may keep state that its
# parent does not.
FULL = {
    "AscendMLAAttentionSpec",
    "AttentionSpec",
    "FullAttentionManager",
    "FullAttentionSpec",
    "MLAAttentionSpec",
    "NVFP4AttentionSpec",
    "SdsaCoreSpec",
    "SdsaIndexerSpec",
    "SelfAddressedMLASpec",
}
STATES = {"MambaSpec", "MambaManager"}
# This is a draft model's window, which is read only before a request's last token.
DRAFT_WINDOWS = {"DFlashSlidingWindowManager"}
WINDOWS = DRAFT_WINDOWS | {
    "ChunkedLocalAttentionManager",
    "ChunkedLocalAttentionSpec",
    "SlidingWindowManager",
    "SlidingWindowMLASpec",
    "SlidingWindowSpec",
}
# A ring holds the tokens that are not compressed yet. None are left at the end of a block, so a hit
# that ends there needs nothing from it.
RINGS = {"CircularBufferManager", "CircularBufferSpec"}
_WHY_NOT = {
    "its KV comes from an encoder": ("CrossAttentionManager", "CrossAttentionSpec"),
    "it keeps no KV": ("EncoderOnlyAttentionSpec",),
    "its KV depends on where the prompt ended": ("RSWAManager", "RSWASpec"),
    "the size of its packed pages does not follow from its heads": ("TQFullAttentionSpec",),
    "it holds hidden states for another connector": ("HiddenStateCacheSpec",),
    # Every request reads the sinks from the first blocks, and nothing keeps those out of the pool.
    "vLLM lets requests overwrite its sinks": ("SinkFullAttentionManager", "SinkFullAttentionSpec"),
    "HiSparse has a host pool of its own": (
        "HiSparseDeviceManager",
        "HiSparseHostManager",
        "HiSparseHotManager",
        "HiSparseHotPageSpec",
        "HiSparseHotSpec",
        "HiSparsePageSpec",
        "HiSparseResidentManager",
        "HiSparseResidentSpec",
        "HiSparseSourceManager",
    ),
}
DECLINED = {kind: reason for reason, kinds in _WHY_NOT.items() for kind in kinds}
KNOWN = FULL | STATES | WINDOWS | RINGS | DECLINED.keys()


def why_not_cacheable(config: "VllmConfig", groups: Sequence[CacheGroup]) -> str | None:
    """Return the first reason for which UCM must not cache this engine's KV, or None."""
    kinds = {kind for group in groups for kind in group.kinds}
    for kind in sorted(kinds & DECLINED.keys()) + sorted(kinds - KNOWN):
        return f"a KV cache is of kind {kind}, and {DECLINED.get(kind, 'UCM does not know that')}"

    if not groups:
        return "this model has no KV cache"
    if not all(group.on_device for group in groups):
        return "vLLM keeps a KV cache off the device"
    uncached = [group.kinds for group in groups if not group.cached]
    if len(uncached) == len(groups):
        return "vLLM reuses none of this model's KV"
    replays = any(group.replay_tokens for group in groups)
    if not all(each & RINGS or (each & WINDOWS and replays) for each in uncached):
        return "vLLM rebuilds a KV cache in a way that UCM does not know"

    if compat.flag(config, "routed experts"):
        return "vLLM needs each cached token's routed experts, which UCM does not keep"
    if compat.pools_without_prefixes(config):
        return "this pooling model cannot resume from a prefix"
    if compat.flag(config, "later tokens") or not all(group.causal for group in groups):
        return "this model's KV depends on later tokens"
    if compat.flag(config, "calculated scales"):
        return "calculate_kv_scales makes the KV depend on the first batch"

    if compat.IS_LEGACY and kinds & STATES:
        return "recurrent state needs vLLM 0.32 or newer"
    if not compat.LOADS_WINDOWS and kinds & WINDOWS:
        return "this vLLM cannot load a window alone"
    if (
        compat.IS_LEGACY
        and kinds & WINDOWS
        and config.speculative_config
        and config.scheduler_config.async_scheduling
    ):
        # vLLM's own KV is then wrong now and again, and a cache would make the error last.
        return "this vLLM frees a window too soon under async speculation"
    if not all(group.keeps_states for group in groups):
        return "vLLM keeps no recurrent state at block ends unless prefix caching is on"
    if compat.flag(config, "replay"):
        return "this recurrent state is rebuilt by replay, from data outside its blocks"
    if any(group.aligns_prefill for group in groups):
        return "VLLM_BATCH_INVARIANT restricts where this recurrent state may resume"

    parallel = config.parallel_config
    if parallel.world_size > 1 and parallel.distributed_executor_backend == "external_launcher":
        # The hits of all those schedulers would have to agree.
        return "the external launcher gives each rank a scheduler of its own"
    if compat.loses_stages_on_ray(config):
        return "this Ray executor reports nothing from a pipeline"
    context_parallel = max(compat.flag(config, "dcp"), compat.flag(config, "pcp")) > 1
    if context_parallel and (compat.IS_LEGACY or compat.is_plugin()):
        # vllm-ascend spreads the tokens over the ranks in a way of its own.
        return "context parallelism needs vLLM 0.32 or newer, and its own model runner"
    if compat.moves_blocks():
        return "a defragmenter moves blocks; turn prefix caching on"
    return None


def why_no_sync_loads() -> str | None:
    """Return why every load must be asynchronous, or None.

    A synchronous load is made only where the scheduler is sure to hear of its failure.
    """
    if compat.IS_LEGACY:
        return "they need vLLM 0.32 or newer"
    if compat.is_plugin():  # A plugin's runner may not ask the connector for failed blocks.
        return "the model runner is a plugin's"
    return None


def handles_invalid_blocks(groups: Sequence[CacheGroup], recomputes_failed_loads: bool) -> bool:
    """Return whether vLLM itself stops every request that a failed synchronous load has misled.

    With several cache groups, vLLM raises when it hears of invalid blocks. With a window or a
    state, a request can reuse blocks that were computed from the failed ones without holding those.
    When vLLM is set to recompute failed loads, it may keep the tokens of a step in flight.
    """
    return len(groups) == 1 and groups[0].kinds <= FULL and not recomputes_failed_loads
