"""Transfers for a cache in host memory, where the kernel reaches the pool itself."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ucm import runtime
from ucm.kernels.kernel import Kernel, TorchKernel
from ucm.kernels.layout import CacheSlice, Layout, Place, Table
from ucm.kernels.transfer import TransferFuture, Transfers

TRIAL_BYTES = 64 << 20  # The speed is measured on more bytes than one core's caches hold.
TRIAL_PAGE_BYTES = 16 << 10


class CpuTransfers(Transfers):
    """Runs `kernel` on background threads, one for each kind of transfer.

    A forward pass on the CPU has ended when its call returns, so no transfer waits for the model.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.name = kernel.name
        self.kernel = kernel
        self._saves = runtime.executor("save")
        self._loads = runtime.executor("load")
        self._model_loads = runtime.executor("sync")
        for executor in (self._saves, self._loads, self._model_loads):
            executor.submit(runtime.unbind)

    def save(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._saves.submit(_timed, self.kernel.gather, slices, pool)

    def load(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._loads.submit(_timed, self.kernel.scatter, slices, pool)

    def load_for_model(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        """Load on another thread and wait for it, because vLLM binds this thread to one core."""
        job = self._model_loads.submit(_timed, self.kernel.scatter, slices, pool)
        job.result()
        return job

    def load_plainly(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return runtime.finished(_timed(TorchKernel().scatter, slices, pool))

    def measure_link(self, pool: torch.Tensor) -> float:
        pages = max(min(len(pool), TRIAL_BYTES) // TRIAL_PAGE_BYTES, 1)
        # numpy fills the memory, which faults the pages in and starts none of torch's threads.
        cache, buffer = torch.from_numpy(np.ones((2, pages * TRIAL_PAGE_BYTES), dtype=np.uint8))
        layout = Layout.dense([cache.view(pages, 1, TRIAL_PAGE_BYTES)])
        trial = [CacheSlice(layout, layout.by_block_table(np.arange(pages), Place(0, pages)))]
        return len(buffer) / min(float(self.load(trial, buffer).result()) for _ in range(2))


def _timed(
    move: Callable[[Layout, Table, torch.Tensor], None],
    slices: Sequence[CacheSlice],
    pool: torch.Tensor,
) -> float:
    began = time.perf_counter()
    with torch.inference_mode():  # vLLM may have made the cache in this mode.
        for layout, runs in slices:
            move(layout, runs, pool)
    return time.perf_counter() - began
