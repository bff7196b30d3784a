"""UCM's Prometheus metrics. docs/operations.md describes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import product
from typing import Any, NamedTuple, TypeVar

from ucm.monitor import Readings, labelled

T = TypeVar("T")

TIERS = {"tier": ("memory", "disk", "remote")}
OPERATIONS = {"operation": ("read", "write")}
STORE = {"store": ()}  # Always the last label, because its value may hold spaces.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class MissReason(Enum):
    """Why a request's hit went no further."""

    ABSENT = "absent"
    UNREADABLE = "unreadable"
    SLOW = "slow"
    TOO_LARGE = "too_large"
    UNAVAILABLE = "unavailable"
    PAUSED = "paused"
    NOT_WANTED = "not_wanted"
    UNKEYABLE = "unkeyable"
    AUDITED = "audited"


class Cause(Enum):
    """Why tokens were absent."""

    NEW = "new"
    EVICTED = "evicted"
    NOT_SAVED = "not_saved"
    CHANGED_PREFIX = "changed_prefix"


MISS_REASONS = tuple(reason.value for reason in MissReason)
CAUSES = tuple(cause.value for cause in Cause)


class Metric(NamedTuple):
    kind: str
    about: str
    # With the values that are known ahead. These start at 0, so that a first increase shows.
    labels: Mapping[str, Sequence[str]] = {}


METRICS = {
    "up": Metric("Gauge", "1 while the engine can use its store"),
    "ready": Metric("Gauge", "1 while the engine's hits and saves work"),
    "host_up": Metric(
        "Gauge", "1 while an engine over several hosts can use this one's store", {"host": ()}
    ),
    "asked_tokens": Metric("Counter", "Prompt tokens that vLLM's own cache lacked"),
    "hit_tokens": Metric("Counter", "Those that UCM loaded", TIERS),
    "missed_tokens": Metric("Counter", "Those that it did not", {"reason": MISS_REASONS}),
    "absent_tokens": Metric("Counter", "Those that were absent", {"cause": CAUSES}),
    "resumed_tokens": Metric(
        "Counter", "Tokens asked for again after a preemption", {"outcome": ("hit", "missed")}
    ),
    "audited_chunks": Metric(
        "Counter", "Chunks compared with recomputed ones", {"outcome": ("match", "mismatch")}
    ),
    "estimated_hit_rate": Metric(
        "Gauge", "With a tier of so many times its size", {"tier": (), "times": ()} | STORE
    ),
    "loads": Metric("Counter", "Hits that were loaded", {"mode": ("sync", "async")}),
    "dropped_saves": Metric("Counter", "Saves that were given up"),
    "faults": Metric("Counter", "Faults, by the name in their log line", {"kind": ()}),
    "tier_bytes": Metric("Counter", "Bytes moved", TIERS | OPERATIONS),
    "tier_seconds": Metric("Histogram", "Time for one transfer", TIERS | OPERATIONS),
    "tier_errors": Metric(
        "Counter", "Errors", TIERS | {"kind": ("damaged", "read", "write", "outage")}
    ),
    "evictions": Metric("Counter", "Chunks that made way for others", {"tier": ("memory", "disk")}),
    "tier_used_bytes": Metric("Gauge", "Bytes in use", TIERS | STORE),
    "tier_capacity_bytes": Metric("Gauge", "cpu_size, and disk_size", TIERS | STORE),
    "tier_up": Metric("Gauge", "1 while the tier works", TIERS | OPERATIONS | STORE),
    "pinned_bytes": Metric("Gauge", "Memory that requests have pinned", STORE),
    "paused": Metric("Gauge", "1 while paused", {"what": ("loads", "saves")} | STORE),
}


class Exporter:
    """`classes` are prometheus_client's by name, or vLLM's stand-ins for them. A store's gauges get
    no labels of an engine, so that engines which share it give one series."""

    def __init__(
        self,
        classes: Mapping[str, Callable[..., Any]],
        engine_labels: Sequence[str] = (),
        engines: Sequence[Sequence[object]] = ((),),
    ) -> None:
        self.families = {}
        for name, (kind, about, labels) in METRICS.items():
            if name in ("up", "ready", "host_up") and not engine_labels:
                continue
            options: dict[str, Any] = {"buckets": BUCKETS} if kind == "Histogram" else {}
            options |= {"multiprocess_mode": "mostrecent"} if kind == "Gauge" else {}
            names = [*(() if "store" in labels else engine_labels), *labels]
            self.families[name] = classes[kind](f"ucm_{name}", about, labelnames=names, **options)
            for engine, values in product(engines, product(*labels.values())):
                self._child(" ".join([name, *values]), engine)

    def observe(self, readings: Readings, engine: Sequence[object] = ()) -> None:
        for series, count in _known(readings.counts):
            self._child(series, engine).inc(count)
        for series, level in _known(readings.levels):
            self._child(series, engine).set(level)
        for series, times in _known(readings.times):
            child = self._child(series, engine)
            for seconds in times:
                child.observe(seconds)

    def _child(self, series: str, engine: Sequence[object]) -> Any:
        name = series.partition(" ")[0]
        labels = METRICS[name].labels
        values = [*(() if "store" in labels else engine), *series.split(" ", len(labels))[1:]]
        return self.families[name].labels(*values) if values else self.families[name]


def _known(by_series: Mapping[str, T]) -> Iterator[tuple[str, T]]:
    """A newer store may have more metrics than this engine."""
    return (item for item in by_series.items() if item[0].partition(" ")[0] in METRICS)


def summarize(counts: Mapping[str, int], in_detail: bool = False) -> str:
    """For a log line, or `ucm status`."""

    def listed(name: str) -> str:
        return ", ".join(f"{label} {n:,}" for label, n in labelled(counts, name).items()) or "none"

    hit, missed = (sum(labelled(counts, f"{each}_tokens").values()) for each in ("hit", "missed"))
    if not (asked := hit + missed):  # Without those that are still being loaded.
        return "no tokens were asked for"
    summary = (
        f"{hit / asked:.1%} of {asked:,} tokens hit; "
        f"hits: {listed('hit_tokens')}; misses: {listed('missed_tokens')}"
    )
    for name in ("absent", "resumed") if in_detail else ():
        if labelled(counts, series := f"{name}_tokens"):
            summary += f"; {name}: {listed(series)}"
    return summary
