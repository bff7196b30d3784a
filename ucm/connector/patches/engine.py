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

RPC_SECONDS = 300.0  # What vLLM allows a step.
# vLLM calls these methods of its workers by the same way as a weight update. They change no weight.
READ_ONLY_CALLS = (
    "compute_weight_checksums",
    "flush_aux_output",
    "get_model_inspection",
    "has_incomplete_weight_update",
    "release_late_interaction_query_cache",
    "synchronize_device",
)


class Engine:
    """The engine core, and its scheduler, that are building `connector`."""

    def __init__(self, core: Any, scheduler: Any, connector: Any) -> None:
        self._core, self.scheduler, self._connector = core, scheduler, connector
        self.logs_stats: bool = getattr(core, "collect_stats", getattr(core, "log_stats", True))
        self.patches: list[str] = []  # For the start-up line.
        self.is_pausing = False
        self.is_in_users_process = compat.calling(InprocClient) is not None

    @classmethod
    def find(cls, connector: Any) -> "Engine | None":
        core = compat.calling(EngineCore)
        return cls(core, compat.calling(SchedulerInterface), connector) if core else None

    @property
    def recomputes_failed_loads(self) -> bool:
        """By the scheduler's own setting. A connector within a MultiConnector is given another."""
        transfer_config = compat.transfer_config(self.scheduler.vllm_config)
        policy = getattr(transfer_config, "kv_load_failure_policy", None)
        return not compat.IS_LEGACY and policy == "recompute"

    @property
    def place(self) -> int:
        """Of the connector, in the order in which a MultiConnector asks those within it."""
        return _family(self.scheduler.connector).index(self._connector)

    @property
    def has_other_connectors(self) -> bool:
        """As in a MultiConnector."""
        return len(_family(self.scheduler.connector)) > 1

    def wake(self, seconds: float = 0.0) -> None:
        """Have an idle engine ask again whether there is work, after so many seconds. Any thread
        may call this. An engine within its user's process has no loop that could be woken."""
        queue = getattr(self._core, "input_queue", None)
        if queue and (wakeup := getattr(EngineCoreRequestType, "WAKEUP", None)):
            timer = threading.Timer(seconds, queue.put_nowait, [(wakeup, None)])
            timer.daemon = True
            timer.start()

    def on_workers(self, function: Callable[..., T], *args: object) -> list[T]:
        """Call `function(worker, *args)` on every rank, after the steps that are under way."""
        return compat.call_workers(self._core.model_executor, function, RPC_SECONDS, args)

    def on_connectors(self, method: str, *args: object) -> list[Any]:
        """Call a method of this connector's other half, on every rank that has one."""
        results = self.on_workers(_call_connector, self.place, method, args)
        return [result for result in results if result is not None]

    def before_worker_calls(self, callback: Callable[[], None]) -> None:
        """Every version: weight updates, `reload_weights` and `apply_model` all go this way."""

        def unless_read_only(method: object) -> None:
            if method not in READ_ONLY_CALLS:
                callback()

        before(self._core, "collective_rpc", ("method",), unless_read_only)
        self.patches.append("weight updates")

    def keep_apart_from_other_engines(self) -> None:
        """For a worker that shares the process of the engine's user."""
        executor = self._core.model_executor
        if not (self.is_in_users_process and hasattr(executor, "driver_worker")):
            return
        if not has_kv_transfer_group():  # Another connector of this engine has seen to it.
            return
        instance = self._core.vllm_config.instance_id
        # The worker's connector may belong to an earlier engine, with a connector other than UCM.
        members = _family(get_kv_transfer_group())
        if any(getattr(member, "instance_id", None) == instance for member in members):
            in_process.keep_worker_connector_apart(executor)

    def around_sleep(self, settle: Callable[[], None], restore: Callable[[], None]) -> None:
        """Up to 0.32: sleep unmaps the KV cache, and at level 2 discards the weights."""
        executor = self._core.model_executor
        before(executor, "sleep", ("level",), lambda _: settle())
        if hasattr(executor, "discard"):
            before(executor, "discard", ("tags",), lambda _: settle())
        after(executor, "wake_up", lambda _: None if executor.is_sleeping else restore())
        self.patches.append("sleep")

    def before_shutdown(self, callback: Callable[[], None]) -> None:
        """Every version: the workers end before the scheduler's connector hears of it."""
        before(self._core, "shutdown", (), callback)
        self.patches.append("shutdown")

    def after_encoder_resets(self, callback: Callable[[], None]) -> None:
        """Where vLLM can empty its cache of encoded media, which outlasts a change of weights."""
        if hasattr(self._core, "reset_encoder_cache"):
            after(self._core, "reset_encoder_cache", lambda _: callback())

    def watch_pauses(self) -> None:
        """A pause and a sleep reset a connector's cache too, in case the weights will change."""

        def patch(call: Callable[[], object]) -> object:
            self.is_pausing = True
            try:
                return call()
            finally:
                self.is_pausing = False

        if hasattr(self._core, "_reset_caches"):
            around(self._core, "_reset_caches", (), patch)

    def before_adapter_loads(self, callback: Callable[[Any], None]) -> None:
        """Every version: an adapter's files may change between its load and its first request."""
        before(self._core, "add_lora", ("lora_request",), callback)
        self.patches.append("adapter loads")


def _family(connector: Any) -> list[Any]:
    """A connector and those within it, as in a MultiConnector: in the same order on both sides."""
    members = [m for v in vars(connector).values() for m in (v if isinstance(v, list) else [v])]
    children = [member for member in members if isinstance(member, compat.Connector)]
    return [connector, *(each for child in children for each in _family(child))]


def _call_connector(_: object, index: int, method: str, args: tuple[object, ...]) -> Any:
    if not has_kv_transfer_group():
        return None
    members = _family(get_kv_transfer_group())
    call = getattr(members[index], method, None) if index < len(members) else None
    return call(*args) if call else None  # None is for an earlier engine's connector.
