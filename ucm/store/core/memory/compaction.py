"""Makes one large hole out of scattered small ones, by moving a few chunks.

Eviction goes by score and not by place, so what it frees is scattered. Evicting until enough
neighbours have gone would empty most of the pool.
"""

from operator import attrgetter

from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.memory.pool import Hole, Pool

CANDIDATES = 32  # A range is tried around each of this many largest holes.

_SIZE = attrgetter("size")


class Compactor:
    """Knows which chunk lies where in the pool, and moves those that nobody holds."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._by_start: dict[int, Chunk] = {}
        self._by_stop: dict[int, Chunk] = {}

    def add(self, chunk: Chunk) -> None:
        self._by_start[chunk.offset] = chunk
        self._by_stop[chunk.offset + chunk.size] = chunk

    def remove(self, chunk: Chunk) -> None:
        del self._by_start[chunk.offset]
        del self._by_stop[chunk.offset + chunk.size]

    def make_hole(self, size: int) -> bool:
        """Empty a range of `size` bytes, if its chunks fit elsewhere. Returns whether it has."""
        holes = self._pool.largest_holes(CANDIDATES)
        for start, stop in holes:
            found = self._range_around(start, stop, size, largest=holes[0])
            if found and self._vacate(*found):
                return True
        return False

    def _range_around(
        self, start: int, stop: int, size: int, largest: Hole
    ) -> tuple[list[Hole], list[Chunk]] | None:
        """Widen a hole to `size` bytes, over other holes and over chunks that could move.

        Returns the holes and chunks in that range. It returns None if it meets only chunks that are
        held, or that would not fit even into the `largest` hole.
        """
        holes = [(start, stop)]
        chunks = []
        while stop - start < size:
            hole = self._pool.hole_beside(start, stop)
            if hole:
                holes.append(hole)
                start, stop = min(start, hole[0]), max(stop, hole[1])
                continue
            neighbours = filter(None, (self._by_stop.get(start), self._by_start.get(stop)))
            movable = (each for each in neighbours if not each.ref_count)
            chunk = min(movable, key=_SIZE, default=None)
            if not chunk or chunk.size > largest[1] - largest[0]:
                return None
            chunks.append(chunk)
            start, stop = min(start, chunk.offset), max(stop, chunk.offset + chunk.size)
        return holes, chunks

    def _vacate(self, holes: list[Hole], chunks: list[Chunk]) -> bool:
        """Move all of the chunks, or none, to other holes than these."""
        pool = self._pool
        targets = []
        for start, _ in holes:  # Taking these holes keeps the chunks from moving into them.
            pool.allocate_hole(start)
        for chunk in sorted(chunks, key=_SIZE, reverse=True):
            target = pool.allocate(chunk.size)
            if target is None:
                break
            targets.append((chunk, target))
        fits = len(targets) == len(chunks)
        for chunk, target in targets:
            unused = self.move(chunk, target) if fits else target
            pool.free(unused, chunk.size)
        for start, stop in holes:
            pool.free(start, stop - start)
        return fits

    def move(self, chunk: Chunk, target: int) -> int:
        """Copy a chunk to an allocated slot. Returns its old offset, which the caller frees."""
        memory = self._pool.memory
        source = chunk.offset
        memory[target : target + chunk.size] = memory[source : source + chunk.size]
        self.remove(chunk)
        chunk.offset = target
        self.add(chunk)
        return source
