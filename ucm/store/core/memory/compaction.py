"""Makes one large hole out of scattered small ones, by moving a few chunks.

Eviction goes by worth and not by place, so what it frees is scattered. To evict on until enough
neighbours have gone would empty most of the pool.
"""

from operator import attrgetter
from typing import Protocol

from ucm.store.core.memory.pool import Hole, Pool

CANDIDATES = 32  # The largest holes, around each of which a range is tried.

_SIZE = attrgetter("size")


class Movable(Protocol):
    offset: int
    size: int
    ref_count: int  # While it is above 0, somebody uses the offset.


class Compactor:
    """Knows which chunk lies where in the pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._by_start: dict[int, Movable] = {}
        self._by_stop: dict[int, Movable] = {}

    def add(self, chunk: Movable) -> None:
        self._by_start[chunk.offset] = self._by_stop[chunk.offset + chunk.size] = chunk

    def remove(self, chunk: Movable) -> None:
        del self._by_start[chunk.offset], self._by_stop[chunk.offset + chunk.size]

    def make_hole(self, size: int) -> bool:
        """Empty a range of `size` bytes, if its chunks fit into the other holes."""
        holes = self._pool.largest_holes(CANDIDATES)
        ranges = (self._range_around(start, stop, size, holes[0]) for start, stop in holes)
        return any(self._vacate(*found) for found in ranges if found)

    def _range_around(
        self, start: int, stop: int, size: int, largest: Hole
    ) -> tuple[list[Hole], list[Movable]] | None:
        """Widen a hole to `size` bytes, over other holes and over chunks that could move. Returns
        all that lies in the range."""
        pool, holes, chunks = self._pool, [(start, stop)], []
        while stop - start < size:
            if hole := pool.hole_beside(start, stop):
                holes.append(hole)
                start, stop = min(start, hole[0]), max(stop, hole[1])
                continue
            neighbours = filter(None, (self._by_stop.get(start), self._by_start.get(stop)))
            chunk = min((c for c in neighbours if not c.ref_count), key=_SIZE, default=None)
            if not chunk or chunk.size > largest[1] - largest[0]:
                return None
            chunks.append(chunk)
            start, stop = min(start, chunk.offset), max(stop, chunk.offset + chunk.size)
        return holes, chunks

    def _vacate(self, holes: list[Hole], chunks: list[Movable]) -> bool:
        """Move all of the chunks, or none, to other holes than these."""
        pool, targets = self._pool, []
        for start, _ in holes:
            pool.allocate_hole(start)
        for chunk in sorted(chunks, key=_SIZE, reverse=True):
            if (target := pool.allocate(chunk.size)) is None:
                break
            targets.append((chunk, target))
        fits = len(targets) == len(chunks)
        for chunk, target in targets:
            pool.free(self.move(chunk, target) if fits else target, chunk.size)
        for start, stop in holes:
            pool.free(start, stop - start)
        return fits

    def move(self, chunk: Movable, target: int) -> int:
        """Returns where the chunk was."""
        memory, source = self._pool.memory, chunk.offset
        memory[target : target + chunk.size] = memory[source : source + chunk.size]
        self.remove(chunk)
        chunk.offset = target
        self.add(chunk)
        return source
