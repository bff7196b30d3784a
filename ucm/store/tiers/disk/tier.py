"""The disk tier: its reads, writes and scans, its quota, and whether it works at all."""

import logging
import time
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice, takewhile

from msgspec.structs import replace

from ucm import runtime
from ucm.monitor import Monitor
from ucm.settings import format_size
from ucm.store.chunk import Damaged, Header
from ucm.store.protocol import Tier, TierStatus
from ucm.store.tiers.base import LowerTier
from ucm.store.tiers.disk.files import ChunkFiles
from ucm.store.tiers.disk.index import Index, Sizes, Victim
from ucm.store.tiers.disk.peers import News, Peers
from ucm.store.tiers.io_threads import STALL_SECONDS, IoThreads, Job, Progress, Stalled
from ucm.store.tiers.memory.tier import Chunk, Memory

log = logging.getLogger("vllm.ucm")

RETRY_SECONDS = 2.0  # The pause after a failed write or scan, or a hang.
RESCAN_SECONDS = 60.0  # The pause between scans, which find what others have added or removed.
NEWS_SECONDS = 1.0  # The pause between looks at the other servers' notes.
NEWS_SHARE = 0.01  # Having written this part of the quota, a server looks at the notes at once.
PROBES = 32  # Files that one lookup may ask a shared folder about.
THREADS = {"look": 32, "stamp": 1, "scan": 1, "health": 1, "news": 1}


