"""Which chunk leaves memory first: the one that promises the fewest hits for the time it stays.

The policy learns that from all requests, also those whose chunks it has evicted. So it keeps a long
chat over a document that was seen once, and when memory is too small to hold every chat until its
next turn, it holds some of them for long enough. Until it has learnt anything, it is LRU.

Time is counted in chunks used, so nothing here knows a clock.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from ucm.store.eviction.reuse_model import GRADES, ReuseModel, Traits

Key = TypeVar("Key", bound=Hashable)

HISTORY = 100_000  # Chunks that are remembered, or four for each that is kept if that is more.
HISTORY_RUNS = 20_000  # Or as many as chunks are kept. This bounds the time of a lesson.
LESSON = 1000  # Time between two lessons, at first.
HOT = 40  # A chain that has come back this often, such as a system prompt, is no example of others.
HOT_GRADE = 3 * GRADES


class Past(NamedTuple):
    """How some chunks came to be used."""

    returns: int = 0  # Of their chain.
    gap: int = 0  # Since the use before.
    extends: bool | None = None  # Whether this use took in all of that one.


@dataclass(eq=False, slots=True)
class Run(Generic[Key]):
    """Chunks with the same past that one request used."""

    keys: list[Key]  # Head first. Some may belong to later runs by now.
    count: int  # Of those that do not.
    kept: int  # The keys from here on have been evicted.
    returns: int
    traits: Traits
    grade: int
    time: int
    end: Key | None  # Of the request's chain, unless longer ones were known to go on from there.


class Policy(Generic[Key]):
    def __init__(self, share: float = 1.0, patience: float = 0.0) -> None:
        """One that is told of only a `share` of all chunks remembers as long, with less. With
        `patience`, it waits at least that part of its age for its next lesson, up to a limit."""
        self._share, self._patience = share, patience
        self._time, self._lesson_at = 0, LESSON
        self._hazards = ReuseModel()
        self._runs: dict[Key, Run[Key]] = {}
        self._history: OrderedDict[Run[Key], None] = OrderedDict()  # Oldest first, as each queue.
        self._queues: dict[int, OrderedDict[Run[Key], None]] = {}  # By grade.
        self._forgotten: list[Key] = []  # And not evicted yet.
        self._leaving: Run[Key] | None = None  # The least worth, until the next use.

    def use(self, chain: Sequence[Key], reply: int, kept: int, ends: Sequence[Key] = ()) -> None:
        """A request has ended, after `reply` tokens. `ends` are its chunks that the next turn's
        chain will not hold, such as a short one. Memory holds `kept` chunks."""
        known = [(run, list(keys)) for run, keys in groupby([*chain, *ends], self._runs.get)]
        new = sum(len(keys) for run, keys in known if not run)
        self._time, self._leaving = self._time + len(chain) + len(ends), None
        last = self._runs.get(chain[-1]) if chain else None
        end = chain[-1] if chain and (not last or last.end == chain[-1]) else None
        parts: list[tuple[Past, list[Key]]] = []
        past = Past()
        for run, keys in known:
            if run:
                past = Past(run.returns + 1, self._time - run.time, run.end in keys)
                self._remove(run, len(keys), used=True)
            if parts and parts[-1][0].returns == past.returns:
                parts[-1][1].extend(keys)
            else:
                parts.append((past, keys))
            if not run or not past.extends:  # Else what follows is the next turn of a chat.
                past = Past()
        for past, keys in reversed(parts):  # The head is the youngest.
            returns = min(past.returns, 4) + (past.returns >= 6) + (past.returns >= 10)
            added = (past.returns > 0, min(new.bit_length(), 7))
            traits = (returns, added, past.gap.bit_length(), past.extends, reply.bit_length())
            grade = self._hazards.grade(traits) if past.returns < HOT else HOT_GRADE
            self._add(Run(keys, len(keys), len(keys), past.returns, traits, grade, self._time, end))
        most_chunks, most_runs = HISTORY * self._share, HISTORY_RUNS * self._share + kept
        while len(self._runs) > max(most_chunks, 4 * kept) or len(self._history) > most_runs:
            self._forget(next(iter(self._history)))
        if self._time >= self._lesson_at:
            pause = int(min(self._time, 4 * HISTORY) * self._patience)
            self._lesson_at = self._time + max(LESSON, len(self._history) // 2, pause)
            runs = (run for run in self._history if run.returns < HOT)
            self._hazards.learn(((r.traits, self._time - r.time, r.count) for r in runs), 6 * kept)

    def evict(self) -> Key | None:
        """The next key to go, from the end of its chain. It may be gone already."""
        if self._forgotten:
            return self._forgotten.pop()
        while self._queues:
            # Worth rises with age and then falls, so the least is at one end of a queue.
            queues = self._queues.values()
            ends = (next(direction(queue)) for queue in queues for direction in (iter, reversed))
            run = self._leaving = self._leaving or min(ends, key=self._rank)
            while run.kept:
                run.kept -= 1
                if self._runs.get(key := run.keys[run.kept]) is run:
                    return key
            self._dequeue(run)
            self._leaving = None
        return None

    def _rank(self, run: Run[Key]) -> tuple[float, int, int]:
        return self._hazards.worth(run.grade, self._time - run.time), run.time, run.returns

    def _add(self, run: Run[Key]) -> None:
        self._runs.update(dict.fromkeys(run.keys, run))
        self._history[run] = None
        self._queues.setdefault(run.grade, OrderedDict())[run] = None

    def _remove(self, run: Run[Key], count: int, used: bool) -> None:
        if run.returns < HOT:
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
        if run in (queue := self._queues.get(run.grade, ())):
            del self._queues[run.grade][run]
            if not queue:
                del self._queues[run.grade]
