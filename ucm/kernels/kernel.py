"""Three implementations of gather and scatter (torch, C++ and Triton), and the choice of one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from ucm.kernels.layout import COUNT, CacheSlice, KernelBatch, Layout, Table

MAX_THREADS = 4  # More threads add little, because a few cores fill the memory bus.


class Kernel(ABC):
    """Moves all runs of all planes between a cache and a byte buffer on the same device."""

    name: str

    def gather(self, layout: Layout, runs: Table, buffer: torch.Tensor) -> None:
        """Copy the runs from the cache to the buffer."""
        self._launch(layout, runs, buffer, to_cache=False)

    def scatter(self, layout: Layout, runs: Table, buffer: torch.Tensor) -> None:
        """Copy the runs from the buffer to the cache."""
        self._launch(layout, runs, buffer, to_cache=True)

    def prepare(self, batches: Sequence[KernelBatch], to_cache: bool) -> list[Callable[[], None]]:
        """Return a function that launches each batch. Call them on the stream current now."""
        return [partial(self._launch, *batch, to_cache) for batch in batches]

    def _launch(self, layout: Layout, runs: Table, buffer: torch.Tensor, to_cache: bool) -> None:
        if buffer.dtype != torch.uint8 or buffer.stride() != (1,) or buffer.device != layout.device:
            raise ValueError("the buffer must be flat bytes on the cache's device")
        if len(runs):
            self._move(layout, runs, buffer, to_cache)

    @abstractmethod
    def _move(self, layout: Layout, runs: Table, buffer: torch.Tensor, to_cache: bool) -> None: ...


class TorchKernel(Kernel):
    """The reference implementation, and the fallback for devices without Triton."""

    name = "torch"

    def _move(self, layout: Layout, runs: Table, buffer: torch.Tensor, to_cache: bool) -> None:
        layout.check(runs, len(buffer))
        counts = runs[:, COUNT]
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = np.vstack([np.repeat(runs, counts, axis=0).T, within])
        block, row, _, offset, chunk_rows, position, step = torch.from_numpy(rows).to(layout.device)
        row = row + step
        position = position + step
        size = min(layout.word_size(runs, buffer), 4)  # Not every device indexes int64.
        word = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[size]
        words = buffer[: len(buffer) // size * size].view(word)
        for view, column in layout.planes:
            width = view.shape[2]
            starts = (offset + column * chunk_rows + position * width) // size
            row_at = words.unfold(
                0, width // size, 1
            )  # row_at[i] is the row that starts at word i.
            if to_cache:
                view.view(word)[block, row] = row_at[starts]
            else:
                row_at[starts] = view.view(word)[block, row]


class NativeKernel(Kernel):
    """The C++ loop in csrc/, for a cache in host memory. It checks its own bounds.

    By default it uses the best instruction set that the CPU has, and up to `MAX_THREADS` threads.
    """

    def __init__(self, instruction_set: str | None = None, threads: int | None = None) -> None:
        from ucm.kernels import _native

        self._native = _native
        self._instruction_set = instruction_set or _native.instruction_sets()[0]
        self._threads = threads
        self.name = f"native {self._instruction_set}"

    def _move(self, layout: Layout, runs: Table, buffer: torch.Tensor, to_cache: bool) -> None:
        self._native.move(
            CacheSlice(layout, runs).as_native(),
            buffer.numpy(),
            to_cache,
            self._instruction_set,
            self._threads or min(len(os.sched_getaffinity(0)), MAX_THREADS),
        )


class TritonKernel(Kernel):
    """Launches once on the current stream. It serves the GPUs that the native engine does not."""

    name = "triton"

    def prepare(self, batches: Sequence[KernelBatch], to_cache: bool) -> list[Callable[[], None]]:
        """Upload one table for all batches, and return their launches."""
        from ucm.kernels.triton_move import prepare

        for layout, runs, buffer in batches:
            layout.check(runs, len(buffer))
        return prepare(batches, to_cache)

    def _move(self, layout: Layout, runs: Table, buffer: torch.Tensor, to_cache: bool) -> None:
        self.prepare([KernelBatch(layout, runs, buffer)], to_cache)[0]()


def has_native_module() -> bool:
    """Return False if UCM was installed without a compiler."""
    return find_spec("ucm.kernels._native") is not None


def best_kernel(device: torch.device) -> Kernel:
    """Return the fastest kernel that is installed for this device."""
    if device.type == "cpu" and has_native_module():
        return NativeKernel()
    if device.type == "cuda" and find_spec("triton"):  # ROCm calls itself cuda too.
        return TritonKernel()
    return TorchKernel()
