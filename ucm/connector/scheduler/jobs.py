"""The one table of the workers' jobs. A job ends once every rank has reported."""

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
    """One piece of work for the ranks.

    It may outlive its request: an aborted load keeps its leases until every rank has reported.
    """

    work: Work
    on_done: Callable[["TransferJob"], None]  # Releases what the job has held.
    pending_count: int  # This many ranks have not reported yet.
    good: bool = True  # The work has succeeded on all ranks that have reported.
    seconds: float = 0.0  # The time that the slowest of those ranks took.
    replies: list[object] = field(default_factory=list)  # Each such rank adds its reply.
    sent: bool = False

    @property
    def reply(self) -> object:
        """The reply to a job that is for one rank only."""
        return self.replies[0]


class TransferJobs:
    """The jobs that have not ended, for an engine with a number of `ranks`."""

    def __init__(self, ranks: int, engine: Engine) -> None:
        self._ranks = ranks
        self._engine = engine
        self._ids = count()
        self._jobs: dict[int, TransferJob] = {}
        self.unsent: list[int] = []  # The ids of the jobs that go out with the next step.
        # For each session with another host's store, this takes the replies that a rank relays.
        self.inboxes: dict[bytes, Callable[[StoreReplies], None]] = {}

    def __iter__(self) -> Iterator[TransferJob]:
        return iter(self._jobs.values())

    def add(self, work: Work, on_done: Callable[[TransferJob], None]) -> TransferJob:
        """Queue `work` for the next step. `on_done` is called when all ranks have reported."""
        job_id = next(self._ids)
        ranks = 1 if isinstance(work, RelayJob) else self._ranks
        job = TransferJob(work, on_done, ranks)
        self._jobs[job_id] = job
        self.unsent.append(job_id)
        return job

    def busy(self) -> bool:
        """Whether any job is under way that must be waited for."""
        return bool(self._jobs) and any(not isinstance(job.work, BACKGROUND) for job in self)

    def take(self) -> ConnectorMetadata:
        """Return the jobs that have not been sent yet, and count them as sent."""
        ids = self.unsent
        self.unsent = []
        for job_id in ids:
            self._jobs[job_id].sent = True
        return ConnectorMetadata({job_id: self._jobs[job_id].work for job_id in ids})

    def hear(self, metadata: WorkerMetadata | None) -> None:
        """Take in the ranks' results, and end the jobs whose last rank has reported."""
        if not metadata:
            return
        for replies in metadata.replies:
            inbox = self.inboxes.get(replies.token)
            if inbox:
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
        """Send jobs and hear results between two steps.

        With `drain`, each worker first waits for its transfers, and the return value says whether
        all workers are now idle.
        """
        outcomes = self._engine.on_connectors("run_jobs", metadata, drain)
        for _, results in outcomes:
            self.hear(results)
        return all(idle for idle, _ in outcomes)
