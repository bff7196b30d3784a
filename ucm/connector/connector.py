"""vLLM's connector interface, passed on to the scheduler side and the worker side."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ucm import migration
from ucm.connector import compat, metrics, register, support
from ucm.connector.metadata import ConnectorMetadata, WorkerMetadata
from ucm.connector.patches.engine import Engine
from ucm.connector.patches.wrapping import after, before
from ucm.connector.scheduler.scheduler import Scheduler
from ucm.connector.worker.kv_caches import KVCaches, find_rank
from ucm.connector.worker.worker import Worker
from ucm.monitor import Monitor
from ucm.settings import read_settings
from ucm.store import protocol
from ucm.store.tiers.remote import backends

log = logging.getLogger("vllm.ucm")

Hook = TypeVar("Hook", bound=Callable[..., Any])


def guarded(fallback: Callable[[], object] = lambda: None) -> Callable[[Hook], Hook]:
    """The one boundary: an exception that left a hook would end the engine, so it becomes a miss.
    So does every call for a model that UCM declines to cache."""

    def decorate(hook: Hook) -> Hook:
        @functools.wraps(hook)
        def guard(self: "UCMConnector", *args: Any, **kwargs: Any) -> Any:
            if self._active:
                try:
                    return hook(self, *args, **kwargs)
                except Exception:  # noqa: BLE001
                    message = f"met an unexpected error in {hook.__name__}, and carries on"
                    self.monitor.note("unexpected_errors", message, traceback=True)
            return fallback()

        return cast(Hook, guard)

    return decorate


class UCMConnector(compat.Connector, compat.SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(*compat.base_arguments(vllm_config, role, kv_cache_config))
        given = vllm_config.kv_transfer_config.kv_connector_extra_config
        translated, ignored = migration.translate(given)
        settings = read_settings(translated)
        self.monitor = Monitor(log)
        self._vllm_config, self._cache_config = vllm_config, kv_cache_config
        self._active = False
        self._worker: Worker
        if role == compat.Role.WORKER:  # The rest waits for its caches.
            return
        compat.warn_if_untested(log)
        for key in ignored:
            log.warning("UCM ignores the setting %s, which has no meaning here", key)
        if any(secret in str(given) for secret in backends.secrets_in(settings.remote_url)):
            log.warning("vLLM logs its arguments: put a password in UCM_REMOTE_URL or config_file")
        if reason := self._check():
            log.warning("UCM caches nothing: %s", reason)
            return
        self._engine = engine = Engine.find(self)
        self._scheduler = Scheduler(vllm_config, settings, engine, self.monitor)
        self._active = True
        if engine:
            self.patch(engine)

    def patch(self, engine: Engine) -> None:
        engine.before_worker_calls(lambda: self._scheduler.keys.weights.doubt(called=True))
        engine.before_shutdown(self._before_shutdown)
        engine.before_adapter_loads(self._before_adapter_loads)
        if not compat.TELLS_OF_SLEEP:
            engine.around_sleep(self._before_sleep, self._after_sleep)
        engine.patches.append("cache resets")

    def _check(self) -> str | None:
        """Raises for an engine that UCM refuses. Returns why it caches nothing, if so."""
        self._cache_config = self._cache_config or compat.find_cache_config()
        groups = compat.cache_groups(self._vllm_config, self._cache_config)
        if not (reason := support.why_not_cacheable(self._vllm_config, groups)):
            support.check_engine(self._vllm_config, groups)
        return reason

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # A dropped save is only a later miss.

    @guarded()
    def shutdown(self) -> None:
        self._active = False
        (self._worker if self.role == compat.Role.WORKER else self._scheduler).close()

    # The scheduler side.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        if self._active:
            self._bind(kv_cache_manager)

    def _bind(self, manager: Any) -> None:
        self._scheduler.bind(manager)
        # vLLM calls reset_cache only when asked to, and fails while UCM holds any block.
        before(manager, "reset_prefix_cache", (), self._settle)
        after(manager, "reset_prefix_cache", self._after_reset)

    @guarded()
    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    @guarded(lambda: (0, False))
    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    @guarded()
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    @guarded(dict)
    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        labels = dict(zip(protocol.TIER_NAMES, compat.hit_sources(), strict=True))
        return {labels[tier]: tokens for tier, tokens in self._scheduler.loaded(request).items()}

    @guarded(ConnectorMetadata)
    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        self._schedule(scheduler_output)  # If that fails, the loads already promised still go out.
        return self._scheduler.plan()

    @guarded()
    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.failed_recving or ():
            self._scheduler.load_failed(request_id)
        report = connector_output.kv_connector_worker_meta
        self._scheduler.hear(report, connector_output.finished_recving or ())

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        return False, self._finish(request)  # A save holds its blocks, so no free is delayed.

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        return self.request_finished(request, block_ids)

    @guarded(bool)
    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy()

    @guarded(bool)
    def has_pending_block_frees(self) -> bool:
        return self._scheduler.frees_blocks()

    @guarded(list)
    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    @guarded()
    def get_kv_connector_stats(self) -> metrics.Stats | None:
        if self.role != compat.Role.WORKER:
            return self._scheduler.stats.take()
        if not compat.EXPORTS_METRICS:
            return None
        # 0.11.1 asks the scheduler side only in a step in which a worker has answered.
        return metrics.take_stats(self.monitor) or (metrics.Stats({}) if compat.IS_LEGACY else None)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> metrics.Stats:
        return metrics.Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> metrics.Prometheus:
        register()  # MultiConnector finds the class of a connector's readings by name.
        return metrics.Prometheus(metric_types, labelnames, per_engine_labelvalues)

    def reset_cache(self) -> bool:
        """Deletes nothing: keys name the weights, which are checked before the next use."""
        if self._active:
            self._scheduler.keys.weights.doubt()
        return True

    @guarded()
    def _schedule(self, scheduler_output: Any) -> None:
        self._scheduler.schedule(scheduler_output)

    @guarded()
    def _finish(self, request: Any) -> dict[str, Any] | None:
        return self._scheduler.finish(request, failed=request.status.name == "FINISHED_ERROR")

    @guarded()
    def _settle(self) -> None:
        self._scheduler.keys.weights.doubt()
        self._scheduler.flush()

    def _before_shutdown(self) -> None:
        self._settle()

    @guarded()
    def _before_sleep(self) -> None:
        self._settle()
        self._scheduler.stats.rest()
        self._scheduler.keys.doubt_device()  # vLLM 0.9.1 may keep its prefix cache.
        assert self._engine
        self._engine.on_connectors("unregister_kv_caches")

    @guarded()
    def _after_sleep(self) -> None:
        assert self._engine
        self._engine.on_connectors("restore_kv_caches")

    @guarded()
    def _after_reset(self, emptied: bool) -> None:
        if emptied:
            self._scheduler.device_emptied()

    @guarded()
    def _before_adapter_loads(self, lora_request: Any) -> None:
        self._scheduler.keys.extra_keys.before_adapter_loads(lora_request)

    # The worker side.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        """vllm-gaudi calls this again after each sleep, with new tensors."""
        self._tensors = kv_caches
        if self._active:
            self._worker.attach(self._read_caches())
        elif not self._check():
            self._rank = find_rank(self._vllm_config)
            self._worker = Worker(self._read_caches(), self.monitor)
            self._active = True

    @guarded()
    def unregister_kv_caches(self) -> None:
        self._worker.attach(None)
        if compat.replaces_caches_in_sleep():
            self._tensors = {}  # Or their memory would not come free.

    @guarded()
    def restore_kv_caches(self) -> None:
        self._worker.attach(self._read_caches())

    def _read_caches(self) -> KVCaches:
        return KVCaches(self._vllm_config, self._cache_config, self._tensors, self._rank)

    @guarded()
    def run_plan(self, plan: ConnectorMetadata, drain: bool) -> tuple[bool, WorkerMetadata | None]:
        """Called by the scheduler side, between steps."""
        self._worker.start(plan)
        return drain and self._worker.drain(), self._worker.report()

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._start(connector_metadata)

    @guarded()
    def _start(self, plan: ConnectorMetadata) -> None:
        self._worker.start(plan)

    @guarded(compat.TransferResults)
    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.finished_loads()
        return compat.TransferResults(
            finished_recving={request for request, _ in loads},
            failed_recving={request for request, good in loads if not good},
        )

    @guarded()
    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.report()

    # Transfers start when the plan is bound and cover all layers at once, so these stay empty,
    # which keeps full CUDA graphs.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None: ...

    def wait_for_layer_load(self, layer_name: str) -> None: ...

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None: ...

    def wait_for_save(self) -> None: ...
