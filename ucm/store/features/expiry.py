"""Chunks that must leave before eviction would take them."""

from concurrent.futures import Future
from pathlib import Path

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import catalog
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.protocol import Tier

CHECK_SECONDS = 1.0
MAX_SWEEP_SECONDS = 3600.0  # The longest pause between sweeps, unless one takes six minutes.

Sweep = tuple[list[bytes], BaseException | None]  # The keys deleted, and what stopped any other.


class Expiry:
    """Removes what is older than `max_age`. The cache itself refuses to read such a chunk."""

    def __init__(self, cache: Cache, tiers: Tiers, monitor: Monitor) -> None:
        self._cache, self._tiers, self._monitor = cache, tiers, monitor
        self._check_at = self._sweep_at = self._began = 0.0
        self._sweep: Future[Sweep] | None = None

    def tick(self) -> None:
        now, max_age, memory = runtime.now(), self._tiers.max_age, self._cache.memory
        if not max_age or now < self._check_at:
            return
        clocks_read = [tier.read_clock() for tier in self._cache.lower.values()]
        self._check_at = now + CHECK_SECONDS
        fresh, filled = (
            self._cache.fresh_times(),
            (c for c in memory.chunks.values() if not c.filling),
        )
        for chunk in [chunk for chunk in filled if chunk.created_ns not in fresh]:
            memory.drop(chunk)
        if not (disk := self._cache.lower.get(Tier.DISK)) or not all(clocks_read):
            return
        if not self._sweep and now >= self._sweep_at:
            self._sweep, self._began = runtime.spawn(self._delete), now
        elif self._sweep and self._sweep.done():
            sweep, self._sweep = self._sweep, None
            self._sweep_at = now + min(max_age / 10, MAX_SWEEP_SECONDS)
            self._sweep_at = max(self._sweep_at, now + 10 * (now - self._began - CHECK_SECONDS))
            gone, error = ([], sweep.exception()) if sweep.exception() else sweep.result()
            disk.forget(gone)
            if error:
                self._monitor.note("expiry_errors", f"cannot delete all old chunks: {error}")

    def _delete(self) -> Sweep:
        """Blocks."""
        gone, failure = [], None
        for entry in catalog.entries(self._tiers.disk_path):
            # Chunks of the other kind are another program's: this store never reads them.
            is_own_kind = entry.is_encrypted == bool(self._tiers.key_file)
            if is_own_kind and entry.saved_ns not in self._cache.fresh_times():
                try:
                    Path(entry.path).unlink(missing_ok=True)
                    gone.append(entry.key)
                except OSError as error:
                    failure = error
        return gone, failure
