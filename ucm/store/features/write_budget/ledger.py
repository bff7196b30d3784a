"""Keeps what is left of `disk_writes_per_day` in a file.

So a restart does not renew the budget, and the stores on one folder spend it together.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ucm import files, runtime
from ucm.store.core.io_threads import REWRITE_GRACE_SECONDS, IoJob, IoThreads
from ucm.store.features.write_budget.budget import Budget

FILE = "writes"
SYNC_SECONDS = 1.0  # The pause between two looks at the file.
SYNC_FRACTION = 0.05  # A store that has spent this much of a burst updates the file at once.


class Ledger:
    """Keeps a `Budget` in step with the file in `folder`. `now_ns` is the folder's clock."""

    def __init__(
        self, folder: str, per_day: int, jobs: IoThreads, now_ns: Callable[[], int]
    ) -> None:
        self.budget = Budget(per_day)
        self.ready = False  # The first look at the file has ended.
        self._folder = folder
        self._jobs = jobs
        self._now_ns = now_ns
        self._unrecorded = 0  # These bytes were spent, and the file does not show them yet.
        self._refilled_at = runtime.now()
        self._sync_at = runtime.now()
        self._failed = False  # The last look at the file has failed.

    def spend(self, size: int) -> None:
        """Spend so many bytes, or get them back if `size` is negative."""
        self.budget.left -= size
        self._unrecorded += size

    def tick(self) -> None:
        now = runtime.now()
        budget = self.budget
        budget.left = budget.refilled(budget.left, now - self._refilled_at)
        self._refilled_at = now
        spent_much = self._unrecorded > budget.burst * SYNC_FRACTION and not self._failed
        if (spent_much or now >= self._sync_at) and not self._jobs.count("ledger"):
            self._sync_at = now + SYNC_SECONDS
            spent = self._take_unrecorded()
            work = partial(self._sync, spent)
            done = partial(self._synced, spent)
            self._jobs.submit(IoJob("ledger", work, done, grace=REWRITE_GRACE_SECONDS))

    def close(self) -> None:
        """Record the last spending. This blocks."""
        with suppress(OSError):
            self._sync(self._take_unrecorded(), wait=True)

    def _take_unrecorded(self) -> int:
        spent = self._unrecorded
        self._unrecorded = 0
        return spent

    def _sync(self, spent: int, wait: bool = False) -> float:
        """Record `spent` bytes in the file, on a thread, and return what is left.

        Unless it should `wait`, it raises BlockingIOError while another store has the lock. So a
        frozen store holds up no other.
        """
        os.makedirs(self._folder, 0o700, exist_ok=True)
        fd = os.open(f"{self._folder}/{FILE}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(fd, "r+b", buffering=0) as file:
            may_write = True
            with suppress(OSError):  # Some mounts have no locks.
                may_write = files.lock(fd, wait=wait)
            if not may_write:
                raise BlockingIOError("another store has locked the write budget")
            now_ns = self._now_ns()
            written_ns = 0
            left = self.budget.burst
            with suppress(ValueError):  # A new or damaged file stands for a full bucket.
                recorded, written_ns = map(int, file.read(100).split())
                left = self.budget.refilled(recorded, (now_ns - written_ns) / 1e9)
            # A time in the future came from a wrong clock, and would stop the refill if it stayed.
            if spent or written_ns > now_ns:
                os.pwrite(fd, f"{int(left - spent):21} {now_ns:21}\n".encode(), 0)
            return left - spent

    def _synced(self, spent: int, result: Future[float]) -> None:
        error = result.exception()
        # A locked file gets one more try before writes begin without it.
        if not isinstance(error, BlockingIOError) or self._failed:
            self.ready = True
        self._failed = bool(error)
        if error:
            self._unrecorded += spent
        else:
            self.budget.left = result.result() - self._unrecorded
