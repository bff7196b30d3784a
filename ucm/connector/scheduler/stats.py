"""Brings an engine's readings together with its store's, for vLLM's /metrics or for the log."""

import logging
import math
from collections import Counter
from collections.abc import Mapping

from ucm import metrics, runtime
from ucm.connector.metrics import UCMStats, take_stats
from ucm.connector.scheduler.readiness import Readiness
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor, Series
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.protocol import Reported, StoreStatus

log = logging.getLogger("vllm.ucm")

REPORT_SECONDS = 1.0  # While requests run, the engine reports to its store this often.
# An idle engine calls no hook. So after its last request it *lingers*: it steps on for up to this
# long, until its store has written everything and has said so.
LINGER_SECONDS = 1.0
LINGER_REPORT_SECONDS = 0.02  # A lingering engine reports this often.
LOG_SECONDS = 10.0  # Where vLLM exports no metrics, a line is logged at most this often.


def log_totals(totals: Mapping[Series, int]) -> None:
    """Log what an engine that ends has gained, unless it has had no request."""
    if totals.get(("asked_tokens",)) or totals.get(("device_tokens",)):
        log.info("UCM in total: %s", " ".join(metrics.describe_gain(totals)))


class StatsReporter:
    """Sends the engine's counts to the store, takes in the store's, and keeps the health gauges."""

    def __init__(
        self, link: StoreLink, readiness: Readiness, monitor: Monitor, exports: bool
    ) -> None:
        """`exports` says whether this vLLM can show a connector's metrics."""
        self._link = link
        self._readiness = readiness
        self._monitor = monitor
        self._may_export = exports
        self._exported = False  # vLLM has been seen to take the readings.
        self._report: Call[Reported] | None = None
        self._status: Call[StoreStatus] | None = None
        self._reported_at = -math.inf
        self._status_at = -math.inf
        self._active_at = -math.inf
        self._logged_at = runtime.now()  # A line after the first request would say little.
        self._lingers = False
        self._reported: Counter[Series] = Counter()  # The totals that the store has heard of.
        self._logged = metrics.summarize({})
        self._paused = False  # An operator has run `ucm pause`.
        self._health: tuple[object, ...] | None = None  # What the gauges were last set from.

    def step(self, ready: bool, active: bool, features_linger: bool) -> None:
        """Take in the store's answers, and report to it if that is due.

        `active` says that the engine computes or transfers. With `features_linger`, an observer
        wants an idle engine to linger on.
        """
        now = runtime.now()
        connection = self._link.ready
        up = bool(connection and not connection.silent)
        if active:
            self._active_at = now
            self._lingers = True
        elif not up:
            self._lingers = False
        if self._status and self._status.done:
            status = self._status.result
            self._status = None
            self._paused = bool(status and status.paused)
        if self._report and self._report.done:
            self._hear(self._report.result, features_linger)
        self._set_gauges(connection, up, ready)
        if connection and not self._report and self._is_due(now - self._reported_at, active):
            self._send_report(connection, now)

    def busy(self) -> bool:
        """Whether an engine without requests must go on stepping, for its metrics."""
        lingers = self._lingers and runtime.now() - self._active_at < LINGER_SECONDS
        return lingers or not self._health

    def rest(self) -> None:
        """Stop lingering, because the engine goes to sleep."""
        self._lingers = False

    def take(self) -> UCMStats | None:
        """Return the readings since the last call, for vLLM to export."""
        self._exported = self._may_export
        return take_stats(self._monitor) if self._exported else None

    @property
    def _reported_since_active(self) -> bool:
        return self._reported_at > self._active_at

    def _is_due(self, waited: float, active: bool) -> bool:
        if active:
            return waited >= REPORT_SECONDS
        return waited >= LINGER_REPORT_SECONDS or not self._reported_since_active

    def _set_gauges(self, connection: Caller | None, up: bool, ready: bool) -> None:
        hosts = self._link.hosts_up() if self._link.spans_hosts else {}
        health = (connection, up, ready, self._paused, hosts)
        if health == self._health:
            return
        self._health = health
        self._monitor.readings.levels |= {
            ("up",): up,
            ("ready",): up and ready and not self._paused,
        }
        self._monitor.readings.levels |= {("host_up", host): up for host, up in hosts.items()}
        self._link.tell_awaited(self._readiness.awaited())

    def _send_report(self, connection: Caller, now: float) -> None:
        if not self._status and now - self._status_at >= REPORT_SECONDS:
            self._status = connection.ask(messages.Status())
            self._status_at = now
        news = self._monitor.totals - self._reported
        self._reported = self._monitor.totals.copy()
        self._report = connection.report(news)
        self._reported_at = now

    def _hear(self, reported: Reported | None, features_linger: bool) -> None:
        self._report = None
        if reported:
            self._monitor.readings.add(reported.readings)
        has_written_all = not reported or reported.flushed
        if has_written_all and self._reported_since_active and not features_linger:
            self._lingers = False
        if not self._exported and runtime.now() - self._logged_at >= LOG_SECONDS:
            self._log()

    def _log(self) -> None:
        summary = metrics.summarize(self._monitor.totals)
        if summary != self._logged:
            self._logged = summary
            self._logged_at = runtime.now()
            log.info("UCM so far: %s", summary)
