"""Runs a tier's work on threads, so that the server never blocks, and notices when it hangs."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.guard import attempt

T = TypeVar("T")

STALL_SECONDS = 3.0  # A tier hangs once it has moved nothing for this long.
# More, for a job that rewrites a file of bookkeeping. While MooseFS lacks a copy of such a file, as
# after a restart, it holds that up for seconds, and still serves chunks.
REWRITE_GRACE_SECONDS = 15.0
SLOWEST_RATE = 30e6  # Bytes per second that a tier is allowed, so that a large chunk is no hang.
MAX_STALLED = 64  # Threads that may hang in one tier. With more, it gets no health check.

# To start a thread holds up the server's loop until that thread runs, so idle ones are used again.
# `IoThreads` sets the limits: this one is never reached.
start = ThreadPoolExecutor(4096, "ucm-io").submit


class Stalled(OSError):
    """The job was not run, or not waited for, because storage hangs."""


class Progress:
    """Lets a job of many small steps show that it is slow, and does not hang."""

    def __init__(self) -> None:
        self.at = 0.0  # When the job last began a step.

    def over(self, steps: Iterable[T]) -> Iterator[T]:
        for step in steps:
            self.at = runtime.now()
            yield step


@dataclass(eq=False)
class Job(Generic[T]):
    kind: str
    work: Callable[[], T]
    # Called once, when the job's outcome is known or it is given up.
    done: Callable[[Future[T]], None]
    # Called once, after `done`, when no thread can touch the job's memory any more.
    release: Callable[[], None] = lambda: None
    size: int = 0  # Bytes to read or write.
    urgent: bool = False
    grace: float = 0.0  # Seconds that it may take on top of the usual, before it counts as hanging.
    progress: Progress = field(default_factory=Progress)
    started: float = 0.0
    outcome: Future[T] = field(init=False)  # Set when the job starts.


AnyJob = Job[Any]


class IoThreads:
    """All methods and callbacks run on the server's loop. Threads call only `wake`."""

    def __init__(
        self, tier: str, threads: Mapping[str, int], wake: Callable[[], object], monitor: Monitor
    ) -> None:
        self._tier, self._wake, self._monitor = tier, wake, monitor
        self.threads = dict(threads)  # How many jobs of each kind may run at once.
        self.read_bytes = math.inf  # While this many bytes are being read, the next read waits.
        self._moved_at = 0.0  # When a read or write last ended.
        self._queues: dict[str, deque[AnyJob]] = {kind: deque() for kind in threads}
        self._running: list[AnyJob] = []
        self._stalled: list[AnyJob] = []  # Jobs that were given up, but whose threads still run.

    def submit(self, job: AnyJob) -> None:
        queue = self._queues[job.kind]
        place = next((n for n, j in enumerate(queue) if not j.urgent), None) if job.urgent else None
        queue.insert(len(queue) if place is None else place, job)
        self._start()

    def count(self, kind: str) -> int:
        return len(self._queues[kind]) + sum(job.kind == kind for job in self._running)

    def age(self, kind: str) -> float:
        """Seconds since the oldest running job of this kind began."""
        return max((runtime.now() - j.started for j in self._running if j.kind == kind), default=0)

    def idle(self) -> bool:
        return not self._running

    def exhausted(self) -> bool:
        return len(self._stalled) >= MAX_STALLED

    def collect(self) -> None:
        for job in [job for job in self._running if job.outcome.done()]:
            self._running.remove(job)
            result = job.outcome
            if job.size:
                self._moved_at = now = runtime.now()
                if not result.exception() and (job.kind == "write" or result.result()):
                    self._monitor.moved(self._tier, job.kind, job.size, now - job.started)
            attempt(self._monitor, job.done, result)
            job.release()
        for job in [job for job in self._stalled if job.outcome.done()]:
            self._stalled.remove(job)
            job.release()
        self._start()

    def hanging(self) -> bool:
        """A scan may rightly take long, and a health check is meant to wait."""
        watched = [job for job in self._running if job.kind not in ("scan", "health")]
        if not watched:
            return False
        quiet_from = min(max(job.started, job.progress.at) + job.grace for job in watched)
        since = max(self._moved_at, quiet_from)
        return runtime.now() - since > STALL_SECONDS + sum(j.size for j in watched) / SLOWEST_RATE

    def give_up(self, spare: str = "") -> None:
        """Fail every job. A thread cannot be stopped, so a running job keeps its memory."""
        running = [job for job in self._running if job.kind != spare]
        queued = [job for queue in self._queues.values() for job in queue]
        self._running = [job for job in self._running if job.kind == spare]
        self._stalled += running
        for queue in self._queues.values():
            queue.clear()
        for job in (*running, *queued):
            attempt(self._monitor, job.done, _failure())
        for job in queued:
            job.release()

    def _limit(self, job: AnyJob) -> int:
        """Loads go before saves. One write still runs, so that saves are not starved."""
        if job.kind == "read":
            reading = sum(each.size for each in self._running if each.kind == "read")
            return self.threads["read"] if reading < self.read_bytes else 0
        yields = job.kind == "write" and not job.urgent and self.count("read")
        return 1 if yields else self.threads[job.kind]

    def _start(self) -> None:
        for kind, queue in self._queues.items():
            while queue and self.count(kind) - len(queue) < self._limit(queue[0]):
                job = queue.popleft()
                job.started = runtime.now()
                job.outcome = start(job.work)
                self._running.append(job)
                job.outcome.add_done_callback(lambda _: self._wake())


def _failure() -> Future[object]:
    failure: Future[object] = Future()
    failure.set_exception(Stalled())
    return failure
