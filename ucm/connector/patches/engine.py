"""Tells the scheduler side of events that vLLM has no hook for, and lets it reach the workers."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.core_client import InprocClient

from ucm.connector import compat
from ucm.connector.patches import in_process
from ucm.connector.patches.wrapping import after, around, before

T = TypeVar("T")

RPC_SECONDS = 300.0  # A call to the workers may take as long as vLLM allows a step.
# These worker methods are called through the same RPC as a weight update, but change no weight.
READ_ONLY_CALLS = (
    "compute_weight_checksums",
    "flush_aux_output",
    "get_model_inspection",
    "has_incomplete_weight_update",
    "release_late_interaction_query_cache",
    "synchronize_device",
)


class Engine:
    """UCM's handle on vLLM's EngineCore and Scheduler, which own the scheduler-side `connector`."""

    def __init__(self, core: Any, scheduler: Any, connector: Any) -> None:
        self._core = core
        self.scheduler = scheduler
        self._connector = connector
        self.logs_stats: bool = getattr(core, "collect_stats", getattr(core, "log_stats", True))
        self.patches: list[str] = []  # The start-up log line lists these names.
        self.is_pausing = False  # True while a pause or a sleep resets the caches.
        self.is_in_users_process = compat.calling(InprocClient) is not None

    @classmethod
    def find(cls, connector: Any) -> "Engine | None":
        """Find the engine that is constructing `connector`. Returns None outside an EngineCore."""
        core = compat.calling(EngineCore)
        return cls(core, compat.calling(SchedulerInterface), connector) if core else None

    @property
    def recomputes_failed_loads(self) -> bool:
        """Whether vLLM recomputes a failed load, and does not fail the request.

        This reads the scheduler's config, because a MultiConnector gives its children another.
        """
        transfer_config = compat.transfer_config(self.scheduler.vllm_config)
        policy = getattr(transfer_config, "kv_load_failure_policy", None)
        return not compat.IS_LEGACY and policy == "recompute"

    @property
    def place(self) -> int:
        """The connector's index in the order in which a MultiConnector asks its children."""
        return _family(self.scheduler.connector).index(self._connector)

    @property
    def has_other_connectors(self) -> bool:
        """Whether the engine has connectors besides this one, as in a MultiConnector."""
        return len(_family(self.scheduler.connector)) > 1

    def wake(self, seconds: float = 0.0) -> None:
        """Make an idle engine ask again, after `seconds`, whether there is work.

        Any thread may call this. It does nothing for an engine in its user's process, which has no
        loop to wake.
        """
        queue = getattr(self._core, "input_queue", None)
        wakeup = getattr(EngineCoreRequestType, "WAKEUP", None)
        if queue and wakeup:
            timer = threading.Timer(seconds, queue.put_nowait, [(wakeup, None)])
            timer.daemon = True
            timer.start()

    def on_workers(self, function: Callable[..., T], *args: object) -> list[T]:
        """Call `function(worker, *args)` on every rank, after the steps that are under way."""
        return compat.call_workers(self._core.model_executor, function, RPC_SECONDS, args)

    def on_connectors(self, method: str, *args: object) -> list[Any]:
        """Call a method of UCM's worker-side connector, on every rank that has one."""
        results = self.on_workers(_call_connector, self.place, method, args)
        return [result for result in results if result is not None]

    def before_worker_calls(self, callback: Callable[[], None]) -> None:
        """Call back before each RPC to the workers that may change the weights.

        Weight updates, `reload_weights` and `apply_model` all use that RPC, in every version.
        """

        def unless_read_only(method: object) -> None:
            if method not in READ_ONLY_CALLS:
                callback()

        before(self._core, "collective_rpc", ("method",), unless_read_only)
        self.patches.append("weight updates")

    def keep_apart_from_other_engines(self) -> None:
        """Hide the worker's connector from other engines, if it lives in the user's process."""
        executor = self._core.model_executor
        if not (self.is_in_users_process and hasattr(executor, "driver_worker")):
            return
        if not has_kv_transfer_group():  # Another connector of this engine has hidden it already.
            return
        instance = self._core.vllm_config.instance_id
        # The worker's connector may belong to an earlier engine, with a connector other than UCM.
        members = _family(get_kv_transfer_group())
        if any(getattr(member, "instance_id", None) == instance for member in members):
            in_process.keep_worker_connector_apart(executor)

    def around_sleep(self, settle: Callable[[], None], restore: Callable[[], None]) -> None:
        """Call `settle` before a sleep and `restore` after waking. vLLM up to 0.32 needs this.

        A sleep unmaps the KV cache, and at level 2 it also discards the weights.
        """
        executor = self._core.model_executor

        def after_waking(_: object) -> None:
            if not executor.is_sleeping:  # vLLM can wake the weights and the cache separately.
                restore()

        before(executor, "sleep", ("level",), lambda _: settle())
        if hasattr(executor, "discard"):
            before(executor, "discard", ("tags",), lambda _: settle())
        after(executor, "wake_up", after_waking)
        self.patches.append("sleep")

    def before_shutdown(self, callback: Callable[[], None]) -> None:
        """Call back while the workers still run. vLLM ends them before it tells the connector."""
        before(self._core, "shutdown", (), callback)
        self.patches.append("shutdown")

    def after_encoder_resets(self, callback: Callable[[], None]) -> None:
        """Call back when vLLM has emptied its encoder cache, which outlasts a change of weights."""
        if hasattr(self._core, "reset_encoder_cache"):
            after(self._core, "reset_encoder_cache", lambda _: callback())

    def watch_pauses(self) -> None:
        """Set `is_pausing` while a pause or a sleep resets the caches.

        vLLM then resets a connector's cache too, in case the weights will change. UCM has to tell
        that from a reset that the user has asked for.
        """

        def patch(call: Callable[[], object]) -> object:
            self.is_pausing = True
            try:
                return call()
            finally:
                self.is_pausing = False

        if hasattr(self._core, "_reset_caches"):
            around(self._core, "_reset_caches", (), patch)

    def before_adapter_loads(self, callback: Callable[[Any], None]) -> None:
        """Call back before a LoRA adapter loads, as its files may change before its first use."""
        before(self._core, "add_lora", ("lora_request",), callback)
        self.patches.append("adapter loads")


def _family(connector: Any) -> list[Any]:
    """List a connector and all nested in it, in the same order on the scheduler and the workers."""
    members = []
    for value in vars(connector).values():
        members += value if isinstance(value, list) else [value]
    children = [member for member in members if isinstance(member, compat.Connector)]
    return [connector, *(each for child in children for each in _family(child))]


def _call_connector(_: object, index: int, method: str, args: tuple[object, ...]) -> Any:
    """Call a method of the connector at `index` of the family. This runs in a worker."""
    if not has_kv_transfer_group():
        return None
    members = _family(get_kv_transfer_group())
    call = getattr(members[index], method, None) if index < len(members) else None
    return call(*args) if call else None  # An earlier engine's connector may lack the method.
