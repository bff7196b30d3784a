"""The remote tier: what it is known to have, which chunks it should get, and whether it works.

The tier is another system, such as Valkey or S3, which evicts without telling. Nothing waits for
it, and it holds a chunk's memory only while the chunk travels or another engine waits for it.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import buffers
from ucm.store.chunk import KEY_BYTES, PLAIN, Codec, Damaged, Header, UnknownKey, expanded_size
from ucm.store.compression import stored
from ucm.store.compression.choice import CompressionChoice
from ucm.store.core.io_threads import STALL_SECONDS, IoJob, IoThreads, Stalled
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.memory.tier import Memory
from ucm.store.core.purge import Purge
from ucm.store.core.remote import backends
from ucm.store.core.remote.clock import RemoteClock
from ucm.store.protocol import Tier, TierStatus

# This many jobs of each kind may run at once.
THREADS = {"read": 8, "write": 8, "look": 16, "check": 2, "health": 1, "clock": 1, "purge": 1}
TIMEOUT = 2 * STALL_SECONDS  # The library's own limit. The store gives up sooner, without its help.
SLOW_LOOK_SECONDS = 1.0  # A lookup that takes longer counts as a failed call.
MAX_STRIKES = 3  # After this many failed calls in a row, the tier is left out.
RETRY_SECONDS = 1.0  # The first pause before a health check, and the pause after a failed write.
MAX_RETRY_SECONDS = 16.0  # The pause before a health check doubles up to this.
TTL_SECONDS = 60.0  # The tier is trusted for this long to still have a chunk.
MAX_KNOWN = 100_000  # The presence of this many chunks is remembered.

T = TypeVar("T")


class _SizeQuery(NamedTuple):
    """Some keys of a `discover`, few enough for one call to the tier."""

    keys: Sequence[bytes]
    deadline: float  # After this time, nobody waits for the answer.
    done: Callable[[], None]


def name_of(key: bytes, codec: Codec = PLAIN) -> str:
    """Return the name under which the remote system keeps a chunk."""
    return f"{codec.folder}/{key.hex()}"


class Remote(LowerTier):
    """Keeps chunks in the system at `url`. See `LowerTier` for the public methods.

    `compression` is the setting, which matters only for writes.
    """

    tier = Tier.REMOTE

    def __init__(
        self,
        url: str,
        codec: Codec,
        memory: Memory,
        wake: Callable[[], object],
        monitor: Monitor,
        compression: str = "off",
    ) -> None:
        super().__init__(memory, IoThreads("remote", THREADS, wake, monitor))
        self.compression = CompressionChoice(compression, codec.is_encrypted)
        self._url = url
        self._codec = codec
        self._monitor = monitor
        self._name = partial(name_of, codec=codec)
        self._backend: backends.RemoteTier | None = None
        self._opening = threading.Lock()
        self._opened_at = 0.0
        self._probes = 32  # This is a guess until the backend has been opened.

        # This has each known chunk's stored size, and when that was learned. Every miss looks up
        # all of its keys here, which takes several times as long in a map from cachetools.
        self._known: OrderedDict[bytes, tuple[int, float]] = OrderedDict()
        self._queries: deque[_SizeQuery] = deque()
        # Memory has these chunks and the tier may lack them, so it is asked before they are sent.
        self._to_check: dict[bytes, int | None] = {}
        # Memory has these and the tier lacks them. One whose write has failed has the value that
        # `chunks_written` had at that time.
        self.dirty: dict[bytes, int | None] = {}
        self._sending: dict[bytes, Chunk] = {}
        self._urgent: dict[bytes, Chunk] = {}  # These are held until the tier has them, or fails.
        self._purge = Purge(self.jobs, self._delete, self.forget, self._note_purge_error)

        self._strikes = 0  # This counts the failed calls in a row.
        self._pause = RETRY_SECONDS
        self._retry_at = 0.0  # A tier that is down gets its next health check at this time.
        self._write_at = 0.0  # Writes wait until this time.
        self._clock = RemoteClock(self._read_time, self.jobs, self._note_clock_error)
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

    # Looking up and reading.

    def keeps(self, key: bytes) -> bool:
        return False  # The other system evicts without telling.

    def size_of(self, key: bytes) -> int | None:
        size, learned_at = self._known.get(key, (0, 0.0))
        if not size or self.down or runtime.now() - learned_at >= TTL_SECONDS:
            return None
        return expanded_size(size)

    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        return set(filter(self.size_of, filter(self._known.__contains__, keys)))

    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        if self.down:
            return 0
        starts = range(0, len(keys), self.probes)
        for start in starts:
            self._queries.append(_SizeQuery(keys[start : start + self.probes], deadline, done))
        return len(starts)

    def read(
        self,
        key: bytes,
        slot: memoryview,
        done: Callable[[Header | None], None],
        release: Callable[[], None],
    ) -> None:
        def work() -> Header | None:
            try:
                header = self._fetch(key, slot, stored_size)
            except Damaged:  # Another host may have replaced the value while it was being read.
                header = self._fetch(key, slot, stored_size)
            job.size = stored_size  # The metrics count the bytes that have travelled.
            return header

        def finished(result: Future[Header | None]) -> None:
            error = result.exception()
            header = None
            if isinstance(error, Damaged | UnknownKey):
                message = f"recomputes remote {self._name(key)}: {error}"
                if isinstance(error, Damaged):
                    self._monitor.note("damaged_chunks", message, error=("remote", "damaged"))
                else:
                    self._monitor.note("unknown_keys", message)
            elif self._note_outcome(result):
                header = result.result()
            if header:
                self.speed.add(len(slot))
            else:
                self._known.pop(key, None)
            done(header)

        if not self.jobs.count("read"):
            self.speed.begin()
        stored_size, _ = self._known.get(key, (len(slot), 0.0))
        job = IoJob("read", work, finished, release, len(slot))
        self.jobs.submit(job)

    def _start_lookup(self) -> None:
        """Ask about the first query's keys, and those of as many more as fit into one call."""
        began = runtime.now()
        queries = [self._queries.popleft()]
        keys = list(queries[0].keys)
        while self._queries and len(keys) + len(self._queries[0].keys) <= self.probes:
            queries.append(self._queries.popleft())
            keys += queries[-1].keys

        def looked(result: Future[Sequence[int]]) -> None:
            if not result.exception():
                self._learn(keys, result.result())
            if not result.exception() and self._is_slow(began):
                self._strike(f"a lookup took over {SLOW_LOOK_SECONDS:g} s")
            else:
                self._note_outcome(result)
            for query in queries:
                query.done()

        self.jobs.submit(IoJob("look", partial(self._sizes, keys), looked))

    def _learn(self, keys: Sequence[bytes], sizes: Sequence[int]) -> None:
        """Remember what the tier has. A size of 0 says that it lacks the chunk."""
        for key, size in zip(keys, sizes, strict=True):
            self._known.pop(key, None)
            if size and key not in self._purge.pending:
                self._known[key] = (size, runtime.now())
        while len(self._known) > MAX_KNOWN:
            self._known.popitem(last=False)

    # Writing.

    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        # A new chunk is sent without asking whether the tier has it, which mends any damage.
        for chunk in chunks:
            self._enqueue(chunk, self.dirty, urgent)

    def confirm(self, chunk: Chunk) -> None:
        self._enqueue(chunk, self._to_check, urgent=True)

    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        # `add` and `confirm` have named the urgent chunks, so the rest of a chain can wait.
        for chunk in map(self._memory.chunks.get, chain):
            if chunk and chunk.length is not None and not self.size_of(chunk.key):
                self._enqueue(chunk, self._to_check, urgent=False)

    def unwritten(self) -> list[bytes]:
        return [*self.dirty, *self._sending, *self._to_check]

    def is_writing(self, key: bytes) -> bool:
        return key in self._sending

    def is_dirty(self, key: bytes) -> bool:
        return key in self.dirty

    def still_needs(self, key: bytes) -> bool:
        return key in self.dirty or key in self._to_check

    def is_clean(self) -> bool:
        return not self.dirty

    def flushed(self) -> bool:
        if self._sending or (self._purge.busy and not self.down):
            return False
        has_queued = self._to_check or self.dirty or self.jobs.count("check")
        return not (has_queued and self.writable)

    def _enqueue(self, chunk: Chunk, queue: dict[bytes, int | None], urgent: bool) -> None:
        key = chunk.key
        if self._sending.get(key) is chunk or not self.admission.admits(key, chunk.size, urgent):
            return
        if urgent and self.writable and key not in self._urgent:
            self._memory.hold(chunk)
            self._urgent[key] = chunk
        if key not in self.dirty:
            queue[key] = None

    def _dequeue(self, queue: dict[bytes, int | None], count: int) -> dict[bytes, int | None]:
        """Take up to `count` keys from a queue. If it has urgent ones, it takes only those."""
        urgent = (key for key in self._urgent if key in queue)
        keys = list(islice(filter(self._is_free, urgent), count))
        if not keys:
            keys = list(islice(filter(self._is_free, queue), count))
        return {key: queue.pop(key) for key in keys}

    def _is_free(self, key: bytes) -> bool:
        """Whether all jobs on earlier copies of the chunk have ended."""
        sending = self._sending.get(key)
        return not (sending and sending.dropped) and key not in self._purge.deleting

    def _end_urgency(self, key: bytes) -> None:
        chunk = self._urgent.pop(key, None)
        if chunk:
            self._memory.release(chunk)

    def _start_check(self) -> None:
        """Ask about chunks that the tier may lack, and mark those that it does lack as dirty."""
        if not self._to_check or self.jobs.count("check") >= THREADS["check"]:
            return
        keys = list(self._dequeue(self._to_check, self.probes))
        if not keys:  # A question about nothing would count as a sign of the tier's health.
            return

        def checked(result: Future[Sequence[int]]) -> None:
            if not self._note_outcome(result):
                self._to_check.update(dict.fromkeys(keys))
                return
            self._learn(keys, result.result())
            for key in keys:
                chunk = self._memory.chunks.get(key)
                if chunk and chunk.size != self.size_of(key):
                    self.dirty[key] = None
                else:
                    self._end_urgency(key)

        self.jobs.submit(IoJob("check", partial(self._sizes, keys), checked))

    def _send_dirty(self) -> None:
        while self.dirty:
            free_threads = self.jobs.threads["write"] - self.jobs.count("write")
            if free_threads <= 0:
                return
            taken = self._dequeue(self.dirty, free_threads)
            if not taken:
                return
            for key, written_at_failure in taken.items():
                chunk = self._memory.chunks.get(key)
                if not chunk or chunk.length is None:
                    self._end_urgency(key)
                    self.chunks_lost += 1
                    self._monitor.note("unsent_chunks", "evicted a chunk before it could be sent")
                elif key not in self._sending:
                    self._start_write(chunk, written_at_failure)

    def _start_write(self, chunk: Chunk, written_at_failure: int | None) -> None:
        slot = self._memory.slot(chunk)

        def work() -> int:
            if chunk.dropped:
                return chunk.size
            job.size = self._send(chunk.key, slot)
            # The chunk may have been dropped during the write. This thread deletes it, because the
            # store may have given the job up.
            if chunk.dropped:
                self._delete(chunk.key)
            elif self.compression.wants_read_back(job.size):
                job.progress.at = runtime.now()  # The read gets as much time as the write had.
                self._read_back(chunk.key, job.size)
            return job.size

        self._sending[chunk.key] = chunk
        self._memory.hold(chunk)
        done = partial(self._end_write, chunk, written_at_failure)
        job = IoJob("write", work, done, partial(self._memory.release, chunk), chunk.size)
        self.jobs.submit(job)

    def _end_write(self, chunk: Chunk, written_at_failure: int | None, result: Future[int]) -> None:
        """`result` has the chunk's stored size."""
        key = chunk.key
        del self._sending[key]
        if chunk.dropped:
            self._purge.add(key)
            self._known.pop(key, None)
            if self._urgent.get(key) is chunk:
                self._end_urgency(key)
            return
        self._end_urgency(key)
        error = result.exception()
        if isinstance(error, backends.Throttled):
            self._note_outcome(result)
            self.dirty[key] = written_at_failure
            return
        self.last_write_failed = bool(error)
        if not error:
            self.chunks_written += 1
            self._purge.replaced(key)
            self._learn([key], [result.result()])
            return
        if written_at_failure in (None, self.chunks_written):
            self.dirty[key] = self.chunks_written
        else:
            # This chunk has failed again while others got through, so it is too large or the like.
            self.chunks_lost += 1
        self._write_at = runtime.now() + RETRY_SECONDS  # A full tier still serves reads.
        if not isinstance(error, Stalled):
            message = self._describe("cannot save to", error)
            self._monitor.note("remote_write_errors", message, error=("remote", "write"))

    def _shed_queues(self) -> None:
        """While nothing can be written, hold no memory, and keep the queues from growing forever.

        What is still in memory is sent later.
        """
        for key in list(self._urgent):
            self._end_urgency(key)
        self._drop_evicted(self._to_check)
        self.chunks_lost += self._drop_evicted(self.dirty)

    def _drop_evicted(self, queue: dict[bytes, int | None]) -> int:
        """Remove and count the keys that have left memory, once they are most of a queue."""
        in_memory = self._memory.chunks
        if len(queue) <= 2 * len(in_memory):
            return 0
        evicted = [key for key in queue if key not in in_memory]
        for key in evicted:
            del queue[key]
        return len(evicted)

    # Upkeep.

    def touch(self, chain: Sequence[bytes]) -> None:
        """Do nothing, because the other system keeps its own order of use."""

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._known.pop(key, None)

    def discard(self, keys: Iterable[bytes]) -> None:
        # The other system evicts by itself, but what has not been sent need not be.
        for key in keys:
            if key not in self._urgent:
                self.dirty.pop(key, None)

    def invalidate(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._purge.add(key)
            self._known.pop(key, None)
            self.dirty.pop(key, None)
            self._to_check.pop(key, None)
            self._end_urgency(key)

    def tick(self) -> None:
        jobs = self.jobs
        jobs.collect()
        if jobs.hanging() or jobs.age("look") > STALL_SECONDS:
            self._leave_out(f"no answer in {STALL_SECONDS:g} s")
        if self.down:
            jobs.give_up(except_kind="health")
            is_due = runtime.now() >= self._retry_at
            if is_due and not jobs.count("health") and not jobs.exhausted():
                self._check_health()
        while self._queries and (self.down or self._queries[0].deadline < runtime.now()):
            self._queries.popleft().done()
        while self._queries and jobs.count("look") < THREADS["look"]:
            self._start_lookup()
        if not self.down:
            self._purge.tick(self._sending)
        if self.writable:
            self._start_check()
            self._send_dirty()
        else:
            self._shed_queues()

    def read_clock(self) -> bool:
        self._clock.tick(self.down)
        return self._clock.tried

    def status(self) -> TierStatus:
        url = backends.public(self._url)
        return replace(super().status(), url=url, compresses=self.compression.is_on)

    def close(self) -> None:
        """Do nothing, because the connections end with the process."""

    # The circuit breaker leaves the tier out after a few failures, until a health check passes.

    def _note_outcome(self, result: Future[T]) -> bool:
        """Count a call for or against the tier's health. Returns whether it has succeeded."""
        error = result.exception()
        if not error:
            self._strikes = 0
            self._pause = RETRY_SECONDS
        elif isinstance(error, backends.Throttled):
            self._write_at = runtime.now() + RETRY_SECONDS  # Saves give way to loads.
            self._monitor.note("remote_throttled", self._describe("holds back from", error))
        elif not isinstance(error, Stalled):
            self._strike(error)
        return not error

    def _is_slow(self, began: float) -> bool:
        """Whether a lookup has taken too long, not counting the time to load the library."""
        return runtime.now() - max(began, self._opened_at) > SLOW_LOOK_SECONDS

    def _strike(self, cause: object) -> None:
        self._monitor.count("tier_errors", labels=("remote", "read"))
        self._strikes += 1
        if self._strikes >= MAX_STRIKES and not self.down:
            self._leave_out(cause)

    def _leave_out(self, cause: object) -> None:
        self.down = True
        self._retry_at = runtime.now() + self._pause
        self._pause = min(2 * self._pause, MAX_RETRY_SECONDS)
        self._known.clear()  # The tier may come back empty.
        message = self._describe("leaves out", cause)
        self._monitor.note("remote_outages", message, error=("remote", "outage"))

    def _check_health(self) -> None:
        began = runtime.now()

        def checked(result: Future[Sequence[int]]) -> None:
            error = result.exception()
            if isinstance(error, backends.Throttled):
                self._note_outcome(result)
            elif error or self._is_slow(began):
                self._leave_out(error or "it is slow")
                return
            assert self._backend
            self.down = False
            self._strikes = 0
            self._probes = self._backend.probes

        self.jobs.submit(IoJob("health", partial(self._sizes, [bytes(KEY_BYTES)]), checked))

    def _note_clock_error(self, error: BaseException) -> None:
        if not isinstance(error, Stalled):
            self._monitor.note("clock_errors", self._describe("cannot read the clock of", error))

    def _note_purge_error(self, error: BaseException) -> None:
        if not isinstance(error, Stalled):
            message = self._describe("cannot delete a chunk from", error)
            self._monitor.note("remote_write_errors", message, error=("remote", "write"))

    def _describe(self, what: str, cause: object) -> str:
        """Return one line for the log, without the URL's secrets."""
        line = " ".join(str(cause).split()) or repr(cause)
        reason = backends.redact(line, self._url)
        return f"{what} {backends.public(self._url)} for now: {reason:.400}"

    # The methods that follow block, and run on threads.

    def _open(self) -> backends.RemoteTier:
        with self._opening:
            if not self._backend:
                self._backend = backends.find_tier(self._url).load()(self._url, TIMEOUT)
                self._opened_at = runtime.now()
            return self._backend

    def _send(self, key: bytes, slot: memoryview) -> int:
        """Write the chunk in a slot, and return its stored size."""
        backend = self._open()
        choice = self.compression
        with stored.encode(self._codec, slot, choice.compresses(slot)) as data:
            with choice.writes.timing(len(data)):
                backend.write(self._name(key), data)
            return len(data)

    def _read_back(self, key: bytes, size: int) -> None:
        """Read a chunk in the way that a hit does, only to learn how fast the tier reads."""
        # The write has succeeded, whatever becomes of this measurement.
        with suppress(Exception), buffers.borrow(expanded_size(size)) as slot:
            self._fetch(key, slot, size)

    def _fetch(self, key: bytes, slot: memoryview, expected: int) -> Header | None:
        """Read a chunk into a slot, and verify it. Returns None if the tier lacks it.

        `expected` is its stored size, unless another host has since replaced it in another format.
        """
        backend = self._open()
        timing = self.compression.reads.timing(expected)
        if not hasattr(backend, "read_into"):
            with timing as transfer:
                value = backend.read(self._name(key))
                data = memoryview(b"" if value is None else value).cast("B")
                transfer.size = len(data)
            return stored.decode_copy(self._codec, data, slot, key) if data else None
        with stored.room_to_read(self._codec, expected, slot) as target:
            with timing as transfer:
                size = backend.read_into(self._name(key), target)
                transfer.size = size or 0
            if not size:
                return None
            if size > len(slot):
                raise Damaged("its size has changed")
            if target is not slot:
                return stored.decode(self._codec, target[:size], slot, key)
        if size < len(slot):
            return stored.decode(self._codec, memoryview(bytes(slot[:size])), slot, key)
        return self._codec.decode(slot, slot, key)

    def _delete(self, key: bytes) -> None:
        self._open().delete([self._name(key)])

    def _read_time(self) -> float | None:
        backend = self._open()
        return backend.read_clock() if hasattr(backend, "read_clock") else None

    def _sizes(self, keys: Sequence[bytes]) -> Sequence[int]:
        sizes = [int(size) for size in self._open().sizes(list(map(self._name, keys)))]
        if len(sizes) != len(keys):
            raise ValueError("the tier answered for another number of names")
        return sizes
