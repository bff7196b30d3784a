"""Transfers through torch, staged in a ring of device memory.

Copies run between the pool and the ring, and a kernel between the ring and the cache. This works on
every device, and on host memory that is not registered.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ucm import runtime
from ucm.kernels import host_memory
from ucm.kernels.kernel import Kernel
from ucm.kernels.layout import (
    CHUNK_ROWS,
    OFFSET,
    WIDEST_WORD,
    CacheSlice,
    KernelBatch,
    Layout,
    Plane,
    Table,
)
from ucm.kernels.streams import Event, Stream, Streams
from ucm.kernels.transfer import TransferFuture, Transfers

SLOTS = 2  # The kernel works on one slot while the other crosses the link.
TRIAL_COPIES = 8


class StagedTransfers(Transfers):
    """Has one ring for each kind of transfer, with slots of `slot_bytes` allocated at first use."""

    def __init__(self, kernel: Kernel, streams: Streams, slot_bytes: int) -> None:
        self.name = kernel.name
        self._streams = streams
        self._saves = _Ring(kernel, streams, slot_bytes, saving=True)
        self._loads = _Ring(kernel, streams, slot_bytes, saving=False)
        self._model_loads = _Ring(kernel, streams, slot_bytes, saving=False)

    def save(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._saves.executor.submit(self._move, self._saves, slices, pool, self._mark())

    def load(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        return self._loads.executor.submit(self._move, self._loads, slices, pool, self._mark())

    def load_for_model(self, slices: Sequence[CacheSlice], pool: torch.Tensor) -> TransferFuture:
        ring = self._model_loads
        done = ring.queue(slices, pool, self._mark())
        try:
            self._streams.wait(self._streams.current(), done)
        except BaseException:
            ring.drain()
            raise
        return ring.executor.submit(self._await_untimed, done)

    def measure_link(self, pool: torch.Tensor) -> float:
        return self._loads.executor.submit(self._loads.measure_link, pool).result()

    def forget_caches(self) -> None:
        for ring in (self._saves, self._loads, self._model_loads):
            ring.forget_caches()

    def _mark(self) -> Event:
        """Return an event that follows all that has been queued for the model so far."""
        return self._streams.record(self._streams.current())

    def _move(
        self, ring: "_Ring", slices: Sequence[CacheSlice], pool: torch.Tensor, after: Event
    ) -> float:
        self._streams.synchronize(after)
        began = time.perf_counter()
        self._streams.synchronize(ring.queue(slices, pool, None))
        return time.perf_counter() - began

    def _await_untimed(self, done: Event) -> float:
        self._streams.synchronize(done)
        return 0.0


class _Copy(NamedTuple):
    """One copy between a slot and the pool, with its offset in each, in bytes."""

    in_slot: int
    in_pool: int
    size: int


class _Fill(NamedTuple):
    """What passes through a slot at once."""

    layout: Layout
    runs: Table  # Their offsets refer to the slot, and not to the pool.
    copies: list[_Copy]


class _Ring:
    """Two slots and two streams, for one direction. One thread at a time may queue work on it.

    One stream fills a slot while the other drains the slot before. In a save the kernel fills and
    the copies drain, and in a load it is the other way round.
    """

    def __init__(self, kernel: Kernel, streams: Streams, slot_bytes: int, saving: bool) -> None:
        self.executor = runtime.executor("save" if saving else "load")
        self.executor.submit(host_memory.allow_calls_during_captures, streams.device)
        self._kernel = kernel
        self._streams = streams
        self._slot_bytes = slot_bytes
        self._saving = saving
        self._filler = streams.create()
        self._drainer = streams.create()
        self._slots: list[torch.Tensor] = []
        self._last_done: Event | None = None  # The previous transfer may run until this event.
        self._groups: dict[tuple[Layout, int], list[_PlaneGroup]] = {}

    def forget_caches(self) -> None:
        self._groups.clear()

    def measure_link(self, pool: torch.Tensor) -> float:
        self._allocate(0)
        size = min(self._slot_bytes, len(pool), host_memory.PIECE)
        for _ in range(2):  # The first trial wakes the link.
            began = time.perf_counter()
            for _ in range(TRIAL_COPIES):
                self._streams.copy(self._filler, self._slots[0][:size], pool[:size])
            self.drain()
        return TRIAL_COPIES * size / (time.perf_counter() - began)

    def queue(self, slices: Sequence[CacheSlice], pool: torch.Tensor, after: Event | None) -> Event:
        """Queue a whole transfer, and return the event of its end.

        The transfer does not touch the cache before the event `after`.
        """
        fills: list[_Fill] = []
        for layout, runs in slices:
            layout.check(runs, len(pool))
            if len(runs):
                self._allocate(layout.widest * int(runs[:, CHUNK_ROWS].max()))
                fills += self._fills(layout, runs)
        if not fills:
            return self._streams.record(self._drainer)
        try:
            self._last_done = self._queue(fills, pool, after)
        except BaseException:
            self.drain()  # After an error the caller gives the blocks and chunks away.
            raise
        return self._last_done

    def drain(self) -> None:
        """Wait until both streams are idle."""
        for stream in (self._filler, self._drainer):
            self._streams.synchronize(self._streams.record(stream))

    def _allocate(self, least_slot_bytes: int) -> None:
        """Allocate the slots, or replace them with larger ones if they are below this size."""
        if self._slots and least_slot_bytes <= self._slot_bytes:
            return
        if self._slots:
            self.drain()
        size = max(self._slot_bytes, least_slot_bytes)
        self._slots = [self._streams.allocate(self._filler, size) for _ in range(SLOTS)]
        self._slot_bytes = size

    def _queue(self, fills: list[_Fill], pool: torch.Tensor, after: Event | None) -> Event:
        streams = self._streams
        filler = self._filler
        drainer = self._drainer
        kernel_stream = filler if self._saving else drainer
        copy_stream = drainer if self._saving else filler
        slots = [self._slots[number % SLOTS] for number in range(len(fills))]
        batches = [
            KernelBatch(f.layout, f.runs, slot) for f, slot in zip(fills, slots, strict=True)
        ]
        prepare = partial(self._kernel.prepare, batches, not self._saving)
        launches = streams.call(kernel_stream, prepare)
        if after is not None:
            streams.wait(kernel_stream, after)
        if self._last_done is not None:
            streams.wait(filler, self._last_done)
        drained: list[Event] = []
        for fill, slot, kernel in zip(fills, slots, launches, strict=True):
            launch = partial(streams.launch, kernel_stream, kernel)
            copy = partial(self._copy, copy_stream, fill.copies, slot, pool)
            fill_slot, drain_slot = (launch, copy) if self._saving else (copy, launch)
            if len(drained) >= SLOTS:
                streams.wait(filler, drained[-SLOTS])
            fill_slot()
            streams.wait(drainer, streams.record(filler))
            drain_slot()
            drained.append(streams.record(drainer))
        return drained[-1]

    def _copy(
        self, stream: Stream, copies: list[_Copy], slot: torch.Tensor, pool: torch.Tensor
    ) -> None:
        for in_slot, in_pool, size in copies:
            for start, stop in host_memory.pieces(in_pool, in_pool + size):
                host = pool[start:stop]
                device = slot[in_slot + start - in_pool :][: len(host)]
                target, source = (host, device) if self._saving else (device, host)
                self._streams.copy(stream, target, source)

    def _fills(self, layout: Layout, runs: Table) -> Iterator[_Fill]:
        """Divide the runs into portions that each fit into a slot."""
        chunks = np.split(runs, np.flatnonzero(np.diff(runs[:, OFFSET])) + 1)
        # Rounding up keeps the number of cached groupings small.
        most_rows = 1 << (int(runs[:, CHUNK_ROWS].max()) - 1).bit_length()
        key = (layout, self._slot_bytes // most_rows)
        if key not in self._groups:
            self._groups[key] = _group_planes(*key)
        for group in self._groups[key]:
            tables: list[Table] = []
            copies: list[_Copy] = []
            used = 0
            for chunk in chunks:
                offset = int(chunk[0, OFFSET])
                rows = int(chunk[0, CHUNK_ROWS])
                if used + group.layout.row_bytes * rows > self._slot_bytes:
                    yield _Fill(group.layout, np.concatenate(tables), copies)
                    tables = []
                    copies = []
                    used = 0
                tables.append(chunk.copy())
                tables[-1][:, OFFSET] = used
                for column, width in group.ranges:
                    copies.append(_Copy(used, offset + column * rows, width * rows))
                    used += width * rows
                used += -used % WIDEST_WORD
            yield _Fill(group.layout, np.concatenate(tables), copies)


class _PlaneGroup:
    """Planes that cross the link together. They lie densely in a slot, but may not in a chunk."""

    def __init__(self, whole: Layout, planes: Sequence[Plane]) -> None:
        self.layout = whole.sibling([plane.view for plane in planes])
        # Each range is the column and the width of some planes that are adjacent in a chunk.
        self.ranges: list[tuple[int, int]] = []
        for view, column in planes:
            width = view.shape[2]
            if self.ranges and sum(self.ranges[-1]) == column:
                column, before = self.ranges.pop()
                width += before
            self.ranges.append((column, width))


def _group_planes(layout: Layout, row_bytes: int) -> list[_PlaneGroup]:
    """Group the planes to at most `row_bytes` each, for a chunk that is larger than a slot."""
    groups: list[list[Plane]] = []
    room = 0
    for plane in layout.planes:
        if plane.view.shape[2] > room:
            groups.append([])
            room = row_bytes
        groups[-1].append(plane)
        room -= plane.view.shape[2]
    return [_PlaneGroup(layout, planes) for planes in groups]
