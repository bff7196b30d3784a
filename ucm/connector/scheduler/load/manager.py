"""Answers vLLM's question "how many tokens do you have?", and turns the answer into a load."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from ucm import runtime
from ucm.connector import compat
from ucm.connector.keys.manager import KeyManager
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import AsyncLoad, SyncLoad
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.connector.scheduler.load.choice import LoadChooser, Mode
from ucm.connector.scheduler.load.finder import LookupMemo
from ucm.connector.scheduler.load.idle import IdleLeases
from ucm.connector.scheduler.load.lookup import LookupLimits, Query
from ucm.connector.scheduler.load.prefetch import Prefetcher
from ucm.connector.scheduler.load.request_load import Release, RequestLoad
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.load.shared_prefix import SharedPrefixes
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.load.synchronous import BlockTable, SyncLoads
from ucm.connector.scheduler.observer import Observer, Observers
from ucm.connector.scheduler.state import KVStatus, Looking, MatchResult, Queued, RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.scheduler.token_stats import TokenStats
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.protocol import LEASE_FRACTION, Tier

if TYPE_CHECKING:
    from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

LOOKUP_SECONDS = 0.010  # In one step, searches may hash and wait for quick replies this long.
ARRIVAL_SECONDS = 0.005  # In one step, the prompts that have just arrived may be hashed this long.
LEASE_SECONDS = 5.0  # A lease lasts this long after vLLM has last asked about its request.
IDLE_LEASE_SECONDS = 0.1  # A lease lasts only this long in an engine that is paused or idle.
MAX_LOOKUPS = 256  # At most this many requests have a search or a load under way.
MAX_EXPIRIES = 4  # A waiting request whose leases have ended this often is recomputed.


class LoadOptions(NamedTuple):
    """What is fixed about an engine's loads."""

    timeout: float  # The seconds that a request may wait for storage.
    # Whether a hit may be loaded in batches. A batch can fail after vLLM has been told of the hit,
    # so vLLM must be set to recompute failed loads.
    streams: bool
    reports_invalid_blocks: (
        bool  # vLLM is told which blocks a failed synchronous load has left unfilled.
    )
    draft_windows: Sequence["SingleTypeKVCacheManager"]  # vLLM's managers of drafters' windows.


