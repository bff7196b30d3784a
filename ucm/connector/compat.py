"""Hides the differences between vLLM's versions, which it detects by feature and not by number.

This module only reads vLLM. patches/legacy.py does the work that a vLLM before 0.32 does not do for
a connector.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import vllm

from ucm.connector.layout.groups import Unsupported

VERSION: str = vllm.__version__.split("+")[0]
TESTED = ("0.9.1", "0.11.0", "0.11.1", "0.22.1", "0.32.0", "0.35.0", "0.36.0")

try:
    from vllm.distributed import kv_events
    from vllm.distributed.kv_transfer.kv_connector.v1 import base
    from vllm.platforms import current_platform
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_coordinator import KVCacheCoordinator  # noqa: F401
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request
except ImportError as error:
    raise Unsupported(
        f"UCM does not support vLLM {VERSION}: {error}. It works with {TESTED[0]} to {TESTED[-1]}."
    ) from error


class _Absent:
    """Stands in for a class that this vLLM does not have."""


def _parameters(function: Callable[..., object]) -> Any:
    return inspect.signature(function).parameters


Connector: TypeAlias = base.KVConnectorBase_V1
Role: TypeAlias = base.KVConnectorRole
KVConnectorMetadata: TypeAlias = base.KVConnectorMetadata
if TYPE_CHECKING:  # Types are checked against a vLLM that has them all.
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

    SupportsHMA: TypeAlias = base.SupportsHMA
    KVConnectorWorkerMetadata: TypeAlias = base.KVConnectorWorkerMetadata
    TransferResults: TypeAlias = base.KVConnectorTransferResults
    ConnectorStats: TypeAlias = metrics.KVConnectorStats
else:
    SupportsHMA = getattr(base, "SupportsHMA", _Absent)
    KVConnectorWorkerMetadata = getattr(base, "KVConnectorWorkerMetadata", _Absent)
    TransferResults = getattr(base, "KVConnectorTransferResults", _Absent)
    ConnectorStats = _Absent
    with suppress(ImportError):
        from vllm.distributed.kv_transfer.kv_connector.v1 import metrics

        ConnectorStats = metrics.KVConnectorStats

_HOOKS = ("bind_kv_cache_manager", "get_transfer_results", "has_pending_block_frees")
# This is true before vLLM 0.32, which has all of these hooks.
IS_LEGACY = not all(hasattr(Connector, hook) for hook in _HOOKS)
# This is true if vLLM tells a connector before a sleep unmaps the KV cache.
TELLS_OF_SLEEP = hasattr(Connector, "unregister_kv_caches")
# This is true if vLLM exports a connector's metrics to Prometheus.
EXPORTS_METRICS = hasattr(Connector, "build_prom_metrics")
# This is true if vLLM counts each request's tokens in steps that have not returned yet.
COUNTS_IN_FLIGHT = "num_in_flight_tokens" in Request.__init__.__code__.co_names
# This is true if `BlockPool.touch` takes one list of blocks for each cache group.
_TOUCH_IS_NESTED = str(_parameters(BlockPool.touch)["blocks"].annotation).startswith("tuple")
# This is true if vLLM can load a sliding window alone. Older versions also allocate the blocks
# before the window, and take them all as loaded.
LOADS_WINDOWS = "num_external_computed_tokens" in _parameters(KVCacheManager.allocate_slots)

# Each flag has the paths in vLLM's configuration under which some version keeps it. A version that
# has none of them also lacks the feature.
FLAGS = {
    "dcp": ("parallel_config.decode_context_parallel_size",),
    "pcp": ("parallel_config.prefill_context_parallel_size",),
    "dcp interleave": ("parallel_config.cp_kv_cache_interleave_size",),
    "hosts": ("parallel_config.nnodes_within_dp",),
    "replay": ("cache_config.use_replayssm", "cache_config.use_kda_recoverssm"),
    "routed experts": ("aux_output_config.enabled", "model_config.enable_return_routed_experts"),
    "later tokens": ("attention_config.use_non_causal", "model_config.is_diffusion"),
    "unbroken media": ("model_config.is_mm_prefix_lm",),
    "calculated scales": ("cache_config.calculate_kv_scales",),
}


def flag(config: Any, name: str) -> int:
    """Return the largest value among the paths of a flag in `FLAGS`, or 0 if none is set."""
    values = []
    for path in FLAGS[name]:
        value = config
        for attribute in path.split("."):
            value = getattr(value, attribute, 0)
        values.append(int(value or 0))
    return max(values)


def is_tested() -> bool:
    """Return whether UCM has been tested with this minor version of vLLM."""
    return VERSION.split(".")[:2] in [tested.split(".")[:2] for tested in TESTED]


def warn_if_untested(log: logging.Logger) -> None:
    if not is_tested():
        log.warning("UCM has been tested with vLLM %s, and not with %s", ", ".join(TESTED), VERSION)


def require_v1_engine() -> None:
    if not getattr(vllm.envs, "VLLM_USE_V1", True):
        raise Unsupported("UCM does not support vLLM's V0 engine; set VLLM_USE_V1=1")


def transfer_config(config: "VllmConfig") -> "KVTransferConfig":
    assert config.kv_transfer_config  # Without one, vLLM would not have built a connector.
    return config.kv_transfer_config


def base_arguments(config: Any, role: Any, kv_cache_config: Any) -> tuple[Any, ...]:
    """Return as many of these arguments as this vLLM's connector base class takes."""
    return (config, role, kv_cache_config)[: len(_parameters(Connector.__init__)) - 1]


