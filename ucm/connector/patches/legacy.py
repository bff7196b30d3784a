"""The connector for a vLLM before 0.32. It supplies what those versions do not do for a connector.

The model runners of those versions lose finished transfers:

- vLLM 0.9.1 and vllm-ascend 0.9.1 pass on only one rank's, and none from an earlier pipeline stage.
- vLLM 0.9.1 drops a pipeline's empty steps.
- No runner before 0.18, and no plugin's runner, carries a connector's own reports.

With such a runner, the scheduler side calls all ranks itself, between steps. It then needs nothing
from the runner but that it registers its caches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1 import outputs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import RequestStatus

from ucm import runtime
from ucm.connector import compat, metrics
from ucm.connector.connector import guarded
from ucm.connector.metadata import ConnectorMetadata, WorkerMetadata
from ucm.connector.patches.engine import Engine
from ucm.connector.patches.load_reports import SchedulerReportsLoads
from ucm.connector.patches.wrapping import around, before, expect

IDLE_SECONDS = 0.0005  # Old engines spin on empty steps, so UCM sleeps this long between two.
HURRY_SECONDS = 0.05  # When vLLM needs the blocks of saves, they get this long to find room.

# This lists the requests of one step, each with the number of its scheduled tokens.
ScheduledTokens = list[tuple[Any, int]]


@dataclass
class PendingLoad:
    """An asynchronous load whose end vLLM has not been told of yet."""

    request: Any
    status: Any  # The request had this status before vLLM made it wait for the load.
    end: int  # The request has this many computed tokens once the load has ended.
    blocks: list[Any]  # UCM holds a reference on each of these until then.


class LegacyConnector(SchedulerReportsLoads):
    """The connector that `ucm.connector.UCMConnector` stands for on a vLLM before 0.32."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._runner_reports = compat.runner_carries_reports()
        if not self._startup:  # This is a worker, or UCM caches nothing for this engine.
            return
        self._vllm_scheduler: Any = self._engine.scheduler
        self._manager: Any = None  # `_start_late` sets this to vLLM's KVCacheManager.
        self._can_ask_again = compat.can_ask_again(self._vllm_scheduler)
        # The request that vLLM has asked about last has this many tokens in the prefix cache.
        self._local_tokens = 0
        # This is that request, if it has to wait and this vLLM cannot be told to ask again.
        self._deferred = None
        self._loads: dict[str, PendingLoad] = {}  # The keys are request ids.
        # vLLM has yet to hear of these loads. Each has a request id, and whether it succeeded.
        self._ended: list[tuple[str, bool]] = []
        self._loaded_and_waiting: dict[str, Any] = {}  # These requests have not run since a load.
        self._steps_in_flight: list[ScheduledTokens] = []  # The oldest step comes first.
        self._was_empty = False  # True if the last step computed nothing.
        self.patch_scheduler(self._engine, self._vllm_scheduler)

    def patch_scheduler(self, engine: Engine, scheduler: Any) -> None:
        """Wrap the methods of vLLM's scheduler for which these versions have no hook."""
        expect(KVCacheManager, "allocate_slots", ("request",))
        around(scheduler, "has_requests", (), lambda call: call() or self._has_work())
        before(scheduler, "schedule", (), self._before_schedule)
        engine.patches += ["idle steps", "finished loads", "block shortage"]
        if not compat.runner_carries_reports():
            engine.patches.append("reports from all ranks")
        if not compat.COUNTS_IN_FLIGHT:
            before(scheduler, "update_from_output", ("scheduler_output",), self._step_returned)
            engine.patches.append("tokens in flight")

    # vLLM's hooks, where they differ.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if not self._active:
            return 0, False
        self._local_tokens = num_computed_tokens
        self._deferred = None
        # Two kinds of request must wait. A preempted one can still be ended by its step in flight,
        # and 0.22 raises if it has been skipped meanwhile. And a client may reuse the id of a
        # request that was aborted while it loaded.
        in_flight = vars(request).setdefault("num_in_flight_tokens", 0)
        if not in_flight and request.request_id not in self._loads:
            tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
            if tokens is not None:
                return tokens, is_async
        if not in_flight and self._can_ask_again:
            return None, False
        # `_allocate` will give this request no blocks, so it stays at the head of the queue.
        self._deferred = request
        return 0, False

    @guarded()
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._loaded_and_waiting.pop(request.request_id, None)
        if num_external_tokens:
            # Before 0.18, an abort would free these blocks while the load still writes to them.
            held = [block for group in blocks.blocks for block in group if not block.is_null]
            compat.hold_blocks(self._manager.block_pool, held)
            end = self._local_tokens + num_external_tokens
            self._loads[request.request_id] = PendingLoad(request, request.status, end, held)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    @guarded(ConnectorMetadata)
    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        metadata = super().build_connector_meta(scheduler_output)
        self._was_empty = not scheduler_output.total_num_scheduled_tokens
        if not compat.COUNTS_IN_FLIGHT:
            self._step_launched(scheduler_output)
        if self._runner_reports or not metadata:
            return metadata
        self._scheduler.jobs.exchange(metadata)
        return ConnectorMetadata()

    @guarded()
    def update_connector_output(self, connector_output: Any) -> None:
        if self._runner_reports:
            self._scheduler.hear(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        # Most of these versions do not tell of a request until they ask about it. One that is
        # aborted in the queue must still be seen, for its line in the request log.
        self.on_new_request(request)
        if self._active:
            self._loaded_and_waiting.pop(request.request_id, None)
            vars(request).setdefault("num_in_flight_tokens", 0)
        delay, promise = super().request_finished(request, block_ids)
        if not promise or self._vllm_scheduler.connector is not self:
            # These versions' MultiConnector may raise if two connectors add to the reply.
            return delay, None
        return delay, promise

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Do nothing. Only some of these versions call this, and `_start_late` serves them all."""

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        # Without the runner's help, `run_jobs` returns the results.
        return super().build_connector_worker_meta() if self._runner_reports else None

    def get_kv_connector_stats(self) -> metrics.UCMStats | None:
        stats = super().get_kv_connector_stats()
        # 0.11.1 asks the scheduler side only in a step in which a worker has answered.
        answers = self._active and self.role == compat.Role.WORKER and compat.EXPORTS_METRICS
        return stats or (metrics.UCMStats({}) if answers else None)

    def _start_late(self) -> bool:
        """Start the scheduler side in the first hook or patch after vLLM's own start-up."""
        if self._startup and not self._manager:
            manager = self._vllm_scheduler.kv_cache_manager
            self._manager = manager
            self._start_scheduler(manager)
            if self._active:
                self._scheduler.loads.on_load_end = lambda *ended: self._ended.append(ended)
                around(manager, "allocate_slots", ("request",), self._allocate)
        return self._active

    @guarded()
    def _schedule(self, output: Any) -> None:
        # These versions do not list preemptions. One shows when vLLM asks about the request again.
        self._scheduler.schedule(output, {})

    # The patches.

    def _before_shutdown(self) -> None:
        super()._before_shutdown()
        if not hasattr(compat.Connector, "shutdown"):
            self.shutdown()

    def _has_work(self) -> bool:
        return bool(self._loads) or self.has_pending_push_work()

    @guarded()
    def _before_schedule(self) -> None:
        if not self._runner_reports:
            if self._was_empty:
                runtime.sleep(IDLE_SECONDS)
            if any(self._scheduler.jobs):
                self._scheduler.jobs.exchange(ConnectorMetadata())
        self._deliver_loads()

    def _step_launched(self, scheduler_output: Any) -> None:
        """Count the step's tokens as in flight, as later versions of vLLM do themselves."""
        # The step keeps the request objects and not their ids, because a client may reuse an id.
        requests = self._vllm_scheduler.requests
        step = [(requests[name], n) for name, n in scheduler_output.num_scheduled_tokens.items()]
        for request, tokens in step:
            request.num_in_flight_tokens += tokens
        if step:
            self._steps_in_flight.append(step)

    @guarded()
    def _step_returned(self, scheduler_output: Any) -> None:
        if scheduler_output.num_scheduled_tokens:
            for request, tokens in self._steps_in_flight.pop(0):
                request.num_in_flight_tokens -= tokens

    def _allocate(self, call: Callable[[], Any], request: Any) -> Any:
        """Wrap `allocate_slots`: hold a deferred request back, and retry after freeing blocks."""
        if request is self._deferred:
            return None
        blocks = call()
        if blocks is None and self._free_blocks_for(request):
            return call()
        return blocks

    @guarded(bool)
    def _free_blocks_for(self, request: Any) -> bool:
        """Give back blocks that UCM holds, and return whether any have come free.

        Otherwise vLLM would preempt a request for blocks that a save is about to give back. And it
        cannot preempt a request that is loaded but waits, so a few could hold all blocks for ever.
        """
        count_free = self._manager.block_pool.get_num_free_blocks
        free_before = count_free()
        alone = all(other is request for other in self._vllm_scheduler.running)
        running = request.status == RequestStatus.RUNNING
        if running and (self._scheduler.frees_blocks() or (alone and self._loads)):
            self._scheduler.saves.crowded = True
            self._scheduler.saves.drain(HURRY_SECONDS)
            self._deliver_loads()
        if alone:
            self._scheduler.planner.shed()
        if alone and count_free() == free_before:
            for name, other in list(self._loaded_and_waiting.items()):
                if other is not request:
                    del self._loaded_and_waiting[name]
                    self._unload(other)
        return bool(count_free() > free_before)

    def _deliver_loads(self) -> None:
        """Tell vLLM of every load that has ended."""
        while self._ended:
            name, good = self._ended.pop(0)
            self._deliver(self._loads.pop(name), good)
        self._scheduler.hear(None)

    def _deliver(self, load: PendingLoad, good: bool) -> None:
        request = load.request
        name = request.request_id
        self._manager.block_pool.free_blocks(load.blocks[::-1])
        if self._vllm_scheduler.requests.get(name) is not request:
            return  # The request was aborted, and vLLM has freed it.
        # Later versions record how far a load goes, and keep an aborted request until they are told
        # that its load has ended.
        vllm_knows = request.num_computed_tokens or request.is_finished()
        if not vllm_knows:
            # Earlier versions would take all allocated blocks as loaded, and a preempted request as
            # new. So UCM ends the request's wait itself.
            request.status = load.status
            request.num_computed_tokens = load.end
            if good and self._manager.enable_caching:
                self._manager.cache_blocks(request, load.end)
        if not request.is_finished():
            if good:
                self._loaded_and_waiting[name] = request
            else:
                self._unload(request)
        if vllm_knows:
            finished = outputs.KVConnectorOutput(finished_recving={name})
            self._vllm_scheduler._update_from_kv_xfer_finished(finished)

    def _unload(self, request: Any) -> None:
        """Free a waiting request's blocks. vLLM will look it up again."""
        self._manager.free(request)
        request.num_computed_tokens = 0


# vLLM's MultiConnector looks a connector up in the registry by the name of its class.
LegacyConnector.__name__ = "UCMConnector"
