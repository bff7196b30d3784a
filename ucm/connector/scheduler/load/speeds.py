"""Measures how long the engine's steps take, and how fast it prefills and loads."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from ucm import runtime

if TYPE_CHECKING:
    from vllm.v1.request import Request

SAMPLE_TOKENS = 256  # A step that prefills fewer says little about the rate of prefill.
SAMPLE_SECONDS = 0.001  # A shorter load measures latency, and not the link.
WEIGHT = 0.25  # Of each new sample in a running mean.


class Step(NamedTuple):
    scheduled_at: float
    tokens: Mapping[str, int]  # By request id.
    num_prefill_tokens: int
    witness: "Request"  # One of its requests, whose tokens in flight show when the step has ended.


class Speeds:
    """Each figure is 0 until it has been measured."""

    def __init__(self, decode_tokens: int) -> None:
        """A request that decodes has at most `decode_tokens` in a step."""
        self.decode_seconds = 0.0  # A step in which all requests decode.
        self.prefill_rate = 0.0  # Tokens per second that prefill adds to such a step.
        self.link_rate = 0.0  # Bytes of chunks per second, from the pool into all ranks' blocks.
        self.last_tokens: Mapping[str, int] = {}  # Of the step that was scheduled last.
        self._decode_tokens = decode_tokens
        self._in_flight: deque[Step] = deque(maxlen=64)
        self._heard_at = 0.0

    @property
    def computing(self) -> bool:
        return bool(self._in_flight)

    def scheduled(self, tokens: Mapping[str, int], total: int, witness: "Request | None") -> None:
        self.last_tokens = tokens
        if witness is not None:
            prefill = total - len(tokens) * self._decode_tokens
            self._in_flight.append(Step(runtime.now(), tokens, prefill, witness))

    def heard(self) -> None:
        """Call after each step's output. Under async scheduling a step first waits for the one
        before it, so its time counts from that one's output."""
        steps, now = self._in_flight, runtime.now()
        while steps:
            scheduled_at, _, prefill, witness = steps[0]
            name = witness.request_id
            if witness.num_in_flight_tokens < sum([step.tokens.get(name, 0) for step in steps]):
                steps.popleft()
                self._sample(prefill, now - max(scheduled_at, self._heard_at))
                break
            if not witness.is_finished():  # vLLM stops counting for a request that has ended.
                break
            steps.popleft()
        self._heard_at = now

    def loaded(self, size: int, seconds: float) -> None:
        if seconds >= SAMPLE_SECONDS:
            self.link_rate = _blend(self.link_rate, size / seconds)

    def _sample(self, prefill: int, seconds: float) -> None:
        if prefill <= 0:
            self.decode_seconds = _blend(self.decode_seconds, seconds)
        elif prefill >= SAMPLE_TOKENS - self._decode_tokens and seconds > 0:
            added = max(seconds - self.decode_seconds, seconds / 10)
            self.prefill_rate = _blend(self.prefill_rate, prefill / added)


def _blend(mean: float, sample: float) -> float:
    return mean + WEIGHT * (sample - mean) if mean else sample
