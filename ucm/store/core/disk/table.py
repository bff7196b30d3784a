"""A hash table of keys in flat memory, at 40 bytes a key. A dict takes four times as much, and
stops everything for seconds when it grows."""

import mmap
import struct
from collections.abc import Iterable
from typing import Literal

from ucm.store.chunk import KEY_BYTES


def reserve(size: int) -> mmap.mmap:
    """Zeros, which take memory only where they are written to. So nothing ever has to grow."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def column(kind: Literal["B", "H", "I", "Q"], rows: int) -> memoryview:
    """A number for each row, of a type as `struct` names it."""
    return memoryview(reserve(rows * struct.calcsize(kind))).cast(kind)


class Table:
    """Gives each key a *row*: a number from 1 to `capacity`, under which columns keep what else is
    known of it. Row 0 stands for none.

    This is linear hashing. There are as many buckets as rows have been in use, and each new one
    takes over half of one older bucket. So a lookup takes as many steps at any size.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.count = 0
        self.last_row = 0  # No later row has ever been used. It is also the last bucket.
        self._keys = reserve((capacity + 1) * KEY_BYTES)
        self._first = column("I", capacity + 1)  # For each bucket, a row.
        self._next = column("I", capacity + 1)  # For each row, the next in its bucket.
        self._free = 0  # The first of the rows to use again, which `_next` links too.
        self._mask = 0  # The bits of a hash that name a bucket.

    def key(self, row: int) -> bytes:
        return self._keys[row * KEY_BYTES : (row + 1) * KEY_BYTES]

    def row(self, key: bytes) -> int:
        return self.rows((key,))[0]

    def rows(self, keys: Iterable[bytes]) -> list[int]:
        stored, first, following = self._keys, self._first, self._next
        mask, last, rows = self._mask, self.last_row, []
        for key in keys:  # `_bucket` and `key` are written out: every lookup waits for this loop.
            bucket = hash(key) & mask
            row = first[bucket if bucket <= last else bucket & mask >> 1]
            while row and stored[(start := row * KEY_BYTES) : start + KEY_BYTES] != key:
                row = following[row]
            rows.append(row)
        return rows

    def add(self, key: bytes) -> int:
        """The row for a key that has none yet, or 0 if the table is full."""
        if row := self._free:
            self._free = self._next[row]
        elif self.last_row < self.capacity:
            row = self._grow()
        else:
            return 0
        self._keys[row * KEY_BYTES : (row + 1) * KEY_BYTES] = key
        self._link(row, key)
        self.count += 1
        return row

    def remove(self, row: int) -> None:
        links, place = self._first, self._bucket(self.key(row))
        while links[place] != row:
            links, place = self._next, links[place]
        links[place] = self._next[row]
        self._next[row], self._free = self._free, row
        self.count -= 1

    def _bucket(self, key: bytes) -> int:
        bucket = hash(key) & self._mask
        return bucket if bucket <= self.last_row else bucket & self._mask >> 1

    def _link(self, row: int, key: bytes) -> None:
        bucket = self._bucket(key)
        self._next[row], self._first[bucket] = self._first[bucket], row

    def _grow(self) -> int:
        """Add a bucket and a row, and return their number."""
        self.last_row += 1
        self._mask |= self.last_row
        halved = self.last_row & self._mask >> 1
        row, self._first[halved] = self._first[halved], 0
        while row:
            following = self._next[row]
            self._link(row, self.key(row))
            row = following
        return self.last_row
