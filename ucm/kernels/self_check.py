"""Checks a method of moving bytes on known data, in a small cache and a small pool of its own."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from ucm.kernels.layout import CacheSlice, Layout, Place
from ucm.kernels.streams import Streams
from ucm.kernels.transfer import TransferFuture, Transfers

POOL_BYTES = 2 << 20
PLANES = 2
BLOCKS = 3
_USED_BLOCKS = [2, 0]


def check(transfers: Transfers, streams: Streams, like: Layout, pool: torch.Tensor) -> None:
    """Raise unless each operation of `transfers` moves the right bytes and no others.

    The trial cache is shaped `like` the real one, so the check also compiles the kernel that the
    real one needs. It overwrites `pool`.
    """
    for move in (transfers.save, transfers.load, transfers.load_for_model):
        _check_move(move, move == transfers.save, streams, like, pool)


def _check_move(
    move: Callable[[Sequence[CacheSlice], torch.Tensor], TransferFuture],
    saving: bool,
    streams: Streams,
    like: Layout,
    pool: torch.Tensor,
) -> None:
    rows = like.block_rows
    most_width = min(like.widest, len(pool) // (PLANES * BLOCKS * rows))
    width = max(most_width // like.word, 1) * like.word
    random = np.random.default_rng()  # With fresh bytes, an earlier check's leftovers cannot pass.
    known_cache = random.integers(256, size=(PLANES, BLOCKS, rows, width), dtype=np.uint8)
    known_pool = random.integers(256, size=known_cache.size, dtype=np.uint8)
    pool = pool[: known_pool.size]
    pool.numpy()[:] = known_pool
    stream = streams.create()  # This stream takes the place of the model's.
    cache = streams.allocate(stream, known_cache.size).view(known_cache.shape)
    streams.copy(stream, cache, torch.from_numpy(known_cache.copy()))
    layout = like.sibling(list(cache))
    runs = layout.by_block_table(_USED_BLOCKS, Place(0, len(_USED_BLOCKS) * rows))

    streams.call(stream, partial(move, [CacheSlice(layout, runs)], pool)).result()

    found = torch.empty(known_cache.shape, dtype=torch.uint8)
    streams.copy(stream, found, cache)
    streams.synchronize(streams.record(stream))
    shape = (PLANES, len(_USED_BLOCKS), rows, width)
    chunk = known_pool[: np.prod(shape)].reshape(shape)
    if saving:
        chunk[:] = known_cache[:, _USED_BLOCKS]
    else:
        known_cache[:, _USED_BLOCKS] = chunk
    if not (np.array_equal(found, known_cache) and np.array_equal(pool, known_pool)):
        raise RuntimeError("it moved the wrong bytes")
