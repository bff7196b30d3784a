"""Keeps the setting `max_age`: an older chunk is never served, and is soon deleted."""

from concurrent.futures import Future
from pathlib import Path

from ucm import runtime
from ucm.store import catalog
from ucm.store.chunk import Header
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.disk.tier import Disk
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk

CHECK_SECONDS = 1.0  # The pause between two looks at the chunks in memory.
MAX_SWEEP_SECONDS = 3600.0  # The longest pause between sweeps, unless one takes six minutes.
CLOCK_TOLERANCE_NS = 2 * 10**9  # The clocks of two hosts may differ by this much unnoticed.

# A sweep returns the keys that it has deleted, and the error that kept it from deleting any other.
Sweep = tuple[list[bytes], BaseException | None]


class Expiry(ChunkCheck):
    """Refuses to read an old chunk, drops those in memory, and *sweeps* the disk for old files."""

    def __init__(self, store: Dispatcher) -> None:
        self._store = store
        self._cache = store.cache
        self._max_age = store.tiers.max_age
        self._check_at = 0.0
        self._sweep_at = 0.0
        self._sweep_began = 0.0
        self._sweep: Future[Sweep] | None = None
        if self._max_age:
            store.cache.checks.append(self)
            store.hooks.tick.add(self._tick)

    def accepts_read(self, chunk: Chunk, header: Header, source: LowerTier) -> bool:
        if header.created_ns in self._fresh_times():
            return True
        source.forget([chunk.key])
        return False

    def _fresh_times(self) -> range:
        """Return the times of creation, in ns, that `max_age` allows now.

        A chunk from the future was dated by a wrong clock, so its age is unknown.
        """
        now = self._cache.now_ns()
        return range(now - int(self._max_age * 1e9), now + CLOCK_TOLERANCE_NS)

    def _tick(self) -> None:
        now = runtime.now()
        if now < self._check_at:
            return
        self._check_at = now + CHECK_SECONDS
        clocks_read = [tier.read_clock() for tier in self._cache.lower.values()]
        fresh = self._fresh_times()
        memory = self._cache.memory
        for chunk in list(memory.chunks.values()):
            if chunk.created_ns not in fresh and not chunk.filling:
                memory.drop(chunk)
        disk = self._store.disk
        if not disk or not all(clocks_read):
            return
        if not self._sweep and now >= self._sweep_at:
            self._sweep = runtime.spawn(self._delete_old_files)
            self._sweep_began = now
        elif self._sweep and self._sweep.done():
            self._end_sweep(self._sweep, disk)

    def _end_sweep(self, sweep: Future[Sweep], disk: Disk) -> None:
        self._sweep = None
        now = runtime.now()
        pause = min(self._max_age / 10, MAX_SWEEP_SECONDS)
        duration = now - self._sweep_began - CHECK_SECONDS
        self._sweep_at = now + max(pause, 10 * duration)  # Sweeps take at most a tenth of the time.
        error = sweep.exception()
        if not error:
            deleted, error = sweep.result()
            disk.forget(deleted)
        if error:
            self._store.monitor.note("expiry_errors", f"cannot delete all old chunks: {error}")

    def _delete_old_files(self) -> Sweep:
        """Sweep the disk, on a thread."""
        tiers = self._store.tiers
        deleted = []
        failure = None
        for entry in catalog.entries(tiers.disk_path):
            # A store reads either encrypted or plain chunks. The other kind is another program's.
            is_own_kind = entry.is_encrypted == bool(tiers.key_file)
            if is_own_kind and entry.saved_ns not in self._fresh_times():
                try:
                    Path(entry.path).unlink(missing_ok=True)
                    deleted.append(entry.key)
                except OSError as error:
                    failure = error
        return deleted, failure
