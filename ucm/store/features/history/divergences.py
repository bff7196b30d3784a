"""Adds up the positions at which prompts diverge from earlier ones, for `ucm status`.

Many prompts that diverge at one position suggest a template with a changing field, such as a date.
"""

from heapq import nlargest
from operator import attrgetter

from ucm.store.protocol import MAX_COUNT, Divergence

MAX_POSITIONS = 1024  # With more positions than this, the rarer half is forgotten.
COMMONEST = 5  # The status lists this many positions for having the most requests.
# It also lists this many for having the most repeated tokens, which a mended template would hit.
COSTLIEST = 3


class Divergences:
    """The sums of the divergences that engines have reported, by model and position."""

    def __init__(self) -> None:
        # This is no LRU or LFU cache, because a rare position must stay if it is a costly one.
        self._sums: dict[tuple[str, int], Divergence] = {}

    def add(self, new: Divergence) -> None:
        place = (new.model, new.position)
        old = self._sums.get(place)
        if old:
            new = new._replace(
                requests=min(old.requests + new.requests, MAX_COUNT),
                missed_tokens=min(old.missed_tokens + new.missed_tokens, MAX_COUNT),
                repeated_tokens=min(old.repeated_tokens + new.repeated_tokens, MAX_COUNT),
            )
        elif len(self._sums) >= MAX_POSITIONS:
            kept = self._top(MAX_POSITIONS // 2, COSTLIEST)
            self._sums = {(each.model, each.position): each for each in kept}
        self._sums[place] = new

    def listed(self) -> list[Divergence]:
        """Return the positions to show: first the commonest, and then the costliest."""
        return self._top(COMMONEST, COSTLIEST)

    def _top(self, commonest: int, costliest: int) -> list[Divergence]:
        sums = self._sums.values()
        top = nlargest(commonest, sums, key=attrgetter("requests", "missed_tokens"))
        for each in nlargest(costliest, sums, key=attrgetter("repeated_tokens")):
            if each.repeated_tokens and each not in top:
                top.append(each)
        return top
