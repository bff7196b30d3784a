"""Random caches, and the plainest possible statement of what a gather or scatter does."""

from dataclasses import dataclass
from random import Random

import numpy as np
import torch

from ucm.kernels.layout import CacheSlice, Layout, Place, Plane

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")


@dataclass
class Cache:
    """Layers shaped [block, head, row, byte], as views into `memory`."""

    memory: torch.Tensor
    shape: tuple  # Layers, blocks, heads, rows, bytes.
    strides: tuple
    start: int
    columns: list  # By head, then layer.
    row_bytes: int

    def layers(self, memory):
        return memory.as_strided(self.shape, self.strides, self.start)

    def layout(self, memory):
        layers, heads = self.layers(memory), range(self.shape[2])
        views = [layer[:, head] for head in heads for layer in layers]
        return Layout([Plane(*pair) for pair in zip(views, self.columns, strict=True)])

    def pairs(self, memory, buffer, slots, place):
        """Each row of the cache, with its row of the buffer."""
        layers, (count, _, heads, block_rows, width) = self.layers(memory), self.shape
        for position, slot in enumerate(slots, place.position):
            for plane in range(heads * count if slot >= 0 else 0):
                at = place.offset + self.columns[plane] * place.chunk_rows + position * width
                row = layers[plane % count, slot // block_rows, plane // count, slot % block_rows]
                yield row, buffer[at : at + width]


def noise(size, random):
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    return torch.randint(256, (size,), dtype=torch.uint8, generator=generator)


def random_cache(random):
    """Any order of dimensions, with padding, as one rank's slice of a larger model."""
    dtype = random.choice([torch.bfloat16, torch.float16, torch.float8_e4m3fn])
    unit = dtype.itemsize * random.choice([1, 16])
    width = unit * random.choice([1, 3, 4, 9, 40])
    heads = random.randint(1, 3)
    blocks = random.choice([2, heads, 5, 9])  # Counts that a guess by shape would confuse.
    shape = (random.randint(1, 3), blocks, heads, random.choice([1, 3, 16, 20]), width)
    strides, size = [0, 0, 0, 0, 1], width
    for dimension in random.sample(range(4), 4):
        strides[dimension] = size + unit * random.choice([0, 0, 1, 5])
        size = strides[dimension] * shape[dimension]
    start = unit * random.randint(0, 4)
    columns, column = [], 0
    for _ in range(shape[0] * heads):
        column += width * random.choice([0, 0, 0, 2])  # Other ranks' planes.
        columns.append(column)
        column += width
    return Cache(noise(start + size + 64, random), shape, tuple(strides), start, columns, column)


def slots_of(blocks, block_rows, rows):
    return [block * block_rows + row for block in blocks for row in range(block_rows)][:rows]


def small_cache(width=16):
    """Six blocks of zeros, their layout, and a pool of noise that holds them all."""
    cache = torch.zeros(6, 4, width, dtype=torch.uint8)
    return cache, Layout.dense([cache]), noise(cache.numel(), Random(0))


def chunks(layout, blocks):
    """One block in each chunk, and the chunks in the order of the blocks' numbers."""
    rows = layout.block_rows
    places = [Place(block * rows * layout.row_bytes, rows) for block in blocks]
    tables = map(layout.by_block_table, [[block] for block in blocks], places)
    return [CacheSlice(layout, np.concatenate(list(tables)))]


def round_trips(transfers, cache, layout, pool):
    data, slices = noise(len(pool), Random(1)), chunks(layout, range(len(cache)))
    pool.zero_()
    cache.view(-1).copy_(data)
    assert transfers.save(slices, pool).result() > 0
    assert torch.equal(pool, data)
    for load in (transfers.load, transfers.load_for_model, transfers.load_plainly):
        cache.zero_()
        load(slices, pool).result()
        assert torch.equal(cache.flatten(), data)


class RandomTransfer:
    """All blocks of a random cache, each in a chunk of its own, and what a transfer must leave."""

    def __init__(self, random, saving):
        cache = self._cache = random_cache(random)
        self._memory = cache.memory.clone()
        layout, width = cache.layout(self._memory), cache.shape[-1]
        rows = layout.block_rows
        chunk_bytes = rows * cache.row_bytes + 16
        self._expected = noise(layout.blocks * chunk_bytes, random)
        self.pool, tables = self._expected.clone(), []
        for number, block in enumerate(random.sample(range(layout.blocks), layout.blocks)):
            chunk_rows = random.randint(1, rows)
            skipped = 0 if saving else random.randrange(chunk_rows)
            place = Place(number * chunk_bytes, chunk_rows, skipped)
            tables.append(layout.by_block_table([block], place, chunk_rows - skipped))
            slots = slots_of([block], rows, chunk_rows - skipped)
            for in_cache, in_pool in cache.pairs(cache.memory, self._expected, slots, place):
                in_pool.copy_(in_cache) if saving else in_cache.copy_(in_pool)
        border = random.randint(1, len(tables))
        halves = tables[:border], tables[border:]
        self.slices = [CacheSlice(layout, np.concatenate(half)) for half in halves if half]
        self.slot_bytes = -(-random.choice([1, 2, 100]) * rows * width // 16) * 16

    def is_right(self):
        return torch.equal(self.pool, self._expected) and torch.equal(
            self._memory, self._cache.memory
        )
