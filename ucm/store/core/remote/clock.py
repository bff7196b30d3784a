"""The remote tier's clock. Hosts that all date their chunks by it agree on each one's age."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from ucm import runtime
from ucm.store.core.io_threads import IoThreads, Job

READ_SECONDS = 600.0  # Between readings. S3's takes a write.
RETRY_SECONDS = 60.0


class RemoteClock:
    def __init__(
        self,
        read: Callable[[], float | None],
        jobs: IoThreads,
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`read` blocks. It gives seconds since 1970, or None if the system has no clock."""
        self._read, self._jobs, self._on_error = read, jobs, on_error
        # Less `runtime.now()`, which does not jump when somebody sets this host's clock.
        self._lead: float | None = None
        self._read_at = 0.0
        self.tried = False

    def skew_ns(self) -> int:
        """From this host's clock. 0 until there has been a reading."""
        if self._lead is None:
            return 0
        return int((self._lead + runtime.now()) * 1e9) - time.time_ns()

    def tick(self, down: bool) -> None:
        if down:  # Another server, with another clock, may take its place.
            self._read_at, self.tried = 0.0, True
        elif runtime.now() >= self._read_at:
            self._read_at = runtime.now() + READ_SECONDS
            self._jobs.submit(Job("clock", self._measure, self._measured))

    def _measure(self) -> float | None:
        seconds = self._read()
        return None if seconds is None else seconds - runtime.now()

    def _measured(self, result: Future[float | None]) -> None:
        self.tried = True
        if error := result.exception():
            self._read_at = runtime.now() + RETRY_SECONDS
            return self._on_error(error)
        self._lead = result.result()
