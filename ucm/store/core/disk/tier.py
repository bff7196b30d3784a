"""The disk tier: its reads, writes and evictions, and whether it works at all."""

import time
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count, islice, takewhile

from msgspec.structs import replace

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.chunk import Damaged, Header, UnknownKey
from ucm.store.core.disk.files import RANK_STEP_NS, ChunkFiles, stamp_of
from ucm.store.core.disk.index import Index, Victim
from ucm.store.core.disk.peers import Peers
from ucm.store.core.disk.quota import Quota
from ucm.store.core.disk.scanner import RETRY_SECONDS, Scanner
from ucm.store.core.disk.volume import is_out_of_space
from ucm.store.core.eviction.levels import UNGRADED, Worths, levels_of, place_of
from ucm.store.core.eviction.policy import Run
from ucm.store.core.io_threads import STALL_SECONDS, IoThreads, Job, Progress, Stalled
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.tier import Chunk, Memory
from ucm.store.core.purge import Purge
from ucm.store.features.tenants.disk import DiskShares
from ucm.store.features.tenants.usage import UNKNOWN, Tenants
from ucm.store.features.write_budget.admission import Admission
from ucm.store.features.write_budget.ledger import Ledger
from ucm.store.protocol import Tier, TierStatus

PROBES = 32  # Files that one lookup may ask a shared folder about.
TRIM_FILES = 64  # Deleted at a time, from a folder that is over its quota.
AGE_NS = 50_000_000  # The unit in which the policy counts ages. It tells them apart for nine days.
THREADS = dict.fromkeys(["stamp", "scan", "check", "health", "news", "label", "ledger"], 1)
THREADS |= {"look": 32, "purge": 1}


