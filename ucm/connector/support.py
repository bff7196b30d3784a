"""Which engines UCM runs beside without caching, and how it may load."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm.connector import compat
from ucm.connector.compat import CacheGroup

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# By exact name: a subclass may keep state that its parent does not.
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
# A drafter's window, which is read only before a request's last token.
DRAFT_WINDOWS = {"DFlashSlidingWindowManager"}
WINDOWS = DRAFT_WINDOWS | {
    "ChunkedLocalAttentionManager",
    "ChunkedLocalAttentionSpec",
    "SlidingWindowManager",
    "SlidingWindowMLASpec",
    "SlidingWindowSpec",
}
# The tokens that are not compressed yet. A block's end leaves none, so a hit there needs nothing.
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
    kinds = {kind for group in groups for kind in group.kinds}
    for kind in sorted(kinds & DECLINED.keys()) + sorted(kinds - KNOWN):
        return f"a KV cache is of kind {kind}, and {DECLINED.get(kind, 'UCM does not know that')}"
    parallel, replays = config.parallel_config, any(group.replay_tokens for group in groups)
    uncached = [group.kinds for group in groups if not group.cached]
    reasons = {
        "this model has no KV cache": not groups,
        "vLLM keeps a KV cache off the device": not all(group.on_device for group in groups),
        "vLLM reuses none of this model's KV": len(uncached) == len(groups),
        "vLLM rebuilds a KV cache in a way that UCM does not know": not all(
            each & RINGS or (each & WINDOWS and replays) for each in uncached
        ),
        "vLLM needs each cached token's routed experts, which UCM does not keep": compat.flag(
            config, "routed experts"
        ),
        "this pooling model cannot resume from a prefix": compat.pools_without_prefixes(config),
        "this model's KV depends on later tokens": compat.flag(config, "later tokens")
        or not all(group.causal for group in groups),
        "calculate_kv_scales makes the KV depend on the first batch": compat.flag(
            config, "calculated scales"
        ),
        "recurrent state needs vLLM 0.32 or newer": compat.IS_LEGACY and kinds & STATES,
        "this vLLM cannot load a window alone": not compat.LOADS_WINDOWS and kinds & WINDOWS,
        # Its own KV is then wrong now and again, and a cache would make that last.
        "this vLLM frees a window too soon under async speculation": compat.IS_LEGACY
        and kinds & WINDOWS
        and config.speculative_config
        and config.scheduler_config.async_scheduling,
        "vLLM keeps no recurrent state at block ends unless prefix caching is on": not all(
            group.keeps_states for group in groups
        ),
        "this recurrent state is rebuilt by replay, from data outside its blocks": compat.flag(
            config, "replay"
        ),
        "VLLM_BATCH_INVARIANT restricts where this recurrent state may resume": any(
            group.aligns_prefill for group in groups
        ),
        # Their hits would have to agree.
        "the external launcher gives each rank a scheduler of its own": parallel.world_size > 1
        and parallel.distributed_executor_backend == "external_launcher",
        "this Ray executor reports nothing from a pipeline": compat.loses_stages_on_ray(config),
        # vllm-ascend spreads the tokens in a way of its own.
        "context parallelism needs vLLM 0.32 or newer, and its own model runner": (
            max(compat.flag(config, "dcp"), compat.flag(config, "pcp")) > 1
            and (compat.IS_LEGACY or compat.is_plugin())
        ),
        "a defragmenter moves blocks; turn prefix caching on": compat.moves_blocks(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def why_no_sync_loads() -> str | None:
    """A synchronous load is made only where the scheduler is sure to hear that it has failed."""
    if compat.IS_LEGACY:
        return "they need vLLM 0.32 or newer"
    if compat.is_plugin():  # Its runner may not ask the connector for failed blocks.
        return "the model runner is a plugin's"
    return None


def handles_invalid_blocks(groups: Sequence[CacheGroup], recomputes_failed_loads: bool) -> bool:
    """Whether vLLM itself stops every request that a failed synchronous load has misled.

    With several cache groups, it raises when it hears of invalid blocks. With a window or a state,
    a request can reuse blocks that rest on the failed ones without holding those. When it is set to
    recompute, it may keep the tokens of a step in flight.
    """
    return len(groups) == 1 and groups[0].kinds <= FULL and not recomputes_failed_loads
