"""Measures how far this rank's share of stored chunks lies from blocks that it has computed."""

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

# A row that is nearly zero is measured against this share of its plane's usual squared length.
QUIET_ROW = 0.01


class Field(NamedTuple):
    """Bytes of a row that are all of one kind."""

    start: int
    stop: int
    dtype: torch.dtype | None  # None if only the backend knows what they mean.


class ChunkShare(NamedTuple):
    """What a rank holds of one chunk, or of one part of it."""

    layout: Layout
    runs: Table
    layers: Mapping[int, Layer]  # Of the layout's planes, by their addresses.


def compare(chunks: Sequence[Sequence[ChunkShare]], pool: torch.Tensor) -> list[Difference]:
    """One for each chunk. Blocks."""
    by_layout: dict[Layout, dict[int, ChunkShare]] = {}
    for number, shares in enumerate(chunks):
        for share in shares:
            by_layout.setdefault(share.layout, {})[number] = share
    found = [Difference(0.0, 0.0, 0.0)] * len(chunks)
    for layout, own in by_layout.items():
        work = partial(_compare, list(own.values()), pool)
        if layout.device.type == "cpu":
            with torch.inference_mode():
                differences = work()
        else:  # On the model's stream, each copy would wait for a step.
            streams = Streams(layout.device)
            differences = streams.call(streams.create(), work)
        for number, difference in zip(own, differences, strict=True):
            found[number] = Difference.worst([found[number], difference])
    return found


def _compare(shares: list[ChunkShare], pool: torch.Tensor) -> list[Difference]:
    """They have one layout."""
    (layout, _, layers), tables = shares[0], [share.runs for share in shares]
    runs = np.concatenate(tables)
    layout.check(runs, len(pool))
    counts = runs[:, COUNT]
    block, row, _, offset, chunk_rows, position = runs.repeat(counts, axis=0).T  # Row by row.
    within = np.arange(len(block)) - (np.cumsum(counts) - counts).repeat(counts)
    owner = np.arange(len(tables)).repeat([table[:, COUNT].sum() for table in tables])
    blocks, rows, owners = (
        torch.tensor(each, device=layout.device) for each in (block, row + within, owner)
    )
    token_stats = _Tally(owners, len(tables))
    for view, column in layout.planes:
        width = view.shape[2]
        starts = offset + column * chunk_rows + (position + within) * width
        stored = torch.from_numpy(sliding_window_view(pool.numpy(), width)[starts]).to(view.device)
        fresh = view[blocks, rows]
        for start, stop, dtype in fields_of(layers[view.data_ptr()]):
            token_stats.add(stored[:, start:stop], fresh[:, start:stop], dtype)
    return token_stats.differences()


class _Tally:
    """Takes one field of one plane at a time, as bytes shaped [row, byte]."""

    def __init__(self, owners: torch.Tensor, chunks: int) -> None:
        self._owners = owners  # The chunk of each row.
        self._zeros = torch.zeros(chunks, device=owners.device)
        self._worst_plane = self._worst_bytes = self._zeros
        self._rows = torch.zeros(len(owners), device=owners.device)  # Sums of squared errors.
        self._fields = 0

    def add(self, stored: torch.Tensor, fresh: torch.Tensor, dtype: torch.dtype | None) -> None:
        if dtype is None:
            differing, used = (stored != fresh).sum(1), ((stored | fresh) != 0).sum(1)
            share = self._by_chunk(differing) / self._by_chunk(used).clamp(min=1)
            self._worst_bytes = torch.maximum(self._worst_bytes, share)
            return
        self._fields += 1
        if torch.equal(stored, fresh):
            return
        old, new = _numbers(stored, dtype), _numbers(fresh, dtype)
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
    """A recurrent state's dtype is a list of shapes and then of dtypes; padding may follow them."""
    dtypes = [getattr(torch, name) for name in re.findall(r"torch\.(\w+)", layer.dtype)]
    if shapes := re.findall(r"[(\[]([\d, ]+)[)\]]", layer.dtype):
        counts = [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
        sizes = [count * dtype.itemsize for count, dtype in zip(counts, dtypes, strict=False)]
    else:
        sizes = [layer.width]
    stops = np.cumsum(sizes).tolist()
    # A plain row of bytes is fp8. A packed one may hold scales, or values of four bits.
    is_plain = layer.encoding.startswith("plain")
    return [
        Field(stop - size, stop, dtype if dtype.is_floating_point or is_plain else None)
        for size, stop, dtype in zip(sizes, stops, dtypes, strict=False)
    ]


def _numbers(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.itemsize > 1:
        return data.contiguous().view(dtype).float()
    # Read as e4m3, which keeps the order of the values of any fp8 format.
    code = data.int()
    exponent, fraction = (code >> 3) & 15, code & 7
    magnitude = (fraction + 8 * (exponent > 0)) * torch.exp2(exponent.clamp(min=1) - 10.0)
    return magnitude.where(code < 128, -magnitude)