class Disk(LowerTier):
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
        # Half of the threads wait for their turn, so that the disk never waits for a checksum.
        movers = dict.fromkeys(("read", "write"), 2 * files.depth)
        super().__init__(memory, IoThreads("disk", movers | THREADS, wake, monitor))
        self.folder, self._files, self._monitor = files.first_folder, files, monitor
        self.worths: Worths[bytes] = Worths(place_of)
        self.shares: DiskShares | None = None
        self.admission: Admission | None = None
        self._index = Index(self._level_to_evict)
        self.quota = Quota(Peers(files.folders, quota, store_name), self._index, self.jobs)
        self.scanner = Scanner(files, self._index, self.quota, self.jobs, monitor)
        self.scanner.on_scan_end, self.scanner.on_surplus = self.trim, self._delete_soon
        self._writing, self._deleting = self.scanner.writing, self.scanner.deleting
        self._dirty: dict[bytes, Chunk] = {}  # Chunks to write once the disk takes writes.
        self._unwanted: set[bytes] = set()  # To delete, once they are no longer being written.
        self._purge = Purge(self.jobs, self._delete_file, self.forget, self._note_purge_error)
        self._stamps: dict[bytes, int] = {}  # Ranks that the files do not show yet.
        # With a budget, only these are written again if their files have gone: a decoder waits.
        self._awaited: set[bytes] = set()
        self._trimmed_to = quota
        self._trimming = False
        self._retry_at = 0.0

    @property
    def shared(self) -> bool:
        return self.quota.shared

    @property
    def may_have_more(self) -> bool:
        return self.shared or bool(self._files.borrows_in)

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
        return self._is_current and self._takes_urgent

    @property
    def _takes_urgent(self) -> bool:
        """A hand-over does not wait until it is known whose each file is."""
        # Unless the index is current, nobody knows how much of the quota is left.
        if not self.scanner.current or self.down or runtime.now() < self._retry_at:
            return False
        if self.quota.volume.is_full:
            return False
        # After a failure, one write at a time finds out whether the disk takes them again.
        return not (self.refuses and self._writing)

    @property
    def _is_current(self) -> bool:
        return self.scanner.current and (not self.shares or self.shares.ready)

    @property
    def _has_offers(self) -> bool:
        return bool(self.admission and self.admission.offers)

    def share(self, tenants: Tenants | None) -> None:
        """Begin or cease to keep each tenant to its share."""
        parts = (self._index, self._files, self.quota, self.jobs)
        self._index.follower = self.shares = DiskShares(tenants, *parts) if tenants else None

    def limit_writes(self, per_day: int) -> None:
        """To so many bytes, or not at all if 0."""
        if not per_day:
            self.admission = None
        elif self.admission:
            self.admission.ledger.budget.per_day = per_day
        else:
            ledger = Ledger(self.folder, per_day, self.jobs, self._now_ns)
            self.admission = Admission(ledger, self._memory.chunks, self._lacks)

    def tenant_of(self, key: bytes) -> int:
        return self.shares.tenant_of(key) if self.shares else UNKNOWN

    def count_returned(self, chain: Sequence[bytes]) -> int:
        return [*self._index.levels(chain), UNGRADED].index(UNGRADED)

    def size_of(self, key: bytes) -> int | None:
        if self.down or key in self._writing or key in self._purge.pending:
            return None
        return self._index.size(key)

    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        if self.down:
            return set()
        return (set(self._index.present(keys)) - self._writing).difference(self._purge.pending)

    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        # On a network mount each file is a round trip, so several threads share them.
        parts = 0 if self.down else min(len(keys), THREADS["look"] // 2)

        def look(some: Iterable[bytes]) -> dict[bytes, int]:
            return self._files.look(takewhile(lambda _: runtime.now() < deadline, some))

        def looked(result: Future[dict[bytes, int]]) -> None:
            for key, size in () if result.exception() else result.result().items():
                if key not in self._index and self._index.add(key, size, self._now_ns()):
                    self.quota.note_found(size)
            done()

        for part in range(parts):
            progress = Progress()
            work = partial(look, progress.over(keys[part::parts]))
            self.jobs.submit(Job("look", work, looked, progress=progress))
        return parts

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
                if isinstance(error, FileNotFoundError) and not self.keeps(key):  # That is no news.
                    return done(None)
                self._forget(key)  # So the next save writes it again.
                message = f"recomputes {self._files.path(key)}: {error}"
                if isinstance(error, Damaged):
                    self._monitor.note("damaged_chunks", message, error="disk damaged")
                elif isinstance(error, UnknownKey):
                    self._monitor.note("unknown_keys", message)
                else:
                    self._monitor.note("read_errors", message, error="disk read")
            done(None)

        self.jobs.submit(
            Job("read", lambda: self._files.read(key, slot), finished, release, len(slot))
        )

    def keeps(self, key: bytes) -> bool:
        return key in self._index and key not in self._purge.pending

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if key not in self._writing:
                self.quota.note_own(-self._forget(key))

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

    def is_writing(self, key: bytes) -> bool:
        return key in self._writing

    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        """With a budget, other chunks than `urgent` ones wait for their grade."""
        for chunk in chunks if urgent or not self.admission else ():
            self._want(chunk)

    def finish(self, runs: list[Run[bytes]]) -> None:
        if self.admission:
            self.admission.offers.append([(run.grade, run.keys) for run in runs])
            self._take_offers()
        levels, now = levels_of(runs), self._now_ns()
        fits = len(self._index) * self.quota.size // max(self._index.total, 1)
        self.worths.use(levels, now // AGE_NS, fits)
        if not self.down:
            self._stamps |= self._index.rerank(list(levels), count(now, -RANK_STEP_NS), levels)

    def offer(self, chain: Sequence[bytes]) -> None:
        """These have been saved by a program that never tells of an end."""
        if self.admission:
            self.admission.offers.append([(0, chain)])
            self._take_offers()

    def confirm(self, chunk: Chunk) -> None:
        """`touch` finds out whether a file has gone, and the chunk is then written again."""
        if self.admission:
            self._want(chunk)

    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        if not self.down:
            self.scanner.listen()
        if not (self._takes_urgent if urgent else self.writable):
            return
        self.touch(chain)  # This takes the chain out of the way of the evictions below.
        keep, room = set(chain), True
        for chunk in filter(None, map(self._memory.chunks.get, chain)):
            if chunk.length is None:
                continue
            if not self._has(chunk):
                if not self._takes_urgent:
                    break
                if self.admission and urgent:
                    self._want(chunk)
                elif self.admission and chunk.key not in self._dirty:
                    continue
                if chunk.key in self._writing or chunk.key in self._purge.deleting:
                    self._want(chunk)  # It waits until the job on an earlier copy has ended.
                    continue
                room = room and self._write(chunk, keep, urgent)
                if not room and chunk.key in self._dirty:
                    self._give_up(chunk.key)
            self._dirty.pop(chunk.key, None)

    def unwritten(self) -> list[bytes]:
        return [*self._dirty, *self._writing]

    def resume(self, chunks: Iterable[Chunk]) -> None:
        """A budget has admitted them already, and they are paid for."""
        self._dirty.update((chunk.key, chunk) for chunk in chunks)

    def is_dirty(self, key: bytes) -> bool:
        return key in self._dirty

    def is_clean(self) -> bool:
        return not self._dirty and not self._has_offers

    def flushed(self) -> bool:
        busy = self.jobs.count("write") or self.jobs.count("stamp") or self._stamps
        waits = busy or self._unwanted or self._trimming or self._has_offers or self._purge.busy
        waits = waits or self.quota.volume.is_full
        return self.down or (not waits and (self._is_current or self.is_clean()))

    def status(self) -> TierStatus:
        budget = int(self.admission.ledger.budget.per_day) if self.admission else None
        sizes = {"used": self.quota.used, "capacity": self.quota.size, "write_budget": budget}
        return replace(super().status(), **sizes)

    def touch(self, chain: Sequence[bytes]) -> None:
        if not self.down:
            self._stamps |= self._index.rerank(chain, count(self._now_ns(), -RANK_STEP_NS))

    def trim(self) -> None:
        """Delete what is over the quota, little by little."""
        self._trimming, self._trimmed_to = self.quota.used > self.quota.size, self.quota.size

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
        if self.indexed and self.quota.size != self._trimmed_to:  # Here, or by another server.
            self.trim()
        if self.quota.volume.is_full and not self.down and not jobs.count("write"):
            self._free_volume()
        self._write_dirty()
        if self.down:
            if now >= self._retry_at and not jobs.count("health") and not jobs.exhausted():
                jobs.submit(Job("health", self._files.check_health, self._checked))
            return
        if self._unwanted:
            self._delete_unwanted()
        self._purge.tick(self._writing)
        if self.shares:
            self.shares.tick(self.indexed)
        if self.admission:
            self.admission.ledger.tick()
        self._take_offers()
        may_trim = not self.shares or self.shares.ready
        if self._trimming and may_trim and jobs.count("write") < jobs.threads["write"]:
            self._trim_some()
        self.quota.tick()
        self.scanner.tick()
        if not jobs.count("stamp"):
            due = islice((key for key in self._stamps if key not in self._writing), 256)
            if keys := list(due):
                times = list(map(stamp_of, map(self._stamps.pop, keys), self._index.levels(keys)))
                progress = Progress()
                work = partial(self._files.stamp, progress.over(zip(keys, times, strict=True)))
                jobs.submit(Job("stamp", work, partial(self._stamped, keys), progress=progress))

    def close(self) -> None:
        if self.admission:
            self.admission.ledger.close()
        self.quota.close()

    def _has(self, chunk: Chunk) -> bool:
        """Whether the disk has a sound file of the chunk, or is writing one."""
        return self._index.size(chunk.key) == chunk.size and chunk.key not in self._purge.pending

    def _want(self, chunk: Chunk) -> None:
        if self.admission and chunk.key not in self._dirty:
            if self._has(chunk):
                return self._awaited.add(chunk.key)
            self.admission.ledger.spend(chunk.size)
        self._dirty[chunk.key] = chunk

    def _give_up(self, key: bytes) -> None:
        chunk = self._dirty.pop(key)
        self.chunks_lost += 1
        if self.admission:
            self.admission.ledger.spend(-chunk.size)

    def _lacks(self, key: bytes) -> bool:
        return not self.keeps(key) and key not in self._dirty

    def _take_offers(self) -> None:
        admission = self.admission
        while admission and admission.offers and admission.ledger.ready and self.indexed:
            offer, before = admission.offers.popleft(), admission.declined
            for chunk in admission.admit(offer):
                self._want(chunk)
            self.chunks_lost += admission.declined - before
            self.write_back([key for _, keys in offer for key in keys], urgent=False)

    def _level_to_evict(self, ranks: Mapping[int, int]) -> int:
        now = self._now_ns()
        return self.worths.first_to_go((n, (now - rank) / AGE_NS) for n, rank in ranks.items())

    def _write(self, chunk: Chunk, keep: Container[bytes], urgent: bool) -> bool:
        """Start a write, unless the quota has no room short of evicting from `keep`."""
        key, slot = chunk.key, self._memory.slot(chunk)
        self.forget([key])  # The write replaces any file of that name.
        excess = self.quota.used + len(slot) - self.quota.size
        rows = self.shares.victims(chunk.tenant, len(slot)) if self.shares else None
        victims = self._evict(min(excess, len(slot)) if self._trimming else excess, keep, rows)
        if victims is None:
            return False
        self._index.add(key, len(slot), rank := self._now_ns())
        if self.shares:
            self.shares.assign(key, chunk.tenant)
        self._stamps[key] = rank
        self._writing.add(key)
        was_invalidated = key in self._purge.pending
        self._purge.replaced(key)
        self.quota.note_own(len(slot))

        def work() -> int:
            missing = self._delete(victims)
            self._files.write(key, slot, lambda: chunk.dropped)
            return missing

        def finished(result: Future[int]) -> None:
            self._writing.discard(key)
            self._deleted(victims, result)
            error = result.exception()
            if chunk.dropped or (error and was_invalidated):
                self._purge.add(key)
            if not error:
                if not chunk.dropped:
                    self.refuses = False
                    self.chunks_written += 1
                    self.quota.volume.note_success()
                return
            self.quota.note_own(-len(slot))
            self._forget(key)
            if not chunk.dropped:
                self._dirty.setdefault(key, chunk)
            if victims:  # They may still be there.
                self.scanner.scan_within(RETRY_SECONDS)
            self._note_write_error(error, len(slot))

        self._memory.hold(chunk)
        release = partial(self._memory.release, chunk)
        self.jobs.submit(Job("write", work, finished, release, len(slot), urgent))
        return True

    def _note_write_error(self, error: BaseException, size: int) -> None:
        if is_out_of_space(error) and self.quota.volume.note_full(size, self._index.total):
            message = f"evicts before disk_size is reached, because the volume is full: {error}"
            return self._monitor.note("full_volumes", message)
        self.refuses = True
        self._retry_at = runtime.now() + RETRY_SECONDS
        if not isinstance(error, Stalled):
            message = f"cannot save to disk for now: {error}"
            self._monitor.note("write_errors", message, error="disk write")

    def _write_dirty(self) -> None:
        """Catch up on what was saved while the disk took no writes."""
        chunks = self._memory.chunks
        if not self._dirty or (not self.writable and len(self._dirty) <= 2 * len(chunks)):
            return
        for key in [key for key, chunk in self._dirty.items() if chunk.dropped]:
            self._give_up(key)
        if self._dirty and self.refuses:  # One that fails goes to the back, so each gets a turn.
            self.write_back([next(iter(self._dirty))], urgent=False)
        elif self._dirty:
            latest_first = [key for key in reversed(chunks) if key in self._dirty]
            self.write_back(latest_first, urgent=False)
            self.touch(latest_first)

    def _now_ns(self) -> int:
        return time.time_ns() + self.skew_ns

    def _checked(self, result: Future[None]) -> None:
        if not result.exception():
            self.down = False
            self.scanner.scan_within(0)

    def _stamped(self, keys: list[bytes], result: Future[list[bytes]]) -> None:
        awaited = self._awaited.intersection(keys)
        self._awaited -= awaited - self._stamps.keys()
        for key in () if result.exception() else result.result():
            if key not in self._writing:
                self._lose(key)
                chunk = self._memory.chunks.get(key)
                if chunk and chunk.length is not None and (key in awaited or not self.admission):
                    self._want(chunk)

    # Deleting.

    def _evict(
        self, excess: int, keep: Container[bytes], rows: Iterable[int] | None
    ) -> list[Victim] | None:
        """Drop so many bytes from the index. The caller deletes the files."""
        victims = self._index.evict(excess, lambda key: key in keep or key in self._writing, rows)
        for key, size in victims or ():
            self._stamps.pop(key, None)
            self._awaited.discard(key)
            self._deleting.add(key)
            self.quota.note_own(-size)
        self._monitor.count("evictions disk", len(victims or ()))
        return victims

    def _trim_some(self) -> None:
        freed = self._evict_some(self.quota.used - self.quota.size)
        self._trimming = bool(freed) and self.quota.used > self.quota.size

    def _free_volume(self) -> None:
        volume = self.quota.volume
        if freed := self._evict_some(volume.debt):
            volume.debt -= freed
        else:
            volume.begin_round()

    def _evict_some(self, excess: int) -> int:
        """Begin to delete up to about `TRIM_FILES` files. Returns their bytes."""
        some = TRIM_FILES * self._index.total // max(len(self._index), 1)
        rows = self.shares.victims(UNKNOWN, 0) if self.shares else None
        victims = self._evict(min(excess, some, self._index.total), (), rows) or []
        self._delete_soon(victims)
        return sum(size for _, size in victims)

    def _delete_unwanted(self) -> None:
        keys, self._unwanted = self._unwanted - self._writing, self._unwanted & self._writing
        victims = [(key, self._forget(key)) for key in sorted(keys) if self.keeps(key)]
        self.quota.note_own(-sum(size for _, size in victims))
        self._delete_soon(victims)

    def _delete_soon(self, victims: list[Victim]) -> None:
        if victims:
            self._deleting.update(key for key, _ in victims)
            progress = Progress()
            work = partial(self._delete, progress.over(victims))
            self.jobs.submit(Job("write", work, partial(self._deleted, victims), progress=progress))

    def _delete(self, victims: Iterable[Victim]) -> int:
        """Blocks. Returns the bytes of the files that were gone already."""
        return sum(size for key, size in victims if not self._delete_file(key))

    def _delete_file(self, key: bytes) -> bool:
        """Blocks."""
        return self._files.delete(key)

    def _deleted(self, victims: list[Victim], result: Future[int]) -> None:
        self._deleting.difference_update(key for key, _ in victims)
        if not result.exception():
            self.quota.note_gone(result.result())

    def _note_purge_error(self, error: BaseException) -> None:
        if not isinstance(error, Stalled):
            message = f"cannot delete a chunk for now, but serves it no more: {error}"
            self._monitor.note("write_errors", message, error="disk write")

    def _lose(self, key: bytes) -> None:
        self.quota.note_found(-self._forget(key))

    def _forget(self, key: bytes) -> int:
        self._stamps.pop(key, None)
        self._awaited.discard(key)
        return self._index.remove(key)
