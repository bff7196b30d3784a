"""Follows the remote tier's clock, for `max_age`.

Hosts whose own clocks disagree still agree on a chunk's age, if all date their chunks by this one.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future

from ucm import runtime
from ucm.store.core.io_threads import IoJob, IoThreads

READ_SECONDS = 600.0  # The clock is read only this often, because on S3 a reading takes a write.
RETRY_SECONDS = 60.0  # A reading that has failed is repeated after this long.


class RemoteClock:
    """Reads the remote clock now and then on an I/O thread, and extrapolates in between."""

    def __init__(
        self,
        read: Callable[[], float | None],
        jobs: IoThreads,
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`read` blocks, and returns seconds since 1970, or None if the backend tells no time.

        `on_error` is called with what `read` has raised.
        """
        self.tried = False  # True once a reading has ended, or the tier has been found to be down.
        self._read = read
        self._jobs = jobs
        self._on_error = on_error
        # The remote time minus `runtime.now()`, which does not jump when this host's clock is set.
        self._offset: float | None = None
        self._read_at = 0.0  # When the next reading is due.

    def skew_ns(self) -> int:
        """Return how far the remote clock is ahead of this host's, or 0 before any reading."""
        if self._offset is None:
            return 0
        return int((self._offset + runtime.now()) * 1e9) - time.time_ns()

    def tick(self, down: bool) -> None:
        """Start a reading if one is due. `down` is True while the tier does not answer."""
        if down:
            # A server with another clock may take over, so read again as soon as the tier is back.
            self._read_at = 0.0
            self.tried = True
        elif runtime.now() >= self._read_at:
            self._read_at = runtime.now() + READ_SECONDS
            self._jobs.submit(IoJob("clock", self._measure, self._measured))

    def _measure(self) -> float | None:
        seconds = self._read()
        return None if seconds is None else seconds - runtime.now()

    def _measured(self, result: Future[float | None]) -> None:
        self.tried = True
        error = result.exception()
        if error:
            self._read_at = runtime.now() + RETRY_SECONDS
            self._on_error(error)
        else:
            self._offset = result.result()
