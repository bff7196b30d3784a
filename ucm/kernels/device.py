"""Transfers for a cache on a device: which path each takes, and the memory for staging."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import torch

from ucm.kernels import host_memory, self_check
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import Kernel, TorchKernel, TritonKernel
from ucm.kernels.layout import Layout, Table
from ucm.kernels.paths.block_dma import BlockDma, smallest_copy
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
# From this size of a copy on, DMA beats a kernel on host memory, as vLLM measured on an H100.
DMA_BYTES = 28 << 10


def slot_sizes(free_bytes: int) -> tuple[int, int]:
    """Bytes in a slot of each of the two background rings, and in one of the model's ring."""
    staging = max(int(free_bytes * FREE_MEMORY_SHARE), LEAST_STAGING_BYTES)
    three_slots = staging // SLOTS // MIB
    background = min(three_slots // 3 * MIB, BACKGROUND_SLOT_BYTES)
    return background, min(three_slots * MIB - 2 * background, MODEL_SLOT_BYTES)


class _Lane:
    """The paths of one direction's background transfers."""

    def __init__(self, kernel: Kernel, streams: Streams, slot_bytes: int, saving: bool) -> None:
        self.saving = saving
        self.lock = threading.Lock()
        self.staged = Staged(kernel, streams, slot_bytes)
        # These two need registered memory, and are set once they have passed their check.
        self.host_kernel: HostKernel | None = None
        self.block_dma: BlockDma | None = None

    def fast_path(self, layout: Layout) -> Path | None:
        if self.block_dma and smallest_copy(layout) >= DMA_BYTES:
            return self.block_dma
        return self.host_kernel


class _Lanes:
    """Saves, loads and the model's loads share no stream and no staging memory."""

    def __init__(self, kernel: Kernel, streams: Streams) -> None:
        background, for_model = slot_sizes(streams.free_bytes())
        self.save = _Lane(kernel, streams, background, saving=True)
        self.load = _Lane(kernel, streams, background, saving=False)
        self.model = Staged(kernel, streams, for_model)
        self.model_lock = threading.Lock()
        self.rings = (self.save.staged, self.load.staged, self.model)


class DeviceTransfers:
    """See `Transfers`.

    A path that needs registered memory gets only chunks in pieces whose registration has ended.
    All others go by plain copies, which the driver takes for registered and pageable memory alike.
    No copy lies in two pieces, so none meets memory that is half registered.
    """

    def __init__(self, kernel: Kernel, streams: Streams) -> None:
        self.kernel = kernel
        self.refused: dict[str, str] = {}  # What failed its check, and why.
        self._streams = streams
        self._registration: Registration | None = None
        self._batches_copies = False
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
        with scratch_pool as scratch, lanes.save.lock, lanes.load.lock, lanes.model_lock:
            for ring in lanes.rings:
                ring.allocate(layout.widest * layout.block_rows)
            check_rings = partial(self._check_rings, layout, scratch.pool)
            if not self._passes(f"the {self.kernel.name} kernel", check_rings):
                self.kernel = TorchKernel()
                lanes.save.host_kernel = lanes.load.host_kernel = None
                check_rings()
            if scratch.registered and self._streams.is_nvidia:
                self._check_fast_paths(layout, scratch.pool)

    def measure_link(self, pool: torch.Tensor) -> float:
        lane = self._lanes().load
        with lane.lock:
            return lane.staged.measure_link(pool)

    def save(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        return self._run(self._lanes().save, Transfer(layout, runs, pool, after, saving=True))

    def load(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        return self._run(self._lanes().load, Transfer(layout, runs, pool, after, saving=False))

    def load_for_model(
        self, layout: Layout, runs: Table, pool: torch.Tensor
    ) -> Callable[[], float]:
        """Always staged, because only a copy into staging can run beside the step before."""
        layout.check(runs, len(pool))
        if not len(runs):
            return lambda: 0.0
        lanes = self._lanes()
        ring, registered = lanes.model, layout.chunk_ends(runs).max() <= self._registered(pool)
        with lanes.model_lock:
            ring.batched = self._batches_copies and bool(registered)
            queued = ring.queue(Transfer(layout, runs, pool, self.mark(), saving=False))
        try:
            self._streams.wait(self._streams.current(), queued.done)
        except BaseException:
            ring.finish(queued)
            raise
        return partial(ring.finish, queued)

    def _run(self, lane: _Lane, transfer: Transfer) -> float:
        layout, runs, pool = transfer.layout, transfer.runs, transfer.pool
        layout.check(runs, len(pool))
        with lane.lock:
            shares: list[tuple[Path, Table]] = [(lane.staged, runs)]
            if fast := lane.fast_path(layout):
                registered = layout.chunk_ends(runs) <= self._registered(pool)
                shares = [(fast, runs[registered]), (lane.staged, runs[~registered])]
            return sum(path.run(transfer._replace(runs=r)) for path, r in shares if len(r))

    def _registered(self, pool: torch.Tensor) -> int:
        """Bytes from the pool's start."""
        registration = self._registration
        if registration is None or registration.pool.data_ptr() != pool.data_ptr():
            return 0
        return registration.registered

    def _lanes(self) -> _Lanes:
        with self._lanes_lock:
            self._made_lanes = self._made_lanes or _Lanes(self.kernel, self._streams)
            return self._made_lanes

    def _check_rings(self, layout: Layout, scratch: torch.Tensor) -> None:
        lanes = self._lanes()
        for ring in lanes.rings:
            ring.kernel, ring.batched = self.kernel, False
            self_check.check(ring, ring is lanes.save.staged, layout, scratch)

    def _check_fast_paths(self, layout: Layout, scratch: torch.Tensor) -> None:
        lanes, streams = self._lanes(), self._streams

        def passes(path: Path, saving: bool) -> bool:
            name = f"{path.name}, {'saving' if saving else 'loading'}"
            return self._passes(name, partial(self_check.check, path, saving, layout, scratch))

        lanes.model.batched = True
        self._batches_copies = passes(lanes.model, saving=False)
        for lane in (lanes.save, lanes.load):
            dma = lane.block_dma or BlockDma(streams)
            lane.block_dma = dma if passes(dma, lane.saving) else None
            kernel = lane.host_kernel or HostKernel(self.kernel, streams)
            usable = isinstance(self.kernel, TritonKernel) and passes(kernel, lane.saving)
            lane.host_kernel = kernel if usable else None

    def _passes(self, name: str, check: Callable[[], None]) -> bool:
        """What has failed for one layout is not used for any."""
        if name not in self.refused:
            try:
                check()
            except Exception as error:  # noqa: BLE001 - Whatever it is, a plainer path takes over.
                self.refused[name] = repr(error)
                log.warning("UCM falls back from a way to move bytes (%s): %r", name, error)
        return name not in self.refused
