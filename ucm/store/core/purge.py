"""Deletes the copies that a lower tier must not serve, and tries again while that fails."""

from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future
from functools import partial
from itertools import islice

from cachetools import FIFOCache

from ucm import runtime
from ucm.store.core.io_threads import IoJob, IoThreads, Progress

BATCH = 64  # One job deletes this many keys.
RETRY_SECONDS = 2.0  # The pause after a deletion has failed.
MAX_PENDING = 100_000  # With more keys than this, the oldest are given up.


class Purge:
    """A queue of keys to delete. The tier treats a `pending` key as absent.

    The tier may write a pending key anew, unless it is in `deleting`, and then calls `replaced`.
    `delete` runs on a thread and may block. `on_deleted` and `on_error` run on the server's loop.
    """

    def __init__(
        self,
        jobs: IoThreads,
        delete: Callable[[bytes], object],
        on_deleted: Callable[[list[bytes]], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.pending: FIFOCache[bytes, None] = FIFOCache(MAX_PENDING)  # The oldest is tried first.
        self.deleting: set[bytes] = set()  # The keys of the job that runs.
        self._jobs = jobs
        self._delete = delete
        self._on_deleted = on_deleted
        self._on_error = on_error
        self._retry_at = 0.0

    @property
    def busy(self) -> bool:
        """Whether there is work to do now. A flush need not wait for the retry after a failure."""
        return bool(self.deleting or (self.pending and runtime.now() >= self._retry_at))

    def add(self, key: bytes) -> None:
        self.pending[key] = None

    def replaced(self, key: bytes) -> None:
        """Note that a sound copy replaces the key's old one, so it must not be deleted."""
        self.pending.pop(key, None)

    def tick(self, writing: Container[bytes]) -> None:
        """Start the next job. It skips keys in `writing`, whose writes could land afterwards."""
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

        self._jobs.submit(
            IoJob("purge", work, partial(self._end, keys, deleted), progress=progress)
        )

    def _end(self, keys: Iterable[bytes], deleted: list[bytes], result: Future[None]) -> None:
        deleted = list(deleted)  # A thread that was given up may still add to it.
        self.deleting = set()
        for key in deleted:
            self.pending.pop(key, None)
        self._on_deleted(deleted)
        error = result.exception()
        if error:
            # The key that failed goes to the back, so that it does not hold up the others.
            failed = next((key for key in keys if key in self.pending), None)
            if failed:
                del self.pending[failed]
                self.pending[failed] = None
            self._retry_at = runtime.now() + RETRY_SECONDS
            self._on_error(error)