class Disk(LowerTier):
    tier = Tier.DISK

    def __init__(
        self,
        files: ChunkFiles,
        quota: int,
        memory: Memory,
        wake: Callable[[], object],
        monitor: Monitor,
    ) -> None:
        # Half of the threads wait for their turn, so that the disk never waits for a checksum.
        movers = dict.fromkeys(("read", "write"), 2 * files.depth)
        super().__init__(memory, IoThreads("disk", movers | THREADS, wake, monitor))
        self.quota = quota  # Bytes: the largest among the live servers on the folder.
        self._own_quota, self._logged_quotas = quota, {quota}
        self.shared = self.indexed = False
        self._files, self._monitor = files, monitor
        self._index = Index()
        self._dirty: dict[bytes, Chunk] = {}  # Chunks to write once the disk takes writes.
        self._writing: set[bytes] = set()
        self._deleting: set[bytes] = set()
        self._unwanted: set[bytes] = set()  # To delete, once they are no longer being written.
        self._stamps: dict[bytes, int] = {}  # Times of use, in ns, that the files do not show yet.
        self._scan_at = self._retry_at = 0.0
        self._scan_seconds = self._scanned_at = 0.0  # How long the last scan took, and its end.
        self._peers = Peers(files.first_folder, quota)
        self._news: News | None = None
        self._news_at = 0.0
        # These four are in bytes.
        self._total = 0  # What this server has added, less what it has removed.
        self._untold = 0  # What this server has written since its last note.
        self._unindexed = 0  # What other servers have added that the index lacks.
        self._added_in_scan = 0  # What other servers have added since the last scan began.

    @property
    def probes(self) -> int:
        return PROBES

    @property
    def used(self) -> int:
        return self._index.total + self._unindexed

    @property
    def writable(self) -> bool:
        # Before the first scan, nobody knows how much of the quota is left.
        if not self.indexed or self.down or runtime.now() < self._retry_at:
            return False
        # After a failure, one write at a time finds out whether the disk takes them again.
        return not (self.refuses and self._writing)

    def size_of(self, key: bytes) -> int | None:
        return None if self.down or key in self._writing else self._index.sizes.get(key)

    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        indexed = set(filter(self._index.sizes.__contains__, keys))
        return set() if self.down else indexed - self._writing

    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        # On a network mount each file is a round trip, so several threads share them.
        count = 0 if self.down else min(len(keys), THREADS["look"] // 2)

        def look(some: Iterable[bytes]) -> dict[bytes, int]:
            return self._files.look(takewhile(lambda _: runtime.now() < deadline, some))

        def looked(result: Future[dict[bytes, int]]) -> None:
            for key, size in () if result.exception() else result.result().items():
                if not self.keeps(key):
                    self._add(key, size)
                    self._unindexed -= size * self.shared
            done()

        for part in range(count):
            progress = Progress()
            work = partial(look, progress.over(keys[part::count]))
            self.jobs.submit(Job("look", work, looked, progress=progress))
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

        def finished(result: Future[Header]) -> None:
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

    def keeps(self, key: bytes) -> bool:
        return key in self._index.sizes

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key not in self._writing:
                self._total -= self._forget(key)

    def discard(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._dirty.pop(key, None)
            if self.keeps(key) and not self.down:
                self._unwanted.add(key)

    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        self._dirty.update((chunk.key, chunk) for chunk in chunks)

    def confirm(self, chunk: Chunk) -> None:
        """`touch` finds out whether a file has gone, and the chunk is then written again."""

    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        if not self.writable:
            return
        self.touch(chain)  # This takes the chain out of the way of the evictions below.
        keep, room = set(chain), True
        for key in takewhile(lambda _: self.writable, chain):
            chunk = self._memory.chunks.get(key)
            if chunk and chunk.length is not None:
                was_dirty = self._dirty.pop(key, None)
                if self._index.sizes.get(key) != chunk.size:
                    room = room and self._write(chunk, keep, urgent)
                    self.chunks_lost += bool(was_dirty and not room)

    def is_dirty(self, key: bytes) -> bool:
        return key in self._dirty

    def is_clean(self) -> bool:
        return not self._dirty

    def flushed(self) -> bool:
        busy = self.jobs.count("write") or self.jobs.count("stamp") or self._stamps
        return self.down or (not (busy or self._unwanted) and (self.indexed or self.is_clean()))

    def status(self) -> TierStatus:
        return replace(super().status(), used=self.used, capacity=self.quota)

    def _write(self, chunk: Chunk, keep: Container[bytes], urgent: bool) -> bool:
        """Start a write, unless the quota has no room short of evicting from `keep`."""
        key, slot = chunk.key, self._memory.slot(chunk)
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
                self._dirty.setdefault(key, chunk)
                self._retry_at = runtime.now() + RETRY_SECONDS
                if victims:  # They may still be there.
                    self._scan_at = min(self._scan_at, self._retry_at)
                if not isinstance(error, Stalled):
                    message = f"cannot save to disk for now: {error}"
                    self._monitor.note("write_errors", message, error="disk write")

        self._memory.hold(chunk)
        release = partial(self._memory.release, chunk)
        self.jobs.submit(Job("write", work, finished, release, len(slot), urgent))
        return True

    def touch(self, chain: Sequence[bytes]) -> None:
        if self.down:
            return
        stamp = self._now_ns()
        for position in reversed(range(len(chain))):
            if self._index.touch(key := chain[position]):
                self._stamps[key] = stamp - position * 100  # Some file systems round to 100 ns.

    def tick(self) -> None:
        jobs, now = self.jobs, runtime.now()
        jobs.collect()
        if jobs.hanging():
            self.down = True
            self._retry_at = now + RETRY_SECONDS
            self._stamps.clear()
            message = f"leaves the disk out: no answer in {STALL_SECONDS:g} s"
            self._monitor.note("disk_hangs", message, error="disk outage")
            jobs.give_up()
        self._write_dirty()
        if self.down:
            if now >= self._retry_at and not jobs.count("health") and not jobs.exhausted():
                jobs.submit(Job("health", self._files.check_health, self._checked))
            return
        if self._unwanted:
            self._delete_unwanted()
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
                progress = Progress()
                work = partial(self._files.stamp, progress.over(times.items()))
                jobs.submit(Job("stamp", work, self._stamped, progress=progress))

    def close(self) -> None:
        self._peers.leave(self._total)

    def _write_dirty(self) -> None:
        """Catch up on what was saved while the disk took no writes."""
        chunks = self._memory.chunks
        if not self.writable and len(self._dirty) <= 2 * len(chunks):
            return
        for key in [key for key, chunk in self._dirty.items() if chunk.dropped]:
            del self._dirty[key]
            self.chunks_lost += 1
        if self._dirty and self.refuses:  # One that fails goes to the back, so each gets a turn.
            self.write_back([next(iter(self._dirty))], urgent=False)
        elif self._dirty:
            self.write_back([key for key in reversed(chunks) if key in self._dirty], urgent=False)

    def _delete_unwanted(self) -> None:
        keys, self._unwanted = self._unwanted - self._writing, self._unwanted & self._writing
        if victims := [(key, self._forget(key)) for key in keys if self.keeps(key)]:
            self._total -= sum(size for _, size in victims)
            self._deleting.update(key for key, _ in victims)
            work = partial(self._delete, victims)
            self.jobs.submit(Job("write", work, partial(self._deleted, victims)))

    def _now_ns(self) -> int:
        return time.time_ns() + self.skew_ns

    def _heard(self, result: Future[News]) -> None:
        if not result.exception():
            self._news = news = result.result()
            self.skew_ns = news.skew_ns
            self.shared |= news.present or bool(news.added)
            self._unindexed += news.added
            self._added_in_scan += news.added
            if news.uncounted:
                self._scan_soon()
            self._agree_on_quota(news.quotas | {self._own_quota})

    def _agree_on_quota(self, quotas: frozenset[int]) -> None:
        """A server with a small quota would otherwise delete what the others mean to keep."""
        self.quota = max(quotas)
        if len(quotas) > 1 and quotas != self._logged_quotas:
            self._logged_quotas = set(quotas)
            listed = ", ".join(map(format_size, sorted(quotas)))
            log.warning(
                "UCM's stores on one folder differ in disk_size, %s: the largest holds", listed
            )

    def _scan_soon(self) -> None:
        self._scan_at = min(self._scan_at, self._scanned_at + 10 * self._scan_seconds)

    def _checked(self, result: Future[None]) -> None:
        if not result.exception():
            self.down = False
            self._scan_at = 0.0

    def _stamped(self, result: Future[list[bytes]]) -> None:
        for key in () if result.exception() else result.result():
            if key not in self._writing:
                self._lose(key)
                if (chunk := self._memory.chunks.get(key)) and chunk.length is not None:
                    self._dirty[key] = chunk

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
        self.indexed, self._unindexed = True, self._added_in_scan
        self.shared = bool(self._added_in_scan or (self._news and self._news.present))
        victims = self._evict(0, ()) or []
        for start in range(0, len(victims), 64):
            some = victims[start : start + 64]
            self.jobs.submit(
                Job("write", partial(self._delete, some), partial(self._deleted, some))
            )

    def _delete(self, victims: list[Victim]) -> int:
        """Blocks. Returns the bytes of the files that were gone already."""
        return sum(size for key, size in victims if not self._files.delete(key))

    def _deleted(self, victims: list[Victim], result: Future[int]) -> None:
        self._deleting.difference_update(key for key, _ in victims)
        # A server that deleted such a file first reports the bytes itself, so undo our count.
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
