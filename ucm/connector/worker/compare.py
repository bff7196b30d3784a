"""Measures, for an audit, how far stored chunks lie from the blocks that this rank has computed."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ucm.connector.layout.groups import Layer
from ucm.connector.metadata import Difference
from ucm.kernels.layout import COUNT, Layout, Table
from ucm.kernels.streams import Streams

# A row that is nearly zero is measured against this fraction of its plane's median squared length.
QUIET_ROW = 0.01


class Field(NamedTuple):
    """A range of bytes in a row that all have one dtype."""

    start: int
    stop: int
    dtype: torch.dtype | None  # This is None if only the backend knows what the bytes mean.


class ChunkSlice(NamedTuple):
    """What this rank holds of one chunk, or of one host's part of that chunk."""

    layout: Layout
    runs: Table
    layers: Mapping[int, Layer]  # This gives the layer of each plane, by the plane's address.


def compare(chunks: Sequence[Sequence[ChunkSlice]], pool: torch.Tensor) -> list[Difference]:
    """Return the difference between each chunk in the pool and its blocks. This call blocks."""
    by_layout: dict[Layout, dict[int, ChunkSlice]] = {}
    for number, slices in enumerate(chunks):
        for chunk_slice in slices:
            by_layout.setdefault(chunk_slice.layout, {})[number] = chunk_slice
    found = [Difference(0.0, 0.0, 0.0)] * len(chunks)
    for layout, own in by_layout.items():
        work = partial(_compare, list(own.values()), pool)
        if layout.device.type == "cpu":
            with torch.inference_mode():
                differences = work()
        else:  # Use a new stream, because on the model's each copy would wait for a step.
            streams = Streams(layout.device)
            differences = streams.call(streams.create(), work)
        for number, difference in zip(own, differences, strict=True):
            found[number] = Difference.worst([found[number], difference])
    return found


def _compare(slices: list[ChunkSlice], pool: torch.Tensor) -> list[Difference]:
    """Compare slices that all have the same layout."""
    layout, _, layers = slices[0]
    tables = [chunk_slice.runs for chunk_slice in slices]
    runs = np.concatenate(tables)
    layout.check(runs, len(pool))
    # Expand the runs, so that each of the following arrays has one entry for each row.
    counts = runs[:, COUNT]
    block, row, _, offset, chunk_rows, position = runs.repeat(counts, axis=0).T
    within = np.arange(len(block)) - (np.cumsum(counts) - counts).repeat(counts)
    owner = np.arange(len(tables)).repeat([table[:, COUNT].sum() for table in tables])
    blocks = torch.tensor(block, device=layout.device)
    rows = torch.tensor(row + within, device=layout.device)
    errors = _ErrorSums(torch.tensor(owner, device=layout.device), len(tables))
    for view, column in layout.planes:
        width = view.shape[2]
        starts = offset + column * chunk_rows + (position + within) * width
        stored = torch.from_numpy(sliding_window_view(pool.numpy(), width)[starts]).to(view.device)
        fresh = view[blocks, rows]
        for start, stop, dtype in fields_of(layers[view.data_ptr()]):
            errors.add(stored[:, start:stop], fresh[:, start:stop], dtype)
    return errors.differences()


class _ErrorSums:
    """Accumulates the errors of several chunks. `owners` gives the chunk of each row."""

    def __init__(self, owners: torch.Tensor, chunks: int) -> None:
        self._owners = owners
        self._zeros = torch.zeros(chunks, device=owners.device)
        self._worst_plane = self._zeros
        self._worst_bytes = self._zeros
        # For each row, this sums the relative squared errors of all fields so far.
        self._rows = torch.zeros(len(owners), device=owners.device)
        self._fields = 0

    def add(self, stored: torch.Tensor, fresh: torch.Tensor, dtype: torch.dtype | None) -> None:
        """Add one field of one plane. Both tensors are bytes, shaped [row, byte]."""
        if dtype is None:
            differing = (stored != fresh).sum(1)
            used = ((stored | fresh) != 0).sum(1)
            fraction = self._by_chunk(differing) / self._by_chunk(used).clamp(min=1)
            self._worst_bytes = torch.maximum(self._worst_bytes, fraction)
            return
        self._fields += 1
        if torch.equal(stored, fresh):
            return
        old = _numbers(stored, dtype)
        new = _numbers(fresh, dtype)
        error = (old - new).square().sum(1).where((stored != fresh).any(1), 0.0)
        error = error.nan_to_num(nan=math.inf, posinf=math.inf)
        size = new.square().sum(1).nan_to_num(nan=0.0, posinf=0.0)
        tiny = torch.finfo(torch.float32).tiny
        plane = self._by_chunk(error) / self._by_chunk(size).clamp(min=tiny)
        self._worst_plane = torch.maximum(self._worst_plane, plane.nan_to_num(nan=math.inf))
        self._rows += error / size.clamp(min=size.median() * QUIET_ROW + tiny)

    def differences(self) -> list[Difference]:
        rows = (self._rows / max(self._fields, 1)).sqrt().cpu()
        owners = self._owners.cpu()
        figures = zip(self._worst_plane.sqrt().tolist(), self._worst_bytes.tolist(), strict=True)
        return [
            Difference(plane, float(rows[owners == chunk].max()), opaque)
            for chunk, (plane, opaque) in enumerate(figures)
        ]

    def _by_chunk(self, by_row: torch.Tensor) -> torch.Tensor:
        return self._zeros.index_add(0, self._owners, by_row.float())


@cache
def fields_of(layer: Layer) -> list[Field]:
    """Split a layer's row into fields, by parsing the text in `layer.dtype`.

    For a recurrent state that text lists shapes and then dtypes. Padding may follow the last field.
    """
    dtypes = [getattr(torch, name) for name in re.findall(r"torch\.(\w+)", layer.dtype)]
    shapes = re.findall(r"[(\[]([\d, ]+)[)\]]", layer.dtype)
    if shapes:
        counts = [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
        sizes = [count * dtype.itemsize for count, dtype in zip(counts, dtypes, strict=False)]
    else:
        sizes = [layer.width]
    stops = np.cumsum(sizes).tolist()
    # In a plain row, uint8 means fp8. In a packed row it may also be scales or four-bit values.
    is_plain = layer.encoding.startswith("plain")
    return [
        Field(stop - size, stop, dtype if dtype.is_floating_point or is_plain else None)
        for size, stop, dtype in zip(sizes, stops, dtypes, strict=False)
    ]


def _numbers(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.itemsize > 1:
        return data.contiguous().view(dtype).float()
    # Read the bytes as e4m3, which keeps the order of the values of any fp8 format.
    code = data.int()
    exponent = (code >> 3) & 15
    fraction = code & 7
    magnitude = (fraction + 8 * (exponent > 0)) * torch.exp2(exponent.clamp(min=1) - 10.0)
    return magnitude.where(code < 128, -magnitude)
