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
class Stats(compat.ConnectorStats):
    """Readings, as vLLM carries them to its API server."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: compat.ConnectorStats) -> "Stats":
        readings = Readings()
        readings.add(Readings(**self.data))
        readings.add(Readings(**other.data))
        return Stats(vars(readings))

    def reduce(self) -> dict[str, int | float]:
        """For vLLM's log line."""
        counts = Readings(**self.data).counts.items()
        return {f"ucm_{k.replace(' ', '_')}": n for k, n in sorted(counts) if "tier_bytes" not in k}

    def is_empty(self) -> bool:
        return not Readings(**self.data)


def take_stats(monitor: Monitor) -> Stats | None:
    return Stats(vars(monitor.take())) if monitor.readings else None


class Prometheus:
    """In vLLM's API server."""

    _last: ClassVar[metrics.Exporter | None] = None

    def __init__(
        self, classes: Mapping[str, type], labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        """`classes` stand in for prometheus_client's of the same names."""
        from prometheus_client import REGISTRY

        # When vLLM builds its metrics again in one process, it first removes only its own.
        for family in Prometheus._last.families.values() if Prometheus._last else ():
            with suppress(KeyError):
                REGISTRY.unregister(family)
        self._exporter = Prometheus._last = metrics.Exporter(classes, labels, [*engines.values()])
        self._engines, self._monitor = engines, Monitor(log)

    def observe(self, data: dict[str, Any], engine_idx: int = 0) -> None:
        try:
            self._exporter.observe(Readings(**data), self._engines[engine_idx])
        except Exception:  # noqa: BLE001 - It would end the API server.
            self._monitor.note("unexpected_errors", "could not export metrics", traceback=True)
