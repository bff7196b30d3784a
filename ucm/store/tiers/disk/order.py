"""In which order the disk's chunks are evicted: that of their ranks, from the lowest."""

from ucm.store.tiers.disk.table import column

GROUP = 32  # The values on one level that one value on the level above sums up.
MAX_STALE = 32  # Groups whose repair may wait, so that neighbouring rows share one.
_TOP = 1 << 63  # Above any rank.


class Order:
    """A tournament over the rows of a table, at 8.3 bytes a row. It needs no sorting, however the
    rows arrive, and no call takes longer as they grow in number.

    The lowest level has `_TOP - rank` for each row, so that 0 stands for one that takes no part.
    Each level above has the largest value of each group below it.
    """

    def __init__(self, capacity: int) -> None:
        self._levels: list[memoryview] = []
        count = capacity + 1
        while not self._levels or count > 1:
            count = -(-count // GROUP)
            self._levels.append(column("Q", count * GROUP))
        self._levels.append(column("Q", 1))
        self._rows, self._groups = self._levels[:2]
        self._stale: set[int] = set()  # Groups of rows for which the levels above are out of date.

    def rank(self, row: int) -> int:
        return _TOP - self._rows[row]

    def place(self, row: int, rank: int) -> None:
        """Enter a row, or move it."""
        before, largest = self._rows[row], self._groups[row // GROUP]
        self._rows[row] = value = _TOP - rank
        if before == largest or value > largest:
            self._stale.add(row // GROUP)
            if len(self._stale) > MAX_STALE:
                self._repair()

    def remove(self, row: int) -> None:
        self.place(row, _TOP)

    def first(self) -> int:
        """The row with the lowest rank, or 0 if there is none."""
        self._repair()
        largest, place = self._levels[-1][0], 0
        for level in self._levels[-2::-1]:
            start = place * GROUP
            place = start + level[start : start + GROUP].tolist().index(largest)
        return place

    def _repair(self) -> None:
        stale, self._stale = self._stale, set()
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            for group in stale:
                above[group] = max(below[group * GROUP : (group + 1) * GROUP].tolist())
            stale = {group // GROUP for group in stale}
