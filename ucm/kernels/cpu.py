"""Transfers for a cache in host memory, where the kernel reaches the pool itself."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ucm import runtime
from ucm.kernels.kernel import Kernel, TorchKernel
from ucm.kernels.layout import Layout, Place, Share, Table
from ucm.kernels.transfer import Job, Transfers

TRIAL_BYTES = 64 << 20  # More than a core's share of the processor's caches holds.
TRIAL_PAGE_BYTES = 16 << 10


class CpuTransfers(Transfers):
    """A forward pass on the CPU has ended when its call returns, so nothing waits for the model."""

    def __init__(self, kernel: Kernel) -> None:
        self.name = kernel.name
        self.kernel = kernel
        self._saves = runtime.lane("save")
        self._loads = runtime.lane("load")
        self._model_loads = runtime.lane("sync")
        for lane in (self._saves, self._loads, self._model_loads):
            lane.submit(runtime.unbind)

    def save(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._saves.submit(_timed, self.kernel.gather, shares, pool)

    def load(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._loads.submit(_timed, self.kernel.scatter, shares, pool)

    def load_for_model(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        """On another thread, because vLLM binds the model's to one core."""
        job = self._model_loads.submit(_timed, self.kernel.scatter, shares, pool)
        job.result()
        return job

    def load_plainly(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return runtime.finished(_timed(TorchKernel().scatter, shares, pool))

    def measure_link(self, pool: torch.Tensor) -> float:
        pages = max(min(len(pool), TRIAL_BYTES) // TRIAL_PAGE_BYTES, 1)
        # Filled by numpy, which faults the pages in and starts none of torch's threads.
        cache, buffer = torch.from_numpy(np.ones((2, pages * TRIAL_PAGE_BYTES), dtype=np.uint8))
        layout = Layout.dense([cache.view(pages, 1, TRIAL_PAGE_BYTES)])
        trial = [Share(layout, layout.by_block_table(np.arange(pages), Place(0, pages)))]
        return len(buffer) / min(float(self.load(trial, buffer).result()) for _ in range(2))


def _timed(
    move: Callable[[Layout, Table, torch.Tensor], None], shares: Sequence[Share], pool: torch.Tensor
) -> float:
    began = time.perf_counter()
    with torch.inference_mode():  # vLLM may have made the cache in this mode.
        for layout, runs in shares:
            move(layout, runs, pool)
    return time.perf_counter() - began
