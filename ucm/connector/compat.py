"""What differs between the versions of vLLM, found by feature and not by number.

What a vLLM before 0.32 does not *do* for a connector is made up for in patches/legacy.py.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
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
    """In place of a marker class that this vLLM does not have."""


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
IS_LEGACY = not all(hasattr(Connector, hook) for hook in _HOOKS)  # Than 0.32.
TELLS_OF_SLEEP = hasattr(Connector, "unregister_kv_caches")
EXPORTS_METRICS = hasattr(Connector, "build_prom_metrics")
COUNTS_IN_FLIGHT = "num_in_flight_tokens" in Request.__init__.__code__.co_names
_TOUCH_IS_NESTED = str(_parameters(BlockPool.touch)["blocks"].annotation).startswith("tuple")
# Otherwise it allocates blocks before a window too, and takes them all as loaded.
LOADS_WINDOWS = "num_external_computed_tokens" in _parameters(KVCacheManager.allocate_slots)

# Each by its path in the configuration. A version that lacks one lacks what it switches on.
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
    """The largest value among a flag's spellings, or 0."""
    found = (reduce(lambda at, n: getattr(at, n, 0), p.split("."), config) for p in FLAGS[name])
    return max(int(value or 0) for value in found)


def is_tested() -> bool:
    return VERSION.split(".")[:2] in [tested.split(".")[:2] for tested in TESTED]


def warn_if_untested(log: logging.Logger) -> None:
    if not is_tested():
        log.warning("UCM has been tested with vLLM %s, and not with %s", ", ".join(TESTED), VERSION)


def require_v1_engine() -> None:
    if not getattr(vllm.envs, "VLLM_USE_V1", True):
        raise Unsupported("UCM does not support vLLM's V0 engine; set VLLM_USE_V1=1")


def transfer_config(config: "VllmConfig") -> "KVTransferConfig":
    assert config.kv_transfer_config  # Or there would be no connector.
    return config.kv_transfer_config


def base_arguments(config: Any, role: Any, kv_cache_config: Any) -> tuple[Any, ...]:
    """For the constructor of vLLM's connector."""
    return (config, role, kv_cache_config)[: len(_parameters(Connector.__init__)) - 1]


