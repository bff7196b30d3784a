"""Reads the chunks of requests that wait in vLLM's queue, before vLLM asks about them."""

from collections.abc import Callable

from ucm.connector.scheduler.load.lookup import Lookup
from ucm.connector.scheduler.state import RequestState

SHARE = 0.25  # Of the pool. More could evict what it has fetched for the requests ahead.


class Prefetcher:
    """One request at a time, in order of arrival. It keeps no lease."""

    def __init__(self) -> None:
        self.waiting: dict[RequestState, None] = {}
        self._current: tuple[RequestState, Lookup] | None = None
        self._fetched: dict[RequestState, int] = {}  # Bytes.

    def forget(self, state: RequestState) -> None:
        """vLLM has asked about it, or it has ended."""
        self.waiting.pop(state, None)
        self._fetched.pop(state, None)
        if self._current and self._current[0] is state:
            self._current[1].release()
            self._current = None

    def step(self, pool_size: int, look_up: Callable[[RequestState, int], Lookup | None]) -> None:
        """`look_up` takes the bytes that it may lease, and gives None if it cannot begin yet."""
        if self._current:
            state, lookup = self._current
            lookup.advance(new_step=True)
            if not lookup.done:
                return
            size = lookup.bytes_read()
            self.forget(state)
            self._fetched |= {state: size} if size else {}
        room = int(pool_size * SHARE) - sum(self._fetched.values())
        if self.waiting and room >= pool_size * SHARE / 2:
            state = next(iter(self.waiting))
            if begun := look_up(state, room):
                self._current = (state, begun)
                begun.advance()
