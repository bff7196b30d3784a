"""What a client holds in the pool: leases to read from, and reservations to write into."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ucm.store.core.memory.chunk import Chunk
from ucm.store.protocol import Slot, Tier


@dataclass(eq=False)
class ReadLease:
    """Keeps chunks in their slots while a client copies from them.

    A lease first waits for room. Once it is *granted*, it holds its chunks, and waits for those
    that are still being filled. Then it is *answered*, and lasts until the client releases it.
    """

    keys: list[bytes] = field(default_factory=list)
    answer: Callable[[list[Slot | None]], None] = lambda _: None
    hurry_at: float = 0.0  # From this time on, the lease takes what room there is.
    deadline: float = 0.0  # At this time it is answered with what it has.
    granted: bool = False
    answered: bool = False
    chunks: dict[bytes, Chunk] = field(default_factory=dict)  # The chunks that it holds.
    sources: dict[bytes, Tier] = field(default_factory=dict)  # Where chunks are being read from.
    granted_bytes: int = 0  # The room that it took. It is 0 if every chunk was in memory.
    first_to_read: bytes = b""  # While it waits for room, this is a key that memory lacks.
    counts_as_use: bool = True  # If false, its chunks keep their place in the order of use.
    idle: bool = False  # The client will send `Use` before it touches the chunks again.
    unresponsive: bool = False  # The client has stalled.
    # These chunks were let go while the lease was idle. Each has the offset that the client knows.
    expired: dict[Chunk, int] = field(default_factory=dict)


@dataclass(eq=False)
class Reservation:
    """Keeps empty slots for a client until it has filled them."""

    chain: list[bytes]
    urgent: bool  # Another engine waits for these chunks.
    lengths: dict[Chunk, int] = field(default_factory=dict)  # The bytes of each chunk's payload.
