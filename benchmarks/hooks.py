"""Time in the scheduler's hooks, with 256 requests decoding and when a 128k-token prompt arrives.

vLLM's real scheduler and connector drivers run with a real store, and a pause for the model.
Run from the repository's root: python -m benchmarks.hooks
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.sampling_params import SamplingParams

from tests.sim import engine as simulated
from tests.sim.model import VOCABULARY
from tests.sim.run import quiet
from ucm.bench.results import BenchmarkError, Results, say
from ucm.cli.bench import add_benchmark, run_alone
from ucm.connector import compat
from ucm.connector.scheduler.save.timers import ROUND_STEPS

LONG = 1 << 17  # The tokens of the long prompt.
STEP_SECONDS = 0.005
WINDOW = 2 * ROUND_STEPS  # Most steps save nothing, so a median of single steps would flatter.


class PausingDevice:
    """Stands in for the simulator's device. A step is a pause, and transfers run in real time."""

    steps = 0

    def connect(self, transfers: Any) -> Any:
        return transfers

    def launch(self, tokens: int, requests: int) -> None:
        pass

    def wait(self, _: object) -> None:
        time.sleep(STEP_SECONDS)


class Rig:
    """An engine whose connector's hooks are timed. Its store keeps its files in `folder`."""

    def __init__(self, folder: str) -> None:
        shape = simulated.Shape(
            blocks=80_000,
            batch_tokens=8192,
            max_num_seqs=260,
            prefix_caching=False,
            max_tokens=LONG + 4096,
        )
        settings = {"model_id": "none", "cpu_size": "512MiB", "disk_path": f"{folder}/kv"}
        world = SimpleNamespace(random=random.Random(0), run_for=lambda _: None, on=nullcontext)
        self.engine = simulated.Engine(
            world, shape, Path(folder), settings, Counter(), PausingDevice()
        )
        self.engine.workers[0].layers = []
        self._seconds = 0.0
        self._depth = 0  # Hooks call each other, and only the outermost is counted.
        (connector,) = self.engine.connectors
        for name in vars(compat.Connector):
            hook = getattr(connector, name, None)
            if not name.startswith("_") and callable(hook):
                setattr(connector, name, self._timed(hook))

    def submit(self, prompt: list[int], reply: int, **wishes: int) -> str:
        """Add a request for `reply` tokens, with `wishes` as its kv_transfer_params."""
        name = f"r{len(self.engine.sequences)}"
        tokens = np.array([*prompt, *[1] * (reply + 16)])
        self.engine.sequences[name] = SimpleNamespace(tokens=tokens, prefill=0, first_step=0)
        extra = {"kv_transfer_params": wishes}
        self.engine.submit(name, prompt, SamplingParams(max_tokens=reply, extra_args=extra))
        return name

    def step(self) -> float:
        """Run a step, and return the seconds in the hooks since the last step's end."""
        self.engine.step()
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def slowest_step(self, prompt: list[int]) -> float:
        """Run one request to its end, and return the most seconds that a step spent in hooks."""
        times = []
        self.submit(prompt, 1)
        while self.engine.has_work():
            times.append(self.step())
        return max(times)

    def _timed(self, hook: Callable[..., object]) -> Callable[..., object]:
        def timed(*args: object, **kwargs: object) -> object:
            self._depth += 1
            began = time.perf_counter()
            result = hook(*args, **kwargs)
            self._depth -= 1
            if not self._depth:
                self._seconds += time.perf_counter() - began
            return result

        return timed


def text(length: int) -> list[int]:
    generator = np.random.default_rng(random.getrandbits(32))
    tokens: list[int] = generator.integers(VOCABULARY, size=length).tolist()
    return tokens


def measure(arguments: argparse.Namespace) -> Results:
    random.seed(0)
    results = Results("Time in the scheduler's hooks")
    steps = results.group(f"A step of 256 decoding requests, mean of {WINDOW} steps", "µs")
    peaks = results.group(f"The slowest of those {WINDOW} steps", "ms")
    slowest = results.group("The slowest step of a 128k-token prompt", "ms")
    rig: Rig
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        quiet(),
        simulated.Engine.patches(lambda: rig.engine),
    ):
        rig = Rig(folder)
        gc.freeze()  # As vLLM does.
        while rig.engine.has_work():
            rig.step()
        for number in range(arguments.rounds):
            say(f"Round {number + 1} of {arguments.rounds}")
            for name, wishes in (("none saves", {"max_offload_tokens": 0}), ("all save", {})):
                for _ in range(256):
                    rig.submit(text(random.randrange(20, 276)), 400, **wishes)
                for _ in range(100):
                    rig.step()
                for _ in range(4):
                    times = [rig.step() for _ in range(WINDOW)]
                    steps.add(name, statistics.mean(times) * 1e6)
                    peaks.add(name, max(times) * 1e3)
                while rig.engine.has_work():
                    rig.step()
            prompt = text(LONG)
            before = rig.engine.counts["host"]
            slowest.add("a miss, and its saves", rig.slowest_step(prompt) * 1e3)
            slowest.add("a hit", rig.slowest_step(prompt) * 1e3)
            if rig.engine.counts["host"] - before != LONG - 1:
                raise BenchmarkError("the long prompt did not hit")
        rig.engine.core.shutdown()
    return results


if __name__ == "__main__":
    run_alone(add_benchmark(argparse.ArgumentParser(description=__doc__), measure, rounds=3))
