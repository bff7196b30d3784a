"""Decides which chunk leaves memory next.

This is the only part of the memory tier that knows the eviction policy.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from ucm.store.core.eviction.policy import Origin, Policy, Run
from ucm.store.core.memory.chunk import NO_TENANT, Chunk, Spare
from ucm.store.core.memory.use_order import UseOrder

if TYPE_CHECKING:  # `messages` imports the tiers, through `catalog`.
    from ucm.store.messages import Finish

# Some consecutive `keys` of a finished request, with their `grade`. The higher the grade, the
# likelier the chunks are to be used again, and 0 is usual.
GradedKeys = Run[bytes]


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

    def finish(self, request: "Finish", known: int) -> list[GradedKeys]:
        """Grade the chunks of a request that has ended, and return all of them in order.

        A lower tier knows that earlier requests have used the first `known` chunks.
        """

    def retire(self, keys: Iterable[bytes]) -> None:
        """Let these chunks of a finished request be evicted by their grade from now on."""

    def victim(self, spare: Spare, newcomer: Chunk | None) -> Chunk | None:
        """Return a chunk that is neither held nor spared, to make room for `newcomer`."""


class DefaultMemoryEvictor:
    """Evicts what the policy values least. See `MemoryEvictor` for the methods.

    The policy hears of a chunk only when its request ends. Until then the chunk is *active*.
    Active chunks go in LRU order, and only if they have long been unused or nothing else is left.
    """

    def __init__(self, chunks: Mapping[bytes, Chunk]) -> None:
        """`chunks` is the memory tier's own map, which this class only reads."""
        self.policy: Policy[bytes] = Policy()
        self._chunks = chunks
        self._active = UseOrder()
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

    def restore(self, chunk: Chunk) -> None:
        if chunk.key not in self._active:
            self._active.use(chunk.key, self._clock)

    def released(self, chunk: Chunk) -> None:
        self._active.unpark(chunk.key)

    def touch(self, chain: Sequence[bytes]) -> None:
        for key in reversed(chain):
            if key in self._chunks:
                self._active.use(key, self._clock)

    def finish(self, request: "Finish", known: int, tenant: int = NO_TENANT) -> list[GradedKeys]:
        chain = list(dict.fromkeys(request.chain))
        ends = sorted(set(request.ends).difference(chain))
        origin = Origin(tenant=tenant, session=request.session, returned=known)
        return self.policy.use(chain, request.reply, len(self._chunks), ends, origin)

    def retire(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._active.remove(key)

    def victim(self, spare: Spare, newcomer: Chunk | None) -> Chunk | None:
        return self.victim_of(NO_TENANT, self._active, spare)

    def victim_of(self, tenant: int, order: UseOrder, spare: Spare) -> Chunk | None:
        """Return a victim among one tenant's chunks, or among all chunks for `NO_TENANT`.

        The oldest chunk in `order` is the victim if the policy names none.
        """
        oldest = order.oldest(self._chunks, spare)
        if oldest and self._goes_first(oldest, tenant):
            return oldest
        while key := self.policy.evict(tenant):
            chunk = self._chunks.get(key)
            if not chunk or key in self._active:
                continue
            if not chunk.ref_count and not spare(chunk):
                return chunk
            # The policy names a key only once, so make this one the first to go when it may.
            self._active.add_oldest(key, -len(self._chunks))
        return oldest

    def _goes_first(self, chunk: Chunk, tenant: int) -> bool:
        """Whether a chunk should go before any that the policy would name."""
        used_at = self._active.time_of(chunk.key)
        if used_at is None:
            return not self.policy.ranks(chunk.key, tenant)
        # An active chunk goes if it was not used while all of memory could have been replaced.
        return self._clock - used_at >= len(self._chunks)