class LoadManager:
    """Holds each request's leases, from its search until every rank has ended its load."""

    def __init__(
        self,
        layout: ChunkLayout,
        keys: KeyManager,
        link: StoreLink,
        jobs: TransferJobs,
        speeds: Speeds,
        chooser: LoadChooser,
        token_stats: TokenStats,
        observers: Observers,
        options: LoadOptions,
        monitor: Monitor,
    ) -> None:
        self.synchronous = SyncLoads(layout, options.reports_invalid_blocks)
        # This is called with the request's id and the outcome of each asynchronous load.
        self.on_load_end: Callable[[str, bool], None] = lambda request_id, good: None
        self._layout = layout
        self._keys = keys
        self._link = link
        self._jobs = jobs
        self._speeds = speeds
        self._chooser = chooser
        self._token_stats = token_stats
        self._observers = observers
        self._monitor = monitor
        self._timeout = options.timeout
        self._may_stream = options.streams
        self._draft_windows = options.draft_windows
        self._shared_prefixes = SharedPrefixes(layout)
        self._prefetcher = Prefetcher(layout, self._begin_prefetch)
        self._idle = IdleLeases()
        self._searches: dict[RequestState, Search] = {}  # These requests are in LOOKUP.
        self._loads: dict[RequestLoad, Looking] = {}  # Each load, with what vLLM had asked.
        self._streams: dict[RequestState, RequestLoad] = {}  # These loads have batches left.
        self._lookup_seconds_left = LOOKUP_SECONDS
        self._arrival_seconds_left = ARRIVAL_SECONDS
        self._worked_at = 0.0  # When the engine last computed, loaded, or asked about a request.

    @property
    def loading(self) -> bool:
        return bool(self._loads)

    @property
    def has_waiting(self) -> bool:
        """Whether any request that may load still waits for vLLM to admit it."""
        return bool(self._searches or self._prefetcher.waiting)

    @property
    def holds_leases(self) -> bool:
        return bool(self._searches or self._loads or self._prefetcher.searches)

    def arrive(self, state: RequestState) -> None:
        """Hash a new request's prompt now, so that its search has the step's time for the store."""
        self._prefetcher.waiting[state] = None
        if self._arrival_seconds_left <= 0:
            return
        chain = state.find_chain(self._keys)
        if chain:
            until = runtime.now() + self._arrival_seconds_left
            chain.hash_until(state.request.num_tokens - self._layout.lookahead, until)
            self._arrival_seconds_left = until - runtime.now()

    def match(self, state: RequestState, looking: Looking) -> MatchResult | None:
        """Begin or go on with the request's search. None tells vLLM to ask again."""
        self._prefetcher.forget(state)
        self._worked_at = looking.last_asked
        looking.start_clock()
        computed = looking.num_computed_tokens
        search = self._searches.get(state)
        # With fewer tokens on the device than before, the lease no longer covers the gap.
        if search and (
            search.connection is not self._link.ready or computed < search.query.num_computed_tokens
        ):
            self.release(state)
            search = None
        if not search:
            if looking.expiries >= MAX_EXPIRIES:  # It could be told to ask again for ever.
                self._monitor.note("expired_leases", "recomputes a request that waited too long")
                return MatchResult(miss=MissReason.UNAVAILABLE)
            is_full = len(self._searches) + len(self._loads) >= MAX_LOOKUPS
            if is_full or not state.find_chain(self._keys):
                # A search has a deadline of its own. This one is for the wait before it begins.
                is_late = looking.lookup_seconds > self._timeout
                return MatchResult(miss=MissReason.UNAVAILABLE) if is_late else None
            search = self._begin_search(state, looking.memo, computed)
            self._searches[state] = search
        self._advance(search)
        if not search.done or (search.is_short and self._link.may_find_more(search.connection)):
            return None
        confirmed = self._idle.confirm(search)
        if confirmed is False:  # The engine was frozen, and the store has reused the room.
            self.release(state)
            looking.expire()
        if not confirmed:
            return None
        self._mark_shared_prefix(state, search)
        return self._choose(state, search, computed)

    def search_of(self, state: RequestState) -> Search | None:
        """Return the search of a request that vLLM has not admitted yet."""
        return self._searches.get(state)

    def start(
        self, state: RequestState, looking: Looking, table: BlockTable, tokens: int
    ) -> dict[Tier, int]:
        """Load `tokens` of the hit into the blocks of `table`. Return those tokens by tier."""
        start = looking.num_computed_tokens
        is_async = looking.answer.is_async
        request_id = state.request.request_id
        # vLLM now counts on this load. So it is first queued as one that fails, and vLLM hears of
        # that failure if anything below raises.
        failing = (
            AsyncLoad(None, request_id) if is_async else self.synchronous.promise(table, start)
        )
        job = self._jobs.add(failing, partial(self._end, state, None))
        search = self._searches[state]
        for manager in self._draft_windows:
            _trim_draft_window(manager, request_id, search.query.num_tokens, start)
        assert search not in self._idle
        load = RequestLoad(self._layout, search, table, start, start + tokens)
        del self._searches[state]
        job.on_done = partial(self._end, state, load)
        self._loads[load] = looking
        moves = load.leased_moves()
        if load.streaming:
            job.on_done = partial(_end_batch, load, load.begin_stream())
            job.work = AsyncLoad(moves)
            self._streams[state] = load
        elif is_async:
            job.work = AsyncLoad(moves, request_id)
        else:
            self.synchronous.add(job, moves, request_id, table, start + tokens)
        self._chooser.admitted(looking.num_asked_tokens, tokens, 0 if is_async else load.size)
        mode = Mode.ASYNC if is_async else Mode.SYNC
        self._monitor.count("loads", labels=(mode.value,))
        return load.tokens_by_tier

    def skip(self, state: RequestState, looking: Looking) -> None:
        """Take note that vLLM has admitted the request without a load."""
        search = self._searches.get(state)
        if search:
            found = max(search.hit.end - looking.num_computed_tokens, 0)
            self._chooser.admitted(looking.num_asked_tokens, found, 0)

    def release(self, state: RequestState) -> None:
        """End the request's searches. A load keeps its leases until all ranks have reported."""
        self._prefetcher.forget(state)
        search = self._searches.pop(state, None)
        if search:
            search.release()

    def stop_streams(self, only: RequestState | None = None) -> None:
        """Fail all streams, or `only` that of one request."""
        for state, load in self._streams.items():
            if only in (state, None):
                load.fail(MissReason.NOT_WANTED)

    def loads_synchronously_into(self, blocks: Collection[int]) -> bool:
        """Whether any of these blocks belongs to a synchronous load of this connector."""
        works = [job.work for job in self._jobs if isinstance(job.work, SyncLoad)]
        return any(block in blocks for work in works for block in work.blocks)

    def end_step(self, computes: bool) -> None:
        """Go on with the streams, and with the searches that vLLM has not asked about.

        `computes` says whether the model is at work, as it is not in a paused engine.
        """
        if self.has_waiting:
            self._advance_waiting(computes)
            self._idle.declare([*self._searches.values(), *self._prefetcher.searches])
        if self._streams:
            self._advance_streams()
        self._lookup_seconds_left = LOOKUP_SECONDS
        self._arrival_seconds_left = ARRIVAL_SECONDS
        self._chooser.end_step()
        self._idle.end_step()

    # Searching.

    def _begin_prefetch(self, state: RequestState, room: int) -> Search | None:
        if not isinstance(state.phase, Queued) or not state.find_chain(self._keys):
            return None
        return self._begin_search(state, state.phase.memo, 0, prefetch_room=room)

    def _begin_search(
        self, state: RequestState, memo: LookupMemo, computed: int, prefetch_room: int = 0
    ) -> Search:
        """With `prefetch_room`, the search is a prefetch of at most that many bytes."""
        connection = self._link.ready
        assert connection and state.chain
        is_prefetch = prefetch_room > 0
        query = Query(
            chain=state.chain,
            extra_keys=state.extra_keys.result(),
            num_tokens=state.request.num_tokens,
            num_computed_tokens=computed,
            max_load_tokens=state.params.max_load_tokens,
            memo=memo,
            barred=state.barred_tiers,
        )
        limits = LookupLimits(
            room=prefetch_room or int(connection.pool_size * LEASE_FRACTION),
            streams=self._may_stream and not is_prefetch,
            timeout=self._timeout,
            prefill_rate=self._speeds.prefill_rate,
        )
        search = Search(connection, self._layout, query, limits, self._monitor, is_prefetch)
        self._observers.notify(Observer.searching, state, search)
        return search

    def _advance(self, search: Search) -> None:
        """Advance a search, and wait briefly for its quick replies: "ask again" costs a step."""
        until = runtime.now() + self._lookup_seconds_left
        expects_reply = search.advance(until)
        while expects_reply and not search.takes_long:
            left = until - runtime.now()
            if left <= 0.0005:  # A poll waits whole milliseconds.
                break
            self._link.poll(left)
            search.advance(until)
            expects_reply = not search.done
        self._lookup_seconds_left = until - runtime.now()

    def _advance_waiting(self, computes: bool) -> None:
        now = runtime.now()
        if computes or self._loads:
            self._worked_at = now
        if now - self._worked_at > IDLE_LEASE_SECONDS:
            # The engine is about to stop stepping, and would then keep these leases for ever.
            for state in list(self._searches):
                self.release(state)
            self._prefetcher.interrupt()
            return
        hash_until = now + self._lookup_seconds_left
        for state, search in list(self._searches.items()):
            search.advance(hash_until)
            looking = state.phase
            if not search.done or not isinstance(looking, Looking):
                continue
            if now - looking.last_asked > LEASE_SECONDS:
                self.release(state)
                looking.expire()
        connection = self._link.ready
        if connection and self._prefetcher.waiting:
            self._prefetcher.step(connection.pool_size, hash_until)

    def _mark_shared_prefix(self, state: RequestState, search: Search) -> None:
        """Have the request save a window or state where its prefix was shared, beyond its hit."""
        ends = [end for end in search.ends if end <= state.params.max_offload_tokens]
        shared = self._shared_prefixes.find(state.request.request_id, search.query.chain, ends)
        layout = self._layout
        tokens = state.request.num_prompt_tokens
        if layout.states and state.params.max_offload_tokens < tokens:
            # The request stores only its start, which cannot hit without a state at its end.
            shared = max(shared, layout.reach(tokens, state.save_limit(layout.lookahead)))
        if shared > search.hit.end:
            compat.extend_shared_prefix(state.request, shared)

    def _choose(self, state: RequestState, search: Search, computed: int) -> MatchResult:
        """Decide whether the hit of a search that is done is loaded, and how."""
        hit = search.hit
        tokens = min(hit.end, state.request.num_tokens - 1) - computed
        if tokens <= 0:
            return MatchResult(miss=search.miss)
        on_error = MissReason.UNAVAILABLE
        for reason in self._observers.ask(Observer.rejects_hit, on_error, state, search):
            if reason:
                return MatchResult(miss=reason)
        may_sync = self._link.registered and not hit.rest
        mode = self._chooser.choose(state, tokens, hit.size, may_sync, search.must_load)
        if mode is Mode.RECOMPUTE:
            return MatchResult(miss=MissReason.SLOW)
        return MatchResult(tokens, search.miss, is_async=mode is Mode.ASYNC)

    # Loading.

    def _advance_streams(self) -> None:
        for state, load in list(self._streams.items()):
            for moves, release in load.next_batches():
                self._jobs.add(AsyncLoad(moves), partial(_end_batch, load, release))
            if not load.streaming:
                # vLLM takes a load's end only from the workers, so an empty job carries it there.
                del self._streams[state]
                last = AsyncLoad(None if load.miss else [], state.request.request_id)
                self._jobs.add(last, partial(self._end, state, load))

    def _end(self, state: RequestState, load: RequestLoad | None, job: TransferJob) -> None:
        """Every rank has reported a load. `load` is None if it failed before it could begin."""
        if load:
            load.end()
            self._count(state, load, job)
        if isinstance(job.work, AsyncLoad):
            if state.status is KVStatus.LOADING:  # The request may have been aborted meanwhile.
                state.end_load(job.good)
            self.on_load_end(state.request.request_id, job.good)
        elif not job.good:
            self._chooser.pause_sync_loads()

    def _count(self, state: RequestState, load: RequestLoad, job: TransferJob) -> None:
        looking = self._loads.pop(load)
        miss = None
        if job.good:
            self._speeds.loaded(load.size, job.seconds)
            self._monitor.moved("memory", "read", load.size, runtime.now() - load.began)
        else:
            miss = load.miss or MissReason.UNREADABLE
        self._token_stats.load_ended(looking, load.tokens_by_tier, miss)
        tokens = sum(load.tokens_by_tier.values())
        self._observers.notify(Observer.load_ended, state, looking, tokens, miss)


def _trim_draft_window(
    manager: "SingleTypeKVCacheManager", request_id: str, num_tokens: int, start: int
) -> None:
    """Take from a request the blocks of a drafter's window that its load will not fill.

    vLLM has allocated the whole window, but a load from `start` on fills only what a request of
    `num_tokens` reads. The other blocks must leave the request's table, and also the prefix cache,
    which takes the blocks of a synchronous load before they are filled.
    """
    first = start // manager.block_size
    allocated = manager.req_to_blocks[request_id][first:]
    manager.remove_skipped_blocks(request_id, num_tokens)
    kept = manager.req_to_blocks[request_id][first:]
    removed = {old.block_id for old, new in zip(allocated, kept, strict=True) if old is not new}
    manager.block_pool.evict_blocks(removed)


def _end_batch(load: RequestLoad, release: Release, job: TransferJob) -> None:
    if not job.good:
        load.fail()
    release()
    load.read_ahead()  # The drive would otherwise idle until the next step.
