"""What a store tells of itself: to `ucm status`, and as metrics."""

import os
import socket
from collections import Counter

from ucm import runtime
from ucm.metrics import Exporter
from ucm.monitor import Monitor, Readings
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.features.estimates import Curve
from ucm.store.features.history.divergences import Divergences
from ucm.store.features.pins import Pinned
from ucm.store.protocol import PAUSABLE, StoreStatus, TierStatus

EXPORT_SECONDS = 0.25
MAX_SERIES = 200  # Different counters that engines may report.


class Status:
    """Each increase of a counter is exported once, so that sums over engines are right: by the
    store's own `exporter`, or else by the engine that reports next."""

    def __init__(
        self, name: str, tiers: Tiers, cache: Cache, pinned: Pinned, curve: Curve, monitor: Monitor
    ) -> None:
        self.exporter: Exporter | None = None
        self._name, self._tiers, self._cache = name, tiers, cache
        self._pinned, self.curve, self._monitor = pinned, curve, monitor
        self.divergences = Divergences()
        self._label = os.fsencode(f"{socket.gethostname()}:{name}").decode(errors="replace")
        self._engines: Counter[str] = Counter()  # The totals of all that have reported.
        self._began = self._export_at = runtime.now()

    def tick(self) -> None:
        if self.exporter and runtime.now() >= self._export_at:
            self._export_at = runtime.now() + EXPORT_SECONDS
            self.exporter.observe(self._take())

    def exchange(self, counts: dict[str, int]) -> Readings:
        """An engine's new counts, for the store's."""
        for series, count in counts.items():
            if len(series) < 80 and (series in self._engines or len(self._engines) < MAX_SERIES):
                self._engines[series] = max(0, min(self._engines[series] + count, 1 << 62))
        return Readings() if self.exporter else self._take()

    def describe(self, engines: list[list[str]]) -> StoreStatus:
        """`engines` has, for each one, what it waits for."""
        return StoreStatus(
            pid=os.getpid(),
            uptime_seconds=round(runtime.now() - self._began),
            engines=len(engines),
            tiers=self._describe_tiers(),
            disk_path=[os.fsencode(folder) for folder in self._tiers.disk_path],
            pinned_bytes=self._pinned.size,
            paused=sorted(self._cache.paused),
            totals=self._engines + self._monitor.totals,
            awaited=[awaited for awaited in engines if awaited],
            divergences=self.divergences.listed(),
            estimated_hit_rates=self.curve.rates(),
        )

    def _describe_tiers(self) -> dict[str, TierStatus]:
        pool = self._cache.memory.pool
        lower = {tier.label: each.status() for tier, each in self._cache.lower.items()}
        return {"memory": TierStatus(True, True, pool.used, pool.size), **lower}

    def _take(self) -> Readings:
        levels: dict[str, float] = {f"paused {w}": int(w in self._cache.paused) for w in PAUSABLE}
        levels["pinned_bytes"] = self._pinned.size
        for name, tier in self._describe_tiers().items():
            levels[f"tier_up {name} read"] = int(tier.readable)
            levels[f"tier_up {name} write"] = int(tier.writable)
            if tier.used is not None and tier.capacity is not None:
                levels[f"tier_used_bytes {name}"] = tier.used
                levels[f"tier_capacity_bytes {name}"] = tier.capacity
        for name, rates in self.curve.rates().items():
            levels |= {f"estimated_hit_rate {name} {times}": rate for times, rate in rates.items()}
        readings = self._monitor.take()
        readings.levels = {f"{series} {self._label}": level for series, level in levels.items()}
        return readings