def callers() -> Iterator[dict[str, Any]]:
    """The local variables of each caller. vLLM hands a connector no reference to its engine or
    scheduler, and older versions no cache configuration, but it calls from where they are."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame.f_locals


def calling(kind: type) -> Any:
    """The nearest caller that is an instance of `kind`, or None."""
    selves = (variables.get("self") for variables in callers())
    return next((each for each in selves if isinstance(each, kind)), None)


def calling_instance() -> str | None:
    """The id of the engine whose model runner is calling."""
    configs = (getattr(variables.get("self"), "vllm_config", None) for variables in callers())
    return next((str(config.instance_id) for config in configs if config), None)


def find_cache_config() -> Any:
    for variables in callers():
        if hasattr(found := variables.get("kv_cache_config"), "kv_cache_groups"):
            return found
    raise Unsupported("UCM does not support a vLLM that keeps its cache configuration from it")


# The engine's caches.


class CacheGroup(NamedTuple):
    block_tokens: int
    dcp: int  # The ranks over which decode context parallelism spreads each block's tokens.
    specs: dict[str, Any]  # By layer: only those with a cache of their own, on this rank.
    kinds: set[str]  # The class names of its specs, and of its manager where that is the policy.
    cached: bool  # By vLLM's prefix cache. UCM skips any other group too.
    replay_tokens: int  # vLLM rebuilds it by computing so many of a hit's last tokens again.
    on_device: bool
    mixes_rows: bool  # Its layers' pages differ in their number of rows, on whichever ranks.
    causal: bool
    keeps_states: bool  # At block ends, if it has recurrent state at all.
    aligns_prefill: bool  # Its kernels give the same numbers only if prefill resumes on their grid.


def cache_groups(config: Any, kv_cache_config: Any) -> list[CacheGroup]:
    tensors = kv_cache_config.kv_cache_tensors
    owners = {n for t in tensors for n in (t.layers if hasattr(t, "layers") else t.shared_by)}
    groups = []
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        if hasattr(group, "manager_cls"):
            size, by_layer = group.block_size, group.kv_cache_specs
            specs = _specs_of_all_stages(kv_cache_config, number)
            kinds, policies = {group.manager_cls.__name__}, [group]
            keeps_states = getattr(group.manager_config.params, "enable_prefix_caching", True)
            # Its layers no longer say so.
            causal = "HrmTextForCausalLM" not in config.model_config.architectures
        else:
            spec = group.kv_cache_spec
            by_layer = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(
                group.layer_names, spec
            )
            size, specs, kinds = spec.block_size, list(by_layer.values()) or [spec], set()
            policies = specs
            keeps_states = all(getattr(s, "mamba_cache_mode", "align") == "align" for s in specs)
            causal = not any(getattr(s, "non_causal", False) for s in specs)
        cached = all(getattr(policy, "prefix_cacheable", True) for policy in policies)
        replay = max(getattr(policy, "prefix_replay_tokens", 0) for policy in policies)
        on_device = (
            getattr(group, "enable_kv_transfer", True)
            and not getattr(group, "host_resident", False)
            and not any(getattr(spec, "store_on_host", False) for spec in specs)
        )
        mixes_rows = len({getattr(spec, "tokens_per_state", 1) for spec in specs}) > 1
        own = {name: by_layer[name] for name in group.layer_names if name in owners}
        kinds |= {type(spec).__name__ for spec in specs}
        params = getattr(getattr(group, "manager_config", None), "params", None)
        aligns = getattr(params, "prefill_chunk_alignment", 1) > 1
        traits = (cached, replay, on_device, mixes_rows, causal, keeps_states, aligns)
        sharded = getattr(getattr(group, "kv_cache_spec", group), "dcp_sharded", False)
        dcp = flag(config, "dcp") if sharded else 1
        groups.append(CacheGroup(size * dcp, dcp, own, kinds, *traits))
    return groups


def _specs_of_all_stages(kv_cache_config: Any, group: int) -> list[Any]:
    if hasattr(kv_cache_config, "global_kv_cache_groups"):
        return list(kv_cache_config.global_kv_cache_groups[group].kv_cache_specs.values())
    return list(kv_cache_config.kv_cache_groups[group].distinct_specs)


class Backend(NamedTuple):
    name: str
    is_vllms: bool  # A plugin's may have the name of one of vLLM's, and another layout.


def backend_of(config: Any, layer_name: str) -> Backend:
    layer = config.compilation_config.static_forward_context.get(layer_name)
    if hasattr(layer, "get_attn_backend"):
        kind = layer.get_attn_backend()
        name = kind.get_name()
    else:
        kind = type(getattr(layer, "impl", None))
        name = kind.__name__
    # AITER's goes by the name of FlashAttention, and may shuffle a page without a sign in its spec.
    if "rocm" in kind.__module__ and not name.startswith("ROCM"):
        name = f"ROCM {name}"
    if getattr(getattr(layer, "impl", None), "_use_shuffle_kv", False):
        name += " shuffled"
    return Backend(name, kind.__module__.startswith("vllm."))


def has_joint_rows(spec: Any) -> bool:
    """Whether vLLM itself allocates this cache as [block, head, row, K and V]."""
    return hasattr(spec, "state_content_size_bytes")


def dtype_of(spec: Any) -> str:
    """A recurrent state has several parts, each with a shape and a dtype."""
    dtype = str(getattr(spec, "dtype", None) or (spec.shapes, spec.dtypes))
    # vLLM keeps fp8 as bytes, and the platform decides which number each of them stands for.
    fp8 = str(current_platform.fp8_dtype())
    return f"{dtype} {fp8}" if "uint8" in dtype and fp8 != "torch.float8_e4m3fn" else dtype


def tp_shards(spec: Any) -> int | None:
    """How many different shares the ranks hold of an attention cache, where vLLM says."""
    if hasattr(spec, "max_tp_shards"):
        return spec.max_tp_shards  # type: ignore[no-any-return]
    return 1 if getattr(spec, "use_mla", False) or "MLA" in type(spec).__name__ else None


def device_cache(config: Any, kv_cache_config: Any) -> tuple[int, int]:
    """About how many bytes of different KV the devices hold, and how many accelerators those are.
    Only this host's count, and data-parallel ranks on it share a store, so they count together."""
    parallel, tensors = config.parallel_config, kv_cache_config.kv_cache_tensors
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
    return bool(current_platform.is_out_of_tree())


