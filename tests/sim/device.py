"""A fake GPU: the clock of its steps and of its links. The bytes really move, on the CPU.

The host launches a step and goes on, as with a real card, so vLLM collects a connector's results
before the step has run. A transfer's bytes move at the last moment of its simulated time.
"""

from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from tests.sim import world as simulated
from ucm import runtime
from ucm.kernels.layout import COUNT, OFFSET
from ucm.kernels.transfer import Transfers
from ucm.store.chunk import HEADER_BYTES

_deferred = []  # What an executor's running job has left to be done, each with its time.


class Speeds(NamedTuple):
    """The speeds of Llama 3 8B on an H100. The link is scaled from 128 KiB a token to 64 bytes."""

    step_seconds: float = 0.02  # The time of a step in which all requests decode.
    prefill_rate: float = 20_000  # Tokens per second.
    link_rate: float = 50e9 * 64 / (128 << 10)  # Bytes per second, for each rank and direction.


class InjectedFault(Exception):
    """A load that a test has asked to fail."""


class FakeDevice:
    """Knows when each launched step ends."""

    def __init__(self, world, speeds):
        self.world = world
        self.speeds = speeds
        self.busy_until = 0.0  # The end of the last step that was launched.
        self.steps = 0
        self.stalls = []  # Seconds that each step with synchronous loads has waited for them.
        self.asleep = False
        self.touched_asleep = False  # A transfer has used the cache while the device slept.
        self._loaded_at = 0.0  # When the next step's synchronous loads will have ended.

    @property
    def free_at(self):
        return max(self.busy_until, self.world.time)

    def connect(self, transfers):
        return FakeLink(self, transfers)

    def stall_until(self, time):
        self._loaded_at = max(self._loaded_at, time)

    def launch(self, tokens, requests):
        """Returns the time at which the step ends."""
        if not tokens:
            return self.world.time
        stall = self._loaded_at - self.free_at
        if stall > 0:
            self.stalls.append(stall)
        seconds = self.speeds.step_seconds + (tokens - requests) / self.speeds.prefill_rate
        self.busy_until = max(self.free_at, self._loaded_at) + seconds
        self.steps += 1
        return self.busy_until

    def wait(self, time):
        if time > self.world.time:
            self.world.run_for(time - self.world.time)


class FakeLink(Transfers):
    """One rank's transfers."""

    def __init__(self, device, transfers):
        self.name = transfers.name
        self.faults = 0  # This many of the next tries to load fail.
        self._device = device
        self._kernel = transfers.kernel
        self._executors = {kind: runtime.executor(kind) for kind in ("save", "load", "sync")}
        self._free_at = dict.fromkeys(self._executors, 0.0)

    def measure_link(self, pool):
        return self._device.speeds.link_rate

    def save(self, slices, pool):
        return self._executors["save"].submit(
            self._move, "save", slices, pool, self._device.busy_until
        )

    def load(self, slices, pool):
        return self._executors["load"].submit(
            self._move, "load", slices, pool, self._device.busy_until
        )

    def load_for_model(self, slices, pool):
        """The stand-in model runs when it is launched, so these bytes must move at once."""
        self._fail_if_asked()
        device = self._device
        headers = _headers(slices, pool)
        device.touched_asleep |= device.asleep
        for each in slices:
            self._kernel.scatter(*each, pool)
        link_is_busy = self._free_at["load"] > device.world.time
        seconds = self._seconds(slices) * (2 if link_is_busy else 1)
        end = max(self._free_at["sync"], device.free_at) + seconds
        self._free_at["sync"] = end
        device.stall_until(end)

        def check():
            assert _headers(slices, pool) == headers, "a lease ended before its synchronous load"

        def wait():
            _deferred.append((end, check))
            return seconds

        return self._executors["sync"].submit(wait)

    def _move(self, kind, slices, pool, after):
        if kind == "load" and slices:
            self._fail_if_asked()
        device = self._device
        seconds = self._seconds(slices)
        end = max(self._free_at[kind], after, device.world.time) + seconds
        self._free_at[kind] = end

        def move():
            device.touched_asleep |= device.asleep
            for each in slices:
                (self._kernel.gather if kind == "save" else self._kernel.scatter)(*each, pool)

        if slices:
            _deferred.append((end, move))
        return seconds

    def _seconds(self, slices):
        size = sum(int(runs[:, COUNT].sum()) * layout.row_bytes for layout, runs in slices)
        return size / self._device.speeds.link_rate

    def _fail_if_asked(self):
        if self.faults:
            self.faults -= 1
            raise InjectedFault


def _headers(slices, pool):
    """Return each chunk's key, from the header before its payload."""
    starts = [at - HEADER_BYTES for _, runs in slices for at in np.unique(runs[:, OFFSET])]
    return [pool[start + 40 : start + 72].tolist() for start in starts]


class FakeRegistration:
    """Stands in for the driver's host registration."""

    def __init__(self, pool, device):
        pass

    def first(self):
        return True

    def rest(self):
        return True

    def close(self):
        pass


class Lane(simulated.Lane):
    """An executor on which a job that has used a link ends only when its bytes have crossed."""

    def _run(self):
        if (frozen := self._world.engine_frozen_until - self._world.time) > 0:
            return self._world.later(frozen, self._run)
        future, work = self._jobs[0]
        if future.cancelled():
            return super()._run()
        before = len(_deferred)
        outcome = Future()
        simulated.settle(outcome, work)
        moves = _deferred[before:]
        del _deferred[before:]

        def result():
            for _, move in moves:
                move()
            return outcome.result()

        def finish():
            if (frozen := self._world.engine_frozen_until - self._world.time) > 0:
                return self._world.later(frozen, finish)
            self._jobs[0] = (future, result)
            simulated.Lane._run(self)

        if moves:
            self._world.later(max(max(end for end, _ in moves) - self._world.time, 0), finish)
        else:
            finish()
