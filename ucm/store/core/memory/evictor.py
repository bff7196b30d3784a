"""Decides which chunk leaves memory next."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from ucm import runtime
from ucm.store.core.eviction.history import Run, UseHistory
from ucm.store.core.eviction.order import EvictionOrder
from ucm.store.core.memory.chunk import Chunk, IsProtected, protect_none
from ucm.store.core.memory.use_order import UseOrder


class MemoryEvictor(Protocol):
    """Follows the chunks in memory, and names the next one to evict.

    A feature may replace `Memory.evictor` with a wrapper around the default evictor.
    """

    def expect(self, chunk: Chunk, description: bytes | None, neighbour: Chunk | None) -> None:
        """Note a chunk for which room is about to be made.

        A chunk that is being saved has a `description`, which will go into its header. A chunk
        that is being read from a lower tier may have a `neighbour` from the same chain.
        """

    def add(self, chunk: Chunk) -> None:
        """Note that a new chunk has got its slot."""

    def filled(self, chunk: Chunk) -> None:
        """Note that a chunk has been read into its slot, so its header is now known."""

    def remove(self, chunk: Chunk) -> None:
        """Note that a chunk has been dropped or hidden."""

    def restore(self, chunk: Chunk) -> None:
        """Note that a hidden chunk can be found again."""

    def released(self, chunk: Chunk) -> None:
        """Note that the last hold on a chunk has ended, so it may be evicted."""

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used. Its head counts as used last, so its end is evicted first."""

    def finish(self, runs: list[Run[bytes]]) -> None:
        """Note that a request has ended, whose chunks the policy has grouped into these runs."""

    def retire(self, keys: Iterable[bytes]) -> None:
        """Let these chunks of a finished request be evicted by their score from now on."""

    def victim(self, is_protected: IsProtected, newcomer: Chunk | None) -> Chunk | None:
        """Return a chunk that is neither held nor protected, to make room for `newcomer`."""


class DefaultMemoryEvictor:
    """Evicts what the policy values least. See `MemoryEvictor` for the methods.

    The policy hears of a chunk only when its request ends. Until then the chunk is *active*.
    Active chunks go in LRU order, and only if they have long been unused or nothing else is left.
    """

    def __init__(self, chunks: Mapping[bytes, Chunk], history: UseHistory[bytes]) -> None:
        """`chunks` is the memory tier's own map, which this class only reads."""
        self.order = EvictionOrder(history)
        # A feature may add a function here that names a victim, which then goes before all others.
        self.first_choices: list[Callable[[IsProtected], Chunk | None]] = []
        self._chunks = chunks
        self._history = history
        self._active = UseOrder()
        self._retired = UseOrder()  # This has all chunks that are not active.
        self._clock = 0  # The number of chunks added so far, by which `_active` tells time.

    def expect(self, chunk: Chunk, description: bytes | None, neighbour: Chunk | None) -> None:
        pass

    def add(self, chunk: Chunk) -> None:
        self._clock += 1
        self._active.use(chunk.key, self._clock)

    def filled(self, chunk: Chunk) -> None:
        pass

    def remove(self, chunk: Chunk) -> None:
        self._active.remove(chunk.key)
        self._retired.remove(chunk.key)

    def restore(self, chunk: Chunk) -> None:
        if chunk.key not in self._active:
            self._active.use(chunk.key, self._clock)

    def released(self, chunk: Chunk) -> None:
        self._active.unpark(chunk.key)
        self._retired.unpark(chunk.key)

    def touch(self, chain: Sequence[bytes]) -> None:
        for key in reversed(chain):
            if key in self._chunks:
                self._active.use(key, self._clock)
                self._retired.remove(key)

    def finish(self, runs: list[Run[bytes]]) -> None:
        self.order.add(runs)

    def retire(self, keys: Iterable[bytes]) -> None:
        for key in reversed(list(keys)):
            if key in self._chunks:
                self._active.remove(key)
                self._retired.use(key)

    def adopt(self, keys: Sequence[bytes]) -> None:
        """Let the policy alone decide how long these stay, which were read for no request."""
        # They do not age the chunks of running requests either.
        self._clock -= sum(key in self._active for key in keys)
        self.retire(keys)
        self.order.add(filter(None, map(self._history.run_of, keys)))

    def victim(self, is_protected: IsProtected, newcomer: Chunk | None) -> Chunk | None:
        for choose in self.first_choices:
            chunk = choose(is_protected)
            if chunk:
                return chunk
        # The protected chunks of a long prompt are active. To pass over all of them for each victim
        # would take long, so that is the last resort.
        oldest = self._active.oldest(self._chunks, protect_none)
        if oldest and self._goes_first(oldest, self.order) and not is_protected(oldest):
            return oldest
        victim = self.victim_among(self._retired, self.order, is_protected)
        return victim or self._active.oldest(self._chunks, is_protected)

    def victim_among(
        self, by_use: UseOrder, by_score: EvictionOrder[bytes], is_protected: IsProtected
    ) -> Chunk | None:
        """Return a victim among some chunks, which are given in two orders.

        The least recently used one is the victim if the policy names none.
        """
        oldest = by_use.oldest(self._chunks, is_protected)
        if not oldest or self._goes_first(oldest, by_score):
            return oldest
        for key in by_score.next_keys(runtime.now()):
            chunk = self._chunks.get(key)
            if not chunk or key in self._active:
                continue
            if not chunk.ref_count and not is_protected(chunk):
                return chunk
            # The policy names a key only once, so backdate this one among the active chunks.
            # It is then the first to go when it may.
            self._retired.remove(key)
            self._active.add_oldest(key, -len(self._chunks))
        return oldest

    def _goes_first(self, chunk: Chunk, by_score: EvictionOrder[bytes]) -> bool:
        """Whether a chunk should go before any that the policy would name."""
        used_at = self._active.time_of(chunk.key)
        if used_at is None:
            return not by_score.ranks(chunk.key)
        # An active chunk goes if it was not used while all of memory could have been replaced.
        return self._clock - used_at >= len(self._chunks)
