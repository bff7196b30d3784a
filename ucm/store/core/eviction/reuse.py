"""Learns how long after its last use a chunk is used again, and scores chunks by that.

Ages are counted in seconds, and sorted into *bins* that grow by a fixed factor. A chunk's *hazard*
in a bin is how many uses such a chunk can expect within that bin, given that it had none before.
The model is a Poisson regression: the logarithm of a hazard is a sum of weights, one for each of
the chunk's features. It learns from every observation as it comes.

Before it has learned anything, all bins have the same hazard, so a score falls as they widen. The
policy thus starts as LRU, with a bonus for chunks that have been used more than once.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import add
from typing import Annotated, NamedTuple

from msgspec import Meta

FIRST_BIN_SECONDS = 0.5
BINS_PER_DOUBLING = 2
BINS = 38  # The last bin ends after 52 hours. Older chunks count as being in it.
BIN_ENDS = [FIRST_BIN_SECONDS * 2 ** (number / BINS_PER_DOUBLING) for number in range(BINS)]
BIN_STARTS = [0.0, *BIN_ENDS[:-1]]
BIN_SECONDS = [end - start for start, end in pairwise([0.0, *BIN_ENDS])]

BAND = 4  # So many neighbouring bins share one weight of a feature.
NEAR = 12  # A feature that predicts an age has a weight for each bin up to this far from that age.
INITIAL_LOG_HAZARD = -3.5
MAX_LOG_HAZARD = 2.5  # Higher hazards all mean that a use is certain.
MIN_LOG_HAZARD = -30.0
# A weight's evidence is the number of uses that it has learned from. The more evidence it has, the
# less an observation moves it. The limit keeps the model able to follow a change in the traffic.
MAX_EVIDENCE = 2000.0
MAX_WEIGHT = 10.0  # No observation counts for more than so many average requests.


class Feature(NamedTuple):
    """One fact about a chunk. Equal facts share a table of weights."""

    table: tuple[str, int, int]  # The fact's name, the kind of chunk, and the fact's value.
    cells: tuple[int, ...]  # For each bin, the place of its weight in the table.
    prior: float  # The evidence with which each of those weights starts.
    initial: float = 0.0  # The value with which they start.


AT_ALL_AGES = (0,) * BINS


@cache
def in_bands(shifted: bool) -> tuple[int, ...]:
    """Cells for a fact whose effect changes with age. `shifted` moves the borders by half a band,
    so that the features together give a smooth curve."""
    offset = BAND // 2 if shifted else 0
    return tuple((number + offset) // BAND for number in range(BINS))


@cache
def around(centre: int) -> tuple[int, ...]:
    """Cells for a fact that predicts a use in the bin `centre`."""
    return tuple(min(max(number - centre, -NEAR), NEAR) + NEAR for number in range(BINS))


_SHORT = (AT_ALL_AGES, in_bands(False), in_bands(True))  # These need fewer cells than `around`.


def age_in_bins(seconds: float) -> float:
    """The whole part is the age's bin, and the fraction tells how far into that bin it lies."""
    if seconds <= FIRST_BIN_SECONDS:
        return max(seconds, 0.0) / FIRST_BIN_SECONDS
    return min(math.log2(seconds / FIRST_BIN_SECONDS) * BINS_PER_DOUBLING + 1, BINS - 1e-6)


@dataclass(slots=True)
class WeightTable:
    """The weights of one feature. The limits refuse a damaged file."""

    weights: list[Annotated[float, Meta(ge=-1e3, le=1e3)]]
    evidence: list[Annotated[float, Meta(ge=0.01, le=MAX_EVIDENCE)]]


Tables = dict[tuple[str, int, int], WeightTable]
Term = tuple[list[float], list[float], tuple[int, ...]]  # A feature's weights, evidence and cells.
Terms = list[Term]


