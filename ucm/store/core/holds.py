"""What a client holds in the pool: leases to read from, and reservations to write into."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ucm.store.core.memory.tier import Chunk, Memory
from ucm.store.protocol import Slot, Tier


@dataclass(eq=False)
class Lease:
    keys: list[bytes] = field(default_factory=list)
    answer: Callable[[list[Slot | None]], None] = lambda _: None
    hurry_at: float = 0.0  # From this time on, it takes what room there is.
    deadline: float = 0.0
    chunks: dict[bytes, Chunk] | None = None  # None while it waits for room.
    sources: dict[bytes, Tier] = field(default_factory=dict)  # Where chunks are being read from.
    size: int = 0  # Bytes that it was admitted for.
    lacks: bytes = b""  # While it waits for room: a key that it would have to read.
    answered: bool = False
    idle: bool = False  # Its client will not touch the chunks without asking first.
    away: bool = False  # Its client has fallen silent.
    _expired: dict[Chunk, int] = field(default_factory=dict)  # With the offsets that it gave out.

    def expire(self, memory: Memory) -> None:
        """Let go of the chunks of an idle lease."""
        chunks, self.chunks = (self.chunks or {}).values(), {}
        self._expired |= {chunk: chunk.offset for chunk in chunks if chunk.length is not None}
        memory.end_lease(chunks)

    def use(self, memory: Memory, allowance: int) -> bool:
        """Whether its answer is still right. If so, it stays right until the next idle time. An
        expired lease takes its chunks again, if all are where they were and within `allowance`."""
        if any(chunk.dropped for chunk in (self.chunks or {}).values()):
            return False
        if expired := self._expired:
            if any(chunk.dropped or chunk.offset != offset for chunk, offset in expired.items()):
                return False
            if sum(chunk.size for chunk in expired if not chunk.leases) > max(allowance, 0):
                return False
            self.chunks, self._expired = {chunk.key: chunk for chunk in expired}, {}
            memory.lease(expired)
        self.idle = False
        return True


@dataclass(eq=False)
class Reservation:
    chain: list[bytes]
    urgent: bool  # Another engine waits for these chunks.
    lengths: dict[Chunk, int] = field(default_factory=dict)
