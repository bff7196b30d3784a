"""What the cache asks of each tier below memory. A new kind of tier implements `LowerTier`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from ucm.store.chunk import Header
from ucm.store.core.admission import AdmissionRule
from ucm.store.core.eviction.history import Run
from ucm.store.core.io_threads import IoThreads
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.memory.tier import Memory
from ucm.store.core.throughput import Throughput
from ucm.store.protocol import Tier, TierStatus


class LowerTier(ABC):
    """A tier below memory, such as the disk. It does its I/O as `jobs` on threads.

    Only `close` blocks. The other methods and their callbacks run on the server's loop.
    """

    tier: Tier

    def __init__(self, memory: Memory, jobs: IoThreads) -> None:
        self.jobs = jobs
        self.admission = AdmissionRule()
        self.speed = Throughput()
        self.down = False  # The tier does not answer, and is left out until a health check passes.
        self.last_write_failed = False  # The last write failed.
        self.chunks_written = 0
        self.chunks_lost = 0  # This counts the dirty chunks that will never be written.
        self._memory = memory

    @property
    def shared(self) -> bool:
        """Whether other servers write to the tier, so that only `discover` tells what it has."""
        return True

    @property
    def may_have_more(self) -> bool:
        """Whether `discover` could find chunks that are not known yet."""
        return self.shared

    @property
    def indexed(self) -> bool:
        """Whether the tier has learned what it held before this server began."""
        return True

    @property
    @abstractmethod
    def skew_ns(self) -> int:
        """How far the tier's clock is ahead of this host's, or 0 if that is not known."""

    # Looking up, and reading.

    @property
    @abstractmethod
    def probes(self) -> int:
        """How many keys one `discover` can cheaply ask about."""

    @abstractmethod
    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        """Ask the storage about these keys, so that `size_of` is right for them.

        Returns the number of jobs that it has started. Each one calls `done` when it ends. Nobody
        waits for an answer after `deadline`.
        """

    @abstractmethod
    def size_of(self, key: bytes) -> int | None:
        """Return the bytes of a chunk's slot, or None unless it is known to be readable now.

        A tier learns that from the stored size, with `chunk.expanded_size`.
        """

    @abstractmethod
    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return those of the keys that have a `size_of`. Every miss waits for this."""

    @abstractmethod
    def keeps(self, key: bytes) -> bool:
        """Whether the tier has or is writing the chunk, and this server would learn of its loss.

        An engine need not save such a chunk again.
        """

    @abstractmethod
    def read(
        self,
        key: bytes,
        slot: memoryview,
        done: Callable[[Header | None], None],
        release: Callable[[], None],
    ) -> None:
        """Read a chunk into a slot, and verify it.

        `done` gets the chunk's header, or None on any failure. `release` is called after `done`,
        once no thread can touch the slot.
        """

    def count_chunks(self) -> int:
        """Return the number of chunks that the tier evicts by the policy, or 0 if it does not."""
        return 0

    # Writing. A chunk in memory is *dirty* while the tier lacks it, and should get it.

    @abstractmethod
    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        """Note chunks that have just been saved. Another engine waits for `urgent` ones."""

    @abstractmethod
    def confirm(self, chunk: Chunk) -> None:
        """Make sure that the tier still has an older chunk, for which another engine waits."""

    @abstractmethod
    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        """Write those chunks of a chain that memory has and the tier lacks."""

    def finish(self, runs: list[Run[bytes]]) -> None:  # noqa: B027 - Most tiers need not know.
        """Note that a request has ended, whose chunks the policy has grouped into these runs."""

    @abstractmethod
    def unwritten(self) -> list[bytes]:
        """Return the keys that the tier should still get, for a server that takes over the pool."""

    def resume(self, chunks: Iterable[Chunk]) -> None:
        """Write the chunks that were `unwritten` in the server that had the pool before."""
        self.add(chunks, urgent=False)

    @abstractmethod
    def is_dirty(self, key: bytes) -> bool:
        """Whether the chunk waits for its write to begin."""

    def still_needs(self, key: bytes) -> bool:
        """Whether the tier may yet have to write this chunk from memory."""
        return self.is_dirty(key)

    @abstractmethod
    def is_clean(self) -> bool:
        """Whether every chunk that was dirty has been written, or counted as lost."""

    @abstractmethod
    def flushed(self) -> bool:
        """Whether the tier has all that it can take for now."""

    # Upkeep.

    @abstractmethod
    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used. Its head counts as used last, so its end is evicted first."""

    @abstractmethod
    def forget(self, keys: Iterable[bytes]) -> None:
        """Treat these chunks as absent, because they were deleted or must be written again."""

    @abstractmethod
    def discard(self, keys: Iterable[bytes]) -> None:
        """Delete chunks that nobody is expected to want again, if the tier deletes at all."""

    @abstractmethod
    def invalidate(self, keys: Iterable[bytes]) -> None:
        """Never serve the tier's present copies of these chunks.

        They count as absent from now on. They are deleted as soon as that can be done, or else
        replaced by the next save.
        """

    @abstractmethod
    def is_writing(self, key: bytes) -> bool:
        """Whether a write of this key is queued or under way."""

    @abstractmethod
    def tick(self) -> None:
        """Take in the jobs that have ended, and start those that are due."""

    def read_clock(self) -> bool:
        """Keep `skew_ns` current, for `max_age`. Returns False until the first try has ended."""
        return self.indexed

    def status(self) -> TierStatus:
        return TierStatus(
            readable=not self.down, writable=not self.down and not self.last_write_failed
        )

    @abstractmethod
    def close(self) -> None:
        """Tidy up before the server ends. This may block."""
