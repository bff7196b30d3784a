"""Which chunk leaves memory first: the one that promises the fewest hits for the time it stays.

The policy learns that from all requests, also those whose chunks it has evicted. So it keeps a long
chat over a document that was seen once, and when memory is too small to hold every chat until its
next turn, it holds some of them for long enough. Until it has learnt anything, it is LRU.

Time is counted in chunks used, so nothing here knows a clock.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from ucm.store.core.eviction.reuse_model import (
    GRADES,
    Knowledge,
    Outcome,
    ReuseModel,
    Traits,
    age_bin,
)

Key = TypeVar("Key", bound=Hashable)

HISTORY = 100_000  # Chunks that are remembered, or four for each that is kept if that is more.
HISTORY_RUNS = 20_000  # Or as many as chunks are kept. This bounds the time of a lesson.
MAX_SESSIONS = 20_000  # The latest are remembered.
LESSON = 1000  # Time between two lessons, at first.
HORIZON = 10  # No chunk is expected to stay for longer than so many times the chunks that are kept.
HOT = 40  # A chain that has come back this often, such as a system prompt, is no example of others.
HOT_GRADE = 5 * GRADES
ANYBODY = 0  # In place of a tenant's number. It is also that of an unknown one.
_APART = 100  # Between values of a trait that have nothing to learn from each other.


class Origin(NamedTuple):
    """What is known of a request, besides its chunks."""

    tenant: int = ANYBODY
    session: Hashable = None  # The same for each request of a chat or an agent, if its client says.
    # So many of its first chunks have been used before, though the policy may have forgotten that.
    returned: int = 0


class Past(NamedTuple):
    """How some chunks came to be used."""

    returns: int = 0  # Of their chain.
    pace: float = 0.0  # The mean time between their last few uses. 0 if unknown.
    extends: bool | None = None  # Whether this use took in all of the one before.


@dataclass(eq=False, slots=True)
class Run(Generic[Key]):
    """Chunks with the same past that one request used."""

    keys: list[Key]  # Head first. Some may belong to later runs by now.
    count: int  # Of those that do not.
    kept: int  # The keys from here on have been evicted.
    past: Past
    traits: Traits
    grade: int  # The higher, the likelier they are to be used again. 0 is usual.
    time: int
    end: Key | None  # Of the request's chain, unless longer ones were known to go on from there.
    tenant: int


class Policy(Generic[Key]):
    def __init__(self, share: float = 1.0, patience: float = 0.05) -> None:
        """One that is told of only a `share` of all chunks remembers as long, with less. It waits
        at least `patience` times its age for its next lesson, up to a limit."""
        self._share, self._patience = share, patience
        self._time, self._lesson_at = 0, LESSON
        self._hazards = ReuseModel()
        self._lesson: Iterator[None] | None = None
        self._runs: dict[Key, Run[Key]] = {}
        self._history: OrderedDict[Run[Key], None] = OrderedDict()  # Oldest first, as each queue.
        # By tenant and grade. Every run is in a queue of ANYBODY too.
        self._queues: dict[int, dict[int, OrderedDict[Run[Key], None]]] = {}
        self._turns: OrderedDict[Hashable, int] = OrderedDict()  # By session.
        self._forgotten: list[Key] = []  # And not evicted yet.
        self._leaving: dict[int, Run[Key]] = {}  # By tenant: the least worth, until the next use.

    def use(
        self,
        chain: Sequence[Key],
        reply: int,
        kept: int,
        ends: Sequence[Key] = (),
        origin: Origin = Origin(),  # noqa: B008 - A tuple cannot change.
    ) -> list[Run[Key]]:
        """A request has ended, after `reply` tokens. `ends` are its chunks that the next turn's
        chain will not hold, such as a short one. Memory holds `kept` chunks. Returns all of its
        chunks, graded and in order."""
        self._time, self._leaving = self._time + len(chain) + len(ends), {}
        last = self._runs.get(chain[-1]) if chain else None
        end = chain[-1] if chain and (not last or last.end == chain[-1]) else None
        used = [*chain, *ends]
        new = sum(key not in self._runs for key in used[origin.returned :])
        turn, runs = self._count_turn(origin.session), []
        for past, keys in self._recall(used, origin.returned):
            traits = _traits(past, len(chain), new, reply, turn)
            grade = self._hazards.grade(traits) if past.returns < HOT else HOT_GRADE
            size = len(keys)
            runs.append(Run(keys, size, size, past, traits, grade, self._time, end, origin.tenant))
        for run in reversed(runs):  # The head is the youngest.
            self._add(run)
        most_chunks, most_runs = HISTORY * self._share, HISTORY_RUNS * self._share + kept
        while len(self._runs) > max(most_chunks, 4 * kept) or len(self._history) > most_runs:
            self._forget(next(iter(self._history)))
        self._study(kept)
        return runs

    def evict(self, tenant: int = ANYBODY) -> Key | None:
        """The next key to go, from the end of its chain. It may be gone already."""
        if self._forgotten and tenant == ANYBODY:
            return self._forgotten.pop()
        while queues := self._queues.get(tenant):
            # Worth rises with age and then falls, so the least is at one end of a queue.
            ends = (next(way(queue)) for queue in queues.values() for way in (iter, reversed))
            run = self._leaving[tenant] = self._leaving.get(tenant) or min(ends, key=self._rank)
            while run.kept:
                run.kept -= 1
                if self._runs.get(key := run.keys[run.kept]) is run:
                    return key
            self._dequeue(run)
            del self._leaving[tenant]
        return None

    def ranks(self, key: Key, tenant: int) -> bool:
        """Whether the policy remembers the key as this tenant's."""
        return key in self._runs and self._runs[key].tenant == tenant

    def knowledge(self) -> Knowledge:
        """May be called from another thread."""
        return self._hazards.knowledge(self._waiting())

    def adopt(self, known: Knowledge) -> None:
        self._hazards, self._lesson = ReuseModel(known), None

    def _recall(self, keys: list[Key], returned: int) -> list[tuple[Past, list[Key]]]:
        """Split a request's keys by their past, and note that they have been used."""
        parts: list[tuple[Past, list[Key]]] = []
        past = Past()
        for is_old, some in ((True, keys[:returned]), (False, keys[returned:])):
            for run, group in groupby(some, self._runs.get):
                own = list(group)
                if run:
                    returns, pace, _ = run.past
                    pace += (self._time - run.time - pace) / (min(returns + 1, 8) if pace else 1)
                    past = Past(returns + 1, pace, run.end in own)
                    self._remove(run, len(own), used=True)
                elif is_old:
                    past = Past(1)
                if parts and parts[-1][0].returns == past.returns:
                    parts[-1][1].extend(own)
                else:
                    parts.append((past, own))
                if past.extends is False:  # Else what follows is the next turn of a chat.
                    past = Past()
        return parts

    def _count_turn(self, session: Hashable) -> int:
        """Which of its session's requests this is, from 1. It is 0 without a session."""
        if session is None:
            return 0
        turn = self._turns[session] = self._turns.pop(session, 0) + 1
        if len(self._turns) > MAX_SESSIONS:
            self._turns.popitem(last=False)
        return turn

    def _study(self, kept: int) -> None:
        """Do the next slice of a lesson, so that none holds up the server for long."""
        if not self._lesson and self._time >= self._lesson_at:
            pause = int(min(self._time, 4 * HISTORY) * self._patience)
            self._lesson_at = self._time + max(LESSON, pause)
            self._lesson = self._hazards.learn(self._waiting(), HORIZON * kept)
        if self._lesson and next(self._lesson, True):
            self._lesson = None

    def _waiting(self) -> Iterator[Outcome]:
        now = self._time
        for run in list(self._history):
            if run.past.returns < HOT:
                yield Outcome(run.traits, age_bin(max(now - run.time, 0)), max(run.count, 0), False)

    def _rank(self, run: Run[Key]) -> tuple[float, int, int]:
        return self._hazards.worth(run.grade, self._time - run.time), run.time, run.past.returns

    def _add(self, run: Run[Key]) -> None:
        self._runs.update(dict.fromkeys(run.keys, run))
        self._history[run] = None
        for tenant in {ANYBODY, run.tenant}:
            self._queues.setdefault(tenant, {}).setdefault(run.grade, OrderedDict())[run] = None

    def _remove(self, run: Run[Key], count: int, used: bool) -> None:
        if run.past.returns < HOT:
            self._hazards.note(run.traits, self._time - run.time, count, used)
        run.count -= count
        if run.count <= 0:
            self._history.pop(run, None)
            self._dequeue(run)

    def _forget(self, run: Run[Key]) -> None:
        self._forgotten += [key for key in run.keys[: run.kept] if self._runs.get(key) is run]
        del self._forgotten[:-HISTORY]
        for key in run.keys:
            if self._runs.get(key) is run:
                del self._runs[key]
        self._remove(run, run.count, used=False)

    def _dequeue(self, run: Run[Key]) -> None:
        for tenant in {ANYBODY, run.tenant}:
            queues = self._queues.get(tenant, {})
            if run in queues.get(run.grade, ()):
                del queues[run.grade][run]
                if not queues[run.grade]:
                    del queues[run.grade]
                if not queues:
                    del self._queues[tenant]


def _traits(past: Past, length: int, new: int, reply: int, turn: int) -> Traits:
    """`length` and `new` count the request's chunks. Sizes go by their number of binary digits."""
    has_returned = _APART * (past.returns > 0)
    return (
        _APART * (min(past.returns, 4) + (past.returns >= 6) + (past.returns >= 10)),
        int(past.pace).bit_length(),
        _APART * (None, False, True).index(past.extends),
        has_returned + min(new.bit_length(), 7),
        has_returned + length.bit_length(),
        has_returned or max(length - new, 0).bit_length(),  # As of a system prompt before them.
        (reply * reply).bit_length(),
        _APART * min(turn.bit_length(), 3) * (past.returns == 0),
    )
