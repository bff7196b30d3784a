"""Follows each request through vLLM's hooks, and passes each event on to whatever it concerns.

The `LoadManager` finds and loads hits. The `SavePlanner` decides what to save, and the
`SaveManager` saves it. Everything optional is an `Observer`.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ucm import runtime
from ucm.connector import compat
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import ConnectorMetadata, WorkerMetadata
from ucm.connector.scheduler.jobs import TransferJobs
from ucm.connector.scheduler.load.manager import LoadManager
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.observer import Observer, Observers
from ucm.connector.scheduler.params import read_params
from ucm.connector.scheduler.readiness import Readiness
from ucm.connector.scheduler.save.manager import SaveManager
from ucm.connector.scheduler.save.planner import Offer, SavePlanner
from ucm.connector.scheduler.save.timers import SaveTimers
from ucm.connector.scheduler.state import KVStatus, Looking, MatchResult, RequestState, Running
from ucm.connector.scheduler.stats import StatsReporter
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.scheduler.token_stats import TokenStats
from ucm.metrics import MissReason, UnsavedReason
from ucm.monitor import Monitor
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

SETTLE_SECONDS = 5.0  # Saves get this long to find room before a reset, a sleep or a shutdown.
QUIET_SECONDS = 0.1  # While requests only decode, the store and the metrics are checked this often.
CROWDED = 0.9  # With this fraction of vLLM's blocks in use, no save waits for room in the pool.


@dataclass(eq=False)
class Scheduler:
    """The scheduler side of one connector. `startup.py` builds it and its members."""

    manager: "KVCacheManager"
    states: dict[str, RequestState]  # The requests that vLLM has not finished, by their id.
    status_counts: Counter[KVStatus]
    layout: ChunkLayout
    keys: KeyManager
    link: StoreLink
    readiness: Readiness
    jobs: TransferJobs
    speeds: Speeds
    loads: LoadManager
    timers: SaveTimers
    planner: SavePlanner
    saves: SaveManager
    token_stats: TokenStats
    stats: StatsReporter
    observers: Observers
    monitor: Monitor
    decode_tokens: int  # The most tokens that a decoding request computes in one step.
    # True if, in this step, vLLM got its answer for a request and then found no blocks for it.
    _lacks_blocks: bool = False
    # Nothing is under way, so until this time a step in which all requests decode needs no work.
    # A request's arrival or end sets it to 0.
    _quiet_until: float = 0.0
    # The requests about which vLLM was told to ask again, in this step and in the one before.
    _deferred: set[RequestState] = field(default_factory=set)
    _deferred_before: set[RequestState] = field(default_factory=set)

    # A request's life.

    def arrive(self, request: "Request") -> RequestState:
        """Return the request's state, which is made when the request is first seen."""
        self._quiet_until = 0.0
        state = self.states.get(request.request_id)
        if state:
            return state
        if not self.states:
            self.keys.resume_after_idling()
        params = read_params(request.kv_transfer_params, self.monitor)
        extra_keys = self.keys.extra_keys.read(request)
        state = RequestState(request, params, extra_keys, self.status_counts)
        self.states[request.request_id] = state
        self.observers.notify(Observer.arrived, state)
        if self.may_load(state) and not self.readiness.declined:
            self.loads.arrive(state)
        return state

    def may_load(self, state: RequestState) -> bool:
        """Whether the request's own parameters, and every feature, allow a load."""
        return state.may_load and all(self.observers.ask(Observer.allows_load, False, state))

    def match(self, request: "Request", num_computed_tokens: int) -> MatchResult | None:
        """Find the request's hit beyond the `num_computed_tokens` that the device has already.

        None tells vLLM to ask again in its next step.
        """
        state = self.arrive(request)
        self.preempt(request.request_id)  # vLLM asks only about a request without blocks.
        looking = state.look_up()
        if state.load_failed:  # Its tokens were counted as missed when the load failed.
            return MatchResult()
        num_asked_tokens = request.num_tokens - 1 - num_computed_tokens
        looking.ask(num_computed_tokens, num_asked_tokens, runtime.now())
        state.waiting.start()
        self._deferred.add(state)
        answer = self._find_hit(state, looking)
        if answer:
            state.waiting.stop()
            self._deferred.remove(state)
            looking.reply(answer)
            self._lacks_blocks = True  # This holds until vLLM calls `allocated`.
        return answer

    def allocated(self, request: "Request", blocks: "KVCacheBlocks", tokens: int) -> None:
        """vLLM has allocated `blocks` for the request, and expects `tokens` to be loaded.

        vLLM may call this without a `match`. After an asynchronous load it calls this again, with
        no tokens.
        """
        state = self.arrive(request)
        if not request.num_computed_tokens:
            self.preempt(request.request_id)
        if state.status in (KVStatus.QUEUED, KVStatus.LOOKUP):
            self._admit(state, state.look_up(), blocks, tokens)
        self.loads.release(state)
        self.timers.set(state)
        self.keys.prefix_cache.used = True
        self._lacks_blocks = False

    def state_boundary(self, request: "Request") -> int:
        """Return the token where a step must end for the prompt's recurrent state to be saved.

        With 0, the request's steps may end anywhere.
        """
        state = self.states.get(request.request_id)
        if not (state and state.saves.enabled and self.link.ready and state.find_chain(self.keys)):
            return 0
        return self.planner.state_boundary(state)

    def loaded(self, request: "Request") -> dict[Tier, int]:
        """Return the tokens that are loaded for the request, by the tier that they come from."""
        return self.states[request.request_id].loaded

    def preempt(self, request_id: str) -> None:
        """Take note that vLLM has taken a running request's blocks back.

        vLLM reports a preemption only with its next step, and before 0.32 not at all. If it has
        admitted the request again by then, the request is not RUNNING, and nothing changes.
        """
        state = self.states.get(request_id)
        if state and state.status is KVStatus.RUNNING:
            self.planner.drop(state)
            state.look_up()
            self.observers.notify(Observer.preempted, state)

    def finish(self, request: "Request", failed: bool) -> dict[str, object] | None:
        """End a request, and return the `kv_transfer_params` of its reply.

        A request that has `failed` saves nothing more.
        """
        state = self.states.pop(request.request_id, None)
        if not state:
            return None
        self._quiet_until = 0.0
        self.timers.cancel(state)
        self.loads.release(state)
        self.loads.stop_streams(state)
        try:
            if not failed:
                self.planner.finish(state)
        finally:
            self.planner.drop(state)
            state.finish()
            self.observers.notify(Observer.finished, state, failed)
            self.saves.finish(state)
        params: dict[str, object] = {}
        for entries in self.observers.ask(Observer.reply_params, {}, state):
            params |= entries
        return params or None

    # A step.

    def schedule(self, output: "SchedulerOutput", offers: Mapping[str, Iterable[Offer]]) -> None:
        """Do UCM's work for the step that vLLM has just scheduled.

        `offers` names, by request id, the blocks in which vLLM keeps a recurrent state.
        """
        self.loads.synchronous.complete(output)
        if self._deferred or self._deferred_before:
            self._stop_waits()
        tokens = output.num_scheduled_tokens
        total = output.total_num_scheduled_tokens
        prefill = total - len(tokens) * self.decode_tokens
        due = self.timers.take()
        if total:
            self._check_weights()
            # Fast path: all requests decode, none has anything to save, and nothing is under way.
            if prefill <= 0 and not due and not offers and runtime.now() < self._quiet_until:
                return
        self.link.poll()
        ready = self.readiness.check()
        self._plan_saves(due, tokens, offers, ready)
        if total:
            # The step is timed by its last request. If any prefills, that one does, and so its
            # progress cannot be undone by rejected drafts.
            last = self.states.get(next(reversed(tokens)))
            if last:
                self.speeds.scheduled(tokens, prefill, last)
        self.loads.end_step(computes=bool(total or self.speeds.timed))
        saving = self._advance_saves()
        self._end_step(ready, computes=bool(total), saving=saving)

    def take_metadata(self) -> ConnectorMetadata:
        """Return the jobs that go to the workers with this step."""
        if not self.jobs.unsent:
            return ConnectorMetadata()
        metadata = self.jobs.take()
        metadata.idle = not self.status_counts[KVStatus.RUNNING]
        return metadata

    def take_events(self) -> "list[KVCacheEvent]":
        """Return the KV events that vLLM is to publish with this step."""
        events: list[KVCacheEvent] = []
        for more in self.observers.ask(Observer.take_events, []):
            events += more
        return events

    def hear(self, results: WorkerMetadata | None, invalid_blocks: Collection[int] = ()) -> None:
        """Take in a step's output. A failed synchronous load has left `invalid_blocks` unfilled."""
        if invalid_blocks and self.loads.loads_synchronously_into(invalid_blocks):
            # vLLM fails the requests that run on those blocks, and forgets what they have cached.
            # But it overlooks one that was aborted or preempted meanwhile.
            compat.evict_all_blocks(self.manager)
        if self.speeds.timed:
            self.speeds.step_ended()
        if results or not self._quiet_until:
            self.jobs.hear(results)
            self.planner.save_computed()
            self.saves.advance()

    def busy(self) -> bool:
        """Whether an engine without requests, or a paused one, must go on stepping."""
        return (
            self.saves.busy()
            or self.loads.holds_leases
            or bool(self.jobs.unsent)
            or self.jobs.busy()
            or any(self.observers.ask(Observer.busy, False))
            or self.features_owe_work()
            or self.stats.busy()
            or self.readiness.needs_step
        )

    def features_owe_work(self) -> bool:
        """Whether a feature has something to do before the process may end."""
        return any(self.observers.ask(Observer.owes_work, False))

    def frees_blocks(self) -> bool:
        """Give back the blocks that can be spared, and tell whether any has or will come free.

        vLLM asks this when it is out of blocks, and preempts a request unless the answer is yes.
        """
        block_pool = self.manager.block_pool
        free_before = block_pool.get_num_free_blocks()
        self.planner.shed()
        self.observers.notify(Observer.release_blocks)
        return block_pool.get_num_free_blocks() > free_before or self.saves.frees_blocks()

    # Events between steps.

    def before_worker_calls(self) -> None:
        """The workers are about to run code of the engine's user, which may change the weights."""
        self.keys.weights.mark_stale(called=True)
        if self.keys.weights.spreads_experts:
            # Any such call counts as a change, and wrong chunks must not wait for the next step.
            self._forget_keys()

    def settle(self) -> None:
        """End all transfers without further steps, and give vLLM all its blocks back."""
        self.keys.weights.mark_stale()
        self.loads.stop_streams()
        self.planner.drop_all()
        self.observers.notify(Observer.settling)
        self.observers.notify(Observer.release_blocks)
        self.saves.drain(SETTLE_SECONDS)

    def prefix_cache_emptied(self) -> None:
        """vLLM's prefix cache is empty, so it holds nothing from earlier weights or adapters."""
        self.keys.prefix_cache.emptied()
        if not self.states:
            self.keys.extra_keys.forget_adapter_names()
        self.observers.notify(Observer.prefix_cache_emptied)

    def encoder_cache_emptied(self) -> None:
        """vLLM's cache of encoded media is empty, so it holds nothing from earlier weights."""
        self.keys.encoder_cache.emptied()
        # A request that runs may go on to encode media of its own.
        running = [s.request for s in self.states.values() if s.status is KVStatus.RUNNING]
        self.keys.encoder_cache.used = any(map(compat.has_media, running))

    def close(self) -> None:
        """Shut down, after a private store has had time to write what it holds."""
        self.keys.extra_keys.close()
        self.observers.notify(Observer.close)
        self.link.flush()
        self.link.close()

    # Finding and loading.

    def _find_hit(self, state: RequestState, looking: Looking) -> MatchResult | None:
        self.link.refresh_topology()
        if not self.may_load(state):
            return MatchResult(miss=MissReason.NOT_WANTED)
        self.link.poll()
        self._check_weights()
        if self.readiness.check():
            return self.loads.match(state, looking)
        if self.readiness.declined:
            return MatchResult(miss=MissReason.UNKEYABLE)
        if self.readiness.is_worth_waiting():
            return None
        return MatchResult(miss=MissReason.UNAVAILABLE)

    def _stop_waits(self) -> None:
        """A request that vLLM has not asked about in this step waits for vLLM, and not for UCM."""
        for state in self._deferred_before - self._deferred:
            if state.status is KVStatus.LOOKUP:
                state.waiting.stop()
        self._deferred_before = self._deferred
        self._deferred = set()

    def _admit(
        self, state: RequestState, looking: Looking, blocks: "KVCacheBlocks", tokens: int
    ) -> None:
        search = self.loads.search_of(state)
        self.token_stats.choose_counting_connector(state, looking)
        if tokens:
            loaded = self.loads.start(state, looking, blocks.get_block_ids(), tokens)
            state.allocate(loaded, looking.answer.is_async)
        else:
            self.loads.skip(state, looking)
            state.allocate({}, is_async=False)
        admission = self.token_stats.admit(looking, tokens, search)
        self.observers.notify(Observer.admitted, state, admission)
        # A search asks only one host what is stored, and the engine's other hosts may lack that.
        if search and not self.link.spans_hosts:
            state.saves.skip_stored(search.stored)

    # Saving.

    def _plan_saves(
        self,
        due: Collection[RequestState],
        tokens: Mapping[str, int],
        offers: Mapping[str, Iterable[Offer]],
        ready: bool,
    ) -> None:
        """Visit the requests whose save timers are `due`, and those that have `offers`."""
        if offers:
            offered = [self.states[name] for name in offers if name in self.states]
            due = dict.fromkeys([*due, *offered])
        for state in due:
            name = state.request.request_id
            if tokens.get(name):
                self._plan_save(state, tokens[name], offers.get(name, ()), ready)
            else:  # The request is not in this step, so look again in the next.
                self.timers.set(state)

    def _plan_save(
        self, state: RequestState, tokens: int, offers: Iterable[Offer], ready: bool
    ) -> None:
        """Hold what is worth saving of the `tokens` that this step computes for a request."""
        request = state.request
        saves = state.saves
        start = request.num_computed_tokens
        end = start + tokens
        running = state.phase
        if not isinstance(running, Running):
            running = state.run(start + self.layout.replay if start else 0)
            if not self.keys.trusts_caches(running.reuses_device, compat.has_media(request)):
                saves.stop(UnsavedReason.UNKEYABLE)
        if (end >= saves.due or offers) and ready and saves.enabled and state.find_chain(self.keys):
            if self.keys.trusts_names(state.extra_keys.result(), running.reuses_device):
                self.planner.hold(state, running.began, start, end, offers)
            else:
                saves.stop(UnsavedReason.UNKEYABLE)
        if saves.enabled and not self.readiness.declined:
            self._set_timer(state, end)

    def _set_timer(self, state: RequestState, end: int) -> None:
        """Set the next visit of a request that will have `end` tokens once this step has run."""
        if end < state.request.num_tokens:  # A request that prefills is visited in every step.
            self.timers.set(state)
            return
        steps = max((state.saves.due - end - 1) // self.decode_tokens, 0)
        # vLLM frees a window's blocks and overwrites a state, so their saves cannot be put off.
        self.timers.set(state, steps, may_wait=not self.layout.windows_and_states)

    def _advance_saves(self) -> bool:
        """Move the queued saves on, and return whether there were any."""
        saving = self.saves.busy()
        if saving:
            self.saves.crowded = self._lacks_blocks or self.manager.block_pool.get_usage() > CROWDED
            self.saves.advance()
            self.saves.hurry()
        self._lacks_blocks = False
        return saving

    # Upkeep.

    def _end_step(self, ready: bool, computes: bool, saving: bool) -> None:
        """Run the features, reconnect and report. Then decide if the next steps can be skipped."""
        transferring = saving or self.jobs.busy() or self.loads.loading
        self.observers.notify(Observer.step, ready, idle=not (computes or transferring))
        transferring = transferring or self.jobs.busy()  # A feature may have added a job.
        if not (ready or self.readiness.declined or transferring):
            self.link.renew()
        lingers = any(self.observers.ask(Observer.lingers, False))
        # A request that only waits is no activity: vLLM's pause ends when no connector is busy.
        self.stats.step(ready, active=computes or transferring, features_linger=lingers)
        if (
            transferring
            or lingers
            or self.loads.has_waiting
            or self.planner.has_holds
            or any(self.observers.ask(Observer.busy, False))
        ):
            self._quiet_until = 0.0
        else:
            self._quiet_until = runtime.now() + QUIET_SECONDS

    def _check_weights(self) -> None:
        if self.keys.changed():
            self._forget_keys()

    def _forget_keys(self) -> None:
        """Drop all that was looked up or planned under the keys of the earlier weights."""
        self.observers.notify(Observer.release_blocks)
        self.saves.weights_changed()
        for state in self.states.values():
            self.loads.release(state)
            self.planner.drop(state)
            state.forget_keys()
