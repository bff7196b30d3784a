"""Measures how fast a tier reads, so that an engine can choose between loading and recomputing."""

from ucm import runtime

# A measured rate is forgotten after this long, so that a slow tier gets another try.
TTL_SECONDS = 30.0
MIN_BYTES = 16 << 20  # A burst of fewer bytes would measure latency, unless it lasts over a second.


class Throughput:
    """The read rate of the latest *burst*, which is a run of reads without a pause."""

    def __init__(self) -> None:
        self._burst_began = 0.0
        self._burst_bytes = 0
        self._rate = 0.0
        self._valid_until = 0.0

    @property
    def rate(self) -> float:
        """The rate in bytes per second, or 0 if it is unknown."""
        return self._rate if runtime.now() < self._valid_until else 0.0

    def begin(self) -> None:
        """Start a burst. The tier calls this when a read begins while no other is running."""
        self._burst_began = runtime.now()
        self._burst_bytes = 0

    def add(self, size: int) -> None:
        """Count a read of `size` bytes that has ended."""
        self._burst_bytes += size
        elapsed = runtime.now() - self._burst_began
        if elapsed > 0 and (self._burst_bytes >= MIN_BYTES or elapsed > 1):
            self._rate = self._burst_bytes / elapsed
            self._valid_until = runtime.now() + TTL_SECONDS
