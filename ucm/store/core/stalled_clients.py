"""Keeps a client that has stopped, as by SIGSTOP, from holding up the others.

A session is *away* once it has been silent for a while, and another has spoken. It may go on at any
moment, in the middle of a copy, so the store takes back only the leases that it has declared idle.
Its other chunks are *stranded*: they keep their room, but nobody waits for them. An engine in a
long step is away too, so the session's next message undoes all of this.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from ucm import runtime
from ucm.monitor import Monitor
from ucm.settings import format_size
from ucm.store.core.holds import Lease, Reservation
from ucm.store.core.memory.tier import Chunk, Memory

AWAY_SECONDS = 1.0  # A client that waits for an answer pings four times in this time.
WARN_SECONDS = 30.0  # Of silence, before the log tells of the room that it costs.


class Holder(Protocol):
    holds: dict[int, Lease | Reservation]
    heard_at: float


@dataclass
class _Absence:
    unanswered: list[Lease] = field(default_factory=list)
    stranded: list[Chunk] = field(default_factory=list)
    warned: bool = False


class Absences:
    def __init__(self, memory: Memory, monitor: Monitor) -> None:
        self._memory, self._monitor = memory, monitor
        self._away: dict[Holder, _Absence] = {}
        self._heard_at = 0.0  # From any session.

    def hear(self, session: Holder) -> None:
        """Call before each of a session's messages."""
        session.heard_at = self._heard_at = runtime.now()
        self.end(session)

    def end(self, session: Holder) -> None:
        """The session is back, or about to be closed."""
        if not (absence := self._away.pop(session, None)):
            return
        self._memory.unstrand(absence.stranded)
        for hold in session.holds.values():
            if isinstance(hold, Lease):
                hold.away = False
                continue
            for chunk in hold.lengths:
                self._memory.restore(chunk)

    def tick(self, sessions: Iterable[Holder]) -> None:
        silent_since = self._heard_at - AWAY_SECONDS
        for session in sessions:
            if session.holds and session.heard_at < silent_since and session not in self._away:
                self._away[session] = self._begin(session)
        for session, absence in self._away.items():
            if absence.unanswered:
                self._settle_leases(absence)
            if not absence.warned and self._heard_at - session.heard_at > WARN_SECONDS:
                absence.warned = True
                if size := sum(chunk.size for chunk in set(absence.stranded)):
                    message = f"keeps {format_size(size)} for a client that has fallen silent"
                    self._monitor.note("silent_clients", message)

    def _begin(self, session: Holder) -> _Absence:
        absence = _Absence()
        for hold in session.holds.values():
            if isinstance(hold, Lease):
                hold.away = True
                absence.unanswered.append(hold)
                continue
            for chunk in hold.lengths:
                # A decoder that waits for a prefiller would rather go on waiting than prefill.
                self._memory.withdraw(chunk, overdue=not hold.urgent)
            self._strand(absence, hold.lengths)
        return absence

    def _settle_leases(self, absence: _Absence) -> None:
        """Only an answered one, because its answer must name the places that it remembers."""
        leases, absence.unanswered = absence.unanswered, []
        for lease in leases:
            if not lease.answered:
                absence.unanswered.append(lease)
            elif lease.idle:
                lease.expire(self._memory)
            else:
                self._strand(absence, (lease.chunks or {}).values())

    def _strand(self, absence: _Absence, chunks: Iterable[Chunk]) -> None:
        stranded = list(chunks)
        self._memory.strand(stranded)
        absence.stranded += stranded