class ReuseModel:
    """Predicts uses from features. It knows nothing of keys, prompts or tiers."""

    def __init__(self) -> None:
        self.tables: Tables = {}
        self.has_seen_a_use = False  # Until then, no chunk is likelier to return than another.
        self._adopted: Tables = {}
        self._oldest_bin = 0  # The model has seen no chunk older than this.
        self._terms: dict[Feature, Term] = {}  # All runs share these, which saves memory.

    def adopt(self, tables: Tables) -> None:
        """Go on from what another model has learned."""
        self._adopted = tables
        for name, own in self.tables.items():
            self._start_from_adopted(name, own)

    def learned(self) -> Tables:
        """All that another model needs to go on from here. It tells nothing of any prompt."""
        return self._adopted | self.tables

    def terms(self, features: Iterable[Feature]) -> Terms:
        """Look the features' tables up once, for the methods below."""
        return [self._terms.get(feature) or self._new_term(feature) for feature in features]

    def learn(self, terms: Terms, age_bin: int, waited: float, used: bool, weight: float) -> None:
        """Learn that chunks `waited` through a fraction of a bin, and were then `used` or not.

        `weight` is 1 for as many chunks as an average request has.
        """
        weight = min(weight, MAX_WEIGHT)
        if used:
            self.has_seen_a_use = True
        if age_bin > self._oldest_bin:
            self._oldest_bin = age_bin
        log_hazard = INITIAL_LOG_HAZARD
        for weights, _, cells in terms:
            log_hazard += weights[cells[age_bin]]
        expected = weight * waited * math.exp(min(log_hazard, MAX_LOG_HAZARD))
        seen = weight if used else 0.0
        news = (expected + seen) / 2
        freedom = 0.0
        for _, evidence, cells in terms:
            cell = cells[age_bin]
            if evidence[cell] + news < MAX_EVIDENCE:
                evidence[cell] += news
            freedom += 1 / evidence[cell]
        # This is one step of Newton's method, shared out by the inverse of the evidence.
        step = (seen - expected) / (1 + expected * freedom)
        for weights, evidence, cells in terms:
            cell = cells[age_bin]
            weights[cell] += step / evidence[cell]

    def scores(self, terms: Terms, age_bin: int) -> tuple[float, float]:
        """The scores at the start and at the end of a bin.

        A score is the logarithm of the hits that a chunk gives for each second that it is kept, if
        it is kept for as long as makes that highest.
        """
        first_hits, first_seconds, first_unused = 0.0, 0.0, 1.0
        hits, seconds, unused = 0.0, 0.0, 1.0  # These count from the end of the first bin.
        at_start = at_end = 0.0
        for hazard, width in zip(self._hazards(terms, age_bin), BIN_SECONDS[age_bin:], strict=True):
            chance = -math.expm1(-hazard)
            stay = width * chance / hazard  # The mean time in this bin, which a use cuts short.
            if not first_seconds:
                first_hits, first_seconds, first_unused = chance, stay, 1 - chance
                at_start = chance / stay
                continue
            hits += unused * chance
            seconds += unused * stay
            unused *= 1 - chance
            if hits > at_end * seconds:
                at_end = hits / seconds
            rate = (first_hits + first_unused * hits) / (first_seconds + first_unused * seconds)
            if rate > at_start:
                at_start = rate
        return math.log(at_start), math.log(at_end or at_start / 2)

    def total_hazard(self, terms: Terms) -> float:
        """A measure of how likely a chunk is to be used again, at the ages seen so far."""
        return sum(self._hazards(terms, 0)[: self._oldest_bin + 1])

    def _new_term(self, feature: Feature) -> Term:
        table = self.tables.get(feature.table)
        if table is None:
            size = 2 * NEAR + 1 if feature.cells not in _SHORT else max(feature.cells) + 1
            table = WeightTable([feature.initial] * size, [feature.prior] * size)
            self._start_from_adopted(feature.table, table)
            self.tables[feature.table] = table
        term = self._terms[feature] = (table.weights, table.evidence, feature.cells)
        return term

    def _start_from_adopted(self, name: tuple[str, int, int], own: WeightTable) -> None:
        adopted = self._adopted.get(name)
        if adopted and len(adopted.weights) == len(adopted.evidence) == len(own.weights):
            own.weights[:] = adopted.weights  # In place, because terms refer to these lists.
            own.evidence[:] = adopted.evidence

    def _hazards(self, terms: Terms, first_bin: int) -> list[float]:
        # Most terms have the same cells as some others, and it is quicker to add those up first.
        constant = INITIAL_LOG_HAZARD
        tables: dict[int, tuple[tuple[int, ...], list[list[float]]]] = {}
        for weights, _, cells in terms:
            if cells is AT_ALL_AGES:
                constant += weights[0]
            else:
                tables.setdefault(id(cells), (cells, []))[1].append(weights)
        logs = [constant] * (BINS - first_bin)
        for cells, same in tables.values():
            sums = same[0] if len(same) == 1 else list(map(sum, zip(*same, strict=True)))
            logs = list(map(add, logs, map(sums.__getitem__, cells[first_bin:])))
        if min(logs) < MIN_LOG_HAZARD or max(logs) > MAX_LOG_HAZARD:
            logs = [min(max(each, MIN_LOG_HAZARD), MAX_LOG_HAZARD) for each in logs]
        return list(map(math.exp, logs))
