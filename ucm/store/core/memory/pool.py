"""The pool: shared memory, handed out in slots of any size."""

import bisect
import mmap

from ucm import paging
from ucm.store.chunk import ALIGNMENT

Hole = tuple[int, int]  # The start and stop of a free range, in bytes.


class Pool:
    def __init__(self, size: int, fd: int | None = None) -> None:
        """`fd` is an earlier server's pool, of this size."""
        self.size = self.mapped = size - size % ALIGNMENT  # Slots are handed out only below `size`.
        self.outside = 0  # Bytes past `size` that older slots still take.
        self.fd = paging.create_file("ucm-pool", self.size) if fd is None else fd
        self.memory = paging.map_shared(self.fd)
        self.used = 0
        self._holes: list[tuple[int, int]] = []  # (size, start), sorted
        self._stop_by_start: dict[int, int] = {}
        self._start_by_stop: dict[int, int] = {}
        self._add_hole(0, self.size)

    def allocate(self, size: int) -> int | None:
        """The offset of a slot in the smallest hole that fits: short chunks reuse short holes."""
        index = bisect.bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            return None
        start = self._holes[index][1]
        stop = self._take_hole(start)
        if start + size < stop:
            self._add_hole(start + size, stop)
        self.used += size
        return start

    def allocate_hole(self, start: int) -> None:
        """Take the whole of the hole that starts there."""
        self.used += self._take_hole(start) - start

    def largest_holes(self, count: int) -> list[Hole]:
        return [(start, start + size) for size, start in self._holes[: -count - 1 : -1]]

    def hole_beside(self, start: int, stop: int) -> Hole | None:
        """One that touches this range, on either side."""
        if stop in self._stop_by_start:
            return stop, self._stop_by_start[stop]
        return (self._start_by_stop[start], start) if start in self._start_by_stop else None

    def free(self, start: int, size: int) -> None:
        self.used -= size
        stop = min(start + size, self.size)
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
        """Up to `mapped`. It must not grow while any slot is `outside`."""
        before, self.size = self.size, size - size % ALIGNMENT
        if self.size > before:
            self.used += self.size - before
            return self.free(before, self.size - before)
        self.outside += before - self.size
        for start in [start for start, stop in self._stop_by_start.items() if stop > self.size]:
            self.outside -= self._take_hole(start) - max(start, self.size)
            if start < self.size:
                self._add_hole(start, self.size)

    def give_back(self, start: int) -> None:
        """Blocks. Frees the pages from `start` on, where no slot may lie."""
        start += -start % mmap.PAGESIZE
        paging.give_back(paging.address_of(self.memory) + start, self.mapped - start)

    def populate(self) -> None:
        """Blocks. Maps every page now, because a read into new pages runs at half the speed."""
        # Workers may be doing the same, from the start. Two that ask for one huge page at the same
        # time both do the work, and Linux often refuses them.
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
