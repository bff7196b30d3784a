"""Reads the chunks of requests that wait in vLLM's queue, before vLLM asks about them."""

from collections.abc import Callable

from ucm.connector.scheduler.load.lookup import Lookup
from ucm.connector.scheduler.state import RequestState

SHARE = 0.25  # Of the pool. More could evict what has been fetched for the requests ahead.

# Begins a request's lookup, given the bytes that it may lease. None if it cannot begin yet.
LookUp = Callable[[RequestState, int], Lookup | None]


class Prefetcher:
    """One request at a time, in order of arrival. It keeps no lease: what a lookup finds out stays
    in the request's `Learned`, and what it reads stays in the pool."""

    def __init__(self, look_up: LookUp) -> None:
        self.waiting: dict[RequestState, None] = {}
        self._look_up = look_up
        self._current: tuple[RequestState, Lookup] | None = None
        self._fetched: dict[RequestState, int] = {}  # Bytes read for each request that still waits.

    @property
    def lookups(self) -> list[Lookup]:
        return [self._current[1]] if self._current else []

    def forget(self, state: RequestState) -> None:
        """vLLM has asked about the request, or it has ended."""
        self.waiting.pop(state, None)
        self._fetched.pop(state, None)
        if self._current and self._current[0] is state:
            self.interrupt()

    def interrupt(self) -> None:
        """End the current lookup. The next step begins it again."""
        if self._current:
            self._current[1].release()
            self._current = None

    def step(self, pool_size: int, hash_until: float) -> None:
        if self._current:
            state, lookup = self._current
            lookup.advance(hash_until)
            if not lookup.done:
                return
            size = lookup.size(lookup.hit.sources)
            self.forget(state)
            self._fetched |= {state: size} if size else {}
        room = int(pool_size * SHARE) - sum(self._fetched.values())
        if self.waiting and room >= pool_size * SHARE / 2:
            state = next(iter(self.waiting))
            if begun := self._look_up(state, room):
                self._current = (state, begun)
                begun.advance(hash_until)
