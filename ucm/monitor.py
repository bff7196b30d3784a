"""What a process has done and what went wrong, for its log and its metrics."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ucm import runtime

LOG_INTERVAL = 60.0  # Seconds between two lines about one kind of fault.
MAX_TIMES = 4096  # Of one series, between two reports.


@dataclass
class Readings:
    """By *series*: a name from ucm/metrics.py and its labels' values, joined by spaces."""

    counts: dict[str, int] = field(default_factory=dict)  # Since the readings before.
    times: dict[str, list[float]] = field(default_factory=dict)
    levels: dict[str, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.counts or self.times or self.levels)

    def add(self, later: "Readings") -> None:
        for series, count in later.counts.items():
            self.counts[series] = self.counts.get(series, 0) + count
        for series, times in later.times.items():
            kept = self.times.setdefault(series, [])
            kept += times[: MAX_TIMES - len(kept)]
        self.levels |= later.levels


class Monitor:
    def __init__(self, log: logging.Logger) -> None:
        self.totals: Counter[str] = Counter()  # Every count since the start, by series.
        self.readings = Readings()  # Not taken yet.
        self._log = log
        self._logged_at: dict[str, float] = {}

    def note(self, kind: str, message: str, *, error: str = "", traceback: bool = False) -> None:
        """Count a fault, and log each kind at most once a minute. A tier's fault names an `error`
        as the labels of `tier_errors`."""
        self.count(f"faults {kind}")
        if error:
            self.count(f"tier_errors {error}")
        if runtime.now() - self._logged_at.get(kind, -LOG_INTERVAL) >= LOG_INTERVAL:
            self._logged_at[kind] = runtime.now()
            count = self.totals[f"faults {kind}"]
            self._log.warning("UCM %s (%s=%d)", message, kind, count, exc_info=traceback)

    @property
    def faults(self) -> Counter[str]:
        """How often each kind has been noted."""
        return Counter(labelled(self.totals, "faults"))

    def count(self, series: str, amount: int = 1) -> None:
        if amount:
            self.totals[series] += amount
            counts = self.readings.counts
            counts[series] = counts.get(series, 0) + amount

    def moved(self, tier: str, operation: str, size: int, seconds: float) -> None:
        self.count(f"tier_bytes {tier} {operation}", size)
        self.readings.add(Readings(times={f"tier_seconds {tier} {operation}": [seconds]}))

    def take(self) -> Readings:
        readings, self.readings = self.readings, Readings()
        return readings


def labelled(counts: Mapping[str, int], name: str) -> dict[str, int]:
    """A metric's counts that are not 0, by their labels."""
    parts = ((*series.partition(" "), count) for series, count in sorted(counts.items()))
    return {labels: count for metric, _, labels, count in parts if metric == name and count}
