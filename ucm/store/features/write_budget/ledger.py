"""Keeps `disk_writes_per_day`. What is left of it stands in a file, so that a restart does not
renew it, and the stores on one folder spend it together."""

import fcntl
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ucm import runtime
from ucm.store.core.io_threads import REWRITE_GRACE_SECONDS, IoThreads, Job
from ucm.store.features.write_budget.budget import Budget

FILE = "writes"
SETTLE_SECONDS = 1.0  # Between two looks at the file.
SETTLE_SHARE = 0.05  # Having spent this part of a burst, a store settles at once.


class Ledger:
    def __init__(
        self, folder: str, per_day: int, jobs: IoThreads, now_ns: Callable[[], int]
    ) -> None:
        self.budget = Budget(per_day)
        self.ready = False  # The first look at the file has ended.
        self._folder, self._jobs, self._now_ns = folder, jobs, now_ns
        self._unsettled = 0  # Bytes that the file does not show yet.
        self._refilled_at = self._settle_at = runtime.now()
        self._failed = False

    def spend(self, size: int) -> None:
        self.budget.left -= size
        self._unsettled += size

    def tick(self) -> None:
        now, budget = runtime.now(), self.budget
        budget.left, self._refilled_at = budget.refilled(budget.left, now - self._refilled_at), now
        hurries = self._unsettled > budget.burst * SETTLE_SHARE and not self._failed
        if (hurries or now >= self._settle_at) and not self._jobs.count("ledger"):
            self._settle_at, spent, self._unsettled = now + SETTLE_SECONDS, self._unsettled, 0
            work, done = partial(self._settle, spent), partial(self._settled, spent)
            self._jobs.submit(Job("ledger", work, done, grace=REWRITE_GRACE_SECONDS))

    def close(self) -> None:
        """Blocks."""
        spent, self._unsettled = self._unsettled, 0
        with suppress(OSError):
            self._settle(spent, wait=True)

    def _settle(self, spent: int, wait: bool = False) -> float:
        """Blocks. Returns what is left. A frozen store that holds the lock holds up no other."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        fd = os.open(f"{self._folder}/{FILE}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(fd, "r+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:  # Some mounts have no locks.
                pass
            left, then, now = self.budget.burst, 0, self._now_ns()
            with suppress(ValueError):
                before, then = map(int, file.read(100).split())
                left = self.budget.refilled(before, (now - then) / 1e9)
            if spent or then > now:  # A wrong clock must not stop the refill.
                os.pwrite(fd, f"{int(left - spent):21} {now:21}\n".encode(), 0)
            return left - spent

    def _settled(self, spent: int, result: Future[float]) -> None:
        error = result.exception()
        self.ready |= not isinstance(error, BlockingIOError) or self._failed
        self._failed = bool(error)
        if error:
            self._unsettled += spent
        else:
            self.budget.left = result.result() - self._unsettled
