"""Which engines UCM refuses, which it runs beside without caching, and how it may load."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm.connector import compat
from ucm.connector.compat import CacheGroup
from ucm.connector.layout.groups import Unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# By exact name: a subclass may keep state that its parent does not.
FULL = {
    "AscendMLAAttentionSpec",
    "AttentionSpec",
    "FullAttentionManager",
    "FullAttentionSpec",
    "MLAAttentionSpec",
}
STATES = {"MambaSpec", "MambaManager"}
WINDOWS = {
    "ChunkedLocalAttentionManager",
    "ChunkedLocalAttentionSpec",
    "SlidingWindowManager",
    "SlidingWindowMLASpec",
    "SlidingWindowSpec",
}


def why_not_cacheable(config: "VllmConfig", groups: Sequence[CacheGroup]) -> str | None:
    kinds = {kind for group in groups for kind in group.kinds}
    reasons = {
        "this model has no KV cache": not groups,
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
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def check_engine(config: "VllmConfig", groups: Sequence[CacheGroup]) -> None:
    parallel = config.parallel_config
    refused = {
        "context parallelism": compat.flag(config, "context parallelism") > 1,
        "an engine whose ranks span hosts": compat.flag(config, "hosts") > 1,
        # Each rank then has a scheduler of its own, and their hits would have to agree.
        "the external launcher with several ranks": parallel.world_size > 1
        and parallel.distributed_executor_backend == "external_launcher",
        "recurrent state that is rebuilt by replay": compat.flag(config, "replay"),
        "a defragmenter that moves blocks; turn prefix caching on": compat.moves_blocks(),
    }
    for group in groups:
        for kind in sorted(group.kinds - FULL - STATES - WINDOWS):
            refused[f"a KV cache of kind {kind}"] = True
        if not group.reusable:
            refused[f"a {min(group.kinds)} that vLLM rebuilds or keeps off the device"] = True
    for feature, present in refused.items():
        if present:
            raise Unsupported(f"UCM does not support {feature}")


def why_no_sync_loads(
    config: "VllmConfig", cache_config: "KVCacheConfig", recomputes_failed_loads: bool
) -> str | None:
    """A synchronous load is made only where vLLM can be told safely that it has failed."""
    groups = compat.cache_groups(config, cache_config)
    reasons = {
        "they need vLLM 0.32 or newer": compat.IS_LEGACY,
        # Its runner may not ask the connector for failed blocks.
        "the model runner is a plugin's": compat.is_plugin(),
        # vLLM raises when it hears of failed blocks.
        "the model has several cache groups": len(groups) > 1,
        # A request could reuse later blocks, which rest on the failed ones, without those.
        "the model has sliding windows": any(group.kinds & WINDOWS for group in groups),
        # vLLM copies the state before it lets a connector load.
        "the model has recurrent state": any(group.kinds & STATES for group in groups),
        # vLLM would keep the tokens of a step in flight, and let requests that share the failed
        # blocks go on before those have been computed again.
        "kv_load_failure_policy is recompute": recomputes_failed_loads,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
