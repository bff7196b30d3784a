"""UCM's Prometheus metrics. docs/metrics.md describes them."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from itertools import product
from typing import Any, NamedTuple

from ucm.monitor import Readings, Series, labelled

TIERS = {"tier": ("memory", "disk", "peer", "remote")}
OPERATIONS = {"operation": ("read", "write")}
STORE = {"store": ()}  # The label of a gauge that describes a store, and not an engine.
ENGINE_GAUGES = ("up", "ready", "host_up")  # A store's own exporter leaves these out.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
MICROSECOND = 1e-6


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
    """Why tokens were absent from the store."""

    NEW = "new"
    EVICTED = "evicted"
    NOT_SAVED = "not_saved"
    IN_PROGRESS = "in_progress"
    PARTIAL_CHUNK = "partial_chunk"
    CHANGED_PREFIX = "changed_prefix"


class UnsavedReason(Enum):
    """Why some of a request's KV was not saved."""

    DROPPED = "dropped"
    PAUSED = "paused"
    UNAVAILABLE = "unavailable"
    ABORTED = "aborted"
    UNKEYABLE = "unkeyable"


MISS_REASONS = tuple(reason.value for reason in MissReason)
CAUSES = tuple(cause.value for cause in Cause)
UNSAVED_REASONS = tuple(reason.value for reason in UnsavedReason)


class Metric(NamedTuple):
    """The definition of one metric. Prometheus sees its name with the prefix `ucm_`."""

    kind: str  # The name of its class in prometheus_client.
    about: str
    # The name of each label, with those of its values that are known ahead. Their series are
    # exported as 0 from the start, so that Prometheus sees their first increase.
    labels: Mapping[str, Sequence[str]] = {}
    unit: float = 1  # UCM counts in whole numbers, and Prometheus gets this much for each.


METRICS = {
    "up": Metric("Gauge", "1 while the engine can use its store"),
    "ready": Metric("Gauge", "1 while the engine's hits and saves work"),
    "host_up": Metric(
        "Gauge", "1 while an engine over several hosts can use this host's store", {"host": ()}
    ),
    "saved_prefill_seconds": Metric(
        "Counter", "The time that it would have taken to prefill what UCM loaded", unit=MICROSECOND
    ),
    "device_tokens": Metric("Counter", "Prompt tokens that vLLM's own cache had"),
    "asked_tokens": Metric("Counter", "Prompt tokens that vLLM's own cache lacked"),
    "hit_tokens": Metric("Counter", "Asked tokens that UCM loaded", TIERS),
    "missed_tokens": Metric(
        "Counter", "Asked tokens that UCM did not load", {"reason": MISS_REASONS}
    ),
    "absent_tokens": Metric("Counter", "Missed tokens that the store lacked", {"cause": CAUSES}),
    "resumed_tokens": Metric(
        "Counter", "Tokens asked for again after a preemption", {"outcome": ("hit", "missed")}
    ),
    "audited_chunks": Metric(
        "Counter", "Chunks compared with recomputed ones", {"outcome": ("match", "mismatch")}
    ),
    "estimated_hit_rate": Metric(
        "Gauge",
        "The hit rate if the tier had so many times its size",
        {"tier": (), "times": ()} | STORE,
    ),
    "loads": Metric("Counter", "Hits that were loaded", {"mode": ("sync", "async")}),
    "dropped_saves": Metric("Counter", "Saves that were given up"),
    "unsaved_requests": Metric(
        "Counter", "Requests that ended without all of their saves", {"reason": UNSAVED_REASONS}
    ),
    "faults": Metric("Counter", "Faults, by the name in their log line", {"kind": ()}),
    "tier_bytes": Metric("Counter", "Bytes moved", TIERS | OPERATIONS),
    "tier_seconds": Metric("Histogram", "Time for one transfer", TIERS | OPERATIONS),
    "tier_errors": Metric(
        "Counter", "Errors of a tier", TIERS | {"kind": ("damaged", "read", "write", "outage")}
    ),
    "evictions": Metric("Counter", "Chunks that made way for others", {"tier": ("memory", "disk")}),
    "tier_used_bytes": Metric("Gauge", "Bytes in use", TIERS | STORE),
    "tier_capacity_bytes": Metric(
        "Gauge", "The size of a tier: cpu_size or disk_size", TIERS | STORE
    ),
    "tier_up": Metric("Gauge", "1 while the tier works", TIERS | OPERATIONS | STORE),
    "pinned_bytes": Metric("Gauge", "Memory that requests have pinned", STORE),
    "paused": Metric(
        "Gauge", "1 while loads or saves are paused", {"what": ("loads", "saves")} | STORE
    ),
}


