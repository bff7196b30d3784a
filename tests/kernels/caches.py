"""Random caches, and the plainest possible statement of what a gather or scatter does."""

from dataclasses import dataclass

import torch

from ucm.kernels.layout import Layout, Plane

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
    """Any order of dimensions, with padding, as one rank's share of a larger model."""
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
