"""Which chunks the disk has, how large each is, and in what order they are evicted."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Protocol

from ucm.store.core.disk.files import Record
from ucm.store.core.disk.order import Order
from ucm.store.core.disk.table import Table, column, reserve
from ucm.store.core.eviction.levels import UNGRADED

MAX_CHUNKS = 25_000_000  # At up to 62 bytes each.
_TOP = 1 << 63  # Above any rank.

Victim = tuple[bytes, int]  # A key, and the size of its file.


class Follower(Protocol):
    def moved(self, row: int, before: int, after: int) -> None:
        """One of `Index.values` has changed."""

    def resized(self, row: int, change: int, gone: bool) -> None: ...


def _oldest_level(ranks: Mapping[int, int]) -> int:
    return min(ranks, key=ranks.__getitem__)


class Index:
    """A chunk's *rank* is the time of its last use in ns, which its file carries too. Of one level,
    the lowest rank is evicted first."""

    def __init__(self, choose: Callable[[Mapping[int, int]], int] = _oldest_level) -> None:
        """`choose` gets the lowest rank of each level, and names the level to evict from."""
        self.total = 0  # Bytes.
        self.table = Table(MAX_CHUNKS)
        self.values = column("Q", MAX_CHUNKS + 1)  # `_TOP - rank`, and 0 for a free row.
        self.follower: Follower | None = None
        self._choose, self._orders = choose, dict[int, Order]()  # By level.
        self._sizes, self._levels = column("Q", MAX_CHUNKS + 1), column("B", MAX_CHUNKS + 1)
        # For each row, the mark of the last scan that saw it. Two take turns, and 0 is a free row.
        self._marks, self._mark = reserve(MAX_CHUNKS + 1), 1
        self._swept: int | None = None  # While a scan is unfinished: the rows that are swept.
        self._changed: set[bytes] | None = None  # Since the scan's running batch began.

    def __len__(self) -> int:
        return self.table.count

    def __contains__(self, key: bytes) -> bool:
        return bool(self.table.row(key))

    def present(self, keys: Sequence[bytes]) -> Iterable[bytes]:
        return compress(keys, self.table.rows(keys))

    def size(self, key: bytes) -> int | None:
        return self._sizes[row] if (row := self.table.row(key)) else None

    def add(self, key: bytes, size: int, rank: int) -> bool:
        """False if there is no place for it."""
        self._note_change(key)
        return self._set(self.table.row(key) or self.table.add(key), size, rank)

    def remove(self, key: bytes) -> int:
        """Returns its size, or 0."""
        self._note_change(key)
        return self._clear(row) if (row := self.table.row(key)) else 0

    def levels(self, keys: Iterable[bytes]) -> list[int]:
        return [self._levels[row] for row in self.table.rows(keys)]

    def rerank(
        self, keys: Sequence[bytes], ranks: Iterable[int], levels: Mapping[bytes, int] | None = None
    ) -> dict[bytes, int]:
        """Returns the ranks of those that are there. Without `levels`, each keeps its own."""
        placed = {}
        for key, row, rank in zip(keys, self.table.rows(keys), ranks, strict=False):
            if row:
                self._place(row, _TOP - rank, levels[key] if levels else self._levels[row])
                placed[key] = rank
        return placed

    def first(self) -> int:
        """The row that is worth least, or 0 if there is none."""
        values = ((level, order.largest()) for level, order in self._orders.items())
        ranks = {level: _TOP - value for level, value in values if value}
        return self._orders[self._choose(ranks)].first() if ranks else 0

    def evict(
        self, excess: int, spare: Callable[[bytes], bool], rows: Iterable[int] | None = None
    ) -> list[Victim] | None:
        """Remove enough to free so many bytes, and a place. Or nothing, if that cannot be done.
        `rows` names others than the `first` to try."""
        victims, taken = list[Victim](), dict[int, int]()
        candidates = iter(self.first, 0) if rows is None else iter(rows)
        while 0 < excess <= self.total or len(self) - len(victims) >= MAX_CHUNKS:
            if not (row := next(candidates, 0)):
                break
            taken[row] = self.values[row]
            self._place(row, 0, self._levels[row])
            if not spare(key := self.table.key(row)):
                victims.append((key, self._sizes[row]))
                excess -= self._sizes[row]
        for row, value in taken.items():
            self._place(row, value, self._levels[row])
        if excess > 0:
            return None
        for key, _ in victims:
            self.remove(key)
        return victims

    # A scan lists the files in batches, and then sweeps out the rows that it has not seen.

    def begin_scan(self, unwritten: Sequence[bytes]) -> None:
        """A scan that follows a failed one carries on with its mark."""
        if self._swept is None:
            self._mark = 3 - self._mark
        self._swept = 0
        for row in filter(None, self.table.rows(unwritten)):
            self._marks[row] = self._mark

    def begin_batch(self, unsettled: Iterable[bytes]) -> None:
        """The files of the `unsettled` are about to change, perhaps once the batch has passed."""
        self._changed = set(unsettled)

    def end_batch(self, records: Sequence[Record]) -> list[Victim]:
        """Of what has changed meanwhile, the index knows better. Returns what has no place."""
        table, changed, self._changed, surplus = self.table, self._changed or (), None, []
        rows = table.rows(record.key for record in records)
        for (key, size, rank, level), row in zip(records, rows, strict=True):
            if key in changed:
                continue
            if row:  # Another server may have used it since.
                own = _TOP - self.values[row]
                rank, level = max(rank, own), (rank > own and level) or self._levels[row]
            if not self._set(row or table.add(key), size, rank, level):
                surplus.append((key, size))
        return surplus

    def sweep(self, most: int) -> bool:
        """Remove up to so many rows. True once the scan has ended."""
        unseen, stop = bytes([3 - self._mark]), self.table.last_row + 1
        for _ in range(most):
            if (row := self._marks.find(unseen, self._swept or 0, stop)) < 0:
                self._swept = None
                return True
            self._clear(row)
            self._swept = row
        return False

    def _set(self, row: int, size: int, rank: int, level: int = UNGRADED) -> bool:
        if row:
            self.total += (change := size - self._sizes[row])
            self._sizes[row], self._marks[row] = size, self._mark
            self._place(row, _TOP - rank, level)
            if self.follower:
                self.follower.resized(row, change, gone=False)
        return bool(row)

    def _clear(self, row: int) -> int:
        self.total -= (size := self._sizes[row])
        self._sizes[row] = self._marks[row] = 0
        self._place(row, 0, UNGRADED)
        if self.follower:
            self.follower.resized(row, -size, gone=True)
        self.table.remove(row)
        return size

    def _place(self, row: int, value: int, level: int) -> None:
        before, level_before, orders = self.values[row], self._levels[row], self._orders
        self.values[row], self._levels[row] = value, level
        if level not in orders:
            orders[level] = Order(self.values, self._levels, level)
        if level != level_before and before:
            orders[level_before].note(row, before, 0)
        orders[level].note(row, before if level == level_before else 0, value)
        if self.follower:
            self.follower.moved(row, before, value)

    def _note_change(self, key: bytes) -> None:
        if self._changed is not None:
            self._changed.add(key)
