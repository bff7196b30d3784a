"""Chooses for each hit between a synchronous load, an asynchronous one, and recomputing.

A synchronous load lets its request run in the step that admits it, as vLLM's own hit does, but the
whole batch waits for the copy. An asynchronous one holds up nobody else, but costs its request
further steps, which can take longer than computing a short hit again.
"""

import math
from collections import Counter
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from ucm import runtime
from ucm.connector.scheduler.load.speeds import WEIGHT, Speeds
from ucm.connector.scheduler.state import RequestState, Status

FULL_QUEUE = 4  # With so many other requests waiting, compute is scarce and every hit is loaded.
FIRST_PAUSE_SECONDS = 1.0  # Without synchronous loads, after one has failed.


class Mode(Enum):
    SYNC = "sync"
    ASYNC = "async"
    RECOMPUTE = "recompute"


class Traits(NamedTuple):
    """What is fixed about an engine."""

    sync_budget: float  # Seconds that loads may stall one step. 0 if it cannot load synchronously.
    async_steps: int  # Steps by which even the shortest asynchronous load delays its request.
    seats: int  # Requests that run at once.


class LoadChooser:
    def __init__(
        self,
        traits: Traits,
        speeds: Speeds,
        states: Mapping[str, RequestState],
        status_counts: Counter[Status],
    ) -> None:
        self._traits, self._speeds, self._states, self._status_counts = (
            traits,
            speeds,
            states,
            status_counts,
        )
        self._stall = 0.0  # Seconds of synchronous loads in the step that is being scheduled.
        self._miss_share = 0.5  # Of the tokens that recent requests asked for.
        self._pause_seconds = FIRST_PAUSE_SECONDS
        self._paused_until = 0.0

    def choose(
        self, state: RequestState, tokens: int, size: int, may_sync: bool, must_load: bool
    ) -> Mode:
        """For a hit of so many tokens and bytes."""
        status_counts, rate = self._status_counts, self._speeds.prefill_rate
        if (
            status_counts[Status.RUNNING] >= self._traits.seats
        ):  # It has to wait for a seat in any case.
            return Mode.ASYNC
        budget = self._traits.sync_budget if runtime.now() >= self._paused_until else 0.0
        if may_sync and budget and self._stall + self._copy_seconds(size) <= budget:
            return Mode.SYNC
        if (
            must_load
            or not rate
            or status_counts[Status.QUEUED] + status_counts[Status.LOOKUP] > FULL_QUEUE
        ):
            return Mode.ASYNC
        return Mode.ASYNC if self._async_seconds(state, size) <= tokens / rate else Mode.RECOMPUTE

    def admitted(self, asked: int, found: int, sync_size: int) -> None:
        """A request has got blocks. Of the tokens that it `asked` for, the store had `found`."""
        self._stall += self._copy_seconds(sync_size)
        if asked:
            self._miss_share += WEIGHT * (1 - found / asked - self._miss_share)

    def pause_sync_loads(self) -> None:
        """One has failed, which costs vLLM its prefix cache. The pause doubles each time, so that a
        lasting fault cannot undo step after step."""
        if (now := runtime.now()) >= self._paused_until:
            self._paused_until = now + self._pause_seconds
            self._pause_seconds *= 2

    def end_step(self) -> None:
        self._stall = 0.0

    def _copy_seconds(self, size: int) -> float:
        """An asynchronous load that is under way takes half of the link."""
        rate = self._speeds.link_rate / (2 if self._status_counts[Status.LOADING] else 1)
        return size / rate if rate else 0.0

    def _async_seconds(self, state: RequestState, size: int) -> float:
        """By how much an asynchronous load delays the request's first step."""
        speeds, copy = self._speeds, self._copy_seconds(size)
        step = speeds.decode_seconds if self._status_counts[Status.RUNNING] else 0.0
        steps = self._traits.async_steps + (max(math.ceil(copy / step) - 1, 0) if step else 0)
        prefill = 0.0  # Tokens that other requests compute meanwhile.
        for name, other in self._states.items():
            request = other.request
            if other.status is Status.RUNNING:
                # It goes on at its last pace. The step that is being scheduled delays any choice.
                pace = speeds.last_tokens.get(name, 0)
                left = request.num_prompt_tokens - request.num_computed_tokens - pace
                prefill += min(max(left, 0), steps * pace)
            elif other is not state and other.status in (Status.QUEUED, Status.LOOKUP):
                # It overtakes, and once it runs, vLLM serves all of its prompt first.
                prefill += request.num_tokens * self._miss_share
        return max(steps * step, copy) + prefill / speeds.prefill_rate
