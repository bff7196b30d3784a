"""Loads and saves between a cache and the pool, which is host memory.

`save` and `load` return when the bytes have arrived, so they belong on a thread of their own. One
save and one load may run at a time.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch

from ucm.kernels import host_memory
from ucm.kernels.host_memory import Registration
from ucm.kernels.kernel import Kernel, best_kernel
from ucm.kernels.layout import CHUNK_ROWS, OFFSET, WIDEST_WORD, Layout, Place, Plane, Table
from ucm.kernels.streams import Event, Streams

TRIAL_BYTES = 64 << 20  # Of the CPU's trial copy: more than a core's share of the caches holds.
TRIAL_PAGE_BYTES = 16 << 10
SLOT_BYTES = 16 << 20  # Large enough that a DMA copy runs at the link's speed.
RING_SLOTS = 2  # The kernel works on one while the other crosses the link.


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
    return Direct(kernel) if device.type == "cpu" else Staged(kernel, Streams(device))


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
        seconds = self.load(layout, runs, pool, None)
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


@dataclass
class _Batch:
    """What passes through one slot of a ring."""

    layout: Layout
    runs: Table
    copies: list[tuple[int, int, int]]  # (offset in the slot, offset in the pool, bytes)

    def copy(self, slot: torch.Tensor, pool: torch.Tensor, to_pool: bool) -> None:
        for in_slot, in_pool, size in self.copies:
            for start, stop in host_memory.pieces(in_pool, in_pool + size):
                at = in_slot + start - in_pool
                device, host = slot[at : at + stop - start], pool[start:stop]
                to, source = (host, device) if to_pool else (device, host)
                to.copy_(source, non_blocking=True)


class _Ring:
    """Slots of device memory, which one stream fills and another drains."""

    def __init__(self, streams: Streams, slot_bytes: int) -> None:
        self.filler, self.drainer = streams.create(), streams.create()
        self.slots = [streams.allocate(self.filler, slot_bytes) for _ in range(RING_SLOTS)]


class Staged:
    """For a cache on a device. Many small DMA copies are slow, and a kernel that reaches into host
    memory slows the model, so the kernel works against a ring and large copies move the ring."""

    def __init__(self, kernel: Kernel, streams: Streams, slot_bytes: int = SLOT_BYTES) -> None:
        self.kernel = kernel
        self._streams = streams
        self._slot_bytes = slot_bytes
        self._rings: dict[bool, _Ring] = {}  # By direction: PCIe carries both at once.
        self._parts: dict[tuple[Layout, int], list[_Part]] = {}

    def mark(self) -> Event:
        return self._streams.record(self._streams.current())

    def forget(self) -> None:
        self._parts.clear()

    def use(self, registration: Registration | None) -> None:
        pass

    def warm_up(self, layout: Layout, pool: torch.Tensor) -> None:
        raise NotImplementedError

    def measure_link(self, pool: torch.Tensor) -> float:
        raise NotImplementedError

    def save(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        raise NotImplementedError

    def load(self, layout: Layout, runs: Table, pool: torch.Tensor, after: Event) -> float:
        raise NotImplementedError

    def load_for_model(
        self, layout: Layout, runs: Table, pool: torch.Tensor
    ) -> Callable[[], float]:
        raise NotImplementedError

    def _pump(
        self,
        layout: Layout,
        chunks: Sequence[Table],
        pool: torch.Tensor,
        after: Event,
        saving: bool,
    ) -> None:
        layout.check(np.concatenate(chunks), len(pool))
        streams = self._streams
        if saving not in self._rings:
            self._rings[saving] = _Ring(streams, self._slot_bytes)
        ring = self._rings[saving]
        kernel = self.kernel.gather if saving else self.kernel.scatter
        # A save follows the pass that wrote its blocks, and a load the last that could use them.
        streams.wait(ring.filler if saving else ring.drainer, after)
        drained: list[Event] = []
        try:
            for number, batch in enumerate(self._batches(layout, chunks)):
                slot = ring.slots[number % RING_SLOTS]
                launch = partial(kernel, batch.layout, batch.runs, slot)
                copy = partial(batch.copy, slot, pool, to_pool=saving)
                if number >= RING_SLOTS:
                    streams.wait(ring.filler, drained[number - RING_SLOTS])
                streams.run(ring.filler, launch if saving else copy)
                streams.wait(ring.drainer, streams.record(ring.filler))
                streams.run(ring.drainer, copy if saving else launch)
                drained.append(streams.record(ring.drainer))
        except Exception:
            streams.synchronize(ring.filler)  # The caller is about to give the memory away.
            raise
        finally:
            streams.synchronize(ring.drainer)

    def _batches(self, layout: Layout, chunks: Sequence[Table]) -> Iterator[_Batch]:
        # Rounding up keeps the number of cached splits, and of kernels compiled for them, small.
        most_rows = 1 << (max(int(runs[0, CHUNK_ROWS]) for runs in chunks) - 1).bit_length()
        if (layout, most_rows) not in self._parts:
            self._parts[layout, most_rows] = _split(layout, self._slot_bytes // most_rows)
        for part in self._parts[layout, most_rows]:
            tables: list[Table] = []
            copies: list[tuple[int, int, int]] = []
            used = 0
            for runs in chunks:
                offset, rows = int(runs[0, OFFSET]), int(runs[0, CHUNK_ROWS])
                size = part.layout.row_bytes * rows
                if size > self._slot_bytes:
                    raise ValueError(f"one head of one layer, {size} bytes, exceeds a staging slot")
                if used + size > self._slot_bytes:
                    yield _Batch(part.layout, np.concatenate(tables), copies)
                    tables, copies, used = [], [], 0
                tables.append(runs.copy())
                tables[-1][:, OFFSET] = used
                for column, width in part.ranges:
                    copies.append((used, offset + column * rows, width * rows))
                    used += width * rows
                used += -used % WIDEST_WORD
            yield _Batch(part.layout, np.concatenate(tables), copies)


class _Part:
    """Planes that cross together. They lie densely in a slot, and in `ranges` of a chunk's row."""

    def __init__(self, planes: Sequence[Plane]) -> None:
        self.layout = Layout.dense([plane.view for plane in planes])
        self.ranges: list[tuple[int, int]] = []  # (column, width)
        for view, column in planes:
            width = view.shape[2]
            if self.ranges and sum(self.ranges[-1]) == column:
                column, before = self.ranges.pop()
                width += before
            self.ranges.append((column, width))


def _split(layout: Layout, row_bytes: int) -> list[_Part]:
    """Cut a layout so that a chunk larger than a slot crosses in several parts."""
    parts: list[list[Plane]] = []
    room = 0
    for plane in layout.planes:
        if plane.view.shape[2] > room:
            parts.append([])
            room = row_bytes
        parts[-1].append(plane)
        room -= plane.view.shape[2]
    return [_Part(planes) for planes in parts]
