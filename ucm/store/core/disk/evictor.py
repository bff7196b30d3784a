"""Decides which file leaves the disk next.

This is the only part of the disk tier that knows the eviction policy. The policy gives each chunk
a *level*, which the index and the chunk's file carry. Within a level, the oldest chunk goes first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from ucm.store.core.disk.index import NO_LEVEL, Index
from ucm.store.core.disk.quota import Quota
from ucm.store.core.eviction.levels import Worths, levels_of, place_of
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.memory.evictor import GradedKeys

AGE_NS = 50_000_000  # The unit in which the policy counts ages. It tells them apart for nine days.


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

    def count_known(self, chain: Sequence[bytes]) -> int:
        """Return how many chunks at the head of a chain some finished request has used."""

    def finish(self, graded: list[GradedKeys], now_ns: int) -> dict[bytes, int]:
        """Note that a request has ended. Returns a level for each of its keys, in their order."""

    def tick(self) -> None:
        """Do periodic work. This is called only while the disk responds."""


class DefaultDiskEvictor:
    """Evicts what the policy values least. See `DiskEvictor` for the methods."""

    ready = True

    def __init__(self, index: Index, quota: Quota, now_ns: Callable[[], int]) -> None:
        """`now_ns` is the clock by which the index ranks its chunks."""
        self.policy: Worths[bytes] = Worths(place_of)
        self._index = index
        self._quota = quota
        self._now_ns = now_ns

    def victims(self, newcomer: Chunk | None) -> Iterator[int]:
        return iter(self.next_victim, 0)

    def next_victim(self) -> int:
        """Return the row that the policy values least, or 0 if the index is empty."""
        return self._index.first(self._level_to_evict)

    def add(self, chunk: Chunk) -> None:
        pass

    def count_known(self, chain: Sequence[bytes]) -> int:
        levels = self._index.levels(chain)
        return levels.index(NO_LEVEL) if NO_LEVEL in levels else len(levels)

    def finish(self, graded: list[GradedKeys], now_ns: int) -> dict[bytes, int]:
        levels = levels_of(graded)
        chunks_that_fit = len(self._index) * self._quota.size // max(self._index.total, 1)
        self.policy.use(levels, now_ns // AGE_NS, chunks_that_fit)
        return levels

    def tick(self) -> None:
        pass

    def _level_to_evict(self, oldest_ranks: Mapping[int, int]) -> int:
        now = self._now_ns()
        ages = ((level, (now - rank) / AGE_NS) for level, rank in oldest_ranks.items())
        return self.policy.first_to_go(ages)