def callers() -> Iterator[dict[str, Any]]:
    """Yield the local variables of each calling frame, innermost first.

    vLLM gives a connector no reference to its engine or its scheduler, and older versions give no
    cache configuration. But all of these can be found in the frames that call the connector.
    """
    frame = inspect.currentframe()
    while frame and frame.f_back:
        frame = frame.f_back
        yield frame.f_locals


def calling(kind: type) -> Any:
    """Return the nearest caller that is an instance of `kind`, or None."""
    selves = (variables.get("self") for variables in callers())
    return next((each for each in selves if isinstance(each, kind)), None)


def calling_instance() -> str | None:
    """Return the instance id of the engine whose model runner is calling."""
    configs = (getattr(variables.get("self"), "vllm_config", None) for variables in callers())
    return next((str(config.instance_id) for config in configs if config), None)


def find_cache_config() -> Any:
    """Find the KVCacheConfig in a calling frame, for a vLLM that does not pass it."""
    for variables in callers():
        found = variables.get("kv_cache_config")
        if hasattr(found, "kv_cache_groups"):
            return found
    raise Unsupported("UCM does not support a vLLM that keeps its cache configuration from it")


# The engine's caches.


class CacheGroup(NamedTuple):
    """What UCM needs to know about one of vLLM's KV cache groups, in every version."""

    block_tokens: int  # The tokens in one block, on all of its `dcp` ranks together.
    dcp: int  # Decode context parallelism spreads each block's tokens over this many ranks.
    specs: dict[str, Any]  # The spec of each layer that has a cache of its own on this rank.
    kinds: set[str]  # The class names of its specs, and of its manager if the group names one.
    cached: bool  # True if vLLM's prefix cache covers the group. UCM skips any other group.
    replay_tokens: int  # vLLM rebuilds the group by recomputing this many of a hit's last tokens.
    on_device: bool
    mixes_rows: bool  # True if its layers' pages differ in their number of rows, on any rank.
    causal: bool  # True if no token's KV depends on later tokens.
    keeps_states: bool  # False if it has recurrent state that vLLM does not keep at block ends.
    # This is true if its kernels give the same numbers only when a prefill resumes on their grid.
    aligns_prefill: bool


def cache_groups(config: Any, kv_cache_config: Any) -> list[CacheGroup]:
    """Describe each cache group, in vLLM's order."""
    owners = set()
    for tensor in kv_cache_config.kv_cache_tensors:
        owners.update(tensor.layers if hasattr(tensor, "layers") else tensor.shared_by)
    count = len(kv_cache_config.kv_cache_groups)
    return [_cache_group(config, kv_cache_config, number, owners) for number in range(count)]


