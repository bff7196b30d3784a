"""Tries a path on known bytes, in a small cache and a small pool of its own."""

import numpy as np
import torch

from ucm.kernels.layout import WIDEST_WORD, Layout, Place
from ucm.kernels.paths.path import Path, Transfer

POOL_BYTES = 2 << 20
PLANES, BLOCKS = 2, 3
_USED_BLOCKS = [2, 0]


def check(path: Path, saving: bool, like: Layout, pool: torch.Tensor) -> None:
    """Raises unless `path` moves the right bytes and no others. It runs, and so compiles, the
    kernel that `like` needs. `pool` is overwritten."""
    streams, rows = path.streams, like.block_rows
    most_width = min(like.widest, len(pool) // (PLANES * BLOCKS * rows))
    width = max(most_width // WIDEST_WORD, 1) * WIDEST_WORD
    random = np.random.default_rng()  # No bytes that an earlier check left behind can pass.
    known_cache = random.integers(256, size=(PLANES, BLOCKS, rows, width), dtype=np.uint8)
    known_pool = random.integers(256, size=known_cache.size, dtype=np.uint8)
    pool = pool[: known_pool.size]
    pool.numpy()[:] = known_pool
    stream = streams.create()
    cache = streams.allocate(stream, known_cache.size).view(known_cache.shape)
    streams.copy(stream, cache, torch.from_numpy(known_cache.copy()))
    layout = like.sibling(list(cache))
    runs = layout.by_block_table(_USED_BLOCKS, Place(0, len(_USED_BLOCKS) * rows))

    path.run(Transfer(layout, runs, pool, streams.record(stream), saving))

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
