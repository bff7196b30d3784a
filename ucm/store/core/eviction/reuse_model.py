"""Learns at what age chunks are used again, and what that makes them worth.

All chunks share one curve of *hazards*: the chance of a use at each age, given none before. Each
trait of a chunk multiplies it by a factor. This is a proportional-hazards model, fitted by turns.
"""

import math
import random
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

BINS = 72  # Of age, three to each doubling.
GRADES = 4  # To each doubling of the hazard.
PRIOR = 150.0  # Uses' worth of belief that a trait makes no difference.
NEIGHBOUR = 0.5  # How much a trait's value learns from the two next to it.
MAX_OUTCOMES = 30_000  # The latest, from which it learns.
SLICE = 1500  # Items that a lesson goes through at a time, which takes about a millisecond.
TRAITS = 8

Traits = Annotated[tuple[int, ...], Meta(min_length=TRAITS, max_length=TRAITS)]

_WIDTHS = [2 ** ((n + 1) / 3) - 2 ** (n / 3) for n in range(BINS)]


class Outcome(NamedTuple):
    """So many chunks were used at this age, or are not known to have been until then."""

    traits: Traits
    bin: Annotated[int, Meta(ge=0, lt=BINS)]
    chunks: Annotated[int, Meta(ge=0, le=1 << 30)]
    used: bool


class Knowledge(Struct):
    """All that a model needs to carry on in another process. It tells nothing of any prompt."""

    outcomes: list[Outcome]
    curve: Annotated[
        list[Annotated[float, Meta(ge=0, le=1e9)]], Meta(min_length=BINS, max_length=BINS)
    ]
    factors: Annotated[
        list[dict[int, Annotated[float, Meta(ge=1e-9, le=1e9)]]],
        Meta(min_length=TRAITS, max_length=TRAITS),
    ]


def age_bin(age: int) -> int:
    return min(int(3 * math.log2(age + 1)), BINS - 1)


class ReuseModel:
    def __init__(self, known: Knowledge | None = None) -> None:
        self._outcomes = deque(known.outcomes if known else (), MAX_OUTCOMES)
        self._curve = known.curve if known else [0.0] * BINS
        self._factors = known.factors if known else [{} for _ in range(TRAITS)]  # By value.
        self._worths: dict[tuple[int, int], float] = {}
        self._work = 0  # Items since a lesson last paused.

    def note(self, traits: Traits, age: int, count: int, used: bool) -> None:
        self._outcomes.append(Outcome(traits, age_bin(age), count, used))

    def knowledge(self, waiting: Iterable[Outcome]) -> Knowledge:
        """Without the `waiting`, it would know only of chunks that came back soon. They are mixed
        in, so that they are forgotten at the same pace as the others."""
        outcomes = [*self._outcomes, *waiting]
        random.Random(0).shuffle(outcomes)
        return Knowledge(outcomes, self._curve, self._factors)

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

    def learn(self, waiting: Iterable[Outcome], horizon: int) -> Iterator[None]:
        """A lesson, which yields after each slice of its work. The factors are fitted up to the age
        `horizon`, beyond which no chunk would be kept anyway, but to half of all uses at least."""
        outcomes: list[Outcome] = []
        factors: dict[Traits, float] = {}
        used, ended = [0.0] * BINS, [0.0] * BINS
        for outcome in chain(list(self._outcomes), waiting):
            traits, at, count, was_used = outcome
            outcomes.append(outcome)
            if traits not in factors:
                factors[traits] = self._factor(traits)
            used[at] += count * was_used
            ended[at] += count * factors[traits]  # Or the curve would explain the traits' part too.
            if self._tires(3):
                yield
        median = bisect_left(list(accumulate(used)), sum(used) / 2)
        curve, last = _fit_curve(used, ended), max(age_bin(horizon), median)
        sums = list(accumulate(curve))
        reach = [sums[at] - curve[at] / 2 if at <= last else sums[last] for at in range(BINS)]
        seen, expected = dict.fromkeys(factors, 0.0), dict.fromkeys(factors, 0.0)
        for traits, at, count, was_used in outcomes:
            seen[traits] += count * (was_used and at <= last)
            expected[traits] += count * reach[at] * factors[traits]
            if self._tires(1):
                yield
        fitted = []
        items, uses, chances = list(factors), list(seen.values()), list(expected.values())
        for index, before in enumerate(self._factors):
            values = [traits[index] for traits in items]
            chances = [n / before.get(value, 1.0) for n, value in zip(chances, values, strict=True)]
            fitted.append(after := _fit_factors(values, uses, chances))
            chances = [n * after[value] for n, value in zip(chances, values, strict=True)]
            if self._tires(len(items)):
                yield
        self._curve, self._factors, self._worths = curve, fitted, {}

    def _tires(self, work: int) -> bool:
        self._work = self._work + work if self._work < SLICE else work
        return self._work >= SLICE

    def _factor(self, traits: Traits) -> float:
        return math.prod(map(dict.get, self._factors, traits, _ONES))


_ONES = [1.0] * TRAITS


def _fit_curve(used: list[float], ended: list[float]) -> list[float]:
    older, raw = 0.0, [0.0] * (BINS + 2)
    for at in reversed(range(BINS)):
        raw[at + 1] = used[at] / (older + ended[at] / 2 + 5)
        older += ended[at]
    return [(raw[at] + 2 * raw[at + 1] + raw[at + 2]) / 4 for at in range(BINS)]


def _fit_factors(values: list[int], uses: list[float], chances: list[float]) -> dict[int, float]:
    """For each value of one trait: its uses, over those that the other traits let one expect."""
    seen: dict[int, float] = defaultdict(float)
    expected: dict[int, float] = defaultdict(float)
    for value, use, chance in zip(values, uses, chances, strict=True):
        seen[value] += use
        expected[value] += chance

    def around(sums: dict[int, float], value: int) -> float:
        return PRIOR + sums[value] + NEIGHBOUR * (sums[value - 1] + sums[value + 1])

    return {value: around(seen, value) / around(expected, value) for value in list(seen)}
