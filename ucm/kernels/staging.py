"""The torch path: copies between the pool and a ring of device memory, and a kernel between that
ring and the cache. It works on every device, and on memory that is not registered."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ucm import runtime
from ucm.kernels import host_memory
from ucm.kernels.kernel import Kernel
from ucm.kernels.layout import CHUNK_ROWS, OFFSET, WIDEST_WORD, Batch, Layout, Plane, Share, Table
from ucm.kernels.streams import Event, Stream, Streams
from ucm.kernels.transfer import Job, Transfers

SLOTS = 2  # The kernel works on one while the other crosses the link.
TRIAL_COPIES = 8


class StagedTransfers(Transfers):
    """It takes no device memory until it is used."""

    def __init__(self, kernel: Kernel, streams: Streams, slot_bytes: int) -> None:
        self.name = kernel.name
        self._streams = streams
        self._saves = _Ring(kernel, streams, slot_bytes, saving=True)
        self._loads = _Ring(kernel, streams, slot_bytes, saving=False)
        self._model_loads = _Ring(kernel, streams, slot_bytes, saving=False)

    def save(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._saves.lane.submit(self._move, self._saves, shares, pool, self._mark())

    def load(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        return self._loads.lane.submit(self._move, self._loads, shares, pool, self._mark())

    def load_for_model(self, shares: Sequence[Share], pool: torch.Tensor) -> Job:
        ring = self._model_loads
        done = ring.queue(shares, pool, self._mark())
        try:
            self._streams.wait(self._streams.current(), done)
        except BaseException:
            ring.drain()
            raise
        return ring.lane.submit(self._await_untimed, done)

    def measure_link(self, pool: torch.Tensor) -> float:
        return self._loads.lane.submit(self._loads.measure_link, pool).result()

    def forget_caches(self) -> None:
        for ring in (self._saves, self._loads, self._model_loads):
            ring.forget_caches()

    def _mark(self) -> Event:
        return self._streams.record(self._streams.current())

    def _move(
        self, ring: "_Ring", shares: Sequence[Share], pool: torch.Tensor, after: Event
    ) -> float:
        self._streams.synchronize(after)
        began = time.perf_counter()
        self._streams.synchronize(ring.queue(shares, pool, None))
        return time.perf_counter() - began

    def _await_untimed(self, done: Event) -> float:
        self._streams.synchronize(done)
        return 0.0


class _Copy(NamedTuple):
    in_slot: int
    in_pool: int
    size: int


class _Fill(NamedTuple):
    """What passes through a slot at once."""

    layout: Layout
    runs: Table  # With offsets in the slot.
    copies: list[_Copy]


class _Ring:
    """Two slots and two streams, for one direction. One thread at a time may queue on it."""

    def __init__(self, kernel: Kernel, streams: Streams, slot_bytes: int, saving: bool) -> None:
        self.lane = runtime.lane("save" if saving else "load")
        self.lane.submit(host_memory.allow_calls_during_captures, streams.device)
        self._kernel = kernel
        self._streams = streams
        self._slot_bytes = slot_bytes
        self._saving = saving
        self._filler = streams.create()
        self._drainer = streams.create()
        self._slots: list[torch.Tensor] = []
        self._last_done: Event | None = None  # The transfer before may still run.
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

    def queue(self, shares: Sequence[Share], pool: torch.Tensor, after: Event | None) -> Event:
        """Queues all of a transfer, which touches the cache only `after` that event. Returns the
        event of its end."""
        fills: list[_Fill] = []
        for layout, runs in shares:
            layout.check(runs, len(pool))
            if len(runs):
                self._allocate(layout.widest * int(runs[:, CHUNK_ROWS].max()))
                fills += self._fills(layout, runs)
        if not fills:
            return self._streams.record(self._drainer)
        try:
            self._last_done = self._queue(fills, pool, after)
        except BaseException:
            self.drain()  # The caller now gives blocks and chunks away.
            raise
        return self._last_done

    def drain(self) -> None:
        for stream in (self._filler, self._drainer):
            self._streams.synchronize(self._streams.record(stream))

    def _allocate(self, least_slot_bytes: int) -> None:
        """Slots grow if one plane of one chunk would not fit."""
        if self._slots and least_slot_bytes <= self._slot_bytes:
            return
        if self._slots:
            self.drain()
        size = max(self._slot_bytes, least_slot_bytes)
        self._slots = [self._streams.allocate(self._filler, size) for _ in range(SLOTS)]
        self._slot_bytes = size

    def _queue(self, fills: list[_Fill], pool: torch.Tensor, after: Event | None) -> Event:
        streams, filler, drainer = self._streams, self._filler, self._drainer
        kernel_stream, copy_stream = (filler, drainer) if self._saving else (drainer, filler)
        slots = [self._slots[number % SLOTS] for number in range(len(fills))]
        batches = [Batch(f.layout, f.runs, slot) for f, slot in zip(fills, slots, strict=True)]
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
                offset, rows = int(chunk[0, OFFSET]), int(chunk[0, CHUNK_ROWS])
                if used + group.layout.row_bytes * rows > self._slot_bytes:
                    yield _Fill(group.layout, np.concatenate(tables), copies)
                    tables, copies, used = [], [], 0
                tables.append(chunk.copy())
                tables[-1][:, OFFSET] = used
                for column, width in group.ranges:
                    copies.append(_Copy(used, offset + column * rows, width * rows))
                    used += width * rows
                used += -used % WIDEST_WORD
            yield _Fill(group.layout, np.concatenate(tables), copies)


class _PlaneGroup:
    """Planes that cross together. They lie densely in a slot, and in `ranges` of a chunk's row."""

    def __init__(self, whole: Layout, planes: Sequence[Plane]) -> None:
        self.layout = whole.sibling([plane.view for plane in planes])
        self.ranges: list[tuple[int, int]] = []  # Each has a column and a width.
        for view, column in planes:
            width = view.shape[2]
            if self.ranges and sum(self.ranges[-1]) == column:
                column, before = self.ranges.pop()
                width += before
            self.ranges.append((column, width))


def _group_planes(layout: Layout, row_bytes: int) -> list[_PlaneGroup]:
    """A chunk that is larger than a slot crosses in several groups of planes."""
    groups: list[list[Plane]] = []
    room = 0
    for plane in layout.planes:
        if plane.view.shape[2] > room:
            groups.append([])
            room = row_bytes
        groups[-1].append(plane)
        room -= plane.view.shape[2]
    return [_PlaneGroup(layout, planes) for planes in groups]
