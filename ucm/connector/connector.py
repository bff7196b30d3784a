"""vLLM's connector interface, passed on to the scheduler side and the worker side.

vLLM builds one connector in its scheduler and one in each worker. The hooks that have no docstring
here are described in vLLM's `KVConnectorBase_V1`.
"""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from ucm import migration
from ucm.connector import compat, metrics, register, support
from ucm.connector.layout.groups import RankLayout, Unsupported
from ucm.connector.metadata import ConnectorMetadata, SyncLoad, WorkerMetadata
from ucm.connector.patches import in_process, states
from ucm.connector.patches.engine import Engine
from ucm.connector.patches.wrapping import after, before
from ucm.connector.scheduler.scheduler import Scheduler
from ucm.connector.scheduler.stats import log_totals
from ucm.connector.startup import Startup
from ucm.connector.worker.kv_caches import KVCaches, find_rank
from ucm.connector.worker.relay import Relay
from ucm.connector.worker.worker import Worker
from ucm.monitor import Monitor
from ucm.settings import read_settings
from ucm.store.core.remote import backends
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.distributed.kv_transfer.kv_connector.v1.metrics import PromMetric, PromMetricT
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.metrics.cache_hit_source import CacheHitSource
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

log = logging.getLogger("vllm.ucm")

Self = TypeVar("Self", bound="UCMConnector")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Hook = Callable[Concatenate[Self, Arguments], Result]


