"""Which chunks the disk has, how large each is, and in what order they are evicted."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress

from ucm.store.tiers.disk.files import Record
from ucm.store.tiers.disk.order import Order
from ucm.store.tiers.disk.table import Table, column, reserve

MAX_CHUNKS = 25_000_000  # At 58 bytes each.

Victim = tuple[bytes, int]  # A key, and the size of its file.


class Index:
    """A chunk's *rank* is a time in ns, which its file carries too. The lowest is evicted first."""

    def __init__(self) -> None:
        self.total = 0  # Bytes.
        self._table, self._order = Table(MAX_CHUNKS), Order(MAX_CHUNKS)
        self._sizes = column("Q", MAX_CHUNKS + 1)
        # For each row, the mark of the last scan that saw it. Two take turns, and 0 is a free row.
        self._marks, self._mark = reserve(MAX_CHUNKS + 1), 1
        self._swept: int | None = None  # While a scan is unfinished: the rows that are swept.
        self._changed: set[bytes] | None = None  # Since the scan's running batch began.

    def __len__(self) -> int:
        return self._table.count

    def __contains__(self, key: bytes) -> bool:
        return bool(self._table.row(key))

    def present(self, keys: Sequence[bytes]) -> Iterable[bytes]:
        return compress(keys, self._table.rows(keys))

    def size(self, key: bytes) -> int | None:
        return self._sizes[row] if (row := self._table.row(key)) else None

    def add(self, key: bytes, size: int, rank: int) -> bool:
        """False if there is no place for it."""
        self._note_change(key)
        return self._set(self._table.row(key) or self._table.add(key), size, rank)

    def remove(self, key: bytes) -> int:
        """Returns its size, or 0."""
        self._note_change(key)
        return self._clear(row) if (row := self._table.row(key)) else 0

    def rerank(self, keys: Sequence[bytes], ranks: Iterable[int]) -> dict[bytes, int]:
        """Returns the ranks of those that are there."""
        placed = {}
        for key, row, rank in zip(keys, self._table.rows(keys), ranks, strict=False):
            if row:
                self._order.place(row, rank)
                placed[key] = rank
        return placed

    def evict(self, excess: int, spare: Callable[[bytes], bool]) -> list[Victim] | None:
        """Remove enough to free so many bytes, and a place. Or nothing, if that cannot be done."""
        order, victims, taken = self._order, list[Victim](), dict[int, int]()
        while 0 < excess <= self.total or len(self) - len(victims) >= MAX_CHUNKS:
            if not (row := order.first()):
                break
            taken[row] = order.rank(row)
            order.remove(row)
            if not spare(key := self._table.key(row)):
                victims.append((key, self._sizes[row]))
                excess -= self._sizes[row]
        for row, rank in taken.items():
            order.place(row, rank)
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
        for row in filter(None, self._table.rows(unwritten)):
            self._marks[row] = self._mark

    def begin_batch(self, unsettled: Iterable[bytes]) -> None:
        """The files of the `unsettled` are about to change, perhaps once the batch has passed."""
        self._changed = set(unsettled)

    def end_batch(self, records: Sequence[Record]) -> list[Victim]:
        """Of what has changed meanwhile, the index knows better. Returns what has no place."""
        table, changed, self._changed, surplus = self._table, self._changed or (), None, []
        for (key, size, rank), row in zip(records, table.rows(r.key for r in records), strict=True):
            if key in changed:
                continue
            if row:  # Another server may have used it since.
                self._set(row, size, max(rank, self._order.rank(row)))
            elif not self._set(table.add(key), size, rank):
                surplus.append((key, size))
        return surplus

    def sweep(self, most: int) -> bool:
        """Remove up to so many rows. True once the scan has ended."""
        unseen, stop = bytes([3 - self._mark]), self._table.last_row + 1
        for _ in range(most):
            if (row := self._marks.find(unseen, self._swept or 0, stop)) < 0:
                self._swept = None
                return True
            self._clear(row)
            self._swept = row
        return False

    def _set(self, row: int, size: int, rank: int) -> bool:
        if row:
            self.total += size - self._sizes[row]
            self._sizes[row], self._marks[row] = size, self._mark
            self._order.place(row, rank)
        return bool(row)

    def _clear(self, row: int) -> int:
        self.total -= (size := self._sizes[row])
        self._sizes[row] = self._marks[row] = 0
        self._order.remove(row)
        self._table.remove(row)
        return size

    def _note_change(self, key: bytes) -> None:
        if self._changed is not None:
            self._changed.add(key)
