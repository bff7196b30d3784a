"""Large copies between the pool and a ring of device memory, and a kernel between the ring and the
cache. Without batched copies it works on every device, and on memory that is not registered."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ucm.kernels import host_memory
from ucm.kernels.kernel import Kernel
from ucm.kernels.layout import CHUNK_ROWS, OFFSET, WIDEST_WORD, Batch, Layout, Plane, Table
from ucm.kernels.paths.path import Path, Queued, Transfer, cut_at_pieces, drained_on_error
from ucm.kernels.streams import Event, Streams

SLOTS = 2  # The kernel works on one while the other crosses the link.
TRIAL_BYTES = 128 << 20  # Under 3 ms on PCIe 5.

_Copy = tuple[int, int, int]  # Offset in the slot, offset in the pool, bytes.


class _Fill(NamedTuple):
    """What passes through a slot at once."""

    layout: Layout
    runs: Table  # With offsets in the slot.
    copies: list[_Copy]


class Staged(Path):
    def __init__(
        self, kernel: Kernel, streams: Streams, slot_bytes: int, batched: bool = False
    ) -> None:
        super().__init__(streams)
        self.name = f"staged, slots of {slot_bytes >> 20} MiB"
        self.kernel = kernel
        self.batched = batched  # One copy call for a slot. The pool must then be registered.
        self._slot_bytes = slot_bytes
        self._filler, self._drainer = streams.create(), streams.create()
        self._slots: list[torch.Tensor] = []
        self._last_done: Event | None = None  # Of the transfer before, which may still run.
        self._parts: dict[tuple[Layout, int], list[_Part]] = {}

    def forget(self) -> None:
        self._parts.clear()

    def allocate(self, least_slot_bytes: int = 0) -> None:
        """Slots grow if one plane of one chunk would not fit."""
        if self._slots and least_slot_bytes <= self._slot_bytes:
            return
        if self._last_done is not None:
            self.streams.synchronize(self._last_done)
        size = max(self._slot_bytes, least_slot_bytes)
        self._slots = [self.streams.allocate(self._filler, size) for _ in range(SLOTS)]
        self._slot_bytes = size

    def measure_link(self, pool: torch.Tensor) -> float:
        """Bytes per second from the pool's first piece into a slot. No transfer may be running."""
        self.allocate()
        streams, stream = self.streams, self._filler
        size = min(self._slot_bytes, len(pool), host_memory.PIECE)
        copy = partial(streams.copy, stream, self._slots[0][:size], pool[:size])
        copies = min(-(-TRIAL_BYTES // size), 16)
        copy()  # It wakes the link, and keeps the device busy while the others are queued.
        began = streams.record(stream)
        for _ in range(copies):
            copy()
        done = streams.record(stream)
        streams.synchronize(done)
        return copies * size / streams.seconds(began, done)

    def queue(self, transfer: Transfer) -> Queued:
        """Queues all fills at once, so the link does not wait for Python between them."""
        self.allocate(transfer.layout.widest * int(transfer.runs[:, CHUNK_ROWS].max()))
        with drained_on_error(self.streams, self._filler, self._drainer):
            return self._queue(transfer, list(self._fills(transfer.layout, transfer.runs)))

    def _queue(self, transfer: Transfer, fills: list[_Fill]) -> Queued:
        streams, filler, drainer = self.streams, self._filler, self._drainer
        saving = transfer.saving
        slots = [self._slots[number % SLOTS] for number in range(len(fills))]
        batches = [Batch(f.layout, f.runs, slot) for f, slot in zip(fills, slots, strict=True)]
        cache_stream = filler if saving else drainer
        launches = streams.call(cache_stream, partial(self.kernel.prepare, batches, not saving))
        # A save follows the pass that wrote its blocks, and a load the last that could use them.
        streams.wait(cache_stream, transfer.after)
        if self._last_done is not None:
            streams.wait(filler, self._last_done)
        began = streams.record(filler)
        filled: list[Event] = []
        drained: list[Event] = []
        for fill, slot, kernel in zip(fills, slots, launches, strict=True):
            launch = partial(streams.launch, cache_stream, kernel)
            copy = partial(self._copy, fill.copies, slot, transfer)
            fill_slot, drain_slot = (launch, copy) if saving else (copy, launch)
            if len(drained) >= SLOTS:
                streams.wait(filler, drained[-SLOTS])
            fill_slot()
            filled.append(streams.record(filler))
            streams.wait(drainer, filled[-1])
            if not drained:
                draining = streams.record(drainer)
            drain_slot()
            drained.append(streams.record(drainer))
        done = self._last_done = drained[-1]

        def seconds() -> float:
            # A load fills the ring at once, and may then stand still until `after`.
            since_began = partial(streams.seconds, began)
            idle = since_began(draining) - since_began(filled[:SLOTS][-1])
            return since_began(done) - max(idle, 0.0)

        return Queued(done, seconds)

    def _copy(self, copies: list[_Copy], slot: torch.Tensor, transfer: Transfer) -> None:
        pool, saving = transfer.pool, transfer.saving
        stream = self._drainer if saving else self._filler
        in_slot, in_pool, sizes = cut_at_pieces(*np.array(copies, dtype=np.int64).T)
        if self.batched:
            in_slot, in_pool = in_slot + slot.data_ptr(), in_pool + pool.data_ptr()
            targets, sources = (in_pool, in_slot) if saving else (in_slot, in_pool)
            self.streams.copy_batch(stream, targets, sources, sizes)
            return
        for at, offset, size in np.stack([in_slot, in_pool, sizes], axis=1).tolist():
            device, host = slot[at : at + size], pool[offset : offset + size]
            target, source = (host, device) if saving else (device, host)
            self.streams.copy(stream, target, source)

    def _fills(self, layout: Layout, runs: Table) -> Iterator[_Fill]:
        chunks = np.split(runs, np.flatnonzero(np.diff(runs[:, OFFSET])) + 1)
        # Rounding up keeps the number of cached splits small.
        most_rows = 1 << (int(runs[:, CHUNK_ROWS].max()) - 1).bit_length()
        key = (layout, self._slot_bytes // most_rows)
        if key not in self._parts:
            self._parts[key] = _split(*key)
        for part in self._parts[key]:
            tables: list[Table] = []
            copies: list[_Copy] = []
            used = 0
            for chunk in chunks:
                offset, rows = int(chunk[0, OFFSET]), int(chunk[0, CHUNK_ROWS])
                if used + part.layout.row_bytes * rows > self._slot_bytes:
                    yield _Fill(part.layout, np.concatenate(tables), copies)
                    tables, copies, used = [], [], 0
                tables.append(chunk.copy())
                tables[-1][:, OFFSET] = used
                for column, width in part.ranges:
                    copies.append((used, offset + column * rows, width * rows))
                    used += width * rows
                used += -used % WIDEST_WORD
            yield _Fill(part.layout, np.concatenate(tables), copies)


class _Part:
    """Planes that cross together. They lie densely in a slot, and in `ranges` of a chunk's row."""

    def __init__(self, whole: Layout, planes: Sequence[Plane]) -> None:
        self.layout = whole.sibling([plane.view for plane in planes])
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
    return [_Part(layout, planes) for planes in parts]
