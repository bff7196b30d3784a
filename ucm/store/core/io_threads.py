"""Runs a tier's work on threads, so that the server never blocks, and notices when it hangs."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Generic, TypeVar

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.guard import attempt

T = TypeVar("T")

STALL_SECONDS = 3.0  # A tier counts as hanging once it has moved nothing for this long.
# A job that rewrites a bookkeeping file gets this much more time. While MooseFS lacks a copy of
# such a file, as after a restart, it holds up the rewrite for seconds, but still serves chunks.
REWRITE_GRACE_SECONDS = 15.0
# Transfers get the time that they need at this many bytes per second, so a large one is no hang.
SLOWEST_RATE = 30e6
# With this many threads stuck in one tier, it gets no more health checks, which may stick too.
MAX_STALLED = 64

# Starting a thread holds up the server's loop until that thread runs, so idle threads are reused.
# `IoThreads` has the real limits, and the executor's own is never reached.
start = ThreadPoolExecutor(4096, "ucm-io").submit


class Stalled(OSError):
    """The job was not run, or not waited for, because storage hangs."""


class Progress:
    """Lets a job of many small steps show that it is only slow, and does not hang."""

    def __init__(self) -> None:
        self.at = 0.0  # When the job last began a step.

    def over(self, steps: Iterable[T]) -> Iterator[T]:
        """Yield the steps, and record the time at which each is taken."""
        for step in steps:
            self.at = runtime.now()
            yield step


@dataclass(eq=False)
class IoJob(Generic[T]):
    """Blocking work to do. `work` runs on a thread, and the callbacks on the server's loop."""

    kind: str  # Each kind, such as "read" or "scan", has its own queue and number of threads.
    work: Callable[[], T]
    # This is called once, with the job's outcome, or with a Stalled error if the job is given up.
    done: Callable[[Future[T]], None]
    # This is called once, after `done`, when no thread can touch the job's memory any more.
    release: Callable[[], None] = lambda: None
    size: int = 0  # The bytes of the chunk that the job reads or writes.
    urgent: bool = False  # An urgent job goes ahead of the others of its kind.
    grace: float = 0.0  # The job may take this many extra seconds before it counts as hanging.
    progress: Progress = field(default_factory=Progress)
    started: float = 0.0  # When the job was given a thread.
    outcome: Future[T] = field(init=False)  # This is set when the job starts.


AnyJob = IoJob[Any]


class IoThreads:
    """Queues one tier's jobs, and runs a limited number of each kind at a time.

    All methods and all of the jobs' callbacks run on the server's loop.
    """

    def __init__(
        self, tier: str, threads: Mapping[str, int], wake: Callable[[], object], monitor: Monitor
    ) -> None:
        """`tier` is the tier's label in metrics, and `threads` has the limit for each kind of job.

        A thread calls `wake` when its job has ended, so that the loop calls `collect` soon.
        """
        self.threads = dict(threads)
        self.read_bytes = math.inf  # While this many bytes are being read, the next read waits.
        self.writes_beside_reads = 1  # This many writes that are not urgent run while reads do.
        self.slowest_rate = SLOWEST_RATE  # Transfers that together are slower than this hang.
        self._tier = tier
        self._wake = wake
        self._monitor = monitor
        self._moved_at = 0.0  # When a read or write last ended.
        self._queues: dict[str, deque[AnyJob]] = {kind: deque() for kind in threads}
        self._running: list[AnyJob] = []
        self._running_by_kind: Counter[str] = Counter()
        self._stalled: list[AnyJob] = []  # These jobs were given up, but their threads still run.

    def submit(self, job: AnyJob) -> None:
        """Queue a job, and start it at once if its kind has a thread to spare."""
        queue = self._queues[job.kind]
        if job.urgent:
            urgent_ahead = list(takewhile(lambda queued: queued.urgent, queue))
            queue.insert(len(urgent_ahead), job)
        else:
            queue.append(job)
        self._start()

    def count(self, kind: str) -> int:
        """Return how many jobs of this kind are queued or running."""
        return len(self._queues[kind]) + self._running_by_kind[kind]

    def age(self, kind: str) -> float:
        """Return the seconds since the oldest running job of this kind began, or 0 if none runs."""
        ages = (runtime.now() - job.started for job in self._running if job.kind == kind)
        return max(ages, default=0)

    def idle(self) -> bool:
        """Return whether no job is running, apart from those that were given up."""
        return not self._running

    def exhausted(self) -> bool:
        """Return whether so many threads are stuck that no more should be risked."""
        return len(self._stalled) >= MAX_STALLED

    def collect(self) -> None:
        """Run the callbacks of the jobs that have ended, and start queued jobs in their place."""
        for job in [job for job in self._running if job.outcome.done()]:
            self._running.remove(job)
            self._running_by_kind[job.kind] -= 1
            if job.size:
                self._count_transfer(job)
            attempt(self._monitor, job.done, job.outcome)
            job.release()
        for job in [job for job in self._stalled if job.outcome.done()]:
            self._stalled.remove(job)
            job.release()
        self._start()

    def hanging(self) -> bool:
        """Return whether running jobs have made no progress for too long."""
        # A scan may rightly take long, and a health check is meant to wait until storage is back.
        watched = [job for job in self._running if job.kind not in ("scan", "health")]
        if not watched:
            return False
        oldest_progress = min(max(job.started, job.progress.at) + job.grace for job in watched)
        quiet_since = max(self._moved_at, oldest_progress)
        allowed_seconds = STALL_SECONDS + sum(job.size for job in watched) / self.slowest_rate
        return runtime.now() - quiet_since > allowed_seconds

    def give_up(self, except_kind: str = "") -> None:
        """Fail every job with Stalled, except the running jobs of `except_kind`.

        A thread cannot be stopped, so a running job is released only when its thread has returned.
        """
        running = [job for job in self._running if job.kind != except_kind]
        queued = [job for queue in self._queues.values() for job in queue]
        self._running = [job for job in self._running if job.kind == except_kind]
        self._running_by_kind.subtract(job.kind for job in running)
        self._stalled += running
        for queue in self._queues.values():
            queue.clear()
        for job in (*running, *queued):
            attempt(self._monitor, job.done, _failure())
        for job in queued:
            job.release()

    def _count_transfer(self, job: AnyJob) -> None:
        """Record that a read or write has ended, and add it to the metrics if it succeeded."""
        now = runtime.now()
        self._moved_at = now
        # A read returns None if the tier did not have the chunk.
        if not job.outcome.exception() and (job.kind == "write" or job.outcome.result()):
            self._monitor.moved(self._tier, job.kind, job.size, now - job.started)

    def _may_start(self, job: AnyJob) -> bool:
        """Whether the limits allow this job, which is the next of its kind, to start now."""
        running = self._running_by_kind[job.kind]
        if job.kind == "write" and not job.urgent and self.count("read"):
            return running < self.writes_beside_reads  # Loads go first, but do not starve saves.
        if running >= self.threads[job.kind]:
            return False
        if job.kind == "read":
            return sum(each.size for each in self._running if each.kind == "read") < self.read_bytes
        return True

    def _start(self) -> None:
        """Start as many queued jobs as the limits allow."""
        for queue in self._queues.values():
            while queue and self._may_start(queue[0]):
                job = queue.popleft()
                job.started = runtime.now()
                job.outcome = start(job.work)
                self._running.append(job)
                self._running_by_kind[job.kind] += 1
                job.outcome.add_done_callback(lambda _: self._wake())


def _failure() -> Future[object]:
    """Return the outcome of a job that was given up."""
    failure: Future[object] = Future()
    failure.set_exception(Stalled())
    return failure
