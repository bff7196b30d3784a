"""Finds the disk's least recently used chunk, among all chunks or those of one tenant.

A larger value stands for an older chunk. Row 0 is never used, and stands for none.
"""

from itertools import compress

from ucm.store.core.disk.table import column

GROUP = 32  # Each value in a round is the largest of this many values in the round before.
MAX_STALE = 32  # The repair of this many groups may wait, so that neighbouring rows need only one.


class Order:
    """A tournament tree over the rows of a table. With `labels`, only rows with `label` take part.

    The row with the largest of `values` wins, and a row with 0 takes no part. Each *round* has the
    largest value of each group in the round before, up to a last round with a single value.

    It takes 0.26 bytes for every row of the table. It needs no sorting, however the rows arrive,
    and no call takes longer as they grow in number.
    """

    def __init__(
        self, values: memoryview, labels: memoryview | None = None, label: int = 0
    ) -> None:
        self._values = values
        self._labels = labels
        self._is_own = label.__eq__
        self._rounds: list[memoryview] = []
        count = len(values)
        while not self._rounds or count > 1:
            count = _groups_for(count)
            self._rounds.append(column("Q", _groups_for(count) * GROUP))
        self._stale: set[int] = set()  # The rounds are out of date for these groups of rows.

    def note(self, row: int, before: int, after: int) -> None:
        """Note that a row's value has changed. `before` or `after` is 0 under another label."""
        group = row // GROUP
        largest = self._rounds[0][group]
        if 0 < before == largest or after > largest:
            self._stale.add(group)
            if len(self._stale) > MAX_STALE:
                self._repair()

    def take_in(self, rows: range) -> None:
        """Include rows that had their values before this order was made."""
        self._stale.update(range(rows.start // GROUP, _groups_for(rows.stop)))
        self._repair()

    def largest(self) -> int:
        """Return the largest value, or 0 if no row takes part."""
        if self._stale:
            self._repair()
        return self._rounds[-1][0]

    def first(self) -> int:
        """Return the row with the largest value, or 0 if no row takes part."""
        largest = self.largest()
        if not largest:
            return 0
        # Follow the winner down, from the last round to its group of rows.
        place = 0
        for values in self._rounds[-2::-1]:
            start = place * GROUP
            place = start + values[start : start + GROUP].tolist().index(largest)
        rows = range(place * GROUP, (place + 1) * GROUP)
        winners = (row for row in rows if self._values[row] == largest)
        return next(row for row in winners if not self._labels or self._is_own(self._labels[row]))

    def _repair(self) -> None:
        stale = self._stale
        self._stale = set()
        for group in stale:
            rows = slice(group * GROUP, (group + 1) * GROUP)
            own = self._values[rows].tolist()
            if self._labels:
                own = list(compress(own, map(self._is_own, self._labels[rows])))
            self._rounds[0][group] = max(own, default=0)
        for below, above in zip(self._rounds, self._rounds[1:], strict=False):
            stale = {group // GROUP for group in stale}
            for group in stale:
                above[group] = max(below[group * GROUP : (group + 1) * GROUP].tolist())


def _groups_for(count: int) -> int:
    return (count + GROUP - 1) // GROUP
