"""Measures how long the engine's steps take, and how fast it prefills and loads."""

from collections.abc import Mapping
from typing import NamedTuple

from ucm import runtime
from ucm.connector.scheduler.state import RequestState

SAMPLE_TOKENS = 256  # A step that prefills fewer tokens says little about the rate of prefill.
SAMPLE_SECONDS = 0.001  # A shorter load measures latency, and not the copy's bandwidth.
WEIGHT = 0.25  # Each new sample has this weight in a running mean.


class TimedStep(NamedTuple):
    """A step whose end is being waited for."""

    began: float  # When it was scheduled, or when the step before it ended if that is later.
    num_prefill_tokens: int
    state: RequestState  # The step has ended once this request of it has got past `start`.
    start: int


class Speeds:
    """Each figure is 0 until it has been measured. One step is timed at a time."""

    def __init__(self) -> None:
        self.decode_seconds = 0.0  # The time of a step in which all requests decode.
        self.prefill_rate = 0.0  # Prefilled tokens for each second that they add to a step.
        self.link_rate = 0.0  # Bytes of chunks a second, from the pool into all ranks' blocks.
        self.last_tokens: Mapping[str, int] = {}  # Each request's tokens in the latest step seen.
        self.timed: TimedStep | None = None
        self._prefill_tokens = 0.0
        self._prefill_seconds = 0.0

    def scheduled(self, tokens: Mapping[str, int], prefill: int, state: RequestState) -> None:
        """Begin to time a step, if it would make a good sample.

        The step has `tokens` by request id, of which `prefill` are beyond what decoding would
        need. `state` is one of its requests.
        """
        self.last_tokens = tokens
        if 0 < prefill < SAMPLE_TOKENS - 1:
            return
        # Steps that prefill are the rarer ones, so such a step displaces one that only decodes.
        if not self.timed or (prefill > 0 and self.timed.num_prefill_tokens <= 0):
            start = state.request.num_computed_tokens
            self.timed = TimedStep(runtime.now(), prefill, state, start)

    def step_ended(self) -> None:
        """Take a sample if the timed step has ended. Call this after each step's output."""
        step = self.timed
        if not step:
            return
        self.timed = None
        request = step.state.request
        now = runtime.now()
        if step.state.num_final_tokens > step.start:
            self._sample(step.num_prefill_tokens, now - step.began)
        elif request.num_in_flight_tokens and not request.is_finished():
            self.timed = step._replace(began=now)  # This was the output of an earlier step.

    def loaded(self, size: int, seconds: float) -> None:
        """Take a sample of the link from a load of `size` bytes."""
        if seconds >= SAMPLE_SECONDS:
            self.link_rate = _blend(self.link_rate, size / seconds)

    def _sample(self, prefill: int, seconds: float) -> None:
        if prefill <= 0:
            self.decode_seconds = _blend(self.decode_seconds, seconds)
        elif seconds > 0:
            added = max(seconds - self.decode_seconds, seconds / 2)
            # With two means, a short prefill, whose time is uncertain, counts for little.
            self._prefill_tokens = _blend(self._prefill_tokens, prefill)
            self._prefill_seconds = _blend(self._prefill_seconds, added)
            self.prefill_rate = self._prefill_tokens / self._prefill_seconds


def _blend(mean: float, sample: float) -> float:
    return mean + WEIGHT * (sample - mean) if mean else sample
