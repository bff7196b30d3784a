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
from ucm.connector.scheduler.state import KVStatus, RequestState

FULL_QUEUE = 4  # With this many other requests waiting, compute is scarce and every hit is loaded.
FIRST_PAUSE_SECONDS = 1.0  # After a synchronous load has failed, none is made for this long.
FORGET_SECONDS = 3600.0  # A failure that comes this long after a pause counts as a first one.


class Mode(Enum):
    """How a request gets the KV of its hit."""

    SYNC = "sync"
    ASYNC = "async"
    RECOMPUTE = "recompute"


class ChooserOptions(NamedTuple):
    """What is fixed about an engine."""

    sync_budget: float  # The seconds that loads may stall one step. With 0, none is synchronous.
    async_steps: int  # The steps by which even the shortest asynchronous load delays its request.
    max_num_seqs: int  # vLLM runs at most this many requests at once.


class LoadChooser:
    """Decides from the engine's measured `speeds`, and from what its other requests are doing."""

    def __init__(
        self,
        options: ChooserOptions,
        speeds: Speeds,
        states: Mapping[str, RequestState],
        status_counts: Counter[KVStatus],
    ) -> None:
        self._options = options
        self._speeds = speeds
        self._states = states
        self._status_counts = status_counts
        self._stall = 0.0  # The seconds of synchronous loads in the step that is being scheduled.
        self._miss_fraction = 0.5  # This fraction of recent requests' tokens was not in the store.
        self._pause_seconds = FIRST_PAUSE_SECONDS
        self._paused_until = 0.0

    def choose(
        self, state: RequestState, tokens: int, size: int, may_sync: bool, must_load: bool
    ) -> Mode:
        """Choose the mode for a hit of `tokens` that has `size` bytes.

        `may_sync` allows a synchronous load, and `must_load` forbids recomputing.
        """
        counts = self._status_counts
        if counts[KVStatus.RUNNING] >= self._options.max_num_seqs:
            return Mode.ASYNC  # The request has to wait for another one's end in any case.
        budget = self._options.sync_budget if runtime.now() >= self._paused_until else 0.0
        if may_sync and budget and self._stall + self._copy_seconds(size) <= budget:
            return Mode.SYNC
        prefill_rate = self._speeds.prefill_rate
        waiting = counts[KVStatus.QUEUED] + counts[KVStatus.LOOKUP]
        if must_load or not prefill_rate or waiting > FULL_QUEUE:
            return Mode.ASYNC
        if self._async_seconds(state, size) <= tokens / prefill_rate:
            return Mode.ASYNC
        return Mode.RECOMPUTE

    def admitted(self, asked: int, found: int, sync_size: int) -> None:
        """Take note of a request that has got its blocks.

        Of the tokens that it `asked` for, the store had `found`. It loads `sync_size` bytes
        synchronously.
        """
        self._stall += self._copy_seconds(sync_size)
        if asked:
            self._miss_fraction += WEIGHT * (1 - found / asked - self._miss_fraction)

    def pause_sync_loads(self) -> None:
        """Make no synchronous load for a while, because one has failed.

        Each failure costs vLLM its prefix cache. The pause doubles each time, so that a lasting
        fault cannot empty that cache in every step.
        """
        now = runtime.now()
        if now >= self._paused_until + FORGET_SECONDS:
            self._pause_seconds = FIRST_PAUSE_SECONDS
        if now >= self._paused_until:
            self._paused_until = now + self._pause_seconds
            self._pause_seconds *= 2

    def end_step(self) -> None:
        """Give the next step its whole budget for synchronous loads."""
        self._stall = 0.0

    def _copy_seconds(self, size: int) -> float:
        rate = self._speeds.link_rate
        if self._status_counts[KVStatus.LOADING]:
            rate /= 2  # An asynchronous load that is under way takes half of the link.
        return size / rate if rate else 0.0

    def _async_seconds(self, state: RequestState, size: int) -> float:
        """Estimate by how much an asynchronous load delays the request's first step."""
        speeds = self._speeds
        copy_seconds = self._copy_seconds(size)
        step_seconds = speeds.decode_seconds if self._status_counts[KVStatus.RUNNING] else 0.0
        steps = self._options.async_steps
        if step_seconds:
            steps += max(math.ceil(copy_seconds / step_seconds) - 1, 0)
        prefill = 0.0  # Other requests compute this many tokens meanwhile.
        for name, other in self._states.items():
            request = other.request
            if other.status is KVStatus.RUNNING:
                # A running request keeps its last pace. The step that is being scheduled is left
                # out, since it delays every choice alike.
                pace = speeds.last_tokens.get(name, 0)
                left = request.num_prompt_tokens - request.num_computed_tokens - pace
                prefill += min(max(left, 0), steps * pace)
            elif other is not state and other.status in (KVStatus.QUEUED, KVStatus.LOOKUP):
                # A waiting request overtakes this one, and vLLM then serves all its prompt first.
                prefill += request.num_tokens * self._miss_fraction
        return max(steps * step_seconds, copy_seconds) + prefill / speeds.prefill_rate
