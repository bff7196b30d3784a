"""Keeps a client that has stalled, as by SIGSTOP, from holding up the others.

A session is *unresponsive* once it has been silent for a while, and another session has spoken. It
may go on at any moment, in the middle of a copy, so the store takes back only the leases that it
has declared idle. Its other chunks keep their room, but nobody waits for them. An engine in a long
step looks the same, so the session's next message ends the stall. Its expired leases then hold
again only if their chunks have stayed in place.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ucm import runtime
from ucm.monitor import Monitor
from ucm.settings import format_size
from ucm.store.core.holds import ReadLease
from ucm.store.core.leaser import Leaser
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.memory.tier import Memory
from ucm.store.core.session import Session

UNRESPONSIVE_SECONDS = 1.0  # A client that waits for an answer pings four times in this time.
WARN_SECONDS = 30.0  # After this much silence, the log tells how much room the client keeps.


@dataclass
class _Stall:
    """What is known of one unresponsive session."""

    unanswered: list[ReadLease] = field(default_factory=list)  # These leases are not settled yet.
    held: list[Chunk] = field(default_factory=list)  # These count as held by a stalled client.
    warned: bool = False


class StalledClients:
    """Notices unresponsive sessions, and sets their holds aside until they speak again."""

    def __init__(self, memory: Memory, leaser: Leaser, monitor: Monitor) -> None:
        self._memory = memory
        self._leaser = leaser
        self._monitor = monitor
        self._stalls: dict[Session, _Stall] = {}
        self._heard_at = 0.0  # When the last message of any session came.

    def hear(self, session: Session) -> None:
        """Note a message from the session, before it is handled."""
        self._heard_at = runtime.now()
        session.heard_at = self._heard_at
        self.end_stall(session)

    def end_stall(self, session: Session) -> None:
        """Give a session its holds back, because it has spoken or is about to be closed."""
        stall = self._stalls.pop(session, None)
        if not stall:
            return
        self._memory.end_stalled_holds(stall.held)
        for hold in session.holds.values():
            if isinstance(hold, ReadLease):
                hold.unresponsive = False
            else:
                for chunk in hold.lengths:
                    self._memory.restore(chunk)

    def tick(self, sessions: Iterable[Session]) -> None:
        silent_since = self._heard_at - UNRESPONSIVE_SECONDS
        for session in sessions:
            if session.holds and session.heard_at < silent_since and session not in self._stalls:
                self._stalls[session] = self._begin_stall(session)
        for session, stall in self._stalls.items():
            if stall.unanswered:
                self._settle_leases(stall)
            if not stall.warned and self._heard_at - session.heard_at > WARN_SECONDS:
                self._warn(stall)

    def _begin_stall(self, session: Session) -> _Stall:
        stall = _Stall()
        for hold in session.holds.values():
            if isinstance(hold, ReadLease):
                hold.unresponsive = True
                stall.unanswered.append(hold)
                continue
            for chunk in hold.lengths:
                # A decoder that waits for a prefiller would rather go on waiting than prefill.
                self._memory.hide(chunk, overdue=not hold.urgent)
            self._set_aside(stall, hold.lengths)
        return stall

    def _settle_leases(self, stall: _Stall) -> None:
        """Expire a lease only after replying, so that `Use` can check the offsets we sent."""
        leases = stall.unanswered
        stall.unanswered = []
        for lease in leases:
            if not lease.answered:
                stall.unanswered.append(lease)
            elif lease.idle:
                self._leaser.expire(lease)
            else:
                self._set_aside(stall, lease.chunks.values())

    def _set_aside(self, stall: _Stall, chunks: Iterable[Chunk]) -> None:
        held = list(chunks)
        self._memory.add_stalled_holds(held)
        stall.held += held

    def _warn(self, stall: _Stall) -> None:
        stall.warned = True
        size = sum(chunk.size for chunk in set(stall.held))
        if size:
            message = f"keeps {format_size(size)} for a client that has fallen silent"
            self._monitor.note("silent_clients", message)
