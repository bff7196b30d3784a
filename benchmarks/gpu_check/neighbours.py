"""What runs beside a transfer in an engine: the model, and other Python."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch

from benchmarks.gpu_check.rig import Rig
from ucm import runtime

PRODUCTS_PER_STEP = 8


class Model:
    """Imitates a model, with steps of one small upload and a few matrix products.

    As under async scheduling, a step is queued while the one before it runs.
    """

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        shape = (rig.matrix_rows, rig.matrix_rows)
        dtype = torch.bfloat16 if rig.is_card else torch.float32
        self._matrix = torch.randn(shape, dtype=dtype, device=rig.device)
        self._product = torch.empty_like(self._matrix)
        self._inputs = torch.zeros(1024, pin_memory=rig.is_card)
        self._ends: list[float] = []  # These are the times at which the host saw each step end.

    def queue_step(self) -> None:
        self._inputs.to(self._rig.device, non_blocking=True)
        for _ in range(PRODUCTS_PER_STEP):
            torch.mm(self._matrix, self._matrix, out=self._product)

    def step(self) -> None:
        before = self._rig.mark()
        self.queue_step()
        self._rig.streams.synchronize(before)
        self._ends.append(time.perf_counter())

    def step_seconds(self, work: Callable[[], object]) -> list[float]:
        """Run `work` beside the model, and return the length of each step that it overlapped."""
        self._ends = []
        with repeating(self.step) as stopped:
            self._await_steps(3, stopped)
            first = len(self._ends) - 1
            work()
            self._await_steps(1, stopped)
            ends = self._ends[first:]
        self._rig.synchronize()
        return [later - earlier for earlier, later in pairwise(ends)]

    def _await_steps(self, count: int, stopped: Callable[[], bool]) -> None:
        count += len(self._ends)
        while len(self._ends) < count and not stopped():
            time.sleep(0.0005)


def hold_the_interpreter() -> None:
    """Spin in pure Python. A thread that repeats this never releases the interpreter lock."""
    for _ in range(10_000):
        pass


@contextmanager
def repeating(work: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Repeat `work` on another thread. Yields a function that tells whether it has failed."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            work()

    thread = runtime.spawn(repeat)
    try:
        yield thread.done
    finally:
        stop.set()
        thread.result()
