"""Finds the disk's least recently used chunk among those with some label, such as a level."""

from itertools import compress

from ucm.store.core.disk.table import column

GROUP = 32  # The values in one round that one value in the next round sums up.
MAX_STALE = 32  # Groups whose repair may wait, so that neighbouring rows share one.


class Order:
    """A tournament over the rows of a table that have one label, at 0.26 bytes for every row. It
    needs no sorting, however the rows arrive, and no call takes longer as they grow in number.

    The largest of `values` wins, and a row with 0 takes no part. Each round has the largest value
    of each group in the round before.
    """

    def __init__(self, values: memoryview, labels: memoryview, label: int) -> None:
        self._values, self._labels, self._is_own = values, labels, label.__eq__
        self._rounds: list[memoryview] = []
        count = len(values)
        while not self._rounds or count > 1:
            count = -(-count // GROUP)
            self._rounds.append(column("Q", count + -count % GROUP))
        self._stale: set[int] = set()  # Groups of rows for which the rounds are out of date.

    def note(self, row: int, before: int, after: int) -> None:
        """A row's value has changed. Either is 0 if the row then had another label."""
        largest = self._rounds[0][group := row // GROUP]
        if 0 < before == largest or after > largest:
            self._stale.add(group)
            if len(self._stale) > MAX_STALE:
                self._repair()

    def take_in(self, rows: range) -> None:
        """These had their values before this order was made."""
        self._stale.update(range(rows.start // GROUP, -(-rows.stop // GROUP)))
        self._repair()

    def largest(self) -> int:
        if self._stale:
            self._repair()
        return self._rounds[-1][0]

    def first(self) -> int:
        """The row with the largest value, or 0 if there is none."""
        if not (largest := self.largest()):
            return 0
        place = 0
        for values in self._rounds[-2::-1]:
            start = place * GROUP
            place = start + values[start : start + GROUP].tolist().index(largest)
        rows = range(place * GROUP, (place + 1) * GROUP)
        return next(r for r in rows if self._values[r] == largest and self._is_own(self._labels[r]))

    def _repair(self) -> None:
        stale, self._stale = self._stale, set()
        for group in stale:
            rows = slice(group * GROUP, (group + 1) * GROUP)
            own = compress(self._values[rows].tolist(), map(self._is_own, self._labels[rows]))
            self._rounds[0][group] = max(own, default=0)
        for below, above in zip(self._rounds, self._rounds[1:], strict=False):
            stale = {group // GROUP for group in stale}
            for group in stale:
                above[group] = max(below[group * GROUP : (group + 1) * GROUP].tolist())
