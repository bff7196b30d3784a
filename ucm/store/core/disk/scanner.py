"""Keeps the index true to the folder: by scans, and by hearing of files that somebody deletes."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.core.disk.files import ChunkFiles, Record, key_of
from ucm.store.core.disk.index import Index, Victim
from ucm.store.core.disk.quota import Quota
from ucm.store.core.disk.watch import Watch
from ucm.store.core.io_threads import IoThreads, Job, Progress, Stalled

RETRY_SECONDS = 2.0  # The pause after a failed write or scan, or a hang.
RESCAN_SECONDS = 60.0  # The pause between scans, which find what others have added or removed.
LISTEN_SECONDS = 0.05  # Between two looks for deleted files, unless a write is due.
BATCH = 256  # Files that the index takes in at a time, which holds up the server for under 1 ms.


class Scanner:
    def __init__(
        self,
        files: ChunkFiles,
        index: Index,
        quota: Quota,
        jobs: IoThreads,
        monitor: Monitor,
    ) -> None:
        self.indexed = False  # The first scan has ended.
        # The keys of files that this server is changing, which are none of the scanner's business.
        self.writing: set[bytes] = set()
        self.deleting: set[bytes] = set()
        self.on_scan_end: Callable[[], None] = lambda: None
        self.on_surplus: Callable[[list[Victim]], None] = lambda victims: None
        self._files, self._index, self._quota = files, index, quota
        self._jobs, self._monitor = jobs, monitor
        self._watch = Watch()
        files.on_shard = self._watch.add
        self._scan_at = self._listen_at = 0.0
        self._began = self._ended = self._seconds = 0.0  # Of the latest scan.
        self._behind = False  # Deletions wait to be heard of.
        self._lost_track_at: float | None = None  # When files last went without being named.

    @property
    def current(self) -> bool:
        """Whether the index counts no file that is known to have been deleted."""
        doubts = self._behind or self._lost_track_at is not None or self._jobs.count("check")
        return self.indexed and not doubts

    def scan_within(self, seconds: float) -> None:
        self._scan_at = min(self._scan_at, runtime.now() + seconds)

    def tick(self) -> None:
        now = runtime.now()
        if self._behind or now >= self._listen_at:
            self.listen()
        is_needed = self._quota.needs_scan and now >= self._ended + 10 * self._seconds
        is_due = is_needed or now >= self._scan_at
        if is_due and self._quota.news and not self._jobs.count("scan"):
            self._began, self._scan_at = now, float("inf")
            self._index.begin_scan(list(self.writing))
            self._quota.begin_scan()
            self._read_batch(self._files.scan())

    def listen(self) -> None:
        """On a shared folder most deletions are the other servers', whose notes count them."""
        if self._jobs.count("check"):
            return
        self._listen_at = runtime.now() + LISTEN_SECONDS
        names, self._behind, unnamed = self._watch.read()
        if self._quota.shared:
            self._behind = False
            return
        if unnamed:
            self._lost_track_at = runtime.now()
            self.scan_within(0)
        # The file may have been written again since, so only a look at it settles that.
        if keys := self._settled(list(filter(None, map(key_of, names)))):
            progress = Progress()
            work = partial(self._files.sizes, progress.over(keys))
            self._jobs.submit(Job("check", work, partial(self._checked, keys), progress=progress))

    def close(self) -> None:
        self._watch.close()

    def _settled(self, keys: list[bytes]) -> list[bytes]:
        return [key for key in self._index.present(keys) if key not in self.writing]

    def _checked(self, keys: Collection[bytes], result: Future[dict[bytes, int]]) -> None:
        if not result.exception():
            for key in self._settled([key for key in keys if key not in result.result()]):
                self._index.remove(key)
                # The same counter as when a read is the first to find that out.
                message = f"recomputes {self._files.path(key)}: somebody has deleted it"
                self._monitor.note("read_errors", message)

    def _read_batch(self, records: Iterator[Record]) -> None:
        def read() -> list[Record]:
            return list(islice(records, BATCH))

        self._index.begin_batch(self.writing | self.deleting)
        self._jobs.submit(Job("scan", read, partial(self._take_batch, records)))

    def _take_batch(self, records: Iterator[Record], result: Future[list[Record]]) -> None:
        error = result.exception()
        batch = [] if error else result.result()
        before = self._index.total
        self.on_surplus(self._index.end_batch(batch))
        is_last = not error and len(batch) < BATCH and self._index.sweep(BATCH)
        if self.indexed:  # The others' notes have counted these files, and twice would evict.
            self._quota.note_found(self._index.total - before)
        if error:
            self._ended = runtime.now() + RETRY_SECONDS
            self._scan_at = self._ended
            if not isinstance(error, Stalled):
                message = f"cannot list its chunks: {error}"
                self._monitor.note("scan_errors", message, error="disk read")
        elif is_last:
            self._end_scan()
        else:
            self._read_batch(records)

    def _end_scan(self) -> None:
        self._ended = runtime.now()
        self._seconds = self._ended - self._began
        self.scan_within(max(RESCAN_SECONDS, 100 * self._seconds))  # A hundredth of the time.
        if self._lost_track_at is not None and self._lost_track_at <= self._began:
            self._lost_track_at = None
        self.indexed = True
        self._quota.end_scan()
        self.on_scan_end()
