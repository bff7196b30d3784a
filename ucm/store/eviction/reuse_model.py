"""Learns at what age chunks are used again, and what that makes them worth.

All chunks share one curve of *hazards*: the chance of a use at each age, given none before. Each
trait of a chunk multiplies it by a factor. This is a proportional-hazards model, fitted by turns.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import accumulate

BINS = 72  # Of age, three to each doubling.
GRADES = 4  # To each doubling of the hazard.
PRIOR = 100.0  # Uses' worth of belief that a trait makes no difference.
DECAY = 0.997  # Of the record, at each lesson.

Traits = tuple[Hashable, ...]
Ages = dict[int, float]  # Chunks, by bin.

_WIDTHS = [2 ** ((n + 1) / 3) - 2 ** (n / 3) for n in range(BINS)]


def age_bin(age: int) -> int:
    return min(int(3 * math.log2(age + 1)), BINS - 1)


class ReuseModel:
    def __init__(self) -> None:
        self._used: dict[Traits, Ages] = defaultdict(lambda: defaultdict(float))
        self._forgotten: dict[Traits, Ages] = defaultdict(lambda: defaultdict(float))
        self._curve = [0.0] * BINS
        self._factors: dict[tuple[int, Hashable], float] = {}
        self._worths: dict[tuple[int, int], float] = {}

    def note(self, traits: Traits, age: int, count: int, used: bool) -> None:
        (self._used if used else self._forgotten)[traits][age_bin(age)] += count

    def grade(self, traits: Traits) -> int:
        return round(GRADES * math.log2(self._factor(traits)))

    def worth(self, grade: int, age: int) -> float:
        """Hits per unit of time, if the chunk is kept for as long as makes that highest."""
        if (place := (grade, age_bin(age))) not in self._worths:
            factor, unused, hits, time, best = 2 ** (grade / GRADES), 1.0, 0.0, 0.0, 0.0
            for hazard, width in list(zip(self._curve, _WIDTHS, strict=True))[place[1] :]:
                used = -unused * math.expm1(-factor * hazard)
                hits, time, unused = hits + used, time + (unused - used / 2) * width, unused - used
                best = max(best, hits / time)
            self._worths[place] = best
        return self._worths[place]

    def learn(self, waiting: Iterable[tuple[Traits, int, int]], horizon: int) -> None:
        """`waiting` has the traits, age and count of those not used again so far. The factors are
        fitted up to the age `horizon`, beyond which no chunk would be kept anyway."""
        exposed: dict[Traits, Ages] = defaultdict(lambda: defaultdict(float))
        for traits, age, count in waiting:
            exposed[traits][age_bin(age)] += count
        for record in (self._used, self._forgotten):
            for traits, ages in record.items():
                for at in ages:
                    ages[at] *= DECAY
                    exposed[traits][at] += ages[at]
        self._fit_curve(_totals(self._used), _totals(exposed))
        last = age_bin(horizon)
        sums = list(accumulate(self._curve))
        reach = [sums[at] - self._curve[at] / 2 if at <= last else sums[last] for at in range(BINS)]
        expected = {t: sum(n * reach[at] for at, n in ages.items()) for t, ages in exposed.items()}
        seen = {t: sum(n for at, n in ages.items() if at <= last) for t, ages in self._used.items()}
        for index in range(len(next(iter(expected), ()))):
            self._fit_factors(index, seen, expected)
        self._worths.clear()

    def _fit_curve(self, used: list[float], ended: list[float]) -> None:
        older, raw = 0.0, [0.0] * (BINS + 2)
        for at in reversed(range(BINS)):
            raw[at + 1] = used[at] / (older + (ended[at] + used[at]) / 2 + 5)
            older += ended[at]
        self._curve = [(raw[at] + 2 * raw[at + 1] + raw[at + 2]) / 4 for at in range(BINS)]

    def _fit_factors(
        self, index: int, seen: dict[Traits, float], expected: dict[Traits, float]
    ) -> None:
        sums: dict[Hashable, list[float]] = defaultdict(lambda: [PRIOR, PRIOR])
        for traits, uses in expected.items():
            others = self._factor(traits) / self._factors.get((index, traits[index]), 1.0)
            sums[traits[index]][0] += seen.get(traits, 0.0)
            sums[traits[index]][1] += uses * others
        self._factors |= {(index, value): a / b for value, (a, b) in sums.items()}

    def _factor(self, traits: Traits) -> float:
        return math.prod(self._factors.get(trait, 1.0) for trait in enumerate(traits))


def _totals(record: dict[Traits, Ages]) -> list[float]:
    totals = [0.0] * BINS
    for ages in record.values():
        for at, count in ages.items():
            totals[at] += count
    return totals
