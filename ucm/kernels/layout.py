"""Says where bytes are, on both sides of a copy, as a table of planes and a table of runs.

A *plane* is one head of one layer: `[block, row, byte]`, with any block and row strides. A row is
a token, unless the backend packs its pages. A *chunk* in a buffer holds its planes one after
another, each `chunk_rows` rows long. A plane's `column` is the width of all planes before it, so
the plane starts `column * chunk_rows` bytes into a chunk of any length.

A *run* is `count` neighbouring rows of one block, in every plane. A block table gives runs of
whole blocks and a slot mapping gives runs of one row; one batch may hold both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

Table = NDArray[np.int64]

# These index the fields of the two tables, in the order of the structs in csrc/layout.h.
ADDRESS, BLOCK_STRIDE, ROW_STRIDE, WIDTH, COLUMN = range(5)
RUN_COLUMNS = 6
BLOCK, ROW, COUNT, OFFSET, CHUNK_ROWS, POSITION = range(RUN_COLUMNS)

WIDEST_WORD = 16  # A GPU thread loads at most this many bytes at once.


class Plane(NamedTuple):
    """One head of one layer, and its place in a chunk."""

    view: torch.Tensor  # This is uint8, shaped [block, row, byte].
    column: int


class Place(NamedTuple):
    """A row of a chunk in a buffer."""

    offset: int  # The chunk starts at this byte of the buffer.
    chunk_rows: int  # The number of rows in the whole chunk.
    position: int = 0  # The index of the row within the chunk.


class Layout:
    """The planes that one launch moves."""

    def __init__(self, planes: Sequence[Plane]) -> None:
        self.planes = list(planes)
        first = self.planes[0].view
        self.device = first.device
        self.blocks, self.block_rows = first.shape[:2]
        for view, _ in self.planes:
            if view.dtype != torch.uint8 or view.dim() != 3 or view.stride(2) != 1:
                raise ValueError("a plane must be bytes, shaped [block, row, byte], in dense rows")
            if view.shape[:2] != first.shape[:2] or view.device != self.device:
                raise ValueError("planes must agree in device, block count and rows per block")
        self.table: Table = np.array(
            [(v.data_ptr(), v.stride(0), v.stride(1), v.shape[2], c) for v, c in self.planes],
            dtype=np.int64,
        )
        self.row_bytes = int(self.table[:, WIDTH].sum())
        # A GPU kernel is compiled for `widest`, `word` and `block_rows`. `word` is the largest
        # power of two that divides all addresses, strides and widths.
        self.widest = int(self.table[:, WIDTH].max())
        self.word = _word(int(np.bitwise_or.reduce(self.table, axis=None)))

    @classmethod
    def dense(cls, views: Sequence[torch.Tensor]) -> "Layout":
        """Return a layout whose planes fill a chunk with no gaps, in the order given."""
        columns = np.cumsum([0, *(view.shape[2] for view in views)]).tolist()
        return cls([Plane(view, column) for view, column in zip(views, columns, strict=False)])

    def sibling(self, views: Sequence[torch.Tensor]) -> "Layout":
        """Return a dense layout of `views` that reuses the kernels compiled for this one."""
        layout = Layout.dense(views)
        layout.widest = self.widest
        layout.word = min(self.word, layout.word)
        return layout

    def by_block_table(self, blocks: ArrayLike, place: Place, rows: int | None = None) -> Table:
        """Return runs that put the first `rows` rows of `blocks` (by default all) at `place`."""
        blocks = np.asarray(blocks, dtype=np.int64)
        rows = len(blocks) * self.block_rows if rows is None else rows
        starts = np.arange(0, rows, self.block_rows)
        counts = np.minimum(rows - starts, self.block_rows)
        return _runs(blocks[: len(starts)], 0, counts, place, starts)

    def by_slot_mapping(self, slots: ArrayLike, place: Place) -> Table:
        """Return runs that put one row for each slot at `place`. A slot of -1 skips its row."""
        slots = np.asarray(slots, dtype=np.int64)
        (kept,) = np.nonzero(slots != -1)
        blocks, rows = np.divmod(slots[kept], self.block_rows)
        return _runs(blocks, rows, 1, place, kept)

    def check(self, runs: Table, buffer_size: int) -> None:
        """Raise IndexError if a run leaves the cache or the buffer."""
        block, row, count, offset, chunk_rows, position = runs.T
        row_end = (self.table[:, COLUMN] + self.table[:, WIDTH]).max()
        # The checks subtract and divide, because sums and products of int64 could wrap around.
        if (
            (runs < 0).any()
            or ((block >= self.blocks) | (count < 1) | (count > self.block_rows - row)).any()
            or (count > chunk_rows - position).any()
            or (chunk_rows > (buffer_size - offset) // row_end).any()
        ):
            raise IndexError("a run lies outside the cache or the buffer")

    def word_size(self, runs: Table, buffer: torch.Tensor) -> int:
        """Return the widest word, in bytes, that divides every address and length of a batch."""
        return _word(self.word | int(np.bitwise_or.reduce(runs[:, OFFSET])) | buffer.data_ptr())


class CacheSlice(NamedTuple):
    """What a transfer moves of one layout.

    The runs of one chunk are adjacent in the table, and have the same OFFSET in the pool. In a save
    they cover all rows of the chunk.
    """

    layout: Layout
    runs: Table

    def as_native(self) -> tuple[Table, int, int, Table]:
        """Return the tuple that the native module takes."""
        return self.layout.table, self.layout.blocks, self.layout.block_rows, self.runs


class KernelBatch(NamedTuple):
    """What one launch moves."""

    layout: Layout
    runs: Table
    buffer: torch.Tensor


def _word(bits: int) -> int:
    bits |= WIDEST_WORD
    return bits & -bits


def _runs(block: Table, row: ArrayLike, count: ArrayLike, place: Place, after: ArrayLike) -> Table:
    runs = np.empty((len(block), RUN_COLUMNS), dtype=np.int64)
    runs[:] = (0, 0, 0, *place)
    runs[:, BLOCK] = block
    runs[:, ROW] = row
    runs[:, COUNT] = count
    runs[:, POSITION] += np.asarray(after)
    return runs