def _cache_group(config: Any, kv_cache_config: Any, number: int, owners: set[str]) -> CacheGroup:
    """Describe one group. `owners` are the layers that have a cache of their own on this rank."""
    group = kv_cache_config.kv_cache_groups[number]
    if hasattr(group, "manager_cls"):  # In newer versions, the group holds the caching policy.
        block_size = group.block_size
        by_layer = group.kv_cache_specs
        specs = _specs_of_all_stages(kv_cache_config, number)
        kinds = {group.manager_cls.__name__}
        policies = [group]
        keeps_states = getattr(group.manager_config.params, "enable_prefix_caching", True)
        # The specs of these versions do not say whether a layer is causal.
        causal = "HrmTextForCausalLM" not in config.model_config.architectures
    else:  # In older versions, each spec holds its own policy.
        spec = group.kv_cache_spec
        block_size = spec.block_size
        by_layer = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
        specs = list(by_layer.values()) or [spec]
        kinds = set()
        policies = specs
        keeps_states = all(getattr(s, "mamba_cache_mode", "align") == "align" for s in specs)
        causal = not any(getattr(s, "non_causal", False) for s in specs)
    params = getattr(getattr(group, "manager_config", None), "params", None)
    sharded = getattr(getattr(group, "kv_cache_spec", group), "dcp_sharded", False)
    dcp = flag(config, "dcp") if sharded else 1
    return CacheGroup(
        block_tokens=block_size * dcp,
        dcp=dcp,
        specs={name: by_layer[name] for name in group.layer_names if name in owners},
        kinds=kinds | {type(spec).__name__ for spec in specs},
        cached=all(getattr(policy, "prefix_cacheable", True) for policy in policies),
        replay_tokens=max(getattr(policy, "prefix_replay_tokens", 0) for policy in policies),
        on_device=(
            getattr(group, "enable_kv_transfer", True)
            and not getattr(group, "host_resident", False)
            and not any(getattr(spec, "store_on_host", False) for spec in specs)
        ),
        mixes_rows=len({getattr(spec, "tokens_per_state", 1) for spec in specs}) > 1,
        causal=causal,
        keeps_states=keeps_states,
        aligns_prefill=getattr(params, "prefill_chunk_alignment", 1) > 1,
    )


def _specs_of_all_stages(kv_cache_config: Any, group: int) -> list[Any]:
    if hasattr(kv_cache_config, "global_kv_cache_groups"):
        return list(kv_cache_config.global_kv_cache_groups[group].kv_cache_specs.values())
    return list(kv_cache_config.kv_cache_groups[group].distinct_specs)


class Backend(NamedTuple):
    """A layer's attention backend."""

    name: str
    is_vllms: bool  # False for a plugin's, which may reuse a name of vLLM's with another layout.


def backend_of(config: Any, layer_name: str) -> Backend:
    """Return a layer's backend, under a name that tells different page layouts apart."""
    layer = config.compilation_config.static_forward_context.get(layer_name)
    if hasattr(layer, "get_attn_backend"):
        kind = layer.get_attn_backend()
        name = kind.get_name()
    else:
        kind = type(getattr(layer, "impl", None))
        name = kind.__name__
    # ROCm's AITER backend calls itself FlashAttention, and may shuffle a page without any sign of
    # that in its spec.
    if "rocm" in kind.__module__ and not name.startswith("ROCM"):
        name = f"ROCM {name}"
    if getattr(getattr(layer, "impl", None), "_use_shuffle_kv", False):
        name += " shuffled"
    return Backend(name, kind.__module__.startswith("vllm."))


def has_joint_rows(spec: Any) -> bool:
    """Return whether vLLM itself allocates this cache as [block, head, row, K and V]."""
    return hasattr(spec, "state_content_size_bytes")


def dtype_of(spec: Any) -> str:
    """Describe a cache's dtype. For a recurrent state, list the shape and dtype of each tensor."""
    dtype = str(getattr(spec, "dtype", None) or (spec.shapes, spec.dtypes))
    # vLLM keeps fp8 as bytes, and the platform decides which number each of them stands for.
    fp8 = str(current_platform.fp8_dtype())
    return f"{dtype} {fp8}" if "uint8" in dtype and fp8 != "torch.float8_e4m3fn" else dtype


def tp_shards(spec: Any) -> int | None:
    """Return how many different slices of an attention cache the ranks hold, if vLLM says."""
    if hasattr(spec, "max_tp_shards"):
        return spec.max_tp_shards  # type: ignore[no-any-return]
    return 1 if getattr(spec, "use_mla", False) or "MLA" in type(spec).__name__ else None


