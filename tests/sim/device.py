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

_deferred = []  # What the running job of a lane has left to be done, each with its time.


class Speeds(NamedTuple):
    """As Llama 3 8B on an H100. A token takes 64 bytes here and 128 KiB there, hence the link."""

    step_seconds: float = 0.02  # When all requests decode.
    prefill_rate: float = 20_000  # Tokens per second.
    link_rate: float = 50e9 * 64 / (128 << 10)  # Bytes per second, for each rank and direction.


class InjectedFault(Exception):
    pass


class FakeDevice:
    def __init__(self, world, speeds):
        self.world, self.speeds = world, speeds
        self.busy_until = 0.0  # The end of the last step that was launched.
        self.steps = 0
        self.stalls = []  # Seconds that each step with synchronous loads has waited for them.
        self.asleep = self.touched_asleep = False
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
        if (stall := self._loaded_at - self.free_at) > 0:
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
        self.faults = 0  # So many of the next tries to load fail.
        self._device, self._kernel = device, transfers.kernel
        self._lanes = {kind: runtime.lane(kind) for kind in ("save", "load", "sync")}
        self._free_at = dict.fromkeys(self._lanes, 0.0)

    def measure_link(self, pool):
        return self._device.speeds.link_rate

    def save(self, shares, pool):
        return self._lanes["save"].submit(self._move, "save", shares, pool, self._device.busy_until)

    def load(self, shares, pool):
        return self._lanes["load"].submit(self._move, "load", shares, pool, self._device.busy_until)

    def load_for_model(self, shares, pool):
        """The stand-in model runs when it is launched, so these bytes must move at once."""
        self._fail_if_asked()
        device, headers = self._device, _headers(shares, pool)
        device.touched_asleep |= device.asleep
        for share in shares:
            self._kernel.scatter(*share, pool)
        shares_link = self._free_at["load"] > device.world.time
        seconds = self._seconds(shares) * (2 if shares_link else 1)
        end = self._free_at["sync"] = max(self._free_at["sync"], device.free_at) + seconds
        device.stall_until(end)

        def check():
            assert _headers(shares, pool) == headers, "a lease ended before its synchronous load"

        def wait():
            _deferred.append((end, check))
            return seconds

        return self._lanes["sync"].submit(wait)

    def _move(self, kind, shares, pool, after):
        if kind == "load" and shares:
            self._fail_if_asked()
        device, seconds = self._device, self._seconds(shares)
        end = self._free_at[kind] = max(self._free_at[kind], after, device.world.time) + seconds

        def move():
            device.touched_asleep |= device.asleep
            for share in shares:
                (self._kernel.gather if kind == "save" else self._kernel.scatter)(*share, pool)

        if shares:
            _deferred.append((end, move))
        return seconds

    def _seconds(self, shares):
        size = sum(int(runs[:, COUNT].sum()) * layout.row_bytes for layout, runs in shares)
        return size / self._device.speeds.link_rate

    def _fail_if_asked(self):
        if self.faults:
            self.faults -= 1
            raise InjectedFault


def _headers(shares, pool):
    """Each chunk's key, from the header before its payload."""
    starts = [at - HEADER_BYTES for _, runs in shares for at in np.unique(runs[:, OFFSET])]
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
    """A job that has used a link ends when its bytes have crossed."""

    def _run(self):
        if (frozen := self._world.engine_frozen_until - self._world.time) > 0:
            return self._world.later(frozen, self._run)
        future, work = self._jobs[0]
        if future.cancelled():
            return super()._run()
        before = len(_deferred)
        simulated.settle(outcome := Future(), work)
        moves, _deferred[before:] = _deferred[before:], []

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
