"""Deletes the copies that a lower tier must not serve, however long the tier refuses that."""

from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future
from functools import partial
from itertools import islice

from ucm import runtime
from ucm.store.core.io_threads import IoThreads, Job, Progress

BATCH = 64  # Keys in one job.
RETRY_SECONDS = 2.0  # The pause after a deletion has failed.
MAX_PENDING = 100_000  # Keys. Past this, the oldest are given up.


class Purge:
    """The tier treats a `pending` key as absent. It may write that key anew, unless the key is in
    `deleting`, and then calls `replaced`."""

    def __init__(
        self,
        jobs: IoThreads,
        delete: Callable[[bytes], object],
        on_deleted: Callable[[list[bytes]], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`delete` blocks, and runs on a thread."""
        self.pending: dict[bytes, None] = {}  # In the order in which they are tried.
        self.deleting: set[bytes] = set()  # The keys of the job that runs.
        self._jobs = jobs
        self._delete = delete
        self._on_deleted = on_deleted
        self._on_error = on_error
        self._retry_at = 0.0

    @property
    def busy(self) -> bool:
        """False also while it waits to try again, so that a flush does not wait for that."""
        return bool(self.deleting or (self.pending and runtime.now() >= self._retry_at))

    def add(self, key: bytes) -> None:
        self.pending[key] = None
        if len(self.pending) > MAX_PENDING:
            del self.pending[next(iter(self.pending))]

    def replaced(self, key: bytes) -> None:
        self.pending.pop(key, None)

    def tick(self, writing: Container[bytes]) -> None:
        """A key that the tier is `writing` waits, or the write could land after its deletion."""
        if self.deleting or not self.busy:
            return
        keys = list(islice((key for key in self.pending if key not in writing), BATCH))
        if not keys:
            return
        self.deleting = set(keys)
        deleted: list[bytes] = []
        progress = Progress()

        def work() -> None:
            for key in progress.over(keys):
                self._delete(key)
                deleted.append(key)

        self._jobs.submit(Job("purge", work, partial(self._end, keys, deleted), progress=progress))

    def _end(self, keys: Iterable[bytes], deleted: list[bytes], result: Future[None]) -> None:
        deleted = list(deleted)  # A thread that was given up may still add to it.
        self.deleting = set()
        for key in deleted:
            self.pending.pop(key, None)
        self._on_deleted(deleted)
        if error := result.exception():
            # The key that failed goes to the back, so that it does not hold up the others.
            for key in islice(filter(self.pending.__contains__, keys), 1):
                self.pending[key] = self.pending.pop(key)
            self._retry_at = runtime.now() + RETRY_SECONDS
            self._on_error(error)
