"""Reaches one host's store without blocking, and tries again for as long as that fails."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.connection import Channel

RETRY_SECONDS = 2.0  # The pause between two tries to reach a store.


class Dialer:
    """Begins its first try at once. Call `take` until that returns a channel."""

    def __init__(
        self, dial: Callable[[], Future[Channel]], wake: Callable[[float], None], monitor: Monitor
    ) -> None:
        """`dial` begins one try. `wake` makes an idle engine step after a number of seconds."""
        self.has_ended = False  # The store that was last reached has ended.
        self._begin = dial
        self._wake = wake
        self._monitor = monitor
        self._retry_at = 0.0
        self._dialing: Future[Channel] | None = self._dial()
        self._taken: Channel | None = None

    @property
    def is_due(self) -> bool:
        """Whether `take` has something to do."""
        return self._dialing.done() if self._dialing else runtime.now() >= self._retry_at

    def take(self) -> Channel | None:
        """Return the channel of a try that has succeeded, or begin the next try if it is due."""
        if not self.is_due:
            return None
        dialed = self._dialing
        if not dialed:
            self._dialing = self._dial()
            return None
        self._dialing = None
        self._retry_at = runtime.now() + RETRY_SECONDS
        error = dialed.exception()
        if error:
            self._monitor.note("failed_starts", f"recomputes for now: {error}")
            self.rest(RETRY_SECONDS)
            return None
        wire = dialed.result()
        self._taken = wire
        self.has_ended = False
        wire.watch(partial(self._hear_end, wire))
        return wire

    def close(self) -> None:
        """Let go of a store that has been reached and not taken, or is still being reached."""
        self._taken = None
        if self._dialing:
            self._dialing.add_done_callback(_hang_up)
            self._dialing = None

    def rest(self, seconds: float) -> None:
        """Put the next try off by this many seconds."""
        self._retry_at = runtime.now() + seconds
        self._wake(seconds)

    def _dial(self) -> Future[Channel]:
        dialing = self._begin()
        dialing.add_done_callback(lambda _: self._wake(0.0))
        return dialing

    def _hear_end(self, wire: Channel) -> None:
        """Wake an idle engine, which would otherwise keep the dead store's pool in memory."""
        if wire is self._taken:
            self.has_ended = True
            self._wake(0.0)
            self._wake(RETRY_SECONDS)


def _hang_up(dialed: Future[Channel]) -> None:
    if not dialed.exception():
        dialed.result().close()
