"""Measures how long the engine's steps take, and how fast it prefills and loads."""

from collections.abc import Mapping
from typing import NamedTuple

from ucm import runtime
from ucm.connector.scheduler.state import RequestState

SAMPLE_TOKENS = 256  # A step that prefills fewer says little about the rate of prefill.
SAMPLE_SECONDS = 0.001  # A shorter load measures latency, and not the link.
WEIGHT = 0.25  # Of each new sample in a running mean.


class TimedStep(NamedTuple):
    waited_until: float  # When it was scheduled, or when the step before it ended if that is later.
    num_prefill_tokens: int
    witness: RequestState  # One of its requests. The step has ended when that has got past `start`.
    start: int


class Speeds:
    """Each figure is 0 until it has been measured. One step is timed at a time."""

    def __init__(self) -> None:
        self.decode_seconds = 0.0  # A step in which all requests decode.
        self.prefill_rate = 0.0  # Tokens per second that prefill adds to such a step.
        self.link_rate = 0.0  # Bytes of chunks per second, from the pool into all ranks' blocks.
        self.last_tokens: Mapping[str, int] = {}  # By request id, in the latest step that was seen.
        self.timed: TimedStep | None = None
        self._prefill_tokens = self._prefill_seconds = 0.0

    def scheduled(self, tokens: Mapping[str, int], prefill: int, witness: RequestState) -> None:
        """A step has `prefill` tokens beyond those that its requests would decode."""
        self.last_tokens = tokens
        # Steps that prefill are the rarer ones, so they go first.
        is_free = not self.timed or (prefill > 0 >= self.timed.num_prefill_tokens)
        if is_free and not 0 < prefill < SAMPLE_TOKENS - 1:
            start = witness.request.num_computed_tokens
            self.timed = TimedStep(runtime.now(), prefill, witness, start)

    def heard(self) -> None:
        """Call after each step's output."""
        if not (step := self.timed):
            return
        request, now, self.timed = step.witness.request, runtime.now(), None
        if step.witness.num_final_tokens > step.start:
            self._sample(step.num_prefill_tokens, now - step.waited_until)
        elif request.num_in_flight_tokens and not request.is_finished():
            self.timed = step._replace(waited_until=now)  # That was the output of an earlier step.

    def loaded(self, size: int, seconds: float) -> None:
        if seconds >= SAMPLE_SECONDS:
            self.link_rate = _blend(self.link_rate, size / seconds)

    def _sample(self, prefill: int, seconds: float) -> None:
        if prefill <= 0:
            self.decode_seconds = _blend(self.decode_seconds, seconds)
        elif seconds > 0:
            added = max(seconds - self.decode_seconds, seconds / 2)
            # Two means, so that a short prefill, whose time is uncertain, counts for little.
            self._prefill_tokens = _blend(self._prefill_tokens, prefill)
            self._prefill_seconds = _blend(self._prefill_seconds, added)
            self.prefill_rate = self._prefill_tokens / self._prefill_seconds


def _blend(mean: float, sample: float) -> float:
    return mean + WEIGHT * (sample - mean) if mean else sample
