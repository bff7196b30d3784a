"""Brings an engine's readings together with its store's, for vLLM's /metrics or for the log."""

import logging
import math
from collections import Counter

from ucm import metrics, runtime
from ucm.connector.metrics import Stats, take_stats
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor, Readings
from ucm.store.connection import Call

log = logging.getLogger("vllm.ucm")

REPORT_SECONDS = 1.0
# An idle engine calls no hook. So after its last request it steps on for up to this long, until its
# store has written all and said so.
LINGER_SECONDS = 1.0
LINGER_REPORT_SECONDS = 0.02
LOG_SECONDS = 10.0


class StatsReporter:
    def __init__(self, link: StoreLink, monitor: Monitor, exports: bool) -> None:
        self._link, self._monitor, self._may_export = link, monitor, exports
        self._call: Call | None = None
        self._asked_at = self._active_at = self._logged_at = -math.inf
        self._lingers = False
        self._told: Counter[str] = Counter()  # To the store.
        self._logged = metrics.summarize({})
        self._up: bool | None = None
        self._exported = False  # vLLM has been seen to take the readings.

    def step(self, active: bool, owes: bool) -> None:
        """An engine that `owes` KV events lingers for those too."""
        now, connection = runtime.now(), self._link.ready
        if (up := bool(connection and not connection.silent)) != self._up:
            self._up = self._monitor.readings.levels["up"] = up
        if active:
            self._active_at, self._lingers = now, True
        elif not up:
            self._lingers = False
        if self._call and self._call.done:
            self._hear(self._call, owes)
        if connection and not self._call and self._is_due(now - self._asked_at, active):
            news, self._told = self._monitor.totals - self._told, self._monitor.totals.copy()
            self._call, self._asked_at = connection.call("report", news), now

    def busy(self) -> bool:
        return self._lingers and runtime.now() - self._active_at < LINGER_SECONDS

    def rest(self) -> None:
        self._lingers = False

    def take(self) -> Stats | None:
        self._exported = self._may_export
        return take_stats(self._monitor) if self._exported else None

    @property
    def _asked_since_active(self) -> bool:
        return self._asked_at > self._active_at

    def _is_due(self, waited: float, active: bool) -> bool:
        if active:
            return waited >= REPORT_SECONDS
        return waited >= LINGER_REPORT_SECONDS or not self._asked_since_active

    def _hear(self, call: Call, owes: bool) -> None:
        self._call = None
        readings, flushed = call.result or ({}, True)
        self._monitor.readings.add(Readings(**readings))
        if flushed and self._asked_since_active and not owes:
            self._lingers = False
        if not self._exported and runtime.now() - self._logged_at >= LOG_SECONDS:
            self._log()

    def _log(self) -> None:
        if (summary := metrics.summarize(self._monitor.totals)) != self._logged:
            self._logged, self._logged_at = summary, runtime.now()
            log.info("UCM so far: %s", summary)
