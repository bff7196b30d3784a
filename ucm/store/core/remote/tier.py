"""The remote tier as the store sees it: what it is known to have, which chunks are dirty, and its
health. Nothing waits for it, and it holds a chunk's memory only while the chunk travels."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import chunk
from ucm.store.core.io_threads import STALL_SECONDS, IoThreads, Job, Stalled
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.tier import Chunk, Memory
from ucm.store.core.purge import Purge
from ucm.store.core.remote import backends
from ucm.store.core.remote.clock import RemoteClock
from ucm.store.protocol import Tier, TierStatus

THREADS = {"read": 8, "write": 8, "look": 16, "check": 2, "health": 1, "clock": 1, "purge": 1}
TIMEOUT = 2 * STALL_SECONDS  # The library's own limit. The store gives up sooner, without its help.
SLOW_LOOK_SECONDS = 1.0  # A lookup that takes longer counts as a failed call.
MAX_STRIKES = 3  # Failed calls in a row, before the tier is left out.
RETRY_SECONDS = (1.0, 16.0)  # The pause before a health check doubles from one to the other.
BELIEF_SECONDS = 60.0  # How long to trust that the tier still has a chunk.
MAX_KNOWN = 100_000  # Chunks whose presence is remembered.

T = TypeVar("T")
Done = Callable[[], None]


class Question(NamedTuple):
    keys: Sequence[bytes]
    deadline: float  # After it, nobody waits for the answer.
    done: Done


def name_of(key: bytes, codec: chunk.Codec = chunk.PLAIN) -> str:
    return f"{codec.folder}/{key.hex()}"


class Remote(LowerTier):
    tier = Tier.REMOTE

    def __init__(
        self,
        url: str,
        codec: chunk.Codec,
        memory: Memory,
        wake: Callable[[], object],
        monitor: Monitor,
    ) -> None:
        super().__init__(memory, IoThreads("remote", THREADS, wake, monitor))
        self._probes = 32  # A guess, until the backend has been opened.
        self._url, self._codec, self._monitor = url, codec, monitor
        self._name = partial(name_of, codec=codec)
        self._tier: backends.RemoteTier | None = None
        self._opening = threading.Lock()
        self._known: OrderedDict[bytes, tuple[int, float]] = OrderedDict()  # Size, and since when.
        self._asked: deque[Question] = deque()
        self._doubted: dict[bytes, int | None] = {}  # Chunks in memory that the tier may lack.
        # Chunks in memory that it lacks. One whose write failed has `chunks_written` of that time.
        self.dirty: dict[bytes, int | None] = {}
        self._sending: dict[bytes, Chunk] = {}
        self._urgent: dict[bytes, Chunk] = {}  # Chunks held until the tier has them, or fails.
        self._purge = Purge(self.jobs, self._delete, self.forget, self._note_purge_error)
        self._strikes = 0
        self._retry_at = self._write_at = self._opened_at = 0.0
        self._pause = RETRY_SECONDS[0]
        self._clock = RemoteClock(self._time, self.jobs, self._note_clock_error)
        self._check_health()

    @property
    def writable(self) -> bool:
        return not self.down and runtime.now() >= self._write_at

    @property
    def probes(self) -> int:
        return self._probes

    @property
    def skew_ns(self) -> int:
        return self._clock.skew_ns()

    def flushed(self) -> bool:
        waiting = self._doubted or self.dirty or self.jobs.count("check")
        purges = self._purge.busy and not self.down
        return not self._sending and not purges and not (waiting and self.writable)

    def unwritten(self) -> list[bytes]:
        return [*self.dirty, *self._sending, *self._doubted]

    def is_dirty(self, key: bytes) -> bool:
        return key in self.dirty

    def is_clean(self) -> bool:
        return not self.dirty

    def status(self) -> TierStatus:
        return replace(super().status(), url=backends.public(self._url))

    def keeps(self, key: bytes) -> bool:
        return False  # The other system evicts without telling.

    def size_of(self, key: bytes) -> int | None:
        size, since = self._known.get(key, (None, 0.0))
        return size if not self.down and runtime.now() - since < BELIEF_SECONDS else None

    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        return set(filter(self.size_of, filter(self._known.__contains__, keys)))

    def discover(self, keys: Sequence[bytes], deadline: float, done: Done) -> int:
        starts = range(0, 0 if self.down else len(keys), self.probes)
        self._asked += (Question(keys[at : at + self.probes], deadline, done) for at in starts)
        return len(starts)

    def read(
        self,
        key: bytes,
        slot: memoryview,
        done: Callable[[chunk.Header | None], None],
        release: Done,
    ) -> None:
        def work() -> chunk.Header | None:
            try:
                return self._fetch(key, slot)
            except chunk.Damaged:  # Another host may have replaced it between two of its pieces.
                return self._fetch(key, slot)

        def finished(result: Future[chunk.Header | None]) -> None:
            if isinstance(error := result.exception(), chunk.Damaged | chunk.UnknownKey):
                message = f"recomputes remote {self._name(key)}: {error}"
                if isinstance(error, chunk.Damaged):
                    self._monitor.note("damaged_chunks", message, error="remote damaged")
                else:
                    self._monitor.note("unknown_keys", message)
            elif self._went_well(result) and (header := result.result()):
                self.speed.add(len(slot))
                return done(header)
            self._known.pop(key, None)
            done(None)

        if not self.jobs.count("read"):
            self.speed.begin()
        self.jobs.submit(Job("read", work, finished, release, len(slot)))

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._known.pop(key, None)

    def discard(self, keys: Iterable[bytes]) -> None:
        """The other system evicts by itself, but what has not been sent need not be."""
        for key in keys:
            if key not in self._urgent:
                self.dirty.pop(key, None)

    def invalidate(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._purge.add(key)
            self._known.pop(key, None)
            self.dirty.pop(key, None)
            self._doubted.pop(key, None)
            self._settle(key)

    def is_writing(self, key: bytes) -> bool:
        return key in self._sending

    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        self._publish(chunks, new=True, urgent=urgent)

    def confirm(self, chunk: Chunk) -> None:
        self._publish([chunk], new=False, urgent=True)

    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        """`add` and `confirm` have named the urgent chunks, so the rest of a chain can wait."""
        chunks = filter(None, map(self._memory.chunks.get, chain))
        self._publish((each for each in chunks if each.length is not None), new=False, urgent=False)

    def touch(self, chain: Sequence[bytes]) -> None:
        """The other system keeps its own order of use."""

    def read_clock(self) -> bool:
        self._clock.tick(self.down)
        return self._clock.tried

    def close(self) -> None:
        """Its connections end with the process."""

    def _publish(self, chunks: Iterable[Chunk], new: bool, urgent: bool) -> None:
        """See that the tier has these chunks. A new one is sent unasked, to mend any damage."""
        for each in chunks:
            key = each.key
            if self._sending.get(key) is each or (not new and not urgent and self.size_of(key)):
                continue
            if urgent and self.writable and key not in self._urgent:
                self._memory.hold(each)
                self._urgent[key] = each
            if key not in self.dirty:
                (self.dirty if new else self._doubted)[key] = None

    def tick(self) -> None:
        jobs = self.jobs
        jobs.collect()
        if jobs.hanging() or jobs.age("look") > STALL_SECONDS:
            self._leave_out(f"no answer in {STALL_SECONDS:g} s")
        if self.down:
            jobs.give_up(spare="health")
            if (
                runtime.now() >= self._retry_at
                and not jobs.count("health")
                and not jobs.exhausted()
            ):
                self._check_health()
        while self._asked and (self.down or self._asked[0].deadline < runtime.now()):
            self._asked.popleft().done()
        while self._asked and jobs.count("look") < THREADS["look"]:
            self._look()
        if not self.down:
            self._purge.tick(self._sending)
        if self.writable:
            self._check()
            self._send()
            return
        for key in list(self._urgent):
            self._settle(key)
        for waiting in (self._doubted, self.dirty):  # What is still in memory is sent later.
            if len(waiting) > 2 * len(self._memory.chunks):
                for key in [key for key in waiting if key not in self._memory.chunks]:
                    del waiting[key]
                    self.chunks_lost += waiting is self.dirty

    def _look(self) -> None:
        """Questions that have had to wait go together."""
        asked, began = [self._asked.popleft()], runtime.now()
        keys = list(asked[0].keys)
        while self._asked and len(keys) + len(self._asked[0].keys) <= self.probes:
            asked.append(self._asked.popleft())
            keys += asked[-1].keys

        def looked(result: Future[Sequence[int]]) -> None:
            if not result.exception():
                self._learn(keys, result.result())
            if self._is_slow(began) and not result.exception():
                self._strike(f"a lookup took over {SLOW_LOOK_SECONDS:g} s")
            else:
                self._went_well(result)
            for question in asked:
                question.done()

        self.jobs.submit(Job("look", partial(self._sizes, keys), looked))

    def _check(self) -> None:
        if not self._doubted or self.jobs.count("check") >= THREADS["check"]:
            return
        keys = list(self._take(self._doubted, self.probes))

        def checked(result: Future[Sequence[int]]) -> None:
            if not self._went_well(result):
                return self._doubted.update(dict.fromkeys(keys))
            self._learn(keys, result.result())
            for key in keys:
                if (each := self._memory.chunks.get(key)) and each.size != self.size_of(key):
                    self.dirty[key] = None
                else:
                    self._settle(key)

        self.jobs.submit(Job("check", partial(self._sizes, keys), checked))

    def _send(self) -> None:
        while self.dirty and (room := self.jobs.threads["write"] - self.jobs.count("write")) > 0:
            taken = self._take(self.dirty, room)
            if not taken:
                return
            for key, failed_at in taken.items():
                each = self._memory.chunks.get(key)
                if not each or each.length is None:
                    self._settle(key)
                    self.chunks_lost += 1
                    self._monitor.note("unsent_chunks", "evicted a chunk before it could be sent")
                elif key not in self._sending:
                    self._write(each, failed_at)

    def _write(self, each: Chunk, failed_at: int | None) -> None:
        key, slot = each.key, self._memory.slot(each)

        def work() -> None:
            if each.dropped:
                return
            with self._codec.encode(slot) as data:
                self._open().write(self._name(key), data)
            if each.dropped:  # On this thread, because the store may have given the job up.
                self._delete(key)

        def finished(result: Future[None]) -> None:
            del self._sending[key]
            if each.dropped:
                return self._end_cancelled(each)
            self._settle(key)
            if isinstance(error := result.exception(), backends.Throttled):
                self._went_well(result)
                self.dirty[key] = failed_at
                return
            self.refuses = bool(error)
            if not error:
                self.chunks_written += 1
                self._purge.replaced(key)
                return self._learn([key], [each.size])
            # One that fails again, while others have got through, is too large or the like.
            if failed_at in (None, sent := self.chunks_written):
                self.dirty[key] = sent
            else:
                self.chunks_lost += 1
            self._write_at = runtime.now() + RETRY_SECONDS[0]  # A full tier still serves reads.
            if not isinstance(error, Stalled):
                message = self._about("cannot save to", error)
                self._monitor.note("remote_write_errors", message, error="remote write")

        self._sending[key] = each
        self._memory.hold(each)
        self.jobs.submit(
            Job("write", work, finished, partial(self._memory.release, each), each.size)
        )

    def _end_cancelled(self, each: Chunk) -> None:
        self._purge.add(each.key)
        self._known.pop(each.key, None)
        if self._urgent.get(each.key) is each:
            self._settle(each.key)

    def _take(self, waiting: dict[bytes, int | None], count: int) -> dict[bytes, int | None]:
        urgent = (key for key in self._urgent if key in waiting)
        keys = list(islice(filter(self._is_free, urgent), count))
        keys = keys or list(islice(filter(self._is_free, waiting), count))
        return {key: waiting.pop(key) for key in keys}

    def _is_free(self, key: bytes) -> bool:
        """False while a job on an earlier copy of the chunk has not ended."""
        sent = self._sending.get(key)
        return not (sent and sent.dropped) and key not in self._purge.deleting

    def _settle(self, key: bytes) -> None:
        if each := self._urgent.pop(key, None):
            self._memory.release(each)

    def _learn(self, keys: Sequence[bytes], sizes: Sequence[int]) -> None:
        for key, size in zip(keys, sizes, strict=True):
            self._known.pop(key, None)
            if size and key not in self._purge.pending:
                self._known[key] = (size, runtime.now())
        while len(self._known) > MAX_KNOWN:
            self._known.popitem(last=False)

    # The circuit breaker.

    def _went_well(self, result: Future[T]) -> bool:
        if not (error := result.exception()):
            self._strikes, self._pause = 0, RETRY_SECONDS[0]
        elif isinstance(error, backends.Throttled):
            self._write_at = runtime.now() + RETRY_SECONDS[0]  # Saves give way to loads.
            self._monitor.note("remote_throttled", self._about("holds back from", error))
        elif not isinstance(error, Stalled):
            self._strike(error)
        return not error

    def _is_slow(self, began: float) -> bool:
        """The time that the backend's library took to load does not count."""
        return runtime.now() - max(began, self._opened_at) > SLOW_LOOK_SECONDS

    def _strike(self, cause: object) -> None:
        self._monitor.count("tier_errors remote read")
        self._strikes += 1
        if self._strikes >= MAX_STRIKES and not self.down:
            self._leave_out(cause)

    def _leave_out(self, cause: object) -> None:
        self.down, self._retry_at = True, runtime.now() + self._pause
        self._pause = min(2 * self._pause, RETRY_SECONDS[1])
        self._known.clear()  # It may come back empty.
        self._monitor.note(
            "remote_outages", self._about("leaves out", cause), error="remote outage"
        )

    def _check_health(self) -> None:
        began = runtime.now()

        def checked(result: Future[Sequence[int]]) -> None:
            if isinstance(error := result.exception(), backends.Throttled):
                self._went_well(result)
            elif error or self._is_slow(began):
                return self._leave_out(error or "it is slow")
            assert self._tier
            self.down, self._strikes, self._probes = False, 0, self._tier.probes

        self.jobs.submit(Job("health", partial(self._sizes, [bytes(chunk.KEY_BYTES)]), checked))

    def _note_clock_error(self, error: BaseException) -> None:
        if not isinstance(error, Stalled):
            self._monitor.note("clock_errors", self._about("cannot read the clock of", error))

    def _note_purge_error(self, error: BaseException) -> None:
        if not isinstance(error, Stalled):
            message = self._about("cannot delete a chunk from", error)
            self._monitor.note("remote_write_errors", message, error="remote write")

    def _about(self, what: str, cause: object) -> str:
        line = " ".join(str(cause).split()) or repr(cause)
        return (
            f"{what} {backends.public(self._url)} for now: {backends.redact(line, self._url):.400}"
        )

    # On threads.

    def _open(self) -> backends.RemoteTier:
        with self._opening:
            if not self._tier:
                self._tier = backends.find_tier(self._url).load()(self._url, TIMEOUT)
                self._opened_at = runtime.now()
            return self._tier

    def _fetch(self, key: bytes, slot: memoryview) -> chunk.Header | None:
        backend = self._open()
        if hasattr(backend, "read_into"):
            size = backend.read_into(self._name(key), slot)
        else:
            value = backend.read(self._name(key))
            view = memoryview(b"" if value is None else value).cast("B")
            if (size := len(view)) == len(slot):
                chunk.copy(slot, view)
        if size and size != len(slot):
            raise chunk.Damaged("its size has changed")
        return self._codec.decode(slot, key) if size else None

    def _delete(self, key: bytes) -> None:
        self._open().delete([self._name(key)])

    def _time(self) -> float | None:
        backend = self._open()
        return backend.read_clock() if hasattr(backend, "read_clock") else None

    def _sizes(self, keys: Sequence[bytes]) -> Sequence[int]:
        sizes = [int(size) for size in self._open().sizes(list(map(self._name, keys)))]
        if len(sizes) != len(keys):
            raise ValueError("the tier answered for another number of names")
        return sizes
