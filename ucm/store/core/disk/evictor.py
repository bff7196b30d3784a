"""Decides which file leaves the disk next."""

from collections.abc import Callable, Iterator
from typing import Protocol

from ucm import runtime
from ucm.store.core.disk.index import Index
from ucm.store.core.eviction.history import Run, UseHistory
from ucm.store.core.eviction.order import EvictionOrder
from ucm.store.core.memory.chunk import Chunk

# A file counts as used again if its time is this much later than the policy last heard of it.
SAME_USE_NS = 10**9


class DiskEvictor(Protocol):
    """Names the files to evict. A feature may replace `Disk.evictor` with a wrapper."""

    @property
    def ready(self) -> bool:
        """Whether it knows enough to evict. Until then, only urgent chunks are written."""

    def victims(self, newcomer: Chunk | None) -> Iterator[int]:
        """Yield the index's rows in the order in which they should make room for `newcomer`.

        The caller takes each row out of the order before it asks for the next.
        """

    def add(self, chunk: Chunk) -> None:
        """Note that a chunk has entered the index, and is about to be written."""

    def finish(self, runs: list[Run[bytes]]) -> None:
        """Note that a request has ended, whose chunks the policy has grouped into these runs."""

    def tick(self) -> None:
        """Do periodic work. This is called only while the disk responds."""


class DefaultDiskEvictor:
    """Evicts what the policy values least. See `DiskEvictor` for the methods.

    The policy does not know a file from before the store's start, one that another store has
    written, or one that it has forgotten. Such a file goes when it is the least recently used.
    """

    ready = True

    def __init__(self, index: Index, history: UseHistory[bytes], now_ns: Callable[[], int]) -> None:
        """`now_ns` is the clock by which the index dates each use."""
        self._index = index
        self._history = history
        self._order = EvictionOrder(history)
        self._now_ns = now_ns
        self._named: bytes | None = None  # This is the policy's next victim, until it is evicted.

    def victims(self, newcomer: Chunk | None) -> Iterator[int]:
        return iter(self.next_victim, 0)

    def next_victim(self) -> int:
        """Return the row to evict next, or 0 if the index is empty. It stays in the index."""
        row = self._row_to_evict(self._named)
        if row:
            return row
        oldest = self._index.first()
        if not oldest or not self._order.ranks(self._index.table.key(oldest)):
            return oldest
        for key in self._order.next_keys(runtime.now()):
            row = self._row_to_evict(key)
            if row:
                self._named = key
                return row
        return oldest

    def add(self, chunk: Chunk) -> None:
        pass

    def finish(self, runs: list[Run[bytes]]) -> None:
        self._order.add(runs)
        now_ns = self._now_ns()
        for run in runs:
            run.stamped_ns = now_ns
        if any(self._named in run.keys for run in runs):
            self._named = None

    def tick(self) -> None:
        pass

    def _row_to_evict(self, key: bytes | None) -> int:
        """Return 0 if the file is gone, or has been used since the policy last heard of it.

        A request that still runs, or another store on the same folder, may have used it.
        """
        run = self._history.run_of(key) if key else None
        row = self._index.table.row(key) if key else 0
        if not (run and row and self._index.values[row]):
            return 0
        return row if self._index.last_use(row) <= run.stamped_ns + SAME_USE_NS else 0
