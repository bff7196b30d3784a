"""Loads and saves between a cache and the pool, which is host memory.

`save` and `load` return when the bytes have arrived, so they belong on a thread of their own. One
save, one load and one `load_for_model` may run at a time.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from ucm import runtime
from ucm.kernels.device import DeviceTransfers
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import Kernel, best_kernel
from ucm.kernels.layout import Layout, Place, Table
from ucm.kernels.streams import Event, Streams

TRIAL_BYTES = 64 << 20  # Of the CPU's trial copy: more than a core's share of the caches holds.
TRIAL_PAGE_BYTES = 16 << 10


class Transfers(Protocol):
    """`runs` holds the runs of all chunks. A chunk's runs are adjacent and share their OFFSET in
    the pool; in a save they cover all its rows."""

    kernel: Kernel

    def mark(self) -> Event:
        """The work that the calling thread has queued for the model so far."""

    def forget(self) -> None:
        """Keep no view of any cache."""

    def use(self, registration: Registration | None) -> None:
        """Learn from `registration` how much of its pool is registered. None lets go of it."""

    def warm_up(self, layout: Layout, pool: torch.Tensor) -> None:
        """Compile the kernels and allocate the staging memory. Changes neither cache nor pool."""

    def measure_link(self, pool: torch.Tensor) -> float:
        """Bytes per second from the pool to the device. Changes neither cache nor pool."""

    def save(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        """Blocks. Returns the seconds that the bytes took, without the wait for `after`."""

    def load(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        """Blocks. Returns the seconds that the bytes took, without the wait for `after`."""

    def load_for_model(
        self, layout: Layout, runs: Table, pool: torch.Tensor
    ) -> Callable[[], float]:
        """Load after all that the calling thread has queued for the model, and before all that it
        queues next. If this raises, nothing is left that could write to the cache.

        The result blocks until the pool's bytes are no longer needed, and returns the copy's
        seconds. Any thread may call it, at any later time.
        """


def transfers_for(device: torch.device) -> Transfers:
    kernel = best_kernel(device)
    return Direct(kernel) if device.type == "cpu" else DeviceTransfers(kernel, Streams(device))


@dataclass
class Direct:
    """For a cache in host memory: the kernel reaches the pool itself."""

    kernel: Kernel

    def mark(self) -> None:
        return None  # A forward pass on the CPU has ended when its call returns.

    def forget(self) -> None:
        pass

    def use(self, registration: Registration | None) -> None:
        pass

    def warm_up(self, layout: Layout, pool: torch.Tensor) -> None:
        pass

    def measure_link(self, pool: torch.Tensor) -> float:
        pages = max(min(len(pool), TRIAL_BYTES) // TRIAL_PAGE_BYTES, 1)
        # Filled by numpy, which faults the pages in and starts none of torch's threads.
        cache, buffer = torch.from_numpy(np.ones((2, pages * TRIAL_PAGE_BYTES), dtype=np.uint8))
        layout = Layout.dense([cache.view(pages, 1, TRIAL_PAGE_BYTES)])
        runs = layout.by_block_table(np.arange(pages), Place(0, pages))
        seconds = min(_timed(self.kernel.scatter, layout, runs, buffer) for _ in range(2))
        return len(buffer) / seconds

    def save(self, layout: Layout, runs: Table, pool: torch.Tensor, after: None) -> float:
        return _timed(self.kernel.gather, layout, runs, pool)

    def load(self, layout: Layout, runs: Table, pool: torch.Tensor, after: None) -> float:
        return _timed(self.kernel.scatter, layout, runs, pool)

    def load_for_model(
        self, layout: Layout, runs: Table, pool: torch.Tensor
    ) -> Callable[[], float]:
        def on_all_cores() -> float:  # vLLM binds the model's thread to one.
            runtime.unbind()
            with torch.inference_mode():
                return self.load(layout, runs, pool, None)

        seconds = runtime.spawn(on_all_cores).result()
        return lambda: seconds


def _timed(
    move: Callable[[Layout, Table, torch.Tensor], None],
    layout: Layout,
    runs: Table,
    buffer: torch.Tensor,
) -> float:
    began = time.perf_counter()
    move(layout, runs, buffer)
    return time.perf_counter() - began
