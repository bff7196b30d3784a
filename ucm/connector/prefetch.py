"""Reads the chunks of requests that wait in vLLM's queue, before vLLM asks about them."""

from collections.abc import Callable

from ucm.connector.lookup import Lookup
from ucm.connector.track import Track

SHARE = 0.25  # Of the pool. More could evict what it has fetched for the requests ahead.


class Prefetcher:
    """One request at a time, in order of arrival. It keeps no lease."""

    def __init__(self) -> None:
        self.waiting: dict[Track, None] = {}
        self._current: tuple[Track, Lookup] | None = None
        self._fetched: dict[Track, int] = {}  # Bytes.

    def forget(self, track: Track) -> None:
        """vLLM has asked about it, or it has ended."""
        self.waiting.pop(track, None)
        self._fetched.pop(track, None)
        if self._current and self._current[0] is track:
            self._current[1].release()
            self._current = None

    def step(self, pool_size: int, look_up: Callable[[Track, int], Lookup | None]) -> None:
        """`look_up` takes the bytes that it may lease, and gives None if it cannot begin yet."""
        if self._current:
            track, lookup = self._current
            lookup.advance(new_step=True)
            if not lookup.done:
                return
            size = lookup.bytes_read()
            self.forget(track)
            self._fetched |= {track: size} if size else {}
        room = int(pool_size * SHARE) - sum(self._fetched.values())
        if self.waiting and room >= pool_size * SHARE / 2:
            track = next(iter(self.waiting))
            if begun := look_up(track, room):
                self._current = (track, begun)
                begun.advance()