def guarded(
    fallback: Callable[[], object] = lambda: None,
) -> Callable[[Hook[Self, Arguments, Result]], Hook[Self, Arguments, Result]]:
    """Make a hook return `fallback()`, which stands for a miss, in place of raising.

    An exception that left a hook would end the engine. The fallback is also returned for every call
    while the connector is not active, as for a model that UCM declines to cache.
    """

    def decorate(hook: Hook[Self, Arguments, Result]) -> Hook[Self, Arguments, Result]:
        @functools.wraps(hook)
        def guard(self: Self, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            try:
                if self._active or self._start_late():
                    return hook(self, *args, **kwargs)
            except Exception:  # noqa: BLE001
                message = f"met an unexpected error in {hook.__name__}, and carries on"
                self.monitor.note("unexpected_errors", message, traceback=True)
            return fallback()  # type: ignore[return-value]

        return guard

    return decorate


class UCMConnector(compat.Connector, compat.SupportsHMA):
    """The class that vLLM is given as `kv_connector`."""

    # A connector has one of the two sides, and is `_active` only while that side is there.
    _scheduler: Scheduler
    _worker: Worker

    def __init__(
        self,
        vllm_config: "VllmConfig",
        role: compat.Role,
        kv_cache_config: "KVCacheConfig | None" = None,
    ) -> None:
        super().__init__(*compat.base_arguments(vllm_config, role, kv_cache_config))
        given = compat.transfer_config(vllm_config).kv_connector_extra_config
        translated, ignored = migration.translate(given)
        settings = read_settings(translated)
        self._settings = settings
        self.monitor = Monitor(log)
        self._vllm_config = vllm_config
        self._given_cache_config = kv_cache_config
        self.instance_id = vllm_config.instance_id  # This names the connector's engine.
        self._active = False
        self._startup: Startup | None = None
        self._declined: str | None = None  # Why this worker cannot serve its KV cache.
        self._invalid_blocks: set[int] = set()  # Failed synchronous loads left these unfilled.
        if role == compat.Role.WORKER:  # A worker starts in `register_kv_caches`.
            return
        compat.warn_if_untested(log)
        for key in ignored:
            log.warning("UCM ignores the setting %s, which has no meaning here", key)
        for name in ("remote_url", "peer_directory"):
            if any(secret in str(given) for secret in backends.secrets_in(getattr(settings, name))):
                advice = f"put a password in UCM_{name.upper()} or config_file"
                log.warning("vLLM logs its arguments: %s", advice)
        reason = self._check()
        engine = Engine.find(self)
        if engine:
            engine.keep_apart_from_other_engines()
        if reason or not engine:
            reason = reason or "its scheduler is not within vLLM's engine core"
            log.warning("UCM caches nothing: %s", reason)
            return
        self._engine = engine
        # The cache makes this log only once.
        self._log_totals = functools.cache(functools.partial(log_totals, self.monitor.totals))
        if engine.is_in_users_process:  # Such an engine is just dropped, or its process exits.
            weakref.finalize(self, self._log_totals)
        self._startup = Startup(vllm_config, self._cache_config, settings, engine, self.monitor)
        self.patch(engine)

    def patch(self, engine: Engine) -> None:
        """Have the engine tell UCM of the events for which vLLM has no connector hook."""
        engine.before_worker_calls(self._before_worker_calls)
        engine.before_shutdown(self._before_shutdown)
        engine.before_adapter_loads(self._before_adapter_loads)
        if not compat.TELLS_OF_SLEEP:
            engine.around_sleep(self._before_sleep, self._after_sleep)
        engine.after_encoder_resets(self._after_encoder_reset)
        engine.watch_pauses()
        engine.patches.append("cache resets")
        if engine.is_in_users_process:
            in_process.after_user_code(engine.scheduler, self._after_user_code)
            in_process.keep_stepping_while(self._owes_work)
            engine.patches.append("user's process")

    def _check(self) -> str | None:
        """Return why UCM cannot cache this model, or None if it can."""
        self._cache_config = self._given_cache_config or compat.find_cache_config()
        groups = compat.cache_groups(self._vllm_config, self._cache_config)
        return support.why_not_cacheable(self._vllm_config, groups)

    def _start_late(self) -> bool:
        """Start the scheduler side on a vLLM that has no hook for that, and return whether it runs.

        Only the subclass for older versions of vLLM needs to.
        """
        return False

    @property
    def requires_kv_delivery(self) -> bool:
        """True where loads may be synchronous.

        UCM's saves need no delivery, since a dropped one is only a later miss. But with this, vLLM
        also drops the tokens in flight of a request that it preempts, which a failed synchronous
        load would have made wrong.
        """
        return bool(self._startup and self._startup.sync_budget)

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @guarded()
    def shutdown(self) -> None:
        self._active = False
        self._startup = None
        if self.role == compat.Role.WORKER:
            self._worker.close()
        else:
            self._scheduler.close()

    # The scheduler side.

    def bind_kv_cache_manager(self, kv_cache_manager: "KVCacheManager") -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._start_scheduler(kv_cache_manager)

    def _start_scheduler(self, manager: "KVCacheManager") -> None:
        if not self._startup:
            return
        scheduler = self._startup.finish(manager)
        if not scheduler:
            return
        self._scheduler = scheduler
        self._active = True
        # vLLM calls reset_cache only when asked to, and its reset fails while UCM holds a block.
        before(manager, "reset_prefix_cache", (), self._settle)
        after(manager, "reset_prefix_cache", self._after_reset)
        if self._startup.sync_budget:
            singles = manager.coordinator.single_type_managers
            state_managers = [singles[group] for group in scheduler.layout.states]
            states.count_loaded_states(self._engine, state_managers)
        if states.skips_last_block(manager):
            states.end_steps_at(self._engine, self._state_boundary)

    @guarded()
    def on_new_request(self, request: "Request") -> None:
        self._scheduler.arrive(request)

    @guarded(bool)
    def may_load_async(self, request: "Request") -> bool:
        state = self._scheduler.arrive(request)
        return self._scheduler.may_load(state) and not self._scheduler.readiness.declined

    @guarded(lambda: (0, False))
    def get_num_new_matched_tokens(
        self, request: "Request", num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        answer = self._scheduler.match(request, num_computed_tokens)
        return (answer.tokens, answer.is_async) if answer else (None, False)

    @guarded()
    def update_state_after_alloc(
        self, request: "Request", blocks: "KVCacheBlocks", num_external_tokens: int
    ) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    @guarded(dict)
    def get_external_cache_hit_sources(
        self, request: "Request", num_external_tokens: int
    ) -> "dict[CacheHitSource, int]":
        tiers = (Tier.MEMORY, Tier.DISK, Tier.PEER, Tier.REMOTE)
        labels = dict(zip(tiers, compat.hit_sources(), strict=True))
        return {labels[tier]: tokens for tier, tokens in self._scheduler.loaded(request).items()}

    @guarded(ConnectorMetadata)
    def build_connector_meta(self, scheduler_output: "SchedulerOutput") -> ConnectorMetadata:
        self._schedule(scheduler_output)  # If that fails, the loads already promised still go out.
        return self._scheduler.take_metadata()

    @guarded()
    def update_connector_output(self, connector_output: "KVConnectorOutput") -> None:
        results = connector_output.kv_connector_worker_meta
        assert results is None or isinstance(results, WorkerMetadata)
        self._scheduler.hear(results, connector_output.invalid_block_ids)

    def request_finished(
        self, request: "Request", block_ids: object
    ) -> tuple[bool, dict[str, object] | None]:
        return False, self._finish(request)  # A save holds its blocks, so no free is delayed.

    def request_finished_all_groups(
        self, request: "Request", block_ids: object
    ) -> tuple[bool, dict[str, object] | None]:
        return self.request_finished(request, block_ids)

    @guarded(bool)
    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy()

    @guarded(bool)
    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_blocks()

    @guarded(list)
    def take_events(self) -> "list[KVCacheEvent]":
        # vLLM calls this in every step, so it must cost nothing while no events are published.
        return self._scheduler.take_events() if self._scheduler.observers.has_events else []

    @guarded()
    def get_kv_connector_stats(self) -> metrics.UCMStats | None:
        if self.role == compat.Role.WORKER:
            return metrics.take_stats(self.monitor) if compat.EXPORTS_METRICS else None
        return self._scheduler.stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, object] | None = None) -> metrics.UCMStats:
        return metrics.UCMStats(data or {})

    @classmethod
    def build_prom_metrics(  # type: ignore[override]
        cls,
        vllm_config: "VllmConfig",
        metric_types: "dict[type[PromMetric], type[PromMetricT]]",
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> metrics.Prometheus:
        register()  # MultiConnector finds the class of a connector's readings by name.
        classes = {kind.__name__: stand_in for kind, stand_in in metric_types.items()}
        return metrics.Prometheus(classes, labelnames, per_engine_labelvalues)

    @guarded(lambda: True)
    def reset_cache(self) -> bool:
        """Switch to keys that no chunk has, unless the reset is only part of a pause.

        A pause needs no new keys: they name the weights, which are checked before their next use.
        """
        self._scheduler.keys.weights.mark_stale()
        if not self._engine.is_pausing:
            self._scheduler.keys.start_afresh()
        return True

    @guarded()
    def _schedule(self, output: "SchedulerOutput") -> None:
        for request_id in output.preempted_req_ids or ():
            self._scheduler.preempt(request_id)
        block_state = output.kv_connector_block_state
        self._scheduler.schedule(output, block_state.boundary_state_offloads if block_state else {})

    @guarded()
    def _finish(self, request: "Request") -> dict[str, object] | None:
        return self._scheduler.finish(request, failed=request.status.name == "FINISHED_ERROR")

    # What the patches tell the scheduler side.

    @guarded()
    def _before_worker_calls(self) -> None:
        self._scheduler.before_worker_calls()

    @guarded(int)
    def _state_boundary(self, request: "Request") -> int:
        return self._scheduler.state_boundary(request)

    @guarded()
    def _after_user_code(self) -> None:
        self._scheduler.keys.weights.mark_stale()

    @guarded(bool)
    def _owes_work(self) -> bool:
        return self._scheduler.features_owe_work() or self._scheduler.saves.owes_store()

    @guarded()
    def _settle(self) -> None:
        self._scheduler.settle()

    def _before_shutdown(self) -> None:
        self._settle()
        self._log_totals()

    @guarded()
    def _before_sleep(self) -> None:
        self._settle()
        self._scheduler.stats.rest()
        self._scheduler.keys.prefix_cache.mark_stale()  # vLLM 0.9.1 may keep its prefix cache.
        self._engine.on_connectors("unregister_kv_caches")

    @guarded()
    def _after_sleep(self) -> None:
        self._engine.on_connectors("restore_kv_caches")

    @guarded()
    def _after_reset(self, emptied: bool) -> None:
        if emptied:
            self._scheduler.prefix_cache_emptied()

    @guarded()
    def _after_encoder_reset(self) -> None:
        self._scheduler.encoder_cache_emptied()

    @guarded()
    def _before_adapter_loads(self, lora_request: "LoRARequest") -> None:
        self._scheduler.keys.extra_keys.before_adapter_loads(lora_request)

    # The worker side.

    def register_kv_caches(self, kv_caches: "dict[str, torch.Tensor]") -> None:
        """Start the worker side. vllm-gaudi calls this again after each sleep, with new tensors."""
        if compat.calling_instance() not in (self.instance_id, None):
            # An engine has failed to start in this process, and has left its connector behind.
            self._active = False
            self._declined = "an earlier engine has left its connector in this process"
            return
        self._tensors = kv_caches
        if self._active:
            self._worker.attach(self._read_caches())
            return
        self._declined = self._check()
        if not self._declined:
            self._rank = find_rank(self._vllm_config)
            try:
                relay = Relay(self._vllm_config, self._cache_config, self._settings)
                self._worker = Worker(self._read_caches(), relay, self.monitor)
                self._active = True
            except Unsupported as error:
                self._declined = str(error)

    def why_declined(self) -> str | None:
        """Tell the scheduler side, at start-up, why this rank cannot serve its KV cache."""
        return self._declined

    @guarded()
    def unregister_kv_caches(self) -> None:
        self._worker.attach(None)
        if compat.replaces_caches_in_sleep():
            self._tensors = {}  # A reference here would keep their memory in use.

    @guarded()
    def restore_kv_caches(self) -> None:
        self._worker.attach(self._read_caches())

    def _read_caches(self) -> KVCaches:
        return KVCaches(self._vllm_config, self._cache_config, self._tensors, self._rank)

    @guarded()
    def rank_layout(self) -> RankLayout:
        """Tell the scheduler side, at start-up, how this rank's KV cache is laid out."""
        return self._worker.layout

    @guarded()
    def run_jobs(
        self, metadata: ConnectorMetadata, drain: bool
    ) -> tuple[bool, WorkerMetadata | None]:
        """Start jobs that the scheduler side sends between steps, and return the results so far.

        With `drain`, wait for all transfers first, and return whether they have ended.
        """
        self._worker.start(metadata)
        is_idle = drain and self._worker.drain()
        return is_idle, self._worker.take_results()

    def bind_connector_metadata(self, connector_metadata: compat.KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        if isinstance(connector_metadata, ConnectorMetadata) and connector_metadata.jobs:
            # This is outside the guard, because vLLM must hear of every synchronous load that is
            # not known to be good, even if `_start_jobs` has raised.
            delivered = self._start_jobs(connector_metadata)
            for job_id, work in connector_metadata.jobs.items():
                if isinstance(work, SyncLoad) and job_id not in delivered:
                    self._invalid_blocks.update(work.blocks)

    @guarded(set)
    def _start_jobs(self, metadata: ConnectorMetadata) -> set[int]:
        return self._worker.start(metadata)

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks = self._invalid_blocks
        self._invalid_blocks = set()
        return blocks

    @guarded(compat.TransferResults)
    def get_transfer_results(self, finished_req_ids: set[str]) -> compat.TransferResults:
        loads = self._worker.take_ended_loads()
        failed = {request_id for request_id, good in loads.items() if not good}
        return compat.TransferResults(finished_recving=set(loads), failed_recving=failed)

    @guarded()
    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.take_results()

    # Transfers start when the metadata is bound, just before the forward pass, and cover all layers
    # at once. So these stay empty, which keeps full CUDA graphs.

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None: ...

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(
        self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: object
    ) -> None: ...

    def wait_for_save(self) -> None: ...
