"""The policy for a tier with too many chunks to keep a history of each: the disk.

There a chunk has only its last use and a *level*, which is a coarse form of its grade. Each level
is in LRU order. A sample of chunks shows what each level is worth at each age, however long the
tier keeps them, and the level whose oldest chunk is worth least gives one up.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Generic

from ucm.store.core.eviction.policy import Key, Run
from ucm.store.core.eviction.reuse_model import (
    GRADES,
    TRAITS,
    Knowledge,
    Outcome,
    ReuseModel,
    age_bin,
)

LEVELS = 16
UNGRADED = 0  # No request has ended with the chunk. It counts as a usual one.
USUAL = 7
STEP = GRADES / 2  # Grades to a level.
SAMPLE = 40_000  # Chunks that are followed, until they are used or the sample needs their place.
REACH = 4  # They are followed for about so many times as long as the tier keeps a chunk.
LESSON = 1000  # Chunks that enter the sample between two lessons, at first.

_TRAITS = [(level, *[0] * (TRAITS - 1)) for level in range(LEVELS)]


def place_of(key: bytes) -> float:
    """Keys begin with a hash. These bits of it are not those that other samples go by."""
    return int.from_bytes(key[8:12], "big") / 2**32


def levels_of(runs: list[Run[Key]]) -> dict[Key, int]:
    """For a request's chunks, in their order. None is above a chunk that it depends on."""
    backwards: dict[Key, int] = {}
    level = 1
    for run in reversed(runs):
        level = min(max(USUAL + round(run.grade / STEP), level), LEVELS - 1)
        backwards.update(dict.fromkeys(reversed(run.keys), level))
    return dict(reversed(backwards.items()))


@dataclass(eq=False, slots=True)
class _Cohort:
    """Chunks of one request, with one level."""

    level: int
    time: int
    count: int


class Worths(Generic[Key]):
    """Time is in any one unit, of which a chunk stays for at most 2**24."""

    def __init__(self, place: Callable[[Key], float]) -> None:
        """`place` spreads the keys evenly from 0 to 1."""
        self._place = place
        self._model = ReuseModel()
        self._lesson: Iterator[None] | None = None
        self._sample: OrderedDict[Key, _Cohort] = OrderedDict()  # Oldest first.
        self._cohorts: dict[_Cohort, None] = {}
        self._grades: dict[int, int] = {}  # By level, until the next lesson.
        self._now = self._entered = 0
        self._lesson_at = LESSON

    def use(self, levels: Mapping[Key, int], now: int, kept: int) -> None:
        """A request has ended. The tier holds about `kept` chunks."""
        self._now, sample, share = now, self._sample, SAMPLE / (REACH * max(kept, 1))
        self._end([sample.pop(key) for key in levels if key in sample], used=True)
        chosen = (key for key in levels if share >= 1 or self._place(key) < share)
        for level, group in groupby(chosen, levels.__getitem__):
            keys = list(group)
            self._cohorts[cohort := _Cohort(level, now, len(keys))] = None
            sample.update(dict.fromkeys(keys, cohort))
            self._entered += len(keys)
        self._end([sample.popitem(last=False)[1] for _ in range(len(sample) - SAMPLE)], used=False)
        if not self._lesson and self._entered >= self._lesson_at:
            self._lesson_at = self._entered + max(LESSON, min(self._entered // 20, SAMPLE // 4))
            self._lesson = self._model.learn(self._waiting(), 1 << 30)
        if self._lesson and next(self._lesson, True):
            self._lesson, self._grades = None, {}

    def first_to_go(self, ages: Iterable[tuple[int, float]]) -> int:
        """The level to evict from, given each one with the age of its oldest chunk."""

        def rank(level: int, age: float) -> tuple[float, float]:
            if level not in self._grades:
                self._grades[level] = self._model.grade(_TRAITS[level or USUAL])
            return self._model.worth(self._grades[level], max(int(age), 0)), -age

        return min(ages, key=lambda each: rank(*each))[0]

    def knowledge(self) -> Knowledge:
        """May be called from another thread."""
        return self._model.knowledge(self._waiting())

    def adopt(self, known: Knowledge) -> None:
        self._model, self._lesson, self._grades = ReuseModel(known), None, {}

    def _end(self, ended: list[_Cohort], used: bool) -> None:
        for cohort, chunks in groupby(ended):
            cohort.count -= (count := len(list(chunks)))
            self._model.note(_TRAITS[cohort.level], max(self._now - cohort.time, 0), count, used)
            if not cohort.count:
                del self._cohorts[cohort]

    def _waiting(self) -> Iterator[Outcome]:
        now = self._now
        for each in list(self._cohorts):
            yield Outcome(_TRAITS[each.level], age_bin(max(now - each.time, 0)), each.count, False)


class LevelledLru(Generic[Key]):
    """The disk's order in dicts, for the models of a disk. The real one is `disk/order.py`."""

    def __init__(self, worths: Worths[Key]) -> None:
        self.levels: dict[Key, int] = {}
        self._worths = worths
        self._queues: list[OrderedDict[Key, int]] = [OrderedDict() for _ in range(LEVELS)]

    def use(self, levels: Mapping[Key, int], now: int) -> None:
        for key in reversed(list(levels)):
            self._queues[self.levels.get(key, UNGRADED)].pop(key, None)
            self._queues[levels[key]][key] = now
        self.levels |= levels

    def evict(self, now: int) -> Key:
        ages = ((n, now - next(iter(q.values()))) for n, q in enumerate(self._queues) if q)
        key, _ = self._queues[self._worths.first_to_go(ages)].popitem(last=False)
        del self.levels[key]
        return key
