"""Answers vLLM's question "how many tokens do you have?", and turns the answer into a load."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ucm import runtime
from ucm.connector import compat
from ucm.connector.features.audit.audit import Auditor
from ucm.connector.features.events.partial_match import PartialMatches
from ucm.connector.features.explain.token_stats import TokenStats
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import AsyncLoad, SyncLoad
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.connector.scheduler.load.choice import LoadChooser, Mode
from ucm.connector.scheduler.load.idle import IdleLeases
from ucm.connector.scheduler.load.lookup import Learned, Limits, Lookup, Question
from ucm.connector.scheduler.load.prefetch import Prefetcher
from ucm.connector.scheduler.load.request_load import Release, RequestLoad
from ucm.connector.scheduler.load.shared_prefix import SharedPrefixes
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.load.synchronous import BlockTable, SyncLoads
from ucm.connector.scheduler.state import Answer, Looking, Queued, RequestState, Status
from ucm.connector.scheduler.store_link import StoreLink
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.protocol import LEASE_SHARE, Tier

if TYPE_CHECKING:
    from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

# What one step spends at most: on lookups, which hash and wait for replies that need no storage,
# and on hashing the prompts that have just arrived.
LOOKUP_SECONDS = 0.010
ARRIVAL_SECONDS = 0.005
LEASE_SECONDS = 5.0  # A lease lasts this long after vLLM has last asked about its request.
IDLE_LEASE_SECONDS = 0.1  # Or this long, in an engine that does nothing, as a paused one.
MAX_LOOKUPS = 256  # Requests that have a lookup, or a load under way.
MAX_EXPIRIES = 4  # Of leases, in one wait of one request.


class LoadOptions(NamedTuple):
    timeout: float  # Seconds that a request may wait for storage.
    streams: bool  # A stream can fail after its promise, so vLLM must be set to recompute.
    names_blocks: bool  # vLLM is told which blocks a failed synchronous load has left unfilled.
    draft_windows: Sequence["SingleTypeKVCacheManager"]  # vLLM's managers of those groups.
    donors: PartialMatches | None
    auditor: Auditor | None


class LoadManager:
    def __init__(
        self,
        layout: ChunkLayout,
        keys: KeyManager,
        link: StoreLink,
        jobs: TransferJobs,
        speeds: Speeds,
        chooser: LoadChooser,
        token_stats: TokenStats,
        options: LoadOptions,
        monitor: Monitor,
    ) -> None:
        self._layout, self._link, self._jobs, self._monitor = layout, link, jobs, monitor
        self._keys, self._speeds, self._chooser, self._token_stats = (
            keys,
            speeds,
            chooser,
            token_stats,
        )
        self._timeout = options.timeout
        self._may_stream = options.streams
        self._draft_windows = options.draft_windows
        self._donors = options.donors
        self._auditor = options.auditor
        self.synchronous = SyncLoads(layout, options.names_blocks)
        self._shared_prefixes = SharedPrefixes(layout)
        self._prefetcher, self._idle = Prefetcher(self._prefetch), IdleLeases()
        self._lookups: dict[RequestState, Lookup] = {}  # Of requests in LOOKUP.
        self._loads: dict[RequestLoad, Looking] = {}  # With what vLLM had asked.
        self._streams: dict[RequestState, RequestLoad] = {}  # Loads that have parts left.
        self._lookup_seconds, self._arrival_seconds = LOOKUP_SECONDS, ARRIVAL_SECONDS  # Left.
        self._worked_at = 0.0  # When the engine last computed, loaded, or asked about a request.
        # Told of each asynchronous load that all ranks have ended, and whether it was good.
        self.on_load_end: Callable[[str, bool], None] = lambda request_id, good: None

    @property
    def loading(self) -> bool:
        return bool(self._loads)

    @property
    def has_waiting(self) -> bool:
        return bool(self._lookups or self._prefetcher.waiting)

    @property
    def holds_leases(self) -> bool:
        return bool(self._lookups or self._loads or self._prefetcher.lookups)

    def arrive(self, state: RequestState) -> None:
        """Hash its prompt now, so that its lookup has the step's time for the store."""
        self._prefetcher.waiting[state] = None
        if self._arrival_seconds > 0 and (chain := state.find_chain(self._keys)):
            until = runtime.now() + self._arrival_seconds
            chain.hash_until(state.request.num_tokens - self._layout.lookahead, until)
            self._arrival_seconds = until - runtime.now()

    def match(self, state: RequestState, looking: Looking, promised: int) -> Answer | None:
        """None stands for "ask again". A prefiller has `promised` the tokens up to there."""
        self._prefetcher.forget(state)
        self._worked_at, waited = looking.last_asked, looking.waited()
        lookup, computed = self._lookups.get(state), looking.num_computed_tokens
        # With fewer tokens on the device than before, the lease no longer covers the gap.
        if lookup and (
            lookup.connection is not self._link.ready
            or computed < lookup.question.num_computed_tokens
        ):
            self.release(state)
        if state not in self._lookups:
            if looking.expiries >= MAX_EXPIRIES:  # Each new lookup could cost it its turn again.
                self._monitor.note("expired_leases", "recomputes a request that waited too long")
                return Answer(miss=MissReason.UNAVAILABLE)
            is_full = len(self._lookups) + len(self._loads) >= MAX_LOOKUPS
            if is_full or not state.find_chain(self._keys):
                # A lookup has a deadline of its own. This one is for the wait before it begins.
                return Answer(miss=MissReason.UNAVAILABLE) if waited > self._timeout else None
            self._lookups[state] = self._look_up(state, looking.learned, computed, promised)
            state.await_prefiller()
        self._advance(lookup := self._lookups[state])
        if not lookup.done or (lookup.is_short and self._link.may_find_more(lookup.connection)):
            return None
        if not (confirmed := self._idle.confirm(lookup)):
            if confirmed is False:  # The engine was frozen, and the store has reused the room.
                self.release(state)
                looking.expire()
            return None
        request = state.request
        ends = [end for end in lookup.ends if end <= state.params.max_offload_tokens]
        shared = self._shared_prefixes.find(request.request_id, lookup.question.chain, ends)
        if shared > lookup.hit.end:
            compat.extend_shared_prefix(request, shared)
        return self._answer(state, lookup, computed)

    def lookup_of(self, state: RequestState) -> Lookup | None:
        return self._lookups.get(state)

    def start(
        self, state: RequestState, looking: Looking, table: BlockTable, tokens: int
    ) -> dict[Tier, int]:
        """vLLM has allocated blocks for `tokens` of the hit. Returns those tokens by tier."""
        start, is_async = looking.num_computed_tokens, looking.answer.is_async
        request_id = state.request.request_id
        # vLLM now counts on this load. So it is queued first as one that fails, whatever follows.
        promise = (
            AsyncLoad(None, request_id) if is_async else self.synchronous.promise(table, start)
        )
        job = self._jobs.add(promise, partial(self._end, state, None))
        for manager in self._draft_windows:
            _trim_draft_window(manager, request_id, self._lookups[state].question.num_tokens, start)
        assert self._lookups[state] not in self._idle
        load = RequestLoad(self._layout, self._lookups.pop(state), table, start, start + tokens)
        job.on_done = partial(self._end, state, load)
        self._loads[load] = looking
        moves = load.leased_moves()
        if load.streaming:
            job.work, job.on_done = AsyncLoad(moves), partial(_end_part, load, load.begin_stream())
            self._streams[state] = load
        elif is_async:
            job.work = AsyncLoad(moves, request_id)
        else:
            self.synchronous.add(job, moves, request_id, table, start + tokens)
        self._chooser.admitted(looking.num_asked_tokens, tokens, 0 if is_async else load.size)
        self._monitor.count(f"loads {(Mode.ASYNC if is_async else Mode.SYNC).value}")
        return load.tokens_by_tier

    def skip(self, state: RequestState, looking: Looking) -> None:
        """vLLM has allocated blocks, and loads nothing into them."""
        if lookup := self._lookups.get(state):
            found = max(lookup.hit.end - looking.num_computed_tokens, 0)
            self._chooser.admitted(looking.num_asked_tokens, found, 0)

    def release(self, state: RequestState) -> None:
        """End the request's lookups. A load keeps its leases until all ranks have reported."""
        self._prefetcher.forget(state)
        if lookup := self._lookups.pop(state, None):
            lookup.release()

    def stop_streams(self, only: RequestState | None = None) -> None:
        for state, load in self._streams.items():
            if only in (state, None):
                load.fail(MissReason.NOT_WANTED)

    def loads_synchronously_into(self, blocks: Collection[int]) -> bool:
        works = [job.work for job in self._jobs if isinstance(job.work, SyncLoad)]
        return any(block in blocks for work in works for block in work.blocks)

    def end_step(self, computes: bool) -> None:
        """Go on with the lookups that vLLM has not asked about, and with the streams."""
        if self.has_waiting:
            self._advance_waiting(computes)
            self._idle.declare([*self._lookups.values(), *self._prefetcher.lookups])
        for state, load in list(self._streams.items()) if self._streams else ():
            for moves, release in load.next_parts():
                self._jobs.add(AsyncLoad(moves), partial(_end_part, load, release))
            if not load.streaming:  # vLLM takes a load's end only from the workers.
                last = AsyncLoad(None if load.miss else [], state.request.request_id)
                self._jobs.add(last, partial(self._end, state, self._streams.pop(state)))
        self._lookup_seconds, self._arrival_seconds = LOOKUP_SECONDS, ARRIVAL_SECONDS
        self._chooser.end_step()
        self._idle.end_step()

    def _advance_waiting(self, computes: bool) -> None:
        now = runtime.now()
        if computes or self._loads:
            self._worked_at = now
        if now - self._worked_at > IDLE_LEASE_SECONDS:
            # The engine is about to stop stepping, and would then keep these leases for ever.
            for state in list(self._lookups):
                self.release(state)
            return self._prefetcher.interrupt()
        hash_until = now + self._lookup_seconds
        for state, lookup in list(self._lookups.items()):
            lookup.advance(hash_until)
            if not lookup.done or not isinstance(looking := state.phase, Looking):
                continue
            if now - looking.last_asked > LEASE_SECONDS:
                self.release(state)
                looking.expire()
        if self._prefetcher.waiting and (connection := self._link.ready):
            self._prefetcher.step(connection.pool_size, hash_until)

    def _answer(self, state: RequestState, lookup: Lookup, computed: int) -> Answer:
        hit = lookup.hit
        if (tokens := min(hit.end, state.request.num_tokens - 1) - computed) <= 0:
            return Answer(miss=lookup.miss)
        if self._auditor and self._auditor.withholds(state, lookup):
            return Answer(miss=MissReason.AUDITED)
        may_sync = self._link.registered and not hit.rest
        must_load = bool(lookup.question.promised)  # A decoder is not there to prefill.
        mode = self._chooser.choose(state, tokens, hit.size, may_sync, must_load)
        if mode is Mode.RECOMPUTE:
            return Answer(miss=MissReason.SLOW)
        return Answer(tokens, lookup.miss, is_async=mode is Mode.ASYNC)

    def _end(self, state: RequestState, load: RequestLoad | None, job: TransferJob) -> None:
        if load:
            load.end()
            if job.good:
                self._speeds.loaded(load.size, job.seconds)
                self._monitor.moved("memory", "read", load.size, runtime.now() - load.began)
            miss = None if job.good else load.miss or MissReason.UNREADABLE
            self._token_stats.load_ended(state, self._loads.pop(load), load.tokens_by_tier, miss)
        if isinstance(job.work, AsyncLoad):
            if state.status is Status.LOADING:  # Unless it was aborted.
                state.end_load(job.good)
            self.on_load_end(state.request.request_id, job.good)
        elif not job.good:
            self._chooser.pause_sync_loads()

    def _prefetch(self, state: RequestState, room: int) -> Lookup | None:
        if not isinstance(state.phase, Queued) or not state.find_chain(self._keys):
            return None
        return self._look_up(state, state.phase.learned, 0, 0, prefetch_room=room)

    def _look_up(
        self,
        state: RequestState,
        learned: Learned,
        computed: int,
        promised: int,
        prefetch_room: int = 0,
    ) -> Lookup:
        """A prefetch never streams, and counts no fault."""
        connection, chain = self._link.ready, state.chain
        assert connection and chain
        sizes = (state.request.num_tokens, computed, state.params.max_load_tokens, promised)
        roots, donors = self._keys.other_roots, None if prefetch_room else self._donors
        if self._auditor:
            roots = roots + self._auditor.earlier_roots(state, promised)
        extra_keys, barred = state.extra_keys.result(), state.hints.barred
        question = Question(chain, extra_keys, *sizes, learned, roots, donors, barred)
        room = prefetch_room or int(connection.pool_size * LEASE_SHARE)
        streams = self._may_stream and not prefetch_room
        limits = Limits(room, streams, self._timeout, self._speeds.prefill_rate)
        monitor = None if prefetch_room else self._monitor
        return Lookup(connection, self._layout, question, limits, monitor)

    def _advance(self, lookup: Lookup) -> None:
        """Memory hits and misses are worth a short wait, because "ask again" costs a step."""
        until = runtime.now() + self._lookup_seconds
        expecting = lookup.advance(until)
        # A poll waits whole milliseconds.
        while expecting and not lookup.takes_long and (left := until - runtime.now()) > 0.0005:
            self._link.poll(left)
            lookup.advance(until)
            expecting = not lookup.done
        self._lookup_seconds = until - runtime.now()


def _trim_draft_window(
    manager: "SingleTypeKVCacheManager", request_id: str, num_tokens: int, start: int
) -> None:
    """vLLM has allocated a drafter's whole window, but a load from `start` on fills only what a
    request of so many tokens reads. The other blocks must leave the request's table, and also the
    prefix cache, which takes the blocks of a synchronous load before they are filled."""
    first = start // manager.block_size
    allocated = manager.req_to_blocks[request_id][first:]
    manager.remove_skipped_blocks(request_id, num_tokens)
    kept = manager.req_to_blocks[request_id][first:]
    removed = {old.block_id for old, new in zip(allocated, kept, strict=True) if old is not new}
    manager.block_pool.evict_blocks(removed)


def _end_part(load: RequestLoad, release: Release, job: TransferJob) -> None:
    if not job.good:
        load.fail()
    release()