def moves_blocks() -> bool:
    """vllm-gaudi's defragmenter moves blocks without telling the scheduler."""
    runners = (variables.get("self") for variables in callers())
    return any(getattr(getattr(each, "defragmenter", None), "enabled", False) for each in runners)


def replaces_caches_in_sleep() -> bool:
    """vllm-gaudi allocates new tensors on waking. The others map the same addresses again."""
    return bool(current_platform.device_name == "hpu")


# Its models.


class Drafts(NamedTuple):
    tokens: int  # Guessed in a step.
    has_model: bool
    lookahead: int  # Later tokens that the draft model's KV depends on.


def drafts(config: Any) -> Drafts:
    if not (speculative := config.speculative_config):
        return Drafts(0, False, 0)
    tokens = speculative.num_speculative_tokens
    if hasattr(config, "num_prefill_lookahead_tokens"):
        return Drafts(tokens, config.num_lookahead_tokens > 0, config.num_prefill_lookahead_tokens)
    has_model = speculative.use_eagle() or speculative.method == "draft_model"
    return Drafts(tokens, has_model, int(has_model))


def models_of(worker: Any) -> list[Any]:
    """The model, and the draft model if there is one."""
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
    model, caching = config.model_config, config.cache_config.enable_prefix_caching
    return bool(model.pooler_config and not getattr(model, "is_prefix_caching_supported", caching))


# Requests.


class Media(NamedTuple):
    name: str  # What vLLM's own caches know it by.
    modality: str
    position: Any
    data: dict[str, Any] | None


class Extras(NamedTuple):
    """What a request has besides token ids, a salt and an adapter."""

    media: list[Media]
    embeddings: Any
    is_token: list[bool] | None  # For a prompt of both tokens and embeddings.
    resumable: bool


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
    embeddings, is_token = (
        getattr(request, f"prompt_{n}", None) for n in ("embeds", "is_token_ids")
    )
    return Extras(media, embeddings, is_token, getattr(request, "resumable", False))


def _data(feature: Any) -> dict[str, Any] | None:
    if feature.data is None or getattr(feature, "is_metadata_only", False):
        return None
    return {key: value.data for key, value in feature.data.items()}


def adapter_name(request: Any) -> str:
    """What vLLM's prefix cache knows the request's adapter by: its id, its name, or its name and
    its path, depending on the version."""
    return repr(kv_cache_utils._gen_lora_extra_hash_keys(request))


def has_media(request: Any) -> bool:
    return bool(request.has_encoder_inputs)


def must_recompute(request: Any) -> bool:
    """As for prompt log-probabilities."""
    if hasattr(request, "skip_reading_external_kv"):
        return bool(request.skip_reading_external_kv)
    if hasattr(request, "skip_reading_prefix_cache"):
        return bool(request.skip_reading_prefix_cache)
    return request.sampling_params.prompt_logprobs is not None


def session_and_hints(request: Any) -> tuple[object, Any]:
    return getattr(request, "session_id", None), getattr(request, "kv_hints", None)


def shared_prefix_end(request: Any) -> int:
    return getattr(request, "shared_prefix_boundary", 0)


def extend_shared_prefix(request: Any, end: int) -> None:
    """From 0.32 on, vLLM ends a step there if a recurrent state needs that."""
    request.shared_prefix_boundary = max(shared_prefix_end(request), end)


# The scheduler and the executor.


def hold_blocks(block_pool: Any, blocks: Sequence[Any]) -> None:
    block_pool.touch((blocks,) if _TOUCH_IS_NESTED else blocks)


