"""Transfers for a cache on a device: which path each takes, and the memory for staging."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ucm.kernels import host_memory, self_check
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import Kernel, TorchKernel, TritonKernel
from ucm.kernels.layout import Layout, Table
from ucm.kernels.paths.host_kernel import HostKernel
from ucm.kernels.paths.path import Path, Transfer
from ucm.kernels.paths.staged import SLOTS, Staged
from ucm.kernels.streams import Event, Streams

log = logging.getLogger("vllm.ucm")

MIB = 1 << 20
# Staging lies outside vLLM's memory budget, so it takes a small share of what is free.
FREE_MEMORY_SHARE = 1 / 16
LEAST_STAGING_BYTES = 64 * MIB
BACKGROUND_SLOT_BYTES = 16 * MIB  # Large enough that a DMA copy runs at the link's speed.
MODEL_SLOT_BYTES = 144 * MIB  # A GiB in eight fills of whole chunks.


def slot_sizes(free_bytes: int) -> tuple[int, int]:
    """Bytes in a slot of each of the two background rings, and in one of the model's ring."""
    staging = max(int(free_bytes * FREE_MEMORY_SHARE), LEAST_STAGING_BYTES)
    three_slots = staging // SLOTS // MIB
    background = min(three_slots // 3 * MIB, BACKGROUND_SLOT_BYTES)
    return background, min(three_slots * MIB - 2 * background, MODEL_SLOT_BYTES)


class _Lanes:
    """Saves, loads and the model's loads share no stream and no staging memory."""

    def __init__(self, kernel: Kernel, streams: Streams) -> None:
        background, for_model = slot_sizes(streams.free_bytes())
        self.rings = [Staged(kernel, streams, size) for size in (background, background, for_model)]
        self.save, self.load, self.model = self.rings
        self.save_lock, self.load_lock, self.model_lock = (threading.Lock() for _ in self.rings)


class DeviceTransfers:
    """See `Transfers`.

    Batched copies and the kernel on the pool get only chunks in pieces whose registration has
    ended. All others go by plain copies, which the driver takes for registered and pageable memory
    alike. No copy lies in two pieces, so none meets memory that is half registered.
    """

    def __init__(self, kernel: Kernel, streams: Streams) -> None:
        self.kernel = kernel
        self.refused: dict[str, str] = {}  # What failed its check, and why.
        self._streams = streams
        self._registration: Registration | None = None
        # These need registered memory, and are set once they have passed their check.
        self._batches_saves = self._batches_loads = False
        self._host_kernel: HostKernel | None = None
        # Made at the first use, when vLLM has taken the memory for its CUDA graphs.
        self._made_lanes: _Lanes | None = None
        self._lanes_lock = threading.Lock()

    def mark(self) -> Event:
        return self._streams.record(self._streams.current())

    def forget(self) -> None:
        for ring in self._made_lanes.rings if self._made_lanes else ():
            ring.forget()

    def use(self, registration: Registration | None) -> None:
        self._registration = registration

    def warm_up(self, layout: Layout, pool: torch.Tensor) -> None:
        """Also checks each path. Raises if not even the plainest moves the right bytes."""
        lanes = self._lanes()
        scratch_pool = host_memory.scratch_pool(self_check.POOL_BYTES, self._streams.device)
        with scratch_pool as scratch, lanes.save_lock, lanes.load_lock, lanes.model_lock:
            for ring in lanes.rings:
                ring.allocate(layout.widest * layout.block_rows)
            check_rings = partial(self._check_rings, layout, scratch.pool)
            if not self._passes(f"the {self.kernel.name} kernel", check_rings):
                self.kernel = TorchKernel()
                self._host_kernel = None
                check_rings()
            if scratch.registered and self._streams.is_nvidia:
                self._check_fast_paths(layout, scratch.pool)

    def measure_link(self, pool: torch.Tensor) -> float:
        lanes = self._lanes()
        with lanes.load_lock:
            return lanes.load.measure_link(pool)

    def save(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        """Staged: DMA out of the device does not slow the model, and a kernel on the pool does."""
        layout.check(runs, len(pool))
        if not len(runs):
            return 0.0
        lanes = self._lanes()
        with lanes.save_lock:
            lanes.save.batched = self._batches_saves and self._all_registered(layout, runs, pool)
            return lanes.save.run(Transfer(layout, runs, pool, after, saving=True))

    def load(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        """By a kernel on the pool: beside DMA into the device, each step's own small uploads
        would wait their turn."""
        layout.check(runs, len(pool))
        lanes = self._lanes()
        with lanes.load_lock:
            shares: list[tuple[Path, Table]] = [(lanes.load, runs)]
            if self._host_kernel:
                registered = self._registered(layout, runs, pool)
                shares = [(self._host_kernel, runs[registered]), (lanes.load, runs[~registered])]
            return sum(
                path.run(Transfer(layout, share, pool, after, saving=False))
                for path, share in shares
                if len(share)
            )

    def load_for_model(
        self, layout: Layout, runs: Table, pool: torch.Tensor
    ) -> Callable[[], float]:
        """Always staged, because only a copy into staging can run beside the step before."""
        layout.check(runs, len(pool))
        if not len(runs):
            return lambda: 0.0
        lanes = self._lanes()
        ring = lanes.model
        with lanes.model_lock:
            ring.batched = self._batches_loads and self._all_registered(layout, runs, pool)
            queued = ring.queue(Transfer(layout, runs, pool, self.mark(), saving=False))
        try:
            self._streams.wait(self._streams.current(), queued.done)
        except BaseException:
            ring.finish(queued)
            raise
        return partial(ring.finish, queued)

    def _registered(self, layout: Layout, runs: Table, pool: torch.Tensor) -> NDArray[np.bool_]:
        """For each run, whether all of its chunk lies in registered pieces."""
        registration = self._registration
        if registration is None or registration.pool.data_ptr() != pool.data_ptr():
            return np.zeros(len(runs), dtype=bool)
        return layout.chunk_ends(runs) <= registration.registered

    def _all_registered(self, layout: Layout, runs: Table, pool: torch.Tensor) -> bool:
        return bool(self._registered(layout, runs, pool).all())

    def _lanes(self) -> _Lanes:
        with self._lanes_lock:
            self._made_lanes = self._made_lanes or _Lanes(self.kernel, self._streams)
            return self._made_lanes

    def _check_rings(self, layout: Layout, scratch: torch.Tensor) -> None:
        lanes = self._lanes()
        for ring in lanes.rings:
            ring.kernel, ring.batched = self.kernel, False
            self_check.check(ring, ring is lanes.save, layout, scratch)

    def _check_fast_paths(self, layout: Layout, scratch: torch.Tensor) -> None:
        lanes = self._lanes()

        def passes(name: str, path: Path, saving: bool) -> bool:
            return self._passes(name, partial(self_check.check, path, saving, layout, scratch))

        lanes.save.batched = lanes.model.batched = True
        self._batches_saves = passes("batched copies out", lanes.save, saving=True)
        self._batches_loads = passes("batched copies in", lanes.model, saving=False)
        kernel = self._host_kernel or HostKernel(self.kernel, self._streams)
        usable = isinstance(self.kernel, TritonKernel) and passes(kernel.name, kernel, saving=False)
        self._host_kernel = kernel if usable else None

    def _passes(self, name: str, check: Callable[[], None]) -> bool:
        """What has failed for one layout is not used for any."""
        if name not in self.refused:
            try:
                check()
            except Exception as error:  # noqa: BLE001 - Whatever it is, a plainer path takes over.
                self.refused[name] = repr(error)
                log.warning("UCM falls back from a way to move bytes (%s): %r", name, error)
        return name not in self.refused
