"""Spends a budget of writes on the chunks that are likeliest to be read again."""

from collections import defaultdict

DAY = 86400.0
BURST = 1 / 24  # This fraction of a day's budget can be saved up.
BURSTS_REMEMBERED = 4  # An offer counts for as long as it takes to offer this many bursts.


class Budget:
    """A bucket of bytes that fills steadily, at `per_day` bytes a day.

    While it is three tenths full, it admits the best three tenths of what is offered, and so on.
    It thus settles where the writes just meet the budget.
    """

    def __init__(self, per_day: float) -> None:
        self.per_day = per_day
        self.left = self.burst  # The bytes that may be written now. A debt makes this negative.
        self._offered: dict[int, float] = defaultdict(float)  # The bytes offered of late, by grade.

    @property
    def burst(self) -> float:
        """The bytes that the bucket holds when it is full."""
        return self.per_day * BURST

    def refilled(self, left: float, seconds: float) -> float:
        """Return what a bucket with `left` bytes holds after so many seconds."""
        rate = (self.per_day - self.burst) / DAY  # With the burst, no 24 hours exceed the budget.
        left = max(left, -self.per_day)  # A debt lasts at most a day.
        return min(left + rate * max(seconds, 0.0), self.burst)

    def wants(self, grade: int, size: int) -> bool:
        """Note an offer of `size` bytes, and return whether its grade is among the best."""
        offered = self._offered
        offered[grade] += size
        total = sum(offered.values())
        better = sum(amount for other, amount in offered.items() if other > grade)
        if total > 2 * BURSTS_REMEMBERED * self.burst:
            for each in offered:
                offered[each] /= 2
        return better <= total * self.left / self.burst

    def affords(self, size: int) -> bool:
        """Whether a chunk may be written now. One larger than the bucket needs a full bucket."""
        return self.left >= min(size, self.burst)
