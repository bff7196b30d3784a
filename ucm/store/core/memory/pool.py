"""The pool: shared memory, handed out in slots of any size."""

import bisect
import mmap

from ucm import paging
from ucm.store.chunk import ALIGNMENT

Hole = tuple[int, int]  # The start and stop of a free range, in bytes.

# A large slot starts at a multiple of this, if its hole has room for that. A transfer is cut where
# huge pages meet, and a virtual disk wrote a fifth faster when those cuts fell on such multiples.
LARGE_ALIGNMENT = 64 << 10
LARGE_SLOT_BYTES = 4 << 20  # So the gaps before large slots take at most 1/64 of the pool.


class Pool:
    """Allocates slots of any size from shared memory, which has `size` bytes in all.

    `fd` is the memory that an earlier server has handed off, if any.
    """

    def __init__(self, size: int, fd: int | None = None) -> None:
        self.mapped = size - size % ALIGNMENT  # The bytes of the mapping, which never change.
        self.size = self.mapped  # Slots are handed out only below this offset.
        self.outside = 0  # After shrinking, older slots still take this many bytes past `size`.
        self.fd = paging.create_file("ucm-pool", self.size) if fd is None else fd
        self.memory = paging.map_shared(self.fd)
        self.used = 0
        self._holes: list[tuple[int, int]] = []  # This has the size and start of each hole, sorted.
        self._stop_by_start: dict[int, int] = {}
        self._start_by_stop: dict[int, int] = {}
        self._add_hole(0, self.size)

    def allocate(self, size: int) -> int | None:
        """Return the offset of a new slot, or None if no hole fits.

        It takes the smallest hole that fits, so that short chunks reuse short holes.
        """
        index = bisect.bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            return None
        start = self._holes[index][1]
        stop = self._take_hole(start)
        gap = -start % LARGE_ALIGNMENT
        if gap and size >= LARGE_SLOT_BYTES and start + gap + size <= stop:
            self._add_hole(start, start + gap)
            start += gap
        if start + size < stop:
            self._add_hole(start + size, stop)
        self.used += size
        return start

    @property
    def sure_room(self) -> int:
        """The bytes that slots can fill, however many gaps there are before large ones."""
        if self.size < LARGE_SLOT_BYTES:
            return self.size
        return self.size - self.size * LARGE_ALIGNMENT // LARGE_SLOT_BYTES

    def allocate_hole(self, start: int) -> None:
        """Take the whole of the hole that starts there."""
        self.used += self._take_hole(start) - start

    def largest_holes(self, count: int) -> list[Hole]:
        """Return up to `count` holes, the largest first."""
        return [(start, start + size) for size, start in self._holes[: -count - 1 : -1]]

    def hole_beside(self, start: int, stop: int) -> Hole | None:
        """Return a hole that touches this range, on either side."""
        if stop in self._stop_by_start:
            return stop, self._stop_by_start[stop]
        if start in self._start_by_stop:
            return self._start_by_stop[start], start
        return None

    def free(self, start: int, size: int) -> None:
        """Free a slot, and merge it with the holes beside it."""
        self.used -= size
        stop = min(start + size, self.size)
        # Whatever lies past `self.size` does not become a hole.
        self.outside -= start + size - max(stop, start)
        if stop <= start:
            return
        if stop in self._stop_by_start:
            stop = self._take_hole(stop)
        if start in self._start_by_stop:
            start = self._start_by_stop[start]
            self._take_hole(start)
        self._add_hole(start, stop)

    def resize(self, size: int) -> None:
        """Use `size` bytes, up to `mapped`. The pool must not grow while any slot is `outside`."""
        before = self.size
        self.size = size - size % ALIGNMENT
        if self.size > before:
            self.used += self.size - before
            self.free(before, self.size - before)
            return
        self.outside += before - self.size
        for start in [start for start, stop in self._stop_by_start.items() if stop > self.size]:
            self.outside -= self._take_hole(start) - max(start, self.size)
            if start < self.size:
                self._add_hole(start, self.size)

    def give_back(self, start: int) -> None:
        """Return the pages from `start` on to Linux. No slot may lie there. This blocks."""
        start += -start % mmap.PAGESIZE
        paging.give_back(paging.address_of(self.memory) + start, self.mapped - start)

    def populate(self) -> None:
        """Map every page now, because a read into new pages runs at half the speed. This blocks."""
        # Workers may be doing the same, from the start. Two that ask for one huge page at the same
        # time both do the work, and Linux often refuses them. So this begins at the end.
        paging.populate(paging.address_of(self.memory), self.size, backwards=True)

    def _add_hole(self, start: int, stop: int) -> None:
        bisect.insort(self._holes, (stop - start, start))
        self._stop_by_start[start] = stop
        self._start_by_stop[stop] = start

    def _take_hole(self, start: int) -> int:
        stop = self._stop_by_start.pop(start)
        del self._start_by_stop[stop]
        del self._holes[bisect.bisect_left(self._holes, (stop - start, start))]
        return stop
