"""The connector for a vLLM before 0.32. It supplies what those versions do not do for a connector.

Their model runners lose finished transfers: 0.9.1 and vllm-ascend 0.9.1 pass on only one rank's,
and none from an earlier pipeline stage; 0.9.1 drops a pipeline's empty steps; and none before 0.18,
nor a plugin's, carries a connector's own reports. So there UCM calls all ranks itself, between
steps, and needs no more of a runner than that it registers its caches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1 import outputs
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import RequestStatus

from ucm import runtime
from ucm.connector import compat, connector, metrics
from ucm.connector.connector import guarded
from ucm.connector.metadata import ConnectorMetadata, WorkerMetadata
from ucm.connector.patches.engine import Engine
from ucm.connector.patches.wrapping import around, before, expect

IDLE_SECONDS = 0.0005  # Between empty steps, on which old engines spin.
HURRY_SECONDS = 0.05  # For saves to find room in the pool, when vLLM needs their blocks.


@dataclass
class Loading:
    request: Any
    status: Any  # The request's, before vLLM made it wait for the load.
    end: int  # The tokens that it has once the load has ended.
    blocks: list[Any]


class UCMConnector(connector.UCMConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._by_runner = compat.runner_carries_reports()
        if not self._startup:
            return
        host = self._engine.scheduler
        self._host: Any = host
        self._manager: Any = None
        self._ended: list[tuple[str, bool]] = []  # Loads, by request id, that vLLM must hear of.
        self._can_ask_again = compat.can_ask_again(host)
        self._asked: tuple[Any, int] = (None, 0)  # The last request, and its tokens on the device.
        self._deferred = None  # The last request, if its answer was "ask again".
        self._loads: dict[str, Loading] = {}
        self._parked: dict[str, Any] = {}  # Requests that are loaded, and have not run yet.
        self._flights: list[list[tuple[Any, int]]] = []  # Each step's requests and tokens.
        self._was_empty = False
        self.patch_scheduler(self._engine, host)

    def patch_scheduler(self, engine: Engine, host: Any) -> None:
        expect(KVCacheManager, "allocate_slots", ("request",))
        around(host, "has_requests", (), lambda call: call() or self._has_work())
        before(host, "schedule", (), self._before_schedule)
        engine.patches += ["idle steps", "finished loads", "block shortage"]
        if not compat.runner_carries_reports():
            engine.patches.append("reports from all ranks")
        if not compat.COUNTS_IN_FLIGHT:
            before(host, "update_from_output", ("scheduler_output",), self._landed)
            engine.patches.append("tokens in flight")

    # vLLM's hooks, where they differ.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if not self._active:
            return 0, False
        self._asked, self._deferred = (request, num_computed_tokens), None
        # A preempted request can still end by its step in flight, and 0.22 raises if it has been
        # skipped meanwhile. And a client may reuse the id of a request aborted while it loaded.
        landed = not vars(request).setdefault("num_in_flight_tokens", 0)
        if landed and request.request_id not in self._loads:
            tokens, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
            if tokens is not None:
                return tokens, is_async
        if landed and self._can_ask_again:
            return None, False
        self._deferred = request  # It will find no blocks, and so stay at the head of the queue.
        return 0, False

    @guarded()
    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._parked.pop(request.request_id, None)
        if num_external_tokens:
            # Before 0.18, an abort frees these at once, with the load still writing to them.
            held = [block for group in blocks.blocks for block in group if not block.is_null]
            compat.hold_blocks(self._manager.block_pool, held)
            end = self._asked[1] + num_external_tokens
            self._loads[request.request_id] = Loading(request, request.status, end, held)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    @guarded(ConnectorMetadata)
    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        plan = super().build_connector_meta(scheduler_output)
        self._was_empty = not scheduler_output.total_num_scheduled_tokens
        if not compat.COUNTS_IN_FLIGHT:
            # By object, because a client may reuse an id.
            steps = scheduler_output.num_scheduled_tokens.items()
            flights = [(self._host.requests[name], tokens) for name, tokens in steps]
            self._fly(flights, 1)
            self._flights += [flights] if flights else []
        if self._by_runner or not plan:
            return plan
        self._scheduler.jobs.exchange(plan)
        return ConnectorMetadata()

    @guarded()
    def update_connector_output(self, connector_output: Any) -> None:
        if self._by_runner:
            self._scheduler.hear(connector_output.kv_connector_worker_meta)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        if self._active:
            self._parked.pop(request.request_id, None)
            vars(request).setdefault("num_in_flight_tokens", 0)
        delay, promise = super().request_finished(request, block_ids)
        # Their MultiConnector may raise if two connectors have something for the reply.
        return delay, promise if promise and self._host.connector is self else None

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        """Some of these versions may call it. `_start_late` serves them all."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return compat.TransferResults()  # The scheduler side tells vLLM of loads.

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        self._forget_ended_loads()
        return super().build_connector_worker_meta() if self._by_runner else None

    def run_jobs(self, metadata: ConnectorMetadata, drain: bool) -> Any:
        self._forget_ended_loads()
        return super().run_jobs(metadata, drain)

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        stats = super().get_kv_connector_stats()
        # 0.11.1 asks the scheduler side only in a step in which a worker has answered.
        answers = self._active and self.role == compat.Role.WORKER and compat.EXPORTS_METRICS
        return stats or (metrics.Stats({}) if answers else None)

    def _start_late(self) -> bool:
        """The scheduler side starts in the first hook or patch after vLLM's own start-up."""
        if self._startup and not self._manager:
            self._manager = manager = self._host.kv_cache_manager
            self._start_scheduler(manager)
            if self._active:
                self._scheduler.loads.on_load_end = lambda *ended: self._ended.append(ended)
                around(manager, "allocate_slots", ("request",), self._allocate)
        return self._active

    @guarded()
    def _schedule(self, output: Any) -> None:
        self._scheduler.schedule(output, {})  # A preemption shows when vLLM asks again.

    @guarded()
    def _forget_ended_loads(self) -> None:
        self._worker.take_ended_loads()

    # The patches.

    def _before_shutdown(self) -> None:
        super()._before_shutdown()
        if not hasattr(compat.Connector, "shutdown"):
            self.shutdown()

    def _has_work(self) -> bool:
        return bool(self._loads) or self.has_pending_push_work()

    @guarded()
    def _before_schedule(self) -> None:
        if not self._by_runner:
            if self._was_empty:
                runtime.sleep(IDLE_SECONDS)
            if any(self._scheduler.jobs):
                self._scheduler.jobs.exchange(ConnectorMetadata())
        self._deliver_loads()

    @guarded()
    def _landed(self, scheduler_output: Any) -> None:
        if scheduler_output.num_scheduled_tokens:
            self._fly(self._flights.pop(0), -1)

    def _fly(self, flights: list[tuple[Any, int]], sign: int) -> None:
        for request, tokens in flights:
            request.num_in_flight_tokens += sign * tokens

    def _allocate(self, call: Callable[[], Any], request: Any) -> Any:
        if request is self._deferred:
            return None
        blocks = call()
        return call() if blocks is None and self._free_blocks_for(request) else blocks

    @guarded(bool)
    def _free_blocks_for(self, request: Any) -> bool:
        """vLLM would preempt for blocks that a save is about to give back. And it cannot preempt a
        request that is loaded but waits, so a few of those could hold all blocks for ever."""
        free = self._manager.block_pool.get_num_free_blocks
        at_first, alone = free(), all(other is request for other in self._host.running)
        running = request.status == RequestStatus.RUNNING
        if running and (self._scheduler.frees_blocks() or (alone and self._loads)):
            self._scheduler.saves.crowded = True
            self._scheduler.saves.drain(HURRY_SECONDS)
            self._deliver_loads()
        if alone:
            self._scheduler.planner.shed()
        if alone and free() == at_first:
            for other in [other for other in self._parked.values() if other is not request]:
                self._unload(self._parked.pop(other.request_id))
        return bool(free() > at_first)

    def _deliver_loads(self) -> None:
        while self._ended:
            name, good = self._ended.pop(0)
            self._deliver(self._loads.pop(name), good)
        self._scheduler.hear(None)

    def _deliver(self, load: Loading, good: bool) -> None:
        request, name = load.request, load.request.request_id
        self._manager.block_pool.free_blocks(load.blocks[::-1])
        if self._host.requests.get(name) is not request:  # Aborted and freed.
            return
        # Later versions note a load's end, and keep an aborted request until the load is reported.
        vllm_knows = request.num_computed_tokens or request.is_finished()
        if not vllm_knows:
            # These would take all allocated blocks as loaded, and a preempted request as new.
            request.status, request.num_computed_tokens = load.status, load.end
            if good and self._manager.enable_caching:
                self._manager.cache_blocks(request, load.end)
        if not request.is_finished():
            if good:
                self._parked[name] = request
            else:
                self._unload(request)
        if vllm_knows:
            finished = outputs.KVConnectorOutput(finished_recving={name})
            self._host._update_from_kv_xfer_finished(finished)

    def _unload(self, request: Any) -> None:
        """vLLM will ask about it again."""
        self._manager.free(request)
        request.num_computed_tokens = 0