def device_cache(config: Any, kv_cache_config: Any) -> tuple[int, int]:
    """Estimate the bytes of distinct KV on this host's devices, and count those accelerators.

    The data-parallel ranks on a host use one store, so they are counted together.
    """
    parallel = config.parallel_config
    tensors = kv_cache_config.kv_cache_tensors
    sizes = [tensor.size for tensor in tensors]
    # Tensors that name `layers` are views of one allocation.
    size = max(sizes) if tensors and hasattr(tensors[0], "layers") else sum(sizes)
    if not tensors:  # From 0.36 on, the scheduler is told only the size of a block.
        size = kv_cache_config.num_blocks * getattr(kv_cache_config, "max_stage_bytes_per_block", 0)
    shards = min(parallel.tensor_parallel_size, config.model_config.get_total_num_kv_heads())
    shards = (1 if config.model_config.use_mla else shards) * parallel.pipeline_parallel_size
    ranks = max(parallel.world_size // max(flag(config, "hosts"), 1), 1)
    shards = min(shards * max(flag(config, "dcp"), 1), ranks)
    engines = max(parallel.data_parallel_size_local, 1)
    return size * shards * engines, 0 if runs_on_cpu() else ranks * engines


def runs_on_cpu() -> bool:
    return bool(current_platform.is_cpu())


def is_plugin() -> bool:
    """Return whether the platform comes from a hardware vendor's plugin."""
    return bool(current_platform.is_out_of_tree())


def moves_blocks() -> bool:
    """Return whether vllm-gaudi's defragmenter moves blocks, which the scheduler is not told."""
    runners = (variables.get("self") for variables in callers())
    return any(getattr(getattr(each, "defragmenter", None), "enabled", False) for each in runners)


def replaces_caches_in_sleep() -> bool:
    """Return whether waking allocates new tensors, as in vllm-gaudi. Others keep the addresses."""
    return bool(current_platform.device_name == "hpu")


# The engine's models.


class Drafts(NamedTuple):
    """An engine's settings for speculative decoding."""

    tokens: int  # The number of tokens that are drafted in a step.
    has_model: bool  # True if a draft model with KV of its own makes the drafts.
    lookahead: int  # The draft model's KV at a position depends on this many later tokens.


def drafts(config: Any) -> Drafts:
    speculative = config.speculative_config
    if not speculative:
        return Drafts(0, False, 0)
    tokens = speculative.num_speculative_tokens
    if hasattr(config, "num_prefill_lookahead_tokens"):
        return Drafts(tokens, config.num_lookahead_tokens > 0, config.num_prefill_lookahead_tokens)
    has_model = speculative.use_eagle() or speculative.method == "draft_model"
    return Drafts(tokens, has_model, int(has_model))


def models_of(worker: Any) -> list[Any]:
    """Return a worker's model, and its draft model if there is one."""
    runner = getattr(worker, "model_runner", None)
    if hasattr(worker, "get_draft_model"):
        draft = worker.get_draft_model()
    else:
        drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
        draft = getattr(drafter, "model", None)
    return [model for model in (worker.get_model(), draft) if model is not None]


def load_format(load_config: Any) -> str:
    return str(getattr(load_config.load_format, "value", load_config.load_format))


def pools_without_prefixes(config: Any) -> bool:
    """Return whether this is a pooling model that cannot resume from a cached prefix."""
    model = config.model_config
    caching = config.cache_config.enable_prefix_caching
    return bool(model.pooler_config and not getattr(model, "is_prefix_caching_supported", caching))


# Requests.


class Media(NamedTuple):
    """One multimodal item of a request."""

    name: str  # vLLM's own caches know the item by this name.
    modality: str
    position: Any  # This is vLLM's PlaceholderRange.
    data: dict[str, Any] | None  # The processed inputs, or None if the scheduler lacks them.


class Extras(NamedTuple):
    """What a request has besides token ids, a salt and an adapter."""

    media: list[Media]
    embeddings: Any
    is_token: list[bool] | None  # In a prompt of tokens and embeddings, this marks the tokens.
    resumable: bool  # True if more input may be streamed into the request later.


def extras(request: Any) -> Extras:
    if hasattr(request, "mm_features"):
        media = [
            Media(f.identifier, f.modality, f.mm_position, _data(f)) for f in request.mm_features
        ]
    else:
        names = request.mm_hashes or [
            f"{request.request_id} {p.offset}" for p in request.mm_positions
        ]
        items = zip(names, request.mm_positions, request.mm_inputs, strict=True)
        media = [Media(name, "media item", position, dict(data)) for name, position, data in items]
    embeddings = getattr(request, "prompt_embeds", None)
    is_token = getattr(request, "prompt_is_token_ids", None)
    return Extras(media, embeddings, is_token, getattr(request, "resumable", False))


def _data(feature: Any) -> dict[str, Any] | None:
    if feature.data is None or getattr(feature, "is_metadata_only", False):
        return None
    return {key: value.data for key, value in feature.data.items()}


def adapter_name(request: Any) -> str:
    """Return what vLLM's prefix cache knows the request's adapter by.

    Depending on the version, that is its id, its name, or its name and its path.
    """
    return repr(kv_cache_utils._gen_lora_extra_hash_keys(request))


def has_media(request: Any) -> bool:
    return bool(request.has_encoder_inputs)


def must_recompute(request: Any) -> bool:
    """Return whether the request may use no cached KV, as when it asks for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    if hasattr(request, "skip_reading_prefix_cache"):
        return bool(request.skip_reading_prefix_cache)
    return request.sampling_params.prompt_logprobs is not None


def was_aborted(request: Any) -> bool:
    return bool(request.status.name == "FINISHED_ABORTED")


def session_and_hints(request: Any) -> tuple[object, Any]:
    return getattr(request, "session_id", None), getattr(request, "kv_hints", None)


def shared_prefix_end(request: Any) -> int:
    """Return the end of the prefix that vLLM takes to be common to other requests, or 0."""
    return getattr(request, "shared_prefix_boundary", 0)


def extend_shared_prefix(request: Any, end: int) -> None:
    """Move that end forward. From 0.32 on, vLLM ends a step there if a recurrent state needs it."""
    request.shared_prefix_boundary = max(shared_prefix_end(request), end)


# The scheduler and the executor.


def hold_blocks(block_pool: Any, blocks: Sequence[Any]) -> None:
    """Take a reference on each block, so that vLLM does not reuse it."""
    block_pool.touch((blocks,) if _TOUCH_IS_NESTED else blocks)


def evict_all_blocks(manager: Any) -> None:
    """Empty the prefix cache. Unlike a reset, this works while blocks are held."""
    manager.evict_blocks(set(range(1, manager.block_pool.num_gpu_blocks)))


def counts_loaded_state(state_manager: Any) -> bool:
    """Return whether the manager counts a block for a loaded state among those a request needs."""
    count = type(state_manager).get_num_blocks_to_allocate
    return "num_external_blocks" in count.__code__.co_varnames


def skipped_tokens(single_type_manager: Any) -> Callable[[int], int]:
    """Return the function that tells how many computed tokens a group no longer needs."""
    return getattr(single_type_manager, "get_num_skipped_tokens", lambda _: 0)


def zeroes_blocks(kv_cache_config: Any) -> bool:
    """Return whether vLLM zeroes a block when it allocates it."""
    return getattr(kv_cache_config, "needs_kv_cache_zeroing", False)


def hit_sources() -> tuple[Any, ...]:
    """Return vLLM's labels for hits from memory, disk, a peer and the remote tier."""
    from vllm.v1.metrics.cache_hit_source import CacheHitSource as Source

    return Source.HOST, Source.DISK, Source.P2P, Source.EXTERNAL_UNSPECIFIED


def async_load_steps(config: Any) -> int:
    """Return by how many steps even the shortest asynchronous load delays its request.

    Its result travels with a step's output, and the steps that are in flight by then run without
    the request. Unless it polls, vLLM collects an accelerator's results when it launches a step,
    long before that step runs, so that as many steps pass again.
    """
    parallel = config.parallel_config
    in_flight = getattr(config, "max_concurrent_batches", parallel.pipeline_parallel_size)
    polls = hasattr(Connector, "supports_transfer_polling") and parallel.pipeline_parallel_size == 1
    return int(in_flight) * (1 if polls or runs_on_cpu() else 2)


def can_ask_again(scheduler: Any) -> bool:
    """Return whether a lookup may answer None, which vllm-ascend's scheduler never accepts."""
    answer = inspect.signature(Connector.get_num_new_matched_tokens).return_annotation
    return "None" in str(answer) and type(scheduler).__module__.startswith("vllm.")


def runner_carries_reports() -> bool:
    """Return whether the model runner is sure to pass a worker's metadata to the scheduler.

    Older versions have no such metadata, and a plugin's runner may leave the hook out.
    """
    return hasattr(base, "KVConnectorWorkerMetadata") and not is_plugin()


def loses_stages_on_ray(config: Any) -> bool:
    """Return whether UCM cannot hear from all stages of a pipeline.

    Ray's compiled graph passes on only the last stage's reports, and a call to the workers can
    overtake its steps.
    """
    parallel = config.parallel_config
    graph = not getattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", False)
    on_ray = parallel.distributed_executor_backend == "ray"
    return bool(
        on_ray and parallel.pipeline_parallel_size > 1 and (graph or not runner_carries_reports())
    )


def call_workers(executor: Any, function: Any, timeout: float, args: tuple[Any, ...]) -> list[Any]:
    """Call `function(worker, *args)` on every rank, and return the results."""
    if getattr(executor, "io_thread_pool", None):
        # That pool reads the replies to the steps in flight, so this reply must queue behind them.
        futures = executor.collective_rpc(function, timeout, args, non_block=True)
        return [future.result() for future in futures]
    return list(executor.collective_rpc(function, timeout, args))


# Tracing.


def traces_requests(config: Any) -> bool:
    """Return whether tracing is on, and this vLLM gives its scheduler a request's trace."""
    if "trace_headers" not in _parameters(Request.__init__):
        return False
    return bool(config.observability_config and config.observability_config.otlp_traces_endpoint)


def export_spans(config: Any) -> None:
    """Have this process send its spans to vLLM's collector, as vLLM sets that up."""
    from vllm import tracing

    tracing.init_tracer("vllm.ucm", config.observability_config.otlp_traces_endpoint)


# KV events.


def publishes_events(config: Any) -> bool:
    """Return whether KV events are switched on, and this vLLM takes them from a connector."""
    enabled = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
    return bool(enabled and hasattr(Connector, "take_events"))


def block_hashes(block_pool: Any, request: Any, block: int, start: int, stop: int) -> list[Any]:
    """Return vLLM's own hash of each block of `block` tokens in [start, stop).

    vLLM may hash smaller blocks. The hash of the last small block then stands for the large one.
    """
    small = getattr(block_pool, "hash_block_size", block)
    hashes = request.block_hashes[(start + block) // small - 1 : stop // small : block // small]
    return list(map(kv_cache_utils.maybe_convert_block_hash, hashes))


def stored_event(
    manager: Any, request: Any, medium: str, group: int, block: int, start: int, stop: int
) -> Any:
    """Build the BlockStored event for the tokens [start, stop), in blocks of `block` tokens."""
    first = max(start - block, 0)  # The block before `start` gives the parent's hash.
    hashes = block_hashes(manager.block_pool, request, block, first, stop)
    lora = request.lora_request
    extras = []
    item = 0
    for at in range(start, stop, block):
        keys, item = kv_cache_utils.generate_block_hash_extra_keys(request, at, at + block, item)
        extras.append(keys)
    kinds = getattr(manager, "kv_cache_event_metadata", None)
    return _event(
        kv_events.BlockStored,
        parent_block_hash=hashes.pop(0) if start else None,
        block_hashes=hashes,
        token_ids=request.all_token_ids[start:stop],
        block_size=block,
        lora_id=lora and lora.adapter_id,
        lora_name=lora and lora.name,
        medium=medium,
        extra_keys=getattr(kv_cache_utils, "to_event_extra_keys", list)(extras),
        session_id=session_and_hints(request)[0],
        group_idx=group,
        kv_cache_spec_kind=kinds[group][0] if kinds else None,
    )


def removed_event(hashes: list[Any], medium: str, group: int) -> Any:
    return _event(kv_events.BlockRemoved, block_hashes=hashes, medium=medium, group_idx=group)


def _event(kind: Any, **fields: Any) -> Any:
    """Build an event from those of the fields that this vLLM's class has."""
    return kind(**{name: fields[name] for name in kind.__struct_fields__ if name in fields})
