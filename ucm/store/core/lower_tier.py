"""What the cache asks of each tier below memory. A new kind of tier implements `LowerTier`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from ucm.store.chunk import Header
from ucm.store.core.eviction.policy import Run
from ucm.store.core.io_threads import IoThreads
from ucm.store.core.memory.tier import Chunk, Memory
from ucm.store.core.throughput import Throughput
from ucm.store.features.tenants.usage import UNKNOWN
from ucm.store.protocol import Tier, TierStatus


class LowerTier(ABC):
    """Only `close` blocks. The other methods and their callbacks run on the server's loop."""

    tier: Tier

    def __init__(self, memory: Memory, jobs: IoThreads) -> None:
        self.jobs = jobs
        self.speed = Throughput()
        self.down = False  # It does not answer, and is left out until a health check passes.
        self.refuses = False  # The last write failed.
        self.chunks_written = 0
        self.chunks_lost = 0  # Dirty chunks that will never be written.
        self._memory = memory

    @property
    def shared(self) -> bool:
        """Whether other servers write to it, so that only `discover` tells what it has."""
        return True

    @property
    def may_have_more(self) -> bool:
        """Whether `discover` could find chunks that are not known yet."""
        return self.shared

    @property
    def indexed(self) -> bool:
        """Whether its start-up is over: it has learnt what it held before this server began."""
        return True

    @property
    @abstractmethod
    def skew_ns(self) -> int:
        """From this host's clock to the tier's. 0 if that is not known."""

    # Looking up, and reading.

    @property
    @abstractmethod
    def probes(self) -> int:
        """How many keys one `discover` can cheaply ask about."""

    @abstractmethod
    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        """Make `size_of` right for these keys. Returns how often `done` will be called."""

    @abstractmethod
    def size_of(self, key: bytes) -> int | None:
        """The stored bytes of a chunk that is known to be readable now."""

    @abstractmethod
    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        """Those of the keys that have a `size_of`. Every miss waits for this."""

    @abstractmethod
    def keeps(self, key: bytes) -> bool:
        """Whether the tier has the chunk or is writing it, and this server would learn of its
        loss. An engine need not save such a chunk again."""

    @abstractmethod
    def read(
        self,
        key: bytes,
        slot: memoryview,
        done: Callable[[Header | None], None],
        release: Callable[[], None],
    ) -> None:
        """Fill and verify a slot. `done` gets None on any failure. `release` follows it, once no
        thread can touch the slot."""

    def tenant_of(self, key: bytes) -> int:
        """As far as that is known without reading the chunk."""
        return UNKNOWN

    def count_returned(self, chain: Sequence[bytes]) -> int:
        """How many of the first chunks an earlier request is known to have ended with."""
        return 0

    # Writing. A chunk in memory is *dirty* while the tier lacks it, and should get it.

    @abstractmethod
    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        """These chunks have just been saved. Another engine waits for `urgent` ones."""

    @abstractmethod
    def confirm(self, chunk: Chunk) -> None:
        """Another engine waits for this older chunk: see that the tier still has it."""

    @abstractmethod
    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        """Pass on what memory has of a chain, and the tier lacks."""

    def finish(self, runs: list[Run[bytes]]) -> None:  # noqa: B027 - Most tiers take every chunk.
        """A request has ended, and the policy has graded its chunks."""

    @abstractmethod
    def unwritten(self) -> list[bytes]:
        """The keys that the tier should still get, for a server that takes over the pool."""

    def resume(self, chunks: Iterable[Chunk]) -> None:
        """These were `unwritten` in the server from which this one has taken over."""
        self.add(chunks, urgent=False)

    @abstractmethod
    def is_dirty(self, key: bytes) -> bool: ...

    @abstractmethod
    def is_clean(self) -> bool:
        """Whether every chunk that was dirty has been written, or counted as lost."""

    @abstractmethod
    def flushed(self) -> bool:
        """Whether the tier has all that it can take for now."""

    # Upkeep.

    @abstractmethod
    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used, its head last, so that its end is evicted first."""

    @abstractmethod
    def forget(self, keys: Iterable[bytes]) -> None:
        """These chunks have been deleted from the tier, or are to be written again."""

    @abstractmethod
    def discard(self, keys: Iterable[bytes]) -> None:
        """Nobody is expected to want these again: delete them, if the tier deletes at all."""

    @abstractmethod
    def invalidate(self, keys: Iterable[bytes]) -> None:
        """The tier's copies of these must not be served. They count as absent from now on, and
        are deleted as soon as that can be done, or else replaced by the next save."""

    @abstractmethod
    def is_writing(self, key: bytes) -> bool:
        """Whether a write of this key is queued or under way."""

    @abstractmethod
    def tick(self) -> None:
        """Take in the jobs that have ended, and start those that are due."""

    def read_clock(self) -> bool:
        """Keep `skew_ns` current; only `max_age` needs it. False until the first try has ended."""
        return self.indexed

    def status(self) -> TierStatus:
        return TierStatus(readable=not self.down, writable=not self.down and not self.refuses)

    @abstractmethod
    def close(self) -> None:
        """Blocks. The server is about to end."""
