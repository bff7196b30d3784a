"""The disk tier: its reads, writes and scans, its quota, and whether it works at all."""

import time
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice, takewhile
from typing import Any

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.chunk import Damaged, Header
from ucm.store.tiers.disk.files import ChunkFiles
from ucm.store.tiers.disk.index import Index, Sizes, Victim
from ucm.store.tiers.disk.peers import News, Peers
from ucm.store.tiers.io_threads import STALL_SECONDS, IoThreads, Job, Stalled
from ucm.store.tiers.throughput import Throughput

RETRY_SECONDS = 2.0  # After a failed write or scan, or a hang.
RESCAN_SECONDS = 60.0  # Finds what others have added or removed.
NEWS_SECONDS = 1.0  # Between looks at the other servers' notes.
NEWS_SHARE = 0.01  # Of the quota: having written this much, a server looks at once.
PROBES = 32  # Files that one lookup may ask a shared folder about.
THREADS = {"look": 32, "stamp": 1, "scan": 1, "probe": 1, "news": 1}


class Disk:
    def __init__(
        self, files: ChunkFiles, quota: int, wake: Callable[[], object], monitor: Monitor
    ) -> None:
        self.quota = quota
        # Half of the threads wait for their turn, so that the disk never waits for a checksum.
        movers = dict.fromkeys(("read", "write"), 2 * files.depth)
        self.jobs = IoThreads("disk", movers | THREADS, wake, monitor)
        self.speed = Throughput()
        self.shared = False  # Other servers may have written what the index lacks.
        self.hung = False
        self.refuses = False  # The last write failed.
        self.missed: list[bytes] = []  # Were used, but their files had gone. The caller empties it.
        self.scanned = False
        self.chunks_written = 0
        self._files, self._monitor = files, monitor
        self._index = Index()
        self._writing: set[bytes] = set()
        self._deleting: set[bytes] = set()
        self._stamps: dict[bytes, int] = {}  # Uses that the files' times do not show yet.
        self._scan_at = self._retry_at = 0.0
        self._unindexed = 0  # What other servers have added since the last scan, less the indexed.
        self._added_in_scan = 0  # By them.
        self._total = 0  # What this server has added, less what it has removed.
        self._peers = Peers(files.first_folder)
        self._news: News | None = None
        self._news_at, self._untold = 0.0, 0
        self._scan_seconds = self._scanned_at = 0.0

    @property
    def used(self) -> int:
        return self._index.total + self._unindexed

    @property
    def writable(self) -> bool:
        # Before the first scan, nobody knows how much of the quota is left.
        return self.scanned and not self.hung and runtime.now() >= self._retry_at

    def busy(self) -> bool:
        return bool(self.jobs.count("write") or self.jobs.count("stamp") or self._stamps)

    def size_of(self, key: bytes) -> int | None:
        """The size of a file that can be read now."""
        return None if self.hung or key in self._writing else self._index.sizes.get(key)

    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        """Make `size_of` right for these keys. Returns how often `done` will be called."""
        # Each file of a shared folder is a round trip, so several threads share them.
        count = 0 if self.hung else min(len(keys), THREADS["look"] // 2 if self.shared else 1)

        def look(some: Sequence[bytes]) -> dict[bytes, int]:
            return self._files.look(takewhile(lambda _: runtime.now() < deadline, some))

        def looked(result: Future[dict[bytes, int]]) -> None:
            for key, size in () if result.exception() else result.result().items():
                if not self.has(key):
                    self._add(key, size)
                    self._unindexed -= size * self.shared
            done()

        for part in range(count):
            self.jobs.submit(Job("look", partial(look, keys[part::count]), looked))
        return count

    def read(
        self,
        key: bytes,
        slot: memoryview,
        done: Callable[[Header | None], None],
        release: Callable[[], None],
    ) -> None:
        if not self.jobs.count("read"):
            self.speed.begin()

        def finished(result: Future[Any]) -> None:
            if not (error := result.exception()):
                self.speed.add(len(slot))
                return done(result.result())
            if not isinstance(error, Stalled):
                if isinstance(error, FileNotFoundError) and self.shared:  # Another has evicted it.
                    self._lose(key)
                    return done(None)
                self._forget(key)  # So the next save writes it again.
                message = f"recomputes {self._files.path(key)}: {error}"
                if isinstance(error, Damaged):
                    self._monitor.note("damaged_chunks", message, error="disk damaged")
                else:
                    self._monitor.note("read_errors", message, error="disk read")
            done(None)

        self.jobs.submit(
            Job("read", lambda: self._files.read(key, slot), finished, release, len(slot))
        )

    def has(self, key: bytes, size: int | None = None) -> bool:
        """Whether the chunk is on disk or on its way there."""
        return key in self._index.sizes and size in (None, self._index.sizes[key])

    def forget(self, keys: Iterable[bytes]) -> None:
        """Their files have been deleted, or are to be written again."""
        for key in keys:
            if key not in self._writing:
                self._total -= self._forget(key)

    def write(
        self,
        key: bytes,
        slot: memoryview,
        keep: Container[bytes],
        done: Callable[[bool], None],
        release: Callable[[], None],
        urgent: bool = False,
    ) -> bool:
        """Start a write, unless the quota has no room short of evicting from `keep`."""
        victims = self._evict(len(slot), keep)
        if victims is None:
            return False
        self._add(key, len(slot))
        self._writing.add(key)
        self._total += len(slot)
        self._untold += len(slot)

        def work() -> int:
            missing = self._delete(victims)
            self._files.write(key, slot)
            return missing

        def finished(result: Future[int]) -> None:
            self._writing.discard(key)
            self.refuses = bool(error := result.exception())
            self._deleted(victims, result)
            if not error:
                self.chunks_written += 1
                self._stamps.setdefault(key, self._now_ns())
            else:
                self._total -= len(slot)
                self._forget(key)
                self._retry_at = runtime.now() + RETRY_SECONDS
                if victims:  # They may still be there.
                    self._scan_at = min(self._scan_at, self._retry_at)
                if not isinstance(error, Stalled):
                    message = f"cannot save to disk for now: {error}"
                    self._monitor.note("write_errors", message, error="disk write")
            done(not error)

        self.jobs.submit(Job("write", work, finished, release, len(slot), urgent))
        return True

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used, its head last, so that its end is evicted first."""
        stamp = self._now_ns()
        for position in reversed(range(len(chain))):
            if self._index.touch(key := chain[position]):
                self._stamps[key] = stamp - position * 100  # Some file systems round to 100 ns.

    def tick(self) -> None:
        jobs, now = self.jobs, runtime.now()
        jobs.collect()
        if jobs.hanging():
            self.hung = True
            self._retry_at = now + RETRY_SECONDS
            self._stamps.clear()
            message = f"leaves the disk out: no answer in {STALL_SECONDS:g} s"
            self._monitor.note("disk_hangs", message, error="disk outage")
            jobs.give_up()
        if self.hung:
            if now >= self._retry_at and not jobs.count("probe") and not jobs.exhausted():
                jobs.submit(Job("probe", self._files.probe, self._probed))
            return
        told_little = self.shared and self._untold > self.quota * NEWS_SHARE
        if (now >= self._news_at or told_little) and not jobs.count("news"):
            self._news_at, self._untold = now + NEWS_SECONDS, 0
            jobs.submit(Job("news", partial(self._peers.exchange, self._total), self._heard))
        if self._unindexed > self.quota / 4:  # Only what is in the index can be evicted.
            self._scan_soon()
        if self._news and now >= self._scan_at and not jobs.count("scan"):
            self._index.begin_scan((*self._deleting, *self._writing, *self._stamps))
            self._added_in_scan = 0
            jobs.submit(Job("scan", self._files.scan, lambda result: self._scanned(result, now)))
        if not jobs.count("stamp"):
            due = islice((key for key in self._stamps if key not in self._writing), 256)
            if times := {key: self._stamps.pop(key) for key in list(due)}:
                jobs.submit(Job("stamp", lambda: self._files.stamp(times), self._stamped))

    def leave(self) -> None:
        """Blocks."""
        self._peers.leave(self._total)

    def _now_ns(self) -> int:
        return time.time_ns() + (self._news.skew_ns if self._news else 0)

    def _heard(self, result: Future[News]) -> None:
        if not result.exception():
            self._news = news = result.result()
            self.shared |= news.present or bool(news.added)
            self._unindexed += news.added
            self._added_in_scan += news.added
            if news.uncounted:
                self._scan_soon()

    def _scan_soon(self) -> None:
        self._scan_at = min(self._scan_at, self._scanned_at + 10 * self._scan_seconds)

    def _probed(self, result: Future[None]) -> None:
        if not result.exception():
            self.hung = False
            self._scan_at = 0.0

    def _stamped(self, result: Future[list[bytes]]) -> None:
        for key in () if result.exception() else result.result():
            if key not in self._writing:
                self._lose(key)
                self.missed.append(key)

    def _scanned(self, result: Future[Sizes], began: float) -> None:
        if error := result.exception():
            self._index.abandon_scan()
            self._scan_at = runtime.now() + RETRY_SECONDS
            if not isinstance(error, Stalled):
                self._monitor.note(
                    "scan_errors", f"cannot list its chunks: {error}", error="disk read"
                )
            return
        # Scanning takes at most a hundredth of the time.
        self._scanned_at, self._scan_seconds = runtime.now(), runtime.now() - began
        self._scan_at = runtime.now() + max(RESCAN_SECONDS, 100 * self._scan_seconds)
        self._index.end_scan(result.result())
        self.scanned, self._unindexed = True, self._added_in_scan
        self.shared = bool(self._added_in_scan or (self._news and self._news.present))
        victims = self._evict(0, ()) or []
        for start in range(0, len(victims), 64):
            some = victims[start : start + 64]
            self.jobs.submit(
                Job("write", partial(self._delete, some), partial(self._deleted, some))
            )

    def _delete(self, victims: list[Victim]) -> int:
        """Blocks. Returns the bytes of those that were gone already."""
        return sum(size for key, size in victims if not self._files.delete(key))

    def _deleted(self, victims: list[Victim], result: Future[int]) -> None:
        self._deleting.difference_update(key for key, _ in victims)
        # A file that another server removed counts in that one's note.
        if not result.exception() and self.shared:
            self._unindexed += result.result()
            self._total += result.result()

    def _lose(self, key: bytes) -> None:
        self._unindexed += self._forget(key) * self.shared

    def _evict(self, size: int, keep: Container[bytes]) -> list[Victim] | None:
        """Drop enough from the index to make room. The caller deletes the files."""
        excess = self.used + size - self.quota
        victims = self._index.victims(excess, lambda key: key in keep or key in self._writing)
        for key, _ in victims or ():
            self._total -= self._forget(key)
            self._deleting.add(key)
        self._monitor.count("evictions disk", len(victims or ()))
        return victims

    def _add(self, key: bytes, size: int) -> None:
        self._stamps.pop(key, None)
        self._index.add(key, size)

    def _forget(self, key: bytes) -> int:
        self._stamps.pop(key, None)
        return self._index.remove(key)
