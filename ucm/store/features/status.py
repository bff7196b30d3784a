"""What a store tells of itself: to `ucm status`, to `Client.stats`, and as metrics.

This reports on the tiers and the sessions. Other features add their own figures through the hooks
`status`, `stats` and `gauges`.
"""

import os
import socket
from collections import Counter
from weakref import WeakKeyDictionary

from ucm import runtime
from ucm.metrics import Exporter
from ucm.monitor import Readings, Series
from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.hooks import Gauges
from ucm.store.core.session import IncomingCall, Session
from ucm.store.protocol import MAX_COUNT, Reported, StoreStatus, Tier, TierStatus, TierStatuses

EXPORT_SECONDS = 0.25  # The pause between two updates of the store's own exporter.
MAX_SERIES = 200  # Engines may report this many different counters.
MAX_SERIES_CHARS = 80  # The name of such a counter must be shorter than this.


class StoreReporter:
    """Collects what engines report, and answers questions about the store.

    Each increase of a counter is exported once, so that sums over engines are right. The store's
    own exporter does that if it has one, and otherwise the engine that reports next.
    """

    def __init__(self, store: Dispatcher) -> None:
        self._store = store
        self._exporter: Exporter | None = None
        label = f"{socket.gethostname()}:{store.name}"
        self._label = os.fsencode(label).decode(errors="replace")  # A path need not be valid text.
        self._engine_totals: Counter[Series] = Counter()  # These are sums over all engines.
        # These have each session's latest `messages.Awaits` and `messages.Hosts`.
        self._awaited: WeakKeyDictionary[Session, list[str]] = WeakKeyDictionary()
        self._hosts: WeakKeyDictionary[Session, dict[str, TierStatuses]] = WeakKeyDictionary()
        self._began = runtime.now()
        self._export_at = 0.0
        store.register(messages.Report, self._handle_report)
        store.register(messages.Awaits, self._handle_awaits)
        store.register(messages.Hosts, self._handle_hosts)
        store.register(messages.Status, lambda call, _: call.reply(self.status()))
        store.register(messages.Stats, lambda call, _: call.reply(self.stats()))

    def export_to(self, exporter: Exporter) -> None:
        """Export the store's metrics from this process, in place of passing them to engines."""
        self._exporter = exporter
        self._store.hooks.tick.add(self._export)

    def status(self) -> StoreStatus:
        """Return what `ucm status` shows."""
        store = self._store
        engines = [session for session in store.sessions.values() if session.is_engine]
        status = StoreStatus(
            pid=os.getpid(),
            uptime_seconds=round(runtime.now() - self._began),
            engines=len(engines),
            tiers=self._describe_tiers(),
            disk_path=[os.fsencode(folder) for folder in store.tiers.disk_path],
            pinned_bytes=0,
            paused=[],
            totals=self._engine_totals + store.monitor.totals,
            awaited=[self._awaited[engine] for engine in engines if self._awaited.get(engine)],
            metrics_label=self._label,
            server_id=store.disk.quota.peers.id if store.disk else "",
        )
        for session in store.sessions.values():
            status.hosts |= self._hosts.get(session, {})
        store.hooks.status.run(status)
        return status

    def stats(self) -> dict[str, int]:
        """Return the sizes and counters for `Client.stats`."""
        store = self._store
        memory = store.cache.memory
        disk = store.disk
        remote = store.cache.lower.get(Tier.REMOTE)
        totals = store.monitor.totals
        stats = {
            "memory_size": memory.pool.size,
            "memory_used": memory.pool.used,
            "memory_held": memory.held_bytes,
            "memory_evictions": totals["evictions", "memory"],
            "disk_evictions": totals["evictions", "disk"],
            "disk_size": disk.quota.size if disk else 0,
            "disk_used": disk.quota.used if disk else 0,
            "sessions": len(store.sessions),
        }
        left_out_if_zero = {
            "chunks_written": disk.chunks_written if disk else 0,
            "chunks_sent": remote.chunks_written if remote else 0,
            "remote_errors": totals["tier_errors", "remote", "read"],
        }
        stats |= {name: count for name, count in left_out_if_zero.items() if count}
        store.hooks.stats.run(stats)
        stats.update(store.monitor.faults)
        return stats

    def _handle_report(self, call: IncomingCall, message: messages.Report) -> None:
        call.session.is_engine = True
        totals = self._engine_totals
        for series, count in message.counts.items():
            has_place = series in totals or len(totals) < MAX_SERIES
            if has_place and len(repr(series)) < MAX_SERIES_CHARS:
                totals[series] = max(0, min(totals[series] + count, MAX_COUNT))
        readings = Readings() if self._exporter else self._take_readings()
        call.reply(Reported(readings, self._store.cache.flushed()))

    def _handle_awaits(self, call: IncomingCall, message: messages.Awaits) -> None:
        call.session.is_engine = True
        self._awaited[call.session] = message.what

    def _handle_hosts(self, call: IncomingCall, message: messages.Hosts) -> None:
        self._hosts[call.session] = message.tiers

    def _export(self) -> None:
        if self._exporter and runtime.now() >= self._export_at:
            self._export_at = runtime.now() + EXPORT_SECONDS
            self._exporter.observe(self._take_readings())

    def _describe_tiers(self) -> TierStatuses:
        cache = self._store.cache
        pool = cache.memory.pool
        memory = TierStatus(readable=True, writable=True, used=pool.used, capacity=pool.size)
        lower = {tier.label: each.status() for tier, each in cache.lower.items()}
        return {"memory": memory, **lower}

    def _take_readings(self) -> Readings:
        """Return what has been counted since the last call, and the gauges' current values."""
        gauges: Gauges = {}
        for name, tier in self._describe_tiers().items():
            gauges["tier_up", name, "read"] = int(tier.readable)
            gauges["tier_up", name, "write"] = int(tier.writable)
            if tier.used is not None and tier.capacity is not None:
                gauges["tier_used_bytes", name] = tier.used
                gauges["tier_capacity_bytes", name] = tier.capacity
        self._store.hooks.gauges.run(gauges)
        readings = self._store.monitor.take()
        readings.levels = {(*series, self._label): value for series, value in gauges.items()}
        return readings