class Exporter:
    """Creates the metrics in Prometheus, and passes readings on to them.

    `classes` has prometheus_client's metric classes by name, or vLLM's stand-ins for them.
    `engine_labels` names the labels that vLLM adds, and `engines` has their values for each engine.
    A store's gauges do not get these labels, so that engines which use one store give one series.
    """

    def __init__(
        self,
        classes: Mapping[str, Callable[..., Any]],
        engine_labels: Sequence[str] = (),
        engines: Sequence[Sequence[object]] = ((),),
    ) -> None:
        self.families = {}
        for name, (kind, about, labels, _) in METRICS.items():
            if name in ENGINE_GAUGES and not engine_labels:
                continue
            options: dict[str, Any] = {}
            if kind == "Histogram":
                options["buckets"] = BUCKETS
            elif kind == "Gauge":
                options["multiprocess_mode"] = "mostrecent"
            names = [*labels] if "store" in labels else [*engine_labels, *labels]
            self.families[name] = classes[kind](f"ucm_{name}", about, labelnames=names, **options)
            for engine, values in product(engines, product(*labels.values())):
                self._child((name, *values), engine)

    def observe(self, readings: Readings, engine: Sequence[object] = ()) -> None:
        """Export `readings`. `engine` has the values of the `engine_labels`."""
        for series, count in readings.counts.items():
            self._child(series, engine).inc(in_own_unit(series, count))
        for series, level in readings.levels.items():
            self._child(series, engine).set(level)
        for series, times in readings.times.items():
            child = self._child(series, engine)
            for seconds in times:
                child.observe(seconds)

    def _child(self, series: Series, engine: Sequence[object]) -> Any:
        """The object of prometheus_client that holds one series. The first call creates it."""
        name, *labels = series
        values = labels if "store" in METRICS[name].labels else [*engine, *labels]
        family = self.families[name]
        return family.labels(*values) if values else family


def in_own_unit(series: Series, count: int) -> float:
    """Turn what a `Monitor` has counted into the unit that the metric's name gives."""
    return round(count * METRICS[series[0]].unit, 6)


def saved_prefill_seconds(counts: Mapping[Series, int]) -> float:
    series = ("saved_prefill_seconds",)
    return in_own_unit(series, counts.get(series, 0))


def summarize(counts: Mapping[Series, int]) -> str:
    """The hit rate as one line, for the log."""
    hits = labelled(counts, "hit_tokens")
    misses = labelled(counts, "missed_tokens")
    hit = sum(hits.values())
    # The counter `asked_tokens` would include the tokens that are still being loaded.
    asked = hit + sum(misses.values())
    if not asked:
        return "no tokens were asked for"
    return (
        f"{hit / asked:.1%} of {asked:,} tokens hit; "
        f"hits: {format_counts(hits)}; misses: {format_counts(misses)}"
    )


def describe_gain(counts: Mapping[Series, int]) -> list[str]:
    """Say in a few sentences what UCM has saved, and how that compares with vLLM's own cache."""
    hit = sum(labelled(counts, "hit_tokens").values())
    asked = hit + sum(labelled(counts, "missed_tokens").values())
    on_device = counts.get(("device_tokens",), 0)
    if not asked + on_device:
        return ["No prompt has been looked up yet."]
    sentences = []
    seconds = saved_prefill_seconds(counts)
    if seconds:
        sentences.append(f"UCM has saved about {_format_duration(seconds)} of prefill.")
    elif hit:
        sentences.append("The time saved is not known until the engine has timed a prefill.")
    total = asked + on_device
    sentences.append(f"vLLM's own cache had {on_device / total:.1%} of {total:,} prompt tokens.")
    if asked:
        sentences.append(f"UCM had {hit / asked:.1%} of the other {asked:,}.")
    return sentences


def _format_duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.1f} min"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1000:.3g} ms"


def format_counts(by_label: Mapping[str, int]) -> str:
    """Counts as text, such as `disk 1,024, memory 256`."""
    return ", ".join(f"{label} {count:,}" for label, count in by_label.items()) or "none"
