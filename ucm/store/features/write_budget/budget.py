"""Spends a budget of writes on the chunks that are likeliest to be read again."""

from collections import defaultdict

DAY = 86400.0
BURST = 1 / 24  # The part of a day's budget that can be saved up.
MEMORY = 4  # Offers count for as long as it takes for so many bursts to be offered.


class Budget:
    """A bucket that fills steadily. While it is three tenths full, it admits the best three tenths
    of what is offered, and so on. It thus settles where the writes just meet the budget."""

    def __init__(self, per_day: float) -> None:
        self.per_day = per_day  # Bytes, as the next.
        self.left = self.burst
        self._offered: dict[int, float] = defaultdict(float)  # Bytes of late, by grade.

    @property
    def burst(self) -> float:
        return self.per_day * BURST

    def refilled(self, left: float, seconds: float) -> float:
        """The burst is part of the budget, so no 24 hours exceed it. A debt lasts at most a day."""
        rate = (self.per_day - self.burst) / DAY
        return min(max(left, -self.per_day) + rate * max(seconds, 0.0), self.burst)

    def wants(self, grade: int, size: int) -> bool:
        """Whether so many bytes of this grade are among the best."""
        offered = self._offered
        offered[grade] += size
        total, better = sum(offered.values()), sum(n for g, n in offered.items() if g > grade)
        if total > 2 * MEMORY * self.burst:
            self._offered = defaultdict(float, {g: n / 2 for g, n in offered.items()})
        return better <= total * self.left / self.burst

    def affords(self, size: int) -> bool:
        return self.left >= min(size, self.burst)
