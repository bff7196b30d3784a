"""Brings an engine's readings together with its store's, for vLLM's /metrics or for the log."""

import logging
import math
from collections import Counter

from ucm import metrics, runtime
from ucm.connector.metrics import Stats, take_stats
from ucm.connector.scheduler.readiness import Readiness
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.protocol import Reported, StoreStatus

log = logging.getLogger("vllm.ucm")

REPORT_SECONDS = 1.0  # Between two reports to the store, while requests run.
# An idle engine calls no hook. So after its last request it steps on for up to this long, until its
# store has written all and said so.
LINGER_SECONDS = 1.0
LINGER_REPORT_SECONDS = 0.02  # Between two reports in that time.
LOG_SECONDS = 10.0  # Between two lines in the log, where vLLM exports no metrics.


class StatsReporter:
    def __init__(
        self, link: StoreLink, readiness: Readiness, monitor: Monitor, exports: bool
    ) -> None:
        self._link, self._readiness, self._monitor = link, readiness, monitor
        self._may_export = exports
        self._exported = False  # vLLM has been seen to take the readings.
        self._report: Call[Reported] | None = None
        self._status: Call[StoreStatus] | None = None
        self._reported_at = self._status_at = self._active_at = self._logged_at = -math.inf
        self._lingers = False
        self._told: Counter[str] = Counter()  # The totals that the store has heard of.
        self._logged = metrics.summarize({})
        self._paused = False  # By `ucm pause`.
        self._health: tuple[Caller | None, bool, bool, bool, dict[str, bool]] | None = (
            None  # As last told.
        )

    def step(self, ready: bool, active: bool, owes_events: bool) -> None:
        now, connection = runtime.now(), self._link.ready
        up = bool(connection and not connection.silent)
        if active:
            self._active_at, self._lingers = now, True
        elif not up:
            self._lingers = False
        if self._status and self._status.done:
            status, self._status = self._status.result, None
            self._paused = bool(status and status.paused)
        if self._report and self._report.done:
            self._hear(self._report.result, owes_events)
        hosts = self._link.hosts_up() if self._link.spans_hosts else {}
        if (health := (connection, up, ready, self._paused, hosts)) != self._health:
            self._health = health
            self._monitor.readings.levels |= {"up": up, "ready": up and ready and not self._paused}
            self._monitor.readings.levels |= {f"host_up {host}": up for host, up in hosts.items()}
            self._link.tell_awaited(self._readiness.awaited())
        if connection and not self._report and self._is_due(now - self._reported_at, active):
            if not self._status and now - self._status_at >= REPORT_SECONDS:
                self._status, self._status_at = connection.ask(messages.Status()), now
            news, self._told = self._monitor.totals - self._told, self._monitor.totals.copy()
            self._report, self._reported_at = connection.report(news), now

    def busy(self) -> bool:
        """Whether an engine without requests must go on stepping, for its metrics."""
        lingers = self._lingers and runtime.now() - self._active_at < LINGER_SECONDS
        return lingers or not self._health

    def rest(self) -> None:
        self._lingers = False

    def take(self) -> Stats | None:
        self._exported = self._may_export
        return take_stats(self._monitor) if self._exported else None

    @property
    def _reported_since_active(self) -> bool:
        return self._reported_at > self._active_at

    def _is_due(self, waited: float, active: bool) -> bool:
        if active:
            return waited >= REPORT_SECONDS
        return waited >= LINGER_REPORT_SECONDS or not self._reported_since_active

    def _hear(self, reported: Reported | None, owes_events: bool) -> None:
        self._report = None
        if reported:
            self._monitor.readings.add(reported.readings)
        if (not reported or reported.flushed) and self._reported_since_active and not owes_events:
            self._lingers = False
        if not self._exported and runtime.now() - self._logged_at >= LOG_SECONDS:
            self._log()

    def _log(self) -> None:
        if (summary := metrics.summarize(self._monitor.totals)) != self._logged:
            self._logged, self._logged_at = summary, runtime.now()
            log.info("UCM so far: %s", summary)
