"""The disk tier: it reads, writes and deletes a file for each chunk, and notices when it hangs.

All file operations run as jobs on threads. The index changes when a job starts, so that the quota
already counts the writes and deletions that are under way. The index has the files' sizes. A chunk
that is compressed counts with its slot's size until it has been written.
"""

import time
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count, islice, takewhile

from msgspec.structs import replace

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.chunk import Damaged, Header, UnknownKey, expanded_size
from ucm.store.core.disk.evictor import DefaultDiskEvictor, DiskEvictor
from ucm.store.core.disk.files import DEPTH, USE_STEP_NS, ChunkFiles
from ucm.store.core.disk.index import Index, Victim
from ucm.store.core.disk.peers import Peers
from ucm.store.core.disk.quota import Quota
from ucm.store.core.disk.scanner import RETRY_SECONDS, Scanner
from ucm.store.core.disk.volume import is_out_of_space
from ucm.store.core.eviction.history import Run
from ucm.store.core.io_threads import STALL_SECONDS, IoJob, IoThreads, Progress, Stalled
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.memory.tier import Memory
from ucm.store.core.purge import Purge
from ucm.store.guard import attempt
from ucm.store.protocol import Tier, TierStatus

PROBES = 32  # One lookup may ask a shared folder about this many files.
TRIM_FILES = 64  # A folder that is over its quota loses this many files at a time.
STAMP_FILES = 256  # One job updates the times of this many files.
FRACTION_WEIGHT = 0.05  # This is the weight of the latest write in `Disk.stored_fraction`.
# This many jobs of each kind may run at once. Reads and writes depend on the settings.
THREADS = {"look": 32, "stamp": 1, "scan": 1, "check": 1, "health": 1, "news": 1, "purge": 1}
THREADS |= {"label": 1, "ledger": 1}  # Tenants' shares and the write budget use these.


