"""The hash table under the disk's index, which takes 40 bytes for each key.

A dict takes four times as much, and stops the server for seconds when it grows to millions of keys.
"""

import mmap
import struct
from collections.abc import Iterable
from typing import Literal

from ucm.store.chunk import KEY_BYTES


def reserve(size: int) -> mmap.mmap:
    """Return `size` zero bytes that take memory only where they are written to.

    A table can therefore be made at its largest size, and never has to be copied to grow.
    """
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def column(kind: Literal["B", "H", "I", "Q"], rows: int) -> memoryview:
    """Return an array with a number for each row. `kind` is the type's letter in `struct`."""
    return memoryview(reserve(rows * struct.calcsize(kind))).cast(kind)


class Table:
    """Gives each key a *row*, which is a number from 1 to `capacity`. Row 0 stands for none.

    Whoever uses the table keeps its other facts about a key in columns, at the index of that row.

    The table uses linear hashing. Each row that is used for the first time also adds one bucket,
    which takes over half of the keys of one older bucket. So the table is never rehashed as a
    whole, and a lookup takes the same few steps at any size. A bucket is a linked list of rows.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.count = 0  # How many keys the table has.
        self.last_row = 0  # The highest row that has ever been used, and also the last bucket.
        self._keys = reserve((capacity + 1) * KEY_BYTES)
        self._first = column("I", capacity + 1)  # The first row of each bucket.
        self._next = column("I", capacity + 1)  # For each row, the next row in its bucket.
        self._free = 0  # The first row of the free list, which `_next` links too.
        self._mask = 0  # The bits of a hash that choose a bucket.

    def key(self, row: int) -> bytes:
        return self._keys[row * KEY_BYTES : (row + 1) * KEY_BYTES]

    def row(self, key: bytes) -> int:
        """Return the key's row, or 0 if it has none."""
        return self.rows((key,))[0]

    def rows(self, keys: Iterable[bytes]) -> list[int]:
        """Return each key's row, or 0 for a key that has none."""
        # Every lookup waits for this loop, so it uses locals, and inlines `_bucket` and `key`.
        stored = self._keys
        first = self._first
        following = self._next
        mask = self._mask
        last = self.last_row
        rows = []
        for key in keys:
            bucket = hash(key) & mask
            row = first[bucket if bucket <= last else bucket & (mask >> 1)]
            while row:
                start = row * KEY_BYTES
                if stored[start : start + KEY_BYTES] == key:
                    break
                row = following[row]
            rows.append(row)
        return rows

    def add(self, key: bytes) -> int:
        """Add a key that the table lacks. Returns its row, or 0 if the table is full."""
        if self._free:
            row = self._free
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
        """Remove the key in this row. A later `add` may use the row again."""
        bucket = self._bucket(self.key(row))
        previous = self._first[bucket]
        if previous == row:
            self._first[bucket] = self._next[row]
        else:
            while self._next[previous] != row:
                previous = self._next[previous]
            self._next[previous] = self._next[row]
        self._next[row] = self._free
        self._free = row
        self.count -= 1

    def _bucket(self, key: bytes) -> int:
        bucket = hash(key) & self._mask
        if bucket <= self.last_row:
            return bucket
        # That bucket does not exist yet, so the key is still in the one that it will be split from.
        return bucket & (self._mask >> 1)

    def _link(self, row: int, key: bytes) -> None:
        """Put a row at the front of its key's bucket."""
        bucket = self._bucket(key)
        self._next[row] = self._first[bucket]
        self._first[bucket] = row

    def _grow(self) -> int:
        """Add a row and a bucket, split one older bucket, and return the new row."""
        self.last_row += 1
        self._mask |= self.last_row
        split = self.last_row & (self._mask >> 1)
        row = self._first[split]
        self._first[split] = 0
        while row:
            following = self._next[row]
            self._link(row, self.key(row))
            row = following
        return self.last_row
