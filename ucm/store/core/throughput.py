"""How fast a tier reads, judged by its bursts."""

from ucm import runtime

BELIEF_SECONDS = 30.0  # How long a measured rate holds. A slow tier then gets another try.
MIN_BYTES = 16 << 20  # A smaller burst measures latency.


class Throughput:
    def __init__(self) -> None:
        self._began, self._moved = 0.0, 0
        self._rate, self._until = 0.0, 0.0

    @property
    def rate(self) -> float:
        """Bytes per second, or 0 if unknown."""
        return self._rate if runtime.now() < self._until else 0.0

    def begin(self) -> None:
        """Reads start from idle."""
        self._began, self._moved = runtime.now(), 0

    def add(self, size: int) -> None:
        self._moved += size
        elapsed = runtime.now() - self._began
        if elapsed > 0 and (self._moved >= MIN_BYTES or elapsed > 1):
            self._rate, self._until = self._moved / elapsed, runtime.now() + BELIEF_SECONDS