def evict_all_blocks(manager: Any) -> None:
    """Empty the prefix cache. Unlike a reset, this works while blocks are held."""
    manager.evict_blocks(set(range(1, manager.block_pool.num_gpu_blocks)))


def counts_loaded_state(state_manager: Any) -> bool:
    """Whether its count of the blocks that a request needs includes one for a loaded state."""
    count = type(state_manager).get_num_blocks_to_allocate
    return "num_external_blocks" in count.__code__.co_varnames


def skipped_tokens(single_type_manager: Any) -> Callable[[int], int]:
    return getattr(single_type_manager, "get_num_skipped_tokens", lambda _: 0)


def zeroes_blocks(kv_cache_config: Any) -> bool:
    return getattr(kv_cache_config, "needs_kv_cache_zeroing", False)


def hit_sources() -> tuple[Any, ...]:
    """vLLM's labels for memory, disk and the remote tier."""
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    return CacheHitSource.HOST, CacheHitSource.DISK, CacheHitSource.EXTERNAL_UNSPECIFIED


def async_load_steps(config: Any) -> int:
    """By how many steps even the shortest asynchronous load delays its request.

    Its result travels with a step's output, and the steps that are in flight by then run without
    the request. Unless it polls, vLLM collects an accelerator's results when it launches a step,
    long before that step runs, so that as many steps pass again.
    """
    parallel = config.parallel_config
    in_flight = getattr(config, "max_concurrent_batches", parallel.pipeline_parallel_size)
    polls = hasattr(Connector, "supports_transfer_polling") and parallel.pipeline_parallel_size == 1
    return int(in_flight) * (1 if polls or runs_on_cpu() else 2)


def can_ask_again(scheduler: Any) -> bool:
    """Whether a lookup may answer None. vllm-ascend's scheduler cannot take that in any version."""
    answer = inspect.signature(Connector.get_num_new_matched_tokens).return_annotation
    return "None" in str(answer) and type(scheduler).__module__.startswith("vllm.")


def runner_carries_reports() -> bool:
    """A plugin's model runner may leave out hooks that vLLM's own has."""
    return hasattr(base, "KVConnectorWorkerMetadata") and not is_plugin()


def loses_stages_on_ray(config: Any) -> bool:
    """Whether UCM cannot hear from all stages of a pipeline. Ray's compiled graph passes on only
    the last one's reports, and a call to the workers can overtake its steps."""
    parallel = config.parallel_config
    graph = not getattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", False)
    on_ray = parallel.distributed_executor_backend == "ray"
    return bool(
        on_ray and parallel.pipeline_parallel_size > 1 and (graph or not runner_carries_reports())
    )


def call_workers(executor: Any, function: Any, timeout: float, args: tuple[Any, ...]) -> list[Any]:
    if getattr(executor, "io_thread_pool", None):  # It reads the replies to the steps under way.
        futures = executor.collective_rpc(function, timeout, args, non_block=True)
        return [future.result() for future in futures]
    return list(executor.collective_rpc(function, timeout, args))


# KV events.


def publishes_events(config: Any) -> bool:
    enabled = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
    return bool(enabled and hasattr(Connector, "take_events"))


def block_hashes(block_pool: Any, request: Any, block: int, start: int, stop: int) -> list[Any]:
    """vLLM's own, for these tokens. It may hash smaller blocks, and the last stands for all."""
    small = getattr(block_pool, "hash_block_size", block)
    hashes = request.block_hashes[(start + block) // small - 1 : stop // small : block // small]
    return list(map(kv_cache_utils.maybe_convert_block_hash, hashes))


def stored_event(
    manager: Any, request: Any, medium: str, group: int, block: int, start: int, stop: int
) -> Any:
    first = max(start - block, 0)
    hashes = block_hashes(manager.block_pool, request, block, first, stop)
    lora, extras, item = request.lora_request, [], 0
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
    return kind(**{name: fields[name] for name in kind.__struct_fields__ if name in fields})
