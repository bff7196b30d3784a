"""Follows each request through vLLM's hooks, and passes each event on to the part it concerns."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ucm import runtime
from ucm.connector import compat
from ucm.connector.features.audit.audit import Auditor
from ucm.connector.features.audit.registration import GenerationRegistration
from ucm.connector.features.demand import describe_demand
from ucm.connector.features.disagg import Handover
from ucm.connector.features.events.tracker import EventsTracker
from ucm.connector.features.explain.token_stats import TokenStats
from ucm.connector.features.hints import HintReader
from ucm.connector.features.trace import Recorder
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import ConnectorMetadata, WorkerMetadata
from ucm.connector.scheduler.jobs import TransferJobs
from ucm.connector.scheduler.load.manager import LoadManager
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.params import read_params
from ucm.connector.scheduler.readiness import Readiness
from ucm.connector.scheduler.save.manager import SaveManager
from ucm.connector.scheduler.save.planner import Offer, SavePlanner
from ucm.connector.scheduler.save.timers import SaveTimers
from ucm.connector.scheduler.state import Answer, Looking, RequestState, Running, Status
from ucm.connector.scheduler.stats import StatsReporter
from ucm.connector.scheduler.store_link import StoreLink
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

SETTLE_SECONDS = 5.0  # For saves to find room, before a reset, a sleep or a shutdown.
QUIET_SECONDS = 0.1  # Between two looks at the store and the metrics, while requests only decode.
CROWDED = 0.9  # With this share of vLLM's blocks in use, no save waits for room in the pool.


@dataclass(eq=False)
class Scheduler:
    """startup.py puts it together."""

    manager: "KVCacheManager"
    states: dict[str, RequestState]  # By request id, until vLLM has finished the request.
    status_counts: Counter[Status]
    layout: ChunkLayout
    keys: KeyManager
    hints: HintReader
    link: StoreLink
    readiness: Readiness
    jobs: TransferJobs
    speeds: Speeds
    loads: LoadManager
    timers: SaveTimers
    planner: SavePlanner
    saves: SaveManager
    handover: Handover
    events: EventsTracker | None
    token_stats: TokenStats
    introduction: GenerationRegistration
    auditor: Auditor | None
    recorder: Recorder | None
    stats: StatsReporter
    monitor: Monitor
    decode_tokens: int  # The most that a decoding request computes in a step.
    _unplaced: bool = False  # In this step, vLLM had its answer for a request, but no blocks.
    # Nothing is under way, so until this time a step in which all requests decode needs no work.
    # Any event of a request sets it to 0.
    _quiet_until: float = 0.0

    # A request's life.

    def arrive(self, request: "Request") -> RequestState:
        self._quiet_until = 0.0
        if not (state := self.states.get(request.request_id)):
            if not self.states:
                self.keys.resume_after_idling()
            params = read_params(request.kv_transfer_params, self.monitor)
            state = RequestState(
                request, params, self.keys.extra_keys.read(request), self.status_counts
            )
            self.states[request.request_id] = state
            state.hints = self.hints.read(request, params.pin_seconds)
            self.saves.pins.arrive(state)
            if self.may_load(state) and not self.readiness.declined:
                self.loads.arrive(state)
        return state

    def may_load(self, state: RequestState) -> bool:
        return state.may_load and not self.handover.is_pulled(state.request.kv_transfer_params)

    def match(self, request: "Request", num_computed_tokens: int) -> Answer | None:
        """None stands for "ask again"."""
        state = self.arrive(request)
        self.preempt(request.request_id)  # vLLM asks only about a request without blocks.
        looking = state.look_up()
        if state.load_failed:  # Its tokens have been counted as missed already.
            return Answer()
        asked = request.num_tokens - 1 - num_computed_tokens
        looking.ask(num_computed_tokens, asked, runtime.now())
        if answer := self._answer(state, looking):
            looking.reply(answer)
            self._unplaced = True
        return answer

    def allocated(self, request: "Request", blocks: "KVCacheBlocks", tokens: int) -> None:
        """This may come without a `match`, and comes again, with no tokens, after a load."""
        state = self.arrive(request)
        if not request.num_computed_tokens:
            self.preempt(request.request_id)
        if state.status in (Status.QUEUED, Status.LOOKUP):
            self._admit(state, state.look_up(), blocks, tokens)
        self.loads.release(state)
        self.timers.set(state)
        self.keys.prefix_cache.used, self._unplaced = True, False

    def state_boundary(self, request: "Request") -> int:
        """Where a step of the request must end for its prompt's state to be saved, or 0."""
        state = self.states.get(request.request_id)
        if not (state and state.saves.enabled and self.link.ready and state.find_chain(self.keys)):
            return 0
        return self.planner.state_boundary(state)

    def loaded(self, request: "Request") -> dict[Tier, int]:
        return self.states[request.request_id].loaded

    def preempt(self, request_id: str) -> None:
        """vLLM tells of a preemption only with its next step, and before 0.32 not at all. If it
        has admitted the request again by then, that stays as it is."""
        if (state := self.states.get(request_id)) and state.status is Status.RUNNING:
            self._drop_holds(state)
            state.look_up()

    def finish(self, request: "Request", failed: bool) -> dict[str, object] | None:
        """Returns the `kv_transfer_params` of its reply."""
        if not (state := self.states.pop(request.request_id, None)):
            return None
        self._quiet_until = 0.0
        self.timers.cancel(state)
        self.loads.release(state)
        self.loads.stop_streams(state)
        try:
            params = self.token_stats.finish(state)
            if not failed:
                self.planner.finish(state)
                self._tell_of_demand(state)
        finally:
            self._drop_holds(state)
            state.finish()
            self.saves.finish(state)
        if self.keys.root and state.saves.enabled:
            published = min(request.num_prompt_tokens, state.saves.boundary)
            params |= self.handover.promise(self.keys.root, published) or {}
        return params or None

    # A step.

    def schedule(self, output: "SchedulerOutput", offers: Mapping[str, Iterable[Offer]]) -> None:
        self.loads.synchronous.complete(output)
        tokens, total = output.num_scheduled_tokens, output.total_num_scheduled_tokens
        prefill, due = total - len(tokens) * self.decode_tokens, self.timers.take()
        if total:
            self._check_weights()
            if prefill <= 0 and not due and not offers and runtime.now() < self._quiet_until:
                return
        self.link.poll()
        ready = self.readiness.check()
        self.introduction.step(self.link.ready)
        self.saves.pins.send(self.link.ready)
        offered = filter(None, map(self.states.get, offers))
        for state in dict.fromkeys([*due, *offered]) if offers else due:
            name = state.request.request_id
            self._visit(state, tokens.get(name, 0), offers.get(name, ()), ready)
        # A request that prefills comes last, and has no drafts that could be rejected.
        if total and (witness := self.states.get(next(reversed(tokens)))):
            self.speeds.scheduled(tokens, prefill, witness)
        self.loads.end_step(computes=bool(total or self.speeds.timed))
        self.token_stats.explainer.step()
        if self.auditor:
            self.auditor.comparisons.advance()
        if saving := self.saves.busy():
            self.saves.crowded = self._unplaced or self.manager.block_pool.get_usage() > CROWDED
            self.saves.advance()
            self.saves.hurry()
        self._unplaced = False
        transfers = saving or self.jobs.busy() or self.loads.loading
        if not (ready or self.readiness.declined or transfers):
            self.link.renew()
        # Not for a request that only waits: vLLM's pause ends when no connector is busy.
        active = bool(total or transfers)
        if self.events and ready and (connection := self.link.ready):
            self.events.step(connection, idle=not active)
        owes_events = bool(self.events and self.events.busy())
        self.stats.step(ready, active, owes_events)
        waits = transfers or owes_events or self.loads.has_waiting or self.planner.has_holds
        waits = waits or self._awaits_answers()
        self._quiet_until = 0.0 if waits else runtime.now() + QUIET_SECONDS

    def take_metadata(self) -> ConnectorMetadata:
        if not self.jobs.unsent:
            return ConnectorMetadata()
        metadata = self.jobs.take()
        metadata.idle = not self.status_counts[Status.RUNNING]
        return metadata

    def hear(self, results: WorkerMetadata | None, invalid_blocks: Collection[int] = ()) -> None:
        """A step's output. A failed synchronous load has left `invalid_blocks` unfilled."""
        if invalid_blocks and self.loads.loads_synchronously_into(invalid_blocks):
            # vLLM fails the requests that run on those blocks, and forgets what they have cached.
            # But it overlooks one that was aborted or preempted meanwhile.
            compat.evict_all_blocks(self.manager)
        if self.speeds.timed:
            self.speeds.heard()
        if results or not self._quiet_until:
            self.jobs.hear(results)
            self.planner.save_computed()
            self.saves.advance()

    def busy(self) -> bool:
        """Whether an engine without requests, or a paused one, must go on stepping."""
        owed = self.saves.busy() or self.loads.holds_leases or bool(self.jobs.unsent)
        owed = owed or self._awaits_answers()
        return owed or self.jobs.busy() or self.stats.busy() or self.readiness.needs_step

    def frees_blocks(self) -> bool:
        """vLLM asks this when it is out of blocks, and preempts unless the answer is yes."""
        free = self.manager.block_pool.get_num_free_blocks
        before = free()
        self.planner.shed()
        if self.auditor:
            self.auditor.abandon()
        return free() > before or self.saves.frees_blocks()

    # Events between steps.

    def before_worker_calls(self) -> None:
        """The workers are about to run code that the engine's user chose."""
        self.keys.weights.mark_stale(called=True)
        if self.keys.weights.shares_experts:
            # Any such call counts as a change, and wrong chunks must not wait for the next step.
            self._forget_keys()

    def settle(self) -> None:
        """End the transfers without steps, and give vLLM all its blocks back."""
        self.keys.weights.mark_stale()
        self.loads.stop_streams()
        self.planner.drop_all()
        self.token_stats.explainer.hurry()
        if self.auditor:
            self.auditor.abandon()
        self.saves.drain(SETTLE_SECONDS)

    def prefix_cache_emptied(self) -> None:
        self.keys.prefix_cache.emptied()
        if not self.states:
            self.keys.extra_keys.forget_adapter_names()
        if self.events:
            self.events.forget()

    def encoder_cache_emptied(self) -> None:
        self.keys.encoder_cache.emptied()
        # A request that runs may go on to encode media of its own.
        running = [s.request for s in self.states.values() if s.status is Status.RUNNING]
        self.keys.encoder_cache.used = any(map(compat.has_media, running))

    def close(self) -> None:
        self.keys.extra_keys.close()
        self.token_stats.explainer.close()
        if self.recorder:
            self.recorder.close()
        self.link.flush()
        self.link.close()

    def _answer(self, state: RequestState, looking: Looking) -> Answer | None:
        self.link.look_for_cuts()
        if not self.may_load(state):
            return Answer(miss=MissReason.NOT_WANTED)
        self.link.poll()
        self._check_weights()
        if not (self.readiness.check() and self.keys.root):
            if self.readiness.declined:
                return Answer(miss=MissReason.UNKEYABLE)
            return None if self.readiness.is_worth_waiting() else looking.answer
        self.introduction.step(self.link.ready)
        params = None if state.awaited_prefiller else state.request.kv_transfer_params
        return self.loads.match(state, looking, self.handover.promised(self.keys.root, params))

    def _admit(
        self, state: RequestState, looking: Looking, blocks: "KVCacheBlocks", tokens: int
    ) -> None:
        lookup, loaded = self.loads.lookup_of(state), {}
        self.token_stats.choose_counter(state, looking)
        if tokens:
            loaded = self.loads.start(state, looking, blocks.get_block_ids(), tokens)
        else:
            self.loads.skip(state, looking)
        state.allocate(loaded, is_async=bool(tokens) and looking.answer.is_async)
        self.token_stats.admit(state, looking, tokens, lookup)
        if lookup and lookup.found:
            self.handover.possible = lookup.found.writable
        if lookup and self.auditor and looking.answer.miss is MissReason.AUDITED:
            self.auditor.begin(state, lookup)
        # What this host has, the decoder's may lack, or another host of this engine.
        elif lookup and not (self.handover.publishes or self.link.spans_hosts):
            state.saves.skip_stored(lookup.stored)

    def _drop_holds(self, state: RequestState) -> None:
        self.planner.drop(state)
        if self.auditor:
            self.auditor.end(state)

    def _tell_of_demand(self, state: RequestState) -> None:
        connection = None if self.handover.publishes else self.link.ready
        if connection and (demand := describe_demand(state, self.layout)):
            connection.ask(demand)
        if self.recorder:
            self.recorder.record(state)

    def _awaits_answers(self) -> bool:
        """Whether work is under way that no request waits for."""
        compares = bool(self.auditor and self.auditor.comparisons.busy())
        return compares or self.token_stats.explainer.busy() or self.introduction.waits

    def _visit(
        self, state: RequestState, tokens: int, offers: Iterable[Offer], ready: bool
    ) -> None:
        """This step computes so many `tokens` of a request whose timer is due."""
        if not tokens:
            return self.timers.set(state)
        request, saves, running = state.request, state.saves, state.phase
        start = request.num_computed_tokens
        if not isinstance(running, Running):
            running = state.run(start + self.layout.replay if start else 0)
            if not self.keys.trusts_caches(running.reuses_device, compat.has_media(request)):
                saves.stop()
        end = start + tokens
        if (end >= saves.due or offers) and ready and saves.enabled and state.find_chain(self.keys):
            if self.keys.trusts_names(state.extra_keys.result(), running.reuses_device):
                self.planner.hold(state, running.began, start, end, offers)
            else:
                saves.stop()
        if saves.enabled and not self.readiness.declined:
            self._set_timer(state, end)

    def _set_timer(self, state: RequestState, end: int) -> None:
        """For a request that has `end` tokens once this step has run."""
        if end < state.request.num_tokens:  # It still prefills.
            return self.timers.set(state)
        steps = max((state.saves.due - end - 1) // self.decode_tokens, 0)
        # vLLM frees a window's blocks and overwrites a state, so those cannot wait.
        self.timers.set(state, steps, may_wait=not self.layout.windows_and_states)

    def _check_weights(self) -> None:
        if self.keys.changed():
            self._forget_keys()

    def _forget_keys(self) -> None:
        if self.auditor:
            self.auditor.abandon()
        self.saves.weights_changed()
        for state in self.states.values():
            self.loads.release(state)
            self.planner.drop(state)
            state.forget_keys()
