"""Counts what a process has done and what went wrong, for its log and its metrics."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ucm import runtime

LOG_INTERVAL = 60.0  # Seconds between two log lines about the same kind of fault.
MAX_TIMES = 4096  # The most durations that one series keeps until they are taken.

Labels = tuple[str, ...]  # The values of a metric's labels, in the order of ucm/metrics.py.
# A series is a metric's name followed by its labels, such as ("tier_bytes", "disk", "read").
Series = tuple[str, ...]


@dataclass
class Readings:
    """The values of metrics that have not been exported yet, by series."""

    counts: dict[Series, int] = field(default_factory=dict)  # How much each counter has grown.
    times: dict[Series, list[float]] = field(default_factory=dict)  # Seconds, for histograms.
    levels: dict[Series, float] = field(default_factory=dict)  # The latest value of each gauge.

    def __bool__(self) -> bool:
        return bool(self.counts or self.times or self.levels)

    def add(self, later: "Readings") -> None:
        """Merge in readings that were taken later, whose gauges therefore replace these."""
        for series, count in later.counts.items():
            self.counts[series] = self.counts.get(series, 0) + count
        for series, times in later.times.items():
            kept = self.times.setdefault(series, [])
            kept += times[: MAX_TIMES - len(kept)]
        self.levels |= later.levels


class Monitor:
    """The object through which every component counts events and reports faults to `log`."""

    def __init__(self, log: logging.Logger) -> None:
        self.totals: Counter[Series] = Counter()  # Every count since the process started.
        self.readings = Readings()  # What has happened since the last `take`.
        self._log = log
        self._logged_at: dict[str, float] = {}

    def note(self, kind: str, message: str, *, error: Labels = (), traceback: bool = False) -> None:
        """Count a fault, and log `message` at most once a minute for each `kind`.

        A fault of a tier also gives `error`, the labels under which `tier_errors` counts it, such
        as ("disk", "read"). With `traceback`, the log shows the exception that is being handled.
        """
        self.count("faults", labels=(kind,))
        if error:
            self.count("tier_errors", labels=error)
        if runtime.now() - self._logged_at.get(kind, -LOG_INTERVAL) >= LOG_INTERVAL:
            self._logged_at[kind] = runtime.now()
            count = self.totals["faults", kind]
            self._log.warning("UCM %s (%s=%d)", message, kind, count, exc_info=traceback)

    @property
    def faults(self) -> Counter[str]:
        """How often each kind of fault has been noted."""
        return Counter(labelled(self.totals, "faults"))

    def count(self, name: str, amount: int = 1, *, labels: Labels = ()) -> None:
        """Add `amount` to the counter that ucm/metrics.py calls `name`."""
        if amount:
            series = (name, *labels)
            self.totals[series] += amount
            counts = self.readings.counts
            counts[series] = counts.get(series, 0) + amount

    def moved(self, tier: str, operation: str, size: int, seconds: float) -> None:
        """Record one transfer of `size` bytes. `operation` is "read" or "write"."""
        self.count("tier_bytes", size, labels=(tier, operation))
        times = self.readings.times.setdefault(("tier_seconds", tier, operation), [])
        if len(times) < MAX_TIMES:
            times.append(seconds)

    def take(self) -> Readings:
        """Return the readings so far, and start new ones."""
        readings = self.readings
        self.readings = Readings()
        return readings


def labelled(counts: Mapping[Series, int], name: str) -> dict[str, int]:
    """The counts of the metric `name`, which has one label, by that label. Zeros are left out."""
    found = {}
    for series, count in sorted(counts.items()):
        if series[:1] == (name,) and len(series) == 2 and count:
            label = series[1]
            found[label] = count
    return found
