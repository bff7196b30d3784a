"""A stand-in for the model: its KV is a function of the prefix, and it checks all that it reads."""

import zlib
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from tests.sim import versions

VOCABULARY = 500
GARBAGE = -7
_MIX = 0x1E3779B97F4A7C15


class WrongBytes(AssertionError):
    pass


@dataclass
class Sequence:
    """A prompt, and the reply that the stand-in will give."""

    tokens: np.ndarray
    salt: str | None
    computed: int = 0
    prefill: int = 0  # The tokens that were known when it was last admitted.
    first_step: int = 0  # The device's number for the first step that computed any of it.
    tainted: bool = False  # It has read wrong bytes, so it writes garbage.
    misled: bool = False  # That was no mere mix of old and new weights, so its tokens are wrong.
    prefixes: np.ndarray = field(init=False)

    def __post_init__(self):
        positions = np.arange(1, len(self.tokens) + 1)
        mixed = (self.tokens + 1) * _MIX ^ positions * 0x5851F42D4C957F2D
        mixed = (mixed ^ mixed >> 29) * _MIX
        self.prefixes = np.cumsum(mixed) + zlib.crc32((self.salt or "").encode())


def layer_caches(kind, block, tp_size, kv_heads):
    """By layer."""
    cache = partial(versions.attention, block, max(kv_heads // tp_size, 1))
    other = {
        "full": cache,
        "mla": lambda: cache(latent=True),
        # The indexer's rows are of another width, in a format of its own.
        "sparse mla": lambda: cache(2, latent=True, state_content_bytes=16),
        "wide mla": lambda: cache(144, latent=True),  # DeepSeek's 512 + 64 values.
        "window": lambda: cache(window=40),
        "only window": lambda: cache(window=70),
        "two block sizes": lambda: cache(2, window=50),
        "chunked": lambda: cache(chunk=96),
        "mamba": lambda: versions.recurrent(block, cache().spec.page_size_bytes),
    }[kind]()
    first = other if kind in ("only window", "wide mla") else cache(latent="mla" in kind)
    return {f"model.layers.{n}.attn": other if n % 2 else first for n in range(4)}


class Layer:
    """One part of one layer's cache on one rank."""

    def __init__(self, name, kind, group, block, tensor, blocks, first_head, is_draft):
        self.kind, self.group, self.block, self.is_draft = kind, group, block, is_draft
        self.cache = tensor.view(torch.uint8).numpy().view(np.int64)  # [block, head, row, word]
        self.split = len(self.cache) // blocks
        _, heads, _, words = self.cache.shape
        lanes = (first_head + np.arange(heads))[:, None] * 100 + np.arange(words)
        self.flavour = zlib.crc32(name.encode()) * 10_000 + lanes

    def forward(self, sequence, table, start, accepted, end, weights):
        """Check the KV before `start`, then write up to `end`: garbage after `accepted`."""
        table, kind = np.asarray(table[self.group]), self.kind
        values = sequence.prefixes[:accepted] + weights
        if self.is_draft:  # Its KV depends on the token after.
            values = values + sequence.tokens[1 : accepted + 1] * _MIX
        values = values[:, None, None] + self.flavour
        if kind.state:
            before, after = (table[(at - 1) // self.block] for at in (start, end))
            right = not start or (self.cache[before, :, 0] == values[start - 1]).all()
            self.cache[after, :, 0] = GARBAGE if sequence.tainted or not right else values[end - 1]
            return right
        first = 0
        if kind.window:
            first = max(start - kind.window + 1, 0)
        elif kind.chunk:
            first = start - start % kind.chunk
        block, within = np.divmod(np.arange(first, end), self.block)
        part, row = np.divmod(within, self.cache.shape[2])
        page = table[block] * self.split + part
        read, good = start - first, accepted - first
        right = (self.cache[page[:read], :, row[:read]] == values[first:start]).all()
        self.cache[page[read:], :, row[read:]] = GARBAGE
        if right and not sequence.tainted:
            self.cache[page[read:good], :, row[read:good]] = values[start:]
        return right

    def copy_block(self, source, target):
        pages = np.arange(self.split)
        self.cache[target * self.split + pages] = self.cache[source * self.split + pages]
