"""The one table of what the workers have been asked to do. A job ends with its last rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from ucm.connector.metadata import (
    BACKGROUND,
    ConnectorMetadata,
    RelayJob,
    StoreReplies,
    Work,
    WorkerMetadata,
)
from ucm.connector.patches.engine import Engine


@dataclass(eq=False)
class TransferJob:
    """It may outlive its request: an aborted load keeps its leases until every rank reports."""

    work: Work
    on_done: Callable[["TransferJob"], None]  # Releases what the job has held.
    pending_count: int  # Ranks that have not reported.
    good: bool = True  # On all ranks so far.
    seconds: float = 0.0  # On the slowest rank so far.
    replies: list[object] = field(default_factory=list)  # One from each rank so far.
    sent: bool = False

    @property
    def reply(self) -> object:
        """Of a job for one rank."""
        return self.replies[0]


class TransferJobs:
    def __init__(self, ranks: int, engine: Engine) -> None:
        self._ranks, self._engine = ranks, engine
        self._ids = count()
        self._jobs: dict[int, TransferJob] = {}
        self.unsent: list[int] = []  # The ids of those that go out with the next metadata.
        self.inboxes: dict[bytes, Callable[[StoreReplies], None]] = {}  # By the session's token.

    def __iter__(self) -> Iterator[TransferJob]:
        return iter(self._jobs.values())

    def add(self, work: Work, on_done: Callable[[TransferJob], None]) -> TransferJob:
        job_id = next(self._ids)
        ranks = 1 if isinstance(work, RelayJob) else self._ranks
        job = self._jobs[job_id] = TransferJob(work, on_done, ranks)
        self.unsent.append(job_id)
        return job

    def busy(self) -> bool:
        """Whether any is under way that must be waited for."""
        return bool(self._jobs) and any(not isinstance(job.work, BACKGROUND) for job in self)

    def take(self) -> ConnectorMetadata:
        ids, self.unsent = self.unsent, []
        for job_id in ids:
            self._jobs[job_id].sent = True
        return ConnectorMetadata({job_id: self._jobs[job_id].work for job_id in ids})

    def hear(self, metadata: WorkerMetadata | None) -> None:
        if not metadata:
            return
        for replies in metadata.replies:
            if inbox := self.inboxes.get(replies.token):
                inbox(replies)
        for job_id, good, seconds, reply in metadata.results:
            job = self._jobs[job_id]
            job.pending_count -= 1
            job.good &= good
            job.seconds = max(job.seconds, seconds)
            job.replies.append(reply)
            if not job.pending_count:
                del self._jobs[job_id]
                job.on_done(job)

    def exchange(self, metadata: ConnectorMetadata, drain: bool = False) -> bool:
        """Send jobs and hear results between two steps. With `drain`, each worker first waits for
        its transfers, and the answer is whether all of them are now idle."""
        outcomes = self._engine.on_connectors("run_jobs", metadata, drain)
        for _, results in outcomes:
            self.hear(results)
        return all(idle for idle, _ in outcomes)
