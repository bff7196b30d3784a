"""Which chunks the disk has, how large each is, and in what order they are evicted."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Protocol

from ucm.store.core.disk.files import Record
from ucm.store.core.disk.order import Order
from ucm.store.core.disk.table import Table, column, reserve

MAX_CHUNKS = 25_000_000  # Each chunk takes up to 62 bytes of memory.
_TOP = 1 << 63  # This is above any time.

Victim = tuple[bytes, int]  # A key, and the size of its file.


class IndexObserver(Protocol):
    """Hears of each change to the index, so that it can keep a column of its own."""

    def moved(self, row: int, before: int, after: int) -> None:
        """Note that a row's entry in `Index.values` has changed."""

    def resized(self, row: int, change: int, gone: bool) -> None:
        """Note that a row's size has changed by so many bytes. If it is `gone`, it is now free."""


class Index:
    """Gives each key a *row*, under which flat columns keep its size and its last use.

    A last use is a time in nanoseconds, which the chunk's file carries too.
    """

    def __init__(self) -> None:
        self.total = 0  # The bytes of all files.
        self.table = Table(MAX_CHUNKS)
        # A row's value is `_TOP - used_ns`, so the oldest chunk has the largest. A free row has 0.
        self.values = column("Q", MAX_CHUNKS + 1)
        self.observer: IndexObserver | None = None
        self._sizes = column("Q", MAX_CHUNKS + 1)
        self._order = Order(self.values)
        # Each row has the mark of the last scan that saw it. Scans take turns with the marks 1 and
        # 2, and a free row has 0.
        self._marks = reserve(MAX_CHUNKS + 1)
        self._mark = 1
        self._swept: int | None = None  # An unfinished scan has swept the rows up to this one.
        self._changed: set[bytes] | None = None  # These changed while a scan's batch was read.

    def __len__(self) -> int:
        return self.table.count

    def __contains__(self, key: bytes) -> bool:
        return bool(self.table.row(key))

    def present(self, keys: Sequence[bytes]) -> Iterable[bytes]:
        """Return those of the keys that are in the index."""
        return compress(keys, self.table.rows(keys))

    def size(self, key: bytes) -> int | None:
        row = self.table.row(key)
        return self._sizes[row] if row else None

    def last_use(self, row: int) -> int:
        return _TOP - self.values[row]

    def add(self, key: bytes, size: int, used_ns: int) -> bool:
        """Add or replace a key. Returns False if the index is full."""
        self._note_change(key)
        row = self.table.row(key) or self.table.add(key)
        if row:
            self._set(row, size, used_ns)
        return bool(row)

    def resize(self, key: bytes, size: int) -> None:
        """Change the size of a key's file, if the index has it."""
        row = self.table.row(key)
        if row:
            self._note_change(key)
            self._set(row, size, self.last_use(row))

    def remove(self, key: bytes) -> int:
        """Remove a key. Returns its size, or 0 if it was not there."""
        self._note_change(key)
        row = self.table.row(key)
        return self._clear(row) if row else 0

    def mark_used(self, keys: Sequence[bytes], times: Iterable[int]) -> dict[bytes, int]:
        """Give keys new times of last use. Returns the times of those that the index has."""
        placed = {}
        for key, row, used_ns in zip(keys, self.table.rows(keys), times, strict=False):
            if row:
                self._place(row, _TOP - used_ns)
                placed[key] = used_ns
        return placed

    def first(self) -> int:
        """Return the least recently used row, or 0 if the index is empty."""
        return self._order.first()

    def evict(
        self, excess: int, is_protected: Callable[[bytes], bool], rows: Iterable[int] | None = None
    ) -> list[Victim] | None:
        """Remove and return enough keys to free `excess` bytes, and a row if none is free.

        It tries `rows` in turn, by default from the oldest, and skips the keys for
        which `is_protected` holds. If that frees too little, it removes nothing and returns None.
        """
        victims: list[Victim] = []
        tried: dict[int, int] = {}  # These rows are out of the order for now. Each has its value.
        candidates = iter(self.first, 0) if rows is None else iter(rows)
        while 0 < excess <= self.total or len(self) - len(victims) >= MAX_CHUNKS:
            row = next(candidates, 0)
            if not row:
                break
            tried[row] = self.values[row]
            self._place(row, 0)
            key = self.table.key(row)
            if not is_protected(key):
                victims.append((key, self._sizes[row]))
                excess -= self._sizes[row]
        for row, value in tried.items():
            self._place(row, value)
        if excess > 0 or len(self) - len(victims) >= MAX_CHUNKS:
            return None
        for key, _ in victims:
            self.remove(key)
        return victims

    # A scan lists the files in batches, and then sweeps out the rows that it has not seen.

    def begin_scan(self, unwritten: Sequence[bytes]) -> None:
        """Begin a scan. The files of `unwritten` are still being written, so they count as seen."""
        if self._swept is None:  # A scan that follows a failed one carries on with its mark.
            self._mark = self._other_mark()
        self._swept = 0
        for row in filter(None, self.table.rows(unwritten)):
            self._marks[row] = self._mark

    def begin_batch(self, changing: Iterable[bytes]) -> None:
        """Begin a batch. The files of `changing` may be written or deleted after it lists them."""
        self._changed = set(changing)

    def end_batch(self, records: Sequence[Record]) -> list[Victim]:
        """Take in the files that a batch has listed. Returns those that do not fit."""
        changed = self._changed or ()
        self._changed = None
        surplus = []
        rows = self.table.rows(record.key for record in records)
        for (key, size, used_ns), row in zip(records, rows, strict=True):
            if key in changed:
                continue  # The index knows better than the listing.
            if row:
                # The file's time counts only if another server has used it since.
                used_ns = max(used_ns, self.last_use(row))
            else:
                row = self.table.add(key)
            if row:
                self._set(row, size, used_ns)
            else:
                surplus.append((key, size))
        return surplus

    def sweep(self, limit: int) -> bool:
        """Remove up to `limit` rows that the scan has not seen. Returns True once none is left."""
        unseen = bytes([self._other_mark()])
        stop = self.table.last_row + 1
        for _ in range(limit):
            row = self._marks.find(unseen, self._swept or 0, stop)
            if row < 0:
                self._swept = None
                return True
            self._clear(row)
            self._swept = row
        return False

    def _other_mark(self) -> int:
        return 2 if self._mark == 1 else 1

    def _set(self, row: int, size: int, used_ns: int) -> None:
        change = size - self._sizes[row]
        self.total += change
        self._sizes[row] = size
        self._marks[row] = self._mark
        self._place(row, _TOP - used_ns)
        if self.observer:
            self.observer.resized(row, change, gone=False)

    def _clear(self, row: int) -> int:
        size = self._sizes[row]
        self.total -= size
        self._sizes[row] = 0
        self._marks[row] = 0
        self._place(row, 0)
        if self.observer:
            self.observer.resized(row, -size, gone=True)
        self.table.remove(row)
        return size

    def _place(self, row: int, value: int) -> None:
        """Give a row its place in the order. The value 0 takes it out of the order."""
        old_value = self.values[row]
        self.values[row] = value
        self._order.note(row, old_value, value)
        if self.observer:
            self.observer.moved(row, old_value, value)

    def _note_change(self, key: bytes) -> None:
        if self._changed is not None:
            self._changed.add(key)
