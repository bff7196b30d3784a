"""Adds up the positions at which prompts part from earlier ones, for `ucm status`."""

from heapq import nlargest
from operator import attrgetter

from ucm.store.protocol import MAX_COUNT, Divergence

MAX_POSITIONS = 1024  # Past this, the rarer half is forgotten.
COMMONEST = 5  # Positions that are listed for their number of requests.
COSTLIEST = 3  # And for their repeated tokens, which a mended template would hit.


class Divergences:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, int], Divergence] = {}

    def add(self, new: Divergence) -> None:
        place = (new.model, new.position)
        if old := self._sums.get(place):
            sums = (min(a + b, MAX_COUNT) for a, b in zip(old[2:], new[2:], strict=True))
            new = Divergence(new.model, new.position, *sums)
        elif len(self._sums) >= MAX_POSITIONS:
            kept = self._top(MAX_POSITIONS // 2, COSTLIEST)
            self._sums = {(each.model, each.position): each for each in kept}
        self._sums[place] = new

    def listed(self) -> list[Divergence]:
        """The commonest first."""
        return self._top(COMMONEST, COSTLIEST)

    def _top(self, commonest: int, costliest: int) -> list[Divergence]:
        sums, repeated = self._sums.values(), attrgetter("repeated_tokens")
        common = nlargest(commonest, sums, key=attrgetter("requests", "missed_tokens"))
        costly = filter(repeated, nlargest(costliest, sums, key=repeated))
        return list(dict.fromkeys([*common, *costly]))
