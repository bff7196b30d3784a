"""The server's side of a client: its session, and each call that it makes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ucm.store import protocol
from ucm.store.core.holds import ReadLease, Reservation
from ucm.store.core.memory.chunk import Chunk


@dataclass(eq=False)
class Session:
    """One client, which may be several processes, such as a scheduler and its workers."""

    send: Callable[[bytes], None]
    opened_at: float = 0.0
    heard_at: float = 0.0  # When the session's last message came.
    is_engine: bool = False  # The client has made a call that only engines make.
    has_workers: bool = False  # Other processes have joined the session.
    # Each hold goes by the id of the call that made it.
    holds: dict[int, ReadLease | Reservation] = field(default_factory=dict)
    flushing: list[int] = field(default_factory=list)  # The ids of the flushes that wait.
    chunks_lost: int = 0  # `Cache.chunks_lost` at the session's start, or at its last flush.
    pool_size: int | None = None  # The size that the client was last told, if any.

    @property
    def may_be_engine(self) -> bool:
        """Whether the client is or seems an engine, whose workers may be the first to join."""
        return self.is_engine or self.has_workers

    def lease(self, call_id: int) -> ReadLease | None:
        hold = self.holds.get(call_id)
        return hold if isinstance(hold, ReadLease) else None

    def held_chunks(self) -> Iterator[Chunk]:
        for hold in self.holds.values():
            yield from hold.chunks.values() if isinstance(hold, ReadLease) else hold.lengths

    def reply(self, call_id: int, result: object, error: str | None = None) -> None:
        self.send(protocol.encode(call_id, error, result))


@dataclass(slots=True)
class IncomingCall:
    """Tells a handler who has sent its message, and lets it reply now or later."""

    session: Session
    id: int

    def reply(self, result: object) -> None:
        self.session.reply(self.id, result)
