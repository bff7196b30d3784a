"""One batch of DMA copies between the registered pool and the blocks themselves. It uses no SM,
but pays for each copy. It is only raced: on an H100 it loses even with pages of 72 KiB."""

from functools import partial

import numpy as np

from ucm.kernels.layout import ROW_STRIDE, WIDTH, Layout
from ucm.kernels.paths.path import Path, Queued, Transfer, cut_at_pieces, drained_on_error
from ucm.kernels.streams import Streams


def has_adjacent_rows(layout: Layout) -> bool:
    """Whether a block's rows lie side by side. This path can move no others."""
    table = layout.table
    return layout.block_rows == 1 or bool((table[:, ROW_STRIDE] == table[:, WIDTH]).all())


class BlockDma(Path):
    name = "DMA into blocks"

    def __init__(self, streams: Streams) -> None:
        super().__init__(streams)
        self._stream = streams.create()

    def queue(self, transfer: Transfer) -> Queued:
        layout, runs, pool, after, saving = transfer
        if not has_adjacent_rows(layout):
            raise ValueError("DMA into blocks needs rows that lie side by side")
        # Planes vary along one axis and runs along the other.
        address, block_stride, row_stride, width, column = layout.table.T[:, :, np.newaxis]
        block, row, count, offset, chunk_rows, position = runs.T
        in_cache, in_pool, sizes = cut_at_pieces(
            (address + block * block_stride + row * row_stride).ravel(),
            (offset + column * chunk_rows + position * width).ravel(),
            (count * width).ravel(),
        )
        in_pool = in_pool + pool.data_ptr()
        targets, sources = (in_pool, in_cache) if saving else (in_cache, in_pool)
        streams, stream = self.streams, self._stream
        with drained_on_error(streams, stream):
            streams.wait(stream, after)
            began = streams.record(stream)
            streams.copy_batch(stream, targets, sources, sizes)
            done = streams.record(stream)
        return Queued(done, partial(streams.seconds, began, done))
