"""Keeps the disk tier's index in step with the files that are really in its folders."""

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
from ucm.store.core.io_threads import IoJob, IoThreads, Progress, Stalled

RETRY_SECONDS = 2.0  # The disk tier pauses this long after a failed write or scan, or a hang.
RESCAN_SECONDS = 60.0  # The shortest pause between two routine scans.
LISTEN_SECONDS = 0.05  # inotify is read this often, and also before each write.
BATCH = 256  # The index takes in this many files at a time, which holds up the loop for under 1 ms.


class Scanner:
    """Fills the index at start-up, and then corrects it for what others add or delete.

    Scans run in batches on an I/O thread, while the store serves. Between scans, inotify reports
    the files that are deleted on this host.
    """

    def __init__(
        self,
        files: ChunkFiles,
        index: Index,
        quota: Quota,
        jobs: IoThreads,
        monitor: Monitor,
    ) -> None:
        self.indexed = False  # True once the first scan has ended.
        # The disk tier lists here the keys whose files it is changing. A scan leaves those alone.
        self.writing: set[bytes] = set()
        self.deleting: set[bytes] = set()
        self.on_scan_end: Callable[[], None] = lambda: None
        # This is called with the files that the index has no room for, which are to be deleted.
        self.on_surplus: Callable[[list[Victim]], None] = lambda victims: None
        self._files = files
        self._index = index
        self._quota = quota
        self._jobs = jobs
        self._monitor = monitor
        self._watch = Watch()
        files.on_shard = self._watch.add
        self._scan_at = 0.0  # When the next routine scan is due.
        self._listen_at = 0.0  # When inotify is next read.
        self._scan_began = 0.0
        self._scan_ended = 0.0
        self._scan_seconds = 0.0  # How long the last complete scan took.
        self._has_unread_events = False
        # When inotify last said that files have gone without saying which. A scan clears this.
        self._lost_track_at: float | None = None

    @property
    def current(self) -> bool:
        """True if the index is complete, and every reported deletion has been applied to it."""
        return (
            self.indexed
            and not self._has_unread_events
            and self._lost_track_at is None
            and not self._jobs.count("check")
        )

    def scan_within(self, seconds: float) -> None:
        """Have the next scan begin after `seconds` at the latest."""
        self._scan_at = min(self._scan_at, runtime.now() + seconds)

    def tick(self) -> None:
        """Read inotify, and start a scan, if either is due."""
        now = runtime.now()
        if self._has_unread_events or now >= self._listen_at:
            self.listen()
        # Scans that the quota asks for may take about a tenth of the time.
        is_needed = self._quota.needs_scan and now >= self._scan_ended + 10 * self._scan_seconds
        is_due = is_needed or now >= self._scan_at
        # The peers' notes must have been read once, to tell what the peers add during the scan.
        if is_due and self._quota.news and not self._jobs.count("scan"):
            self._scan_began = now
            self._scan_at = float("inf")
            self._index.begin_scan(list(self.writing))
            self._quota.begin_scan()
            self._read_batch(self._files.scan())

    def listen(self) -> None:
        """Read what inotify has reported, and start to check the files that it names."""
        if self._jobs.count("check"):
            return
        self._listen_at = runtime.now() + LISTEN_SECONDS
        removals = self._watch.read()
        if self._quota.shared:
            # On a shared folder most deletions are the peers' evictions, which their notes count.
            self._has_unread_events = False
            return
        self._has_unread_events = removals.more
        if removals.unnamed:
            self._lost_track_at = runtime.now()
            self.scan_within(0)
        keys = self._indexed_and_idle(list(filter(None, map(key_of, removals.names))))
        if keys:
            # A file may have been written again since its deletion, so look whether it is there.
            progress = Progress()
            work = partial(self._files.sizes, progress.over(keys))
            self._jobs.submit(IoJob("check", work, partial(self._checked, keys), progress=progress))

    def close(self) -> None:
        self._watch.close()

    def _indexed_and_idle(self, keys: list[bytes]) -> list[bytes]:
        """Return the keys that the index has, except those whose files are being written."""
        return [key for key in self._index.present(keys) if key not in self.writing]

    def _checked(self, keys: Collection[bytes], result: Future[dict[bytes, int]]) -> None:
        """Drop from the index those of `keys` whose files the check has not found."""
        if result.exception():  # inotify will not tell of these deletions again.
            self._lost_track_at = runtime.now()
            self.scan_within(RETRY_SECONDS)
            return
        found = result.result()
        # This server may have evicted a key, or begun to write it, while the check ran.
        for key in self._indexed_and_idle([key for key in keys if key not in found]):
            self._index.remove(key)
            # A read that is the first to find a file missing counts the same fault.
            message = f"recomputes {self._files.path(key)}: somebody has deleted it"
            self._monitor.note("read_errors", message)

    def _read_batch(self, records: Iterator[Record]) -> None:
        """Have an I/O thread take the next batch from the scan `records`."""

        def read() -> list[Record]:
            return list(islice(records, BATCH))

        self._index.begin_batch(self.writing | self.deleting)
        self._jobs.submit(IoJob("scan", read, partial(self._take_batch, records)))

    def _take_batch(self, records: Iterator[Record], result: Future[list[Record]]) -> None:
        """Add a batch to the index, and then continue or end the scan."""
        error = result.exception()
        batch = [] if error else result.result()
        total_before = self._index.total
        self.on_surplus(self._index.end_batch(batch))
        is_finished = False
        if not error and len(batch) < BATCH:
            # Every file has been listed. Now drop the entries that had none, also in batches.
            is_finished = self._index.sweep(BATCH)
        if self.indexed:
            # The peers' notes have counted these files already. Counting them twice would evict.
            self._quota.note_found(self._index.total - total_before)
        if error:
            self._scan_ended = runtime.now() + RETRY_SECONDS
            self._scan_at = self._scan_ended
            if not isinstance(error, Stalled):
                message = f"cannot list its chunks: {error}"
                self._monitor.note("scan_errors", message, error=("disk", "read"))
        elif is_finished:
            self._end_scan()
        else:
            self._read_batch(records)

    def _end_scan(self) -> None:
        self._scan_ended = runtime.now()
        self._scan_seconds = self._scan_ended - self._scan_began
        # Routine scans take at most a hundredth of the time.
        self.scan_within(max(RESCAN_SECONDS, 100 * self._scan_seconds))
        # Files that went after this scan began may have been listed first, and need another scan.
        if self._lost_track_at is not None and self._lost_track_at <= self._scan_began:
            self._lost_track_at = None
        self.indexed = True
        self._quota.end_scan()
        self.on_scan_end()
