"""Carries UCM's readings to vLLM's /metrics."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from ucm import metrics
from ucm.connector import compat
from ucm.monitor import Monitor, Readings

log = logging.getLogger("vllm.ucm")


@dataclass
class UCMStats(compat.ConnectorStats):
    """Readings, as vLLM carries them to its API server."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: compat.ConnectorStats) -> "UCMStats":
        readings = Readings()
        readings.add(Readings(**self.data))
        readings.add(Readings(**other.data))
        return UCMStats(vars(readings))

    def reduce(self) -> dict[str, int | float]:
        """Return the counts that vLLM shows in its periodic log line."""
        return {
            f"ucm_{'_'.join(series)}": metrics.in_own_unit(series, count)
            for series, count in sorted(Readings(**self.data).counts.items())
            if "tier_bytes" not in series
        }

    def is_empty(self) -> bool:
        return not Readings(**self.data)


def take_stats(monitor: Monitor) -> UCMStats | None:
    """Return what the monitor has gathered since the last call, or None if that is nothing."""
    return UCMStats(vars(monitor.take())) if monitor.readings else None


class Prometheus:
    """Exports the readings as Prometheus metrics. It runs in vLLM's API server."""

    _last: ClassVar[metrics.Exporter | None] = None

    def __init__(
        self, classes: Mapping[str, type], labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        """`classes` stand in for prometheus_client's classes of the same names.

        `labels` names vLLM's own labels, and `engines` has their values by the engine's index.
        """
        from prometheus_client import REGISTRY

        # When vLLM builds its metrics again in one process, it first removes only its own.
        if Prometheus._last:
            for family in Prometheus._last.families.values():
                with suppress(KeyError):
                    REGISTRY.unregister(family)
        self._exporter = metrics.Exporter(classes, labels, [*engines.values()])
        Prometheus._last = self._exporter
        self._engines = engines
        self._monitor = Monitor(log)

    def observe(self, data: dict[str, Any], engine_idx: int = 0) -> None:
        """Export the readings of one engine's step."""
        try:
            self._exporter.observe(Readings(**data), self._engines[engine_idx])
        except Exception:  # noqa: BLE001 - It would end the API server.
            self._monitor.note("unexpected_errors", "could not export metrics", traceback=True)
