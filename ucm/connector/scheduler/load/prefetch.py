"""Reads the chunks of requests that wait in vLLM's queue, before vLLM asks about them."""

from collections.abc import Callable

from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.load.room import slot_bytes
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.state import RequestState

# Prefetches fill at most this fraction of the pool. More could evict what has been fetched for the
# requests ahead.
POOL_FRACTION = 0.25

# Begins a request's search, given the bytes that it may lease. It returns None if it cannot yet.
BeginSearch = Callable[[RequestState, int], Search | None]


class Prefetcher:
    """Reads the chunks of one request at a time, in order of arrival.

    It keeps no lease. What a search finds out stays in the request's `LookupMemo`, and what it
    reads stays in the pool.
    """

    def __init__(self, layout: ChunkLayout, begin_search: BeginSearch) -> None:
        self.waiting: dict[RequestState, None] = {}  # These have not been prefetched for yet.
        self._layout = layout
        self._begin_search = begin_search
        self._current: tuple[RequestState, Search] | None = None
        self._fetched: dict[RequestState, int] = {}  # The bytes read for each request that waits.

    @property
    def searches(self) -> list[Search]:
        """The search that is under way, if there is one."""
        return [self._current[1]] if self._current else []

    def forget(self, state: RequestState) -> None:
        """Stop prefetching for a request that vLLM has asked about, or that has ended."""
        self.waiting.pop(state, None)
        self._fetched.pop(state, None)
        if self._current and self._current[0] is state:
            self.interrupt()

    def interrupt(self) -> None:
        """End the current search. If its request still waits, the next step begins it again."""
        if self._current:
            self._current[1].release()
            self._current = None

    def step(self, pool_size: int, hash_until: float) -> None:
        """Advance the current search, or begin the next. Hash only until the time `hash_until`."""
        if self._current:
            state, current = self._current
            current.advance(hash_until)
            if not current.done:
                return
            size = slot_bytes(self._layout, current.hit.sources)
            self.forget(state)
            if size:
                self._fetched[state] = size
        room = int(pool_size * POOL_FRACTION) - sum(self._fetched.values())
        if self.waiting and room >= pool_size * POOL_FRACTION / 2:
            state = next(iter(self.waiting))
            search = self._begin_search(state, room)
            if search:
                self._current = (state, search)
                search.advance(hash_until)