class Disk(LowerTier):
    """Keeps chunks as files, up to `quota` bytes. See `LowerTier` for the public methods.

    `store_name` goes into the notes by which the servers on one folder know of each other.
    """

    tier = Tier.DISK

    def __init__(
        self,
        files: ChunkFiles,
        quota: int,
        memory: Memory,
        wake: Callable[[], object],
        monitor: Monitor,
        store_name: str = "",
    ) -> None:
        # There are more threads than transfers, so that the next ones are ready for their turn.
        transfers = files.depth + min(files.depth, DEPTH)
        threads = {"read": transfers, "write": transfers, **THREADS}
        super().__init__(memory, IoThreads("disk", threads, wake, monitor))
        self.jobs.writes_beside_reads = max(files.depth // DEPTH, 1)  # That is one for each drive.
        self.files = files
        self.stored_fraction = 1.0  # The recent files' sizes over their slots', on average.
        self.index = Index()
        self.quota = Quota(Peers(files.folders, quota, store_name), self.index, self.jobs)
        self.default_evictor = DefaultDiskEvictor(self.index, memory.history, self.now_ns)
        self.evictor: DiskEvictor = self.default_evictor
        self.scanner = Scanner(files, self.index, self.quota, self.jobs, monitor)
        self.scanner.on_scan_end = self.trim
        self.scanner.on_surplus = self._start_deleting
        self._monitor = monitor
        # The scanner shares these two sets, so that it leaves the files alone that are changing.
        self._writing = self.scanner.writing
        self._deleting = self.scanner.deleting
        self._dirty: dict[bytes, Chunk] = {}  # These are written once the disk takes writes.
        self._unwanted: set[bytes] = set()  # These are deleted once no job is writing them.
        self._purge = Purge(self.jobs, self._delete_file, self.forget, self._note_purge_error)
        # These last uses have not been written to the files' modification times yet.
        self._stamps: dict[bytes, int] = {}
        # Another engine waits for these. If a file turns out to be gone, its rewrite is urgent.
        self._awaited: set[bytes] = set()
        self._trimmed_to = quota
        self._trimming = False
        self._retry_at = 0.0

    @property
    def shared(self) -> bool:
        return self.quota.shared

    @property
    def may_have_more(self) -> bool:
        return self.shared or bool(self.files.borrows_in)

    @property
    def indexed(self) -> bool:
        return self.scanner.indexed

    @property
    def skew_ns(self) -> int:
        return self.quota.news.skew_ns if self.quota.news else 0

    @property
    def probes(self) -> int:
        return PROBES

    @property
    def writable(self) -> bool:
        """Whether the disk takes ordinary writes now. Urgent ones do not wait for the evictor."""
        return self.evictor.ready and self._takes_urgent_writes

    @property
    def _takes_urgent_writes(self) -> bool:
        # Unless the index is current, nobody knows how much of the quota is left.
        if not self.scanner.current or self.down or runtime.now() < self._retry_at:
            return False
        if self.quota.volume.is_full:
            return False
        # After a failure, one write at a time finds out whether the disk takes them again.
        return not (self.last_write_failed and self._writing)

    def now_ns(self) -> int:
        """Return the time by the file system's clock."""
        return time.time_ns() + self.skew_ns

    # Looking up and reading.

    def size_of(self, key: bytes) -> int | None:
        if self.down or key in self._writing or key in self._purge.pending:
            return None
        return self._slot_size(key)

    def _slot_size(self, key: bytes) -> int | None:
        size = self.index.size(key)
        return None if size is None else expanded_size(size)

    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        if self.down:
            return set()
        found = set(self.index.present(keys)) - self._writing
        if self._purge.pending:
            return {key for key in found if key not in self._purge.pending}
        return found

    def keeps(self, key: bytes) -> bool:
        return key in self.index and key not in self._purge.pending

    def has_copy(self, key: bytes, size: int) -> bool:
        """Whether the disk has or is writing a file for the key that fills a slot of `size`."""
        return self._slot_size(key) == size and key not in self._purge.pending

    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        if self.down:
            return 0

        def look(some: Iterable[bytes]) -> dict[bytes, int]:
            return self.files.look(takewhile(lambda _: runtime.now() < deadline, some))

        def looked(result: Future[dict[bytes, int]]) -> None:
            if not result.exception():
                for key, size in result.result().items():
                    if key not in self.index and self.index.add(key, size, self.now_ns()):
                        self.quota.note_found(size)
            done()

        # On a network mount each file costs a round trip, so several threads divide the keys.
        job_count = min(len(keys), THREADS["look"] // 2)
        for first in range(job_count):
            progress = Progress()
            work = partial(look, progress.over(keys[first::job_count]))
            self.jobs.submit(IoJob("look", work, looked, progress=progress))
        return job_count

    def read(
        self,
        key: bytes,
        slot: memoryview,
        done: Callable[[Header | None], None],
        release: Callable[[], None],
    ) -> None:
        def finished(result: Future[Header]) -> None:
            error = result.exception()
            if error:
                self._note_read_error(key, error)
                done(None)
            else:
                self.speed.add(len(slot))
                done(result.result())

        def work() -> Header:
            header = self.files.read(key, slot)
            job.size = file_size  # The metrics count the bytes that the drive has moved.
            return header

        if not self.jobs.count("read"):
            self.speed.begin()
        file_size = self.index.size(key) or len(slot)
        job = IoJob("read", work, finished, release, len(slot))
        self.jobs.submit(job)

    def _note_read_error(self, key: bytes, error: BaseException) -> None:
        if isinstance(error, Stalled):
            return
        if isinstance(error, FileNotFoundError):
            if self.shared:  # Another server has evicted the file.
                self._note_lost(key)
                return
            if not self.keeps(key):  # This server knows already that the file is gone.
                return
        self._remove_from_index(key)  # The next save will then write the chunk again.
        message = f"recomputes {self.files.path(key)}: {error}"
        if isinstance(error, Damaged):
            self._monitor.note("damaged_chunks", message, error=("disk", "damaged"))
        elif isinstance(error, UnknownKey):
            self._monitor.note("unknown_keys", message)
        else:
            self._monitor.note("read_errors", message, error=("disk", "read"))

    # Writing.

    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        for chunk in chunks:
            self._offer(chunk, urgent)

    def confirm(self, chunk: Chunk) -> None:
        if self.has_copy(chunk.key, chunk.size):
            # The job that updates the file's time will find out whether the file has gone.
            self._awaited.add(chunk.key)
        else:
            self._offer(chunk, urgent=True)

    def mark_dirty(self, chunk: Chunk) -> None:
        """Queue a chunk for writing, and charge the admission rule for it without asking it."""
        if chunk.key not in self._dirty:
            self.admission.charge(chunk)
        self._dirty[chunk.key] = chunk

    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        if not self.down:
            self.scanner.listen()
        may_write = self._takes_urgent_writes if urgent else self.writable
        if not may_write:
            return
        self.touch(chain)  # This takes the chain out of the way of the evictions below.
        in_chain = set(chain)
        has_room = True
        for key in chain:
            chunk = self._memory.chunks.get(key)
            if chunk is None or chunk.length is None:
                continue
            if self.has_copy(key, chunk.size):
                self._dirty.pop(key, None)
                continue
            if not self._takes_urgent_writes:
                break
            was_dirty = key in self._dirty
            self._offer(chunk, urgent)
            if key not in self._dirty:
                continue
            if key in self._writing or key in self._purge.deleting:
                continue  # The chunk stays dirty until the job on an earlier copy has ended.
            # Once one chunk has found no room, those after it would be useless.
            has_room = has_room and self._start_write(chunk, in_chain, urgent)
            if has_room:
                del self._dirty[key]
            elif was_dirty:
                self._give_up(key)
            else:
                self.admission.refund(self._dirty.pop(key))

    def unwritten(self) -> list[bytes]:
        return [*self._dirty, *self._writing]

    def resume(self, chunks: Iterable[Chunk]) -> None:
        # The old server's admission rule has admitted these, and has been charged for them.
        self._dirty.update((chunk.key, chunk) for chunk in chunks)

    def is_writing(self, key: bytes) -> bool:
        return key in self._writing

    def is_dirty(self, key: bytes) -> bool:
        return key in self._dirty

    def is_clean(self) -> bool:
        return not self._dirty and not self.admission.is_deciding()

    def flushed(self) -> bool:
        if self.down:
            return True
        has_jobs = self.jobs.count("write") or self.jobs.count("stamp") or self._stamps
        deletes = self._unwanted or self._trimming or self._purge.busy or self.quota.volume.is_full
        if has_jobs or deletes or self.admission.is_deciding():
            return False
        # Dirty chunks are worth waiting for while only the start-up keeps them from being written.
        return not self._dirty or (self.scanner.current and self.evictor.ready)

    def _offer(self, chunk: Chunk, urgent: bool) -> None:
        """Queue a chunk for writing, if the admission rule agrees."""
        if chunk.key in self._dirty or self.admission.admits(chunk.key, chunk.size, urgent):
            self.mark_dirty(chunk)
        elif urgent:
            self._awaited.add(chunk.key)

    def _give_up(self, key: bytes) -> None:
        self.chunks_lost += 1
        self.admission.refund(self._dirty.pop(key))

    def _start_write(self, chunk: Chunk, keep: Container[bytes], urgent: bool) -> bool:
        """Start a write. Returns False if the quota has no room short of evicting from `keep`."""
        key = chunk.key
        slot = self._memory.slot(chunk)
        self.forget([key])  # The write replaces any file of that name.
        excess = self.quota.used + chunk.size - self.quota.size
        if self._trimming:
            excess = min(excess, chunk.size)  # Trimming deletes the rest, little by little.
        victims = self._evict(excess, keep, chunk)
        if victims is None:
            return False
        used_ns = self.now_ns()
        self.index.add(key, chunk.size, used_ns)
        self.evictor.add(chunk)
        self._stamps[key] = used_ns
        self._writing.add(key)
        replaces_invalid_file = key in self._purge.pending
        self._purge.replaced(key)
        self.quota.note_own(chunk.size)

        def work() -> int:
            already_gone = self._delete(victims)
            job.size = self.files.write(key, slot, lambda: chunk.dropped)
            return already_gone

        def finished(result: Future[int]) -> None:
            self._writing.discard(key)
            self._deleted(victims, result)
            error = result.exception()
            if chunk.dropped or (error and replaces_invalid_file):
                self._purge.add(key)
            if error:
                if victims:  # Their files may still be there.
                    self.scanner.scan_within(RETRY_SECONDS)
                self._note_write_error(chunk, error)
            elif not chunk.dropped:
                self.last_write_failed = False
                self.chunks_written += 1
                self.quota.volume.note_success()
                self._note_written(chunk, job.size)

        self._memory.hold(chunk)
        release = partial(self._memory.release, chunk)
        job = IoJob("write", work, finished, release, chunk.size, urgent)
        self.jobs.submit(job)
        return True

    def _note_written(self, chunk: Chunk, file_size: int) -> None:
        """Give back to the quota and the admission rule what compression has saved."""
        self.stored_fraction += FRACTION_WEIGHT * (file_size / chunk.size - self.stored_fraction)
        saved = chunk.size - file_size
        if saved:
            self.index.resize(chunk.key, file_size)
            self.quota.note_own(-saved)
            self.admission.compressed(saved)

    def _note_write_error(self, chunk: Chunk, error: BaseException) -> None:
        self.quota.note_own(-chunk.size)
        self._remove_from_index(chunk.key)
        if not chunk.dropped:
            self._dirty.setdefault(chunk.key, chunk)
        if is_out_of_space(error) and self.quota.volume.note_full(chunk.size, self.index.total):
            message = f"evicts before disk_size is reached, because the volume is full: {error}"
            self._monitor.note("full_volumes", message)
            return
        self.last_write_failed = True
        self._retry_at = runtime.now() + RETRY_SECONDS
        if not isinstance(error, Stalled):
            message = f"cannot save to disk for now: {error}"
            self._monitor.note("write_errors", message, error=("disk", "write"))

    def _write_dirty(self) -> None:
        """Catch up on what was saved while the disk took no writes."""
        in_memory = self._memory.chunks
        # While nothing can be written, look at the queue only if most of it has left memory.
        if not self._dirty or (not self.writable and len(self._dirty) <= 2 * len(in_memory)):
            return
        for key, chunk in list(self._dirty.items()):
            if chunk.dropped:
                self._give_up(key)
        if not self._dirty:
            return
        if self.last_write_failed:
            # A chunk whose write fails goes to the back of the queue, so each one gets a turn.
            self.write_back([next(iter(self._dirty))], urgent=False)
            return
        latest_first = [key for key in reversed(in_memory) if key in self._dirty]
        self.write_back(latest_first, urgent=False)
        self.touch(latest_first)

    # The order of use.

    def touch(self, chain: Sequence[bytes]) -> None:
        if not self.down:
            self._stamps |= self.index.mark_used(chain, count(self.now_ns(), -USE_STEP_NS))

    def count_chunks(self) -> int:
        return len(self.index)

    def finish(self, runs: list[Run[bytes]]) -> None:
        attempt(self._monitor, self.admission.finish, runs)
        self.evictor.finish(runs)
        self.touch([key for run in runs for key in run.keys])

    def _start_stamping(self) -> None:
        """Set each file's modification time to its last use, so that this outlasts a restart."""
        keys = list(islice((key for key in self._stamps if key not in self._writing), STAMP_FILES))
        if not keys:
            return
        times = [self._stamps.pop(key) for key in keys]
        progress = Progress()
        work = partial(self.files.stamp, progress.over(zip(keys, times, strict=True)))
        self.jobs.submit(IoJob("stamp", work, partial(self._stamped, keys), progress=progress))

    def _stamped(self, keys: list[bytes], result: Future[list[bytes]]) -> None:
        """`result` has the keys whose files were gone. Those in memory are written again."""
        awaited = self._awaited.intersection(keys)
        self._awaited -= awaited - self._stamps.keys()
        if result.exception():
            return
        for key in result.result():
            if key in self._writing:
                continue
            self._note_lost(key)
            chunk = self._memory.chunks.get(key)
            if chunk and chunk.length is not None:
                self._offer(chunk, urgent=key in awaited)

    # Deleting.

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key not in self._writing:
                self.quota.note_own(-self._remove_from_index(key))

    def discard(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._dirty.pop(key, None)
            if self.keeps(key) and not self.down:
                self._unwanted.add(key)

    def invalidate(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._dirty.pop(key, None)
            self._unwanted.discard(key)
            self._purge.add(key)

    def trim(self) -> None:
        """Begin to delete what is over the quota, little by little."""
        self._trimming = self.quota.used > self.quota.size
        self._trimmed_to = self.quota.size

    def _evict(
        self, excess: int, keep: Container[bytes], newcomer: Chunk | None
    ) -> list[Victim] | None:
        """Take `excess` bytes out of the index, or return None. The caller deletes the files."""

        def is_protected(key: bytes) -> bool:
            return key in keep or key in self._writing

        victims = self.index.evict(excess, is_protected, self.evictor.victims(newcomer))
        if victims is None:
            return None
        for key, size in victims:
            self._stamps.pop(key, None)
            self._awaited.discard(key)
            self._deleting.add(key)
            self.quota.note_own(-size)
        self._monitor.count("evictions", len(victims), labels=("disk",))
        return victims

    def _evict_some(self, excess: int) -> int:
        """Begin to delete up to about `TRIM_FILES` files. Returns their bytes."""
        batch_bytes = TRIM_FILES * self.index.total // max(len(self.index), 1)
        victims = self._evict(min(excess, batch_bytes, self.index.total), (), None) or []
        self._start_deleting(victims)
        return sum(size for _, size in victims)

    def _trim_some(self) -> None:
        freed = self._evict_some(self.quota.used - self.quota.size)
        self._trimming = bool(freed) and self.quota.used > self.quota.size

    def _free_volume(self) -> None:
        """Evict although the quota is not used up, because the volume itself is full."""
        volume = self.quota.volume
        freed = self._evict_some(volume.debt)
        if freed:
            volume.debt -= freed
        else:
            volume.begin_round()

    def _delete_unwanted(self) -> None:
        keys = sorted(self._unwanted - self._writing)
        self._unwanted &= self._writing
        victims = [(key, self._remove_from_index(key)) for key in keys if self.keeps(key)]
        self.quota.note_own(-sum(size for _, size in victims))
        self._start_deleting(victims)

    def _start_deleting(self, victims: list[Victim]) -> None:
        if victims:
            self._deleting.update(key for key, _ in victims)
            progress = Progress()
            work = partial(self._delete, progress.over(victims))
            self.jobs.submit(
                IoJob("write", work, partial(self._deleted, victims), progress=progress)
            )

    def _delete(self, victims: Iterable[Victim]) -> int:
        """Delete files, on a thread. Returns the bytes of those that were gone already."""
        already_gone = 0
        for key, size in victims:
            if not self._delete_file(key):
                already_gone += size
        return already_gone

    def _delete_file(self, key: bytes) -> bool:
        """Delete a file, on a thread. Returns whether it was there."""
        return self.files.delete(key)

    def _deleted(self, victims: list[Victim], result: Future[int]) -> None:
        self._deleting.difference_update(key for key, _ in victims)
        if not result.exception():
            self.quota.note_gone(result.result())

    def _note_purge_error(self, error: BaseException) -> None:
        if not isinstance(error, Stalled):
            message = f"cannot delete a chunk for now, but serves it no more: {error}"
            self._monitor.note("write_errors", message, error=("disk", "write"))

    def _note_lost(self, key: bytes) -> None:
        """Note that somebody else has deleted a file."""
        self.quota.note_found(-self._remove_from_index(key))

    def _remove_from_index(self, key: bytes) -> int:
        """Returns the bytes that the index had for the key."""
        self._stamps.pop(key, None)
        self._awaited.discard(key)
        return self.index.remove(key)

    # Upkeep.

    def tick(self) -> None:
        jobs = self.jobs
        jobs.collect()
        if jobs.hanging():
            self._mark_down()
        # The quota may have been changed here, or by another server on the same folder.
        if self.indexed and self.quota.size != self._trimmed_to:
            self.trim()
        if self.quota.volume.is_full and not self.down and not jobs.count("write"):
            self._free_volume()
        self._write_dirty()
        if self.down:
            self._check_health()
            return
        if self._unwanted:
            self._delete_unwanted()
        self._purge.tick(self._writing)
        attempt(self._monitor, self.evictor.tick)
        attempt(self._monitor, self.admission.tick)
        if self._trimming and self.evictor.ready and jobs.count("write") < jobs.threads["write"]:
            self._trim_some()
        self.quota.tick()
        self.scanner.tick()
        if self._stamps and not jobs.count("stamp"):
            self._start_stamping()

    def status(self) -> TierStatus:
        return replace(
            super().status(),
            used=self.quota.used,
            capacity=self.quota.size,
            compresses=self.files.compression.is_on,
        )

    def close(self) -> None:
        self.quota.close()

    def _mark_down(self) -> None:
        self.down = True
        self._retry_at = runtime.now() + RETRY_SECONDS
        self._stamps.clear()
        message = f"leaves the disk out: no answer in {STALL_SECONDS:g} s"
        self._monitor.note("disk_hangs", message, error=("disk", "outage"))
        self.jobs.give_up()

    def _check_health(self) -> None:
        """Find out whether a disk that is down responds again, if it is time for that."""

        def checked(result: Future[None]) -> None:
            if not result.exception():
                self.down = False
                self.scanner.scan_within(0)

        jobs = self.jobs
        if runtime.now() >= self._retry_at and not jobs.count("health") and not jobs.exhausted():
            jobs.submit(IoJob("health", self.files.check_health, checked))
