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
    """A request has read KV that is not its own, or has got a wrong token."""


@dataclass
class Sequence:
    """A prompt, and the reply that the stand-in will give."""

    tokens: np.ndarray
    salt: str | None
    computed: int = 0
    prefill: int = 0  # The tokens that were known when it was last admitted.
    # With bounded replay, its latest hit ended here, and the window was rebuilt from there on.
    hit: int = 0
    replay_start: int = 0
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
    """Return the cache of each of the four layers of a model of this kind, by the layer's name."""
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
        "only mamba": lambda: versions.recurrent(block, cache().spec.page_size_bytes),
        "ring": lambda: versions.ring(block, 4),
        "replay": lambda: versions.replayed_window(block, 40),
        "draft window": lambda: versions.draft_window(block, max(kv_heads // tp_size, 1), 64),
    }[kind]()
    first = cache(latent="mla" in kind)
    if kind in ("only window", "only mamba", "wide mla"):
        first = other
    elif kind in ("ring", "replay"):  # Four tokens make a row.
        first = cache(4, latent=True, tokens_per_state=4)
    return {f"model.layers.{n}.attn": other if n % 2 else first for n in range(4)}


class Layer:
    """One tensor of one layer's cache on one rank, such as its K or its V."""

    def __init__(self, name, kind, group, block, tensor, blocks, first_head, is_draft):
        self.kind = kind
        self.group = group
        self.block = block
        self.is_draft = is_draft
        rows = tensor.view(torch.uint8).numpy()
        # The shape is [block, head, row, word].
        self.cache = rows.view(np.int32 if rows.shape[3] % 8 else np.int64)
        self.ratio = max(getattr(kind.spec, "tokens_per_state", 1), 1)  # Tokens in a row.
        self.split = len(self.cache) // blocks
        _, heads, _, words = self.cache.shape
        lanes = (first_head + np.arange(heads))[:, None] * 100 + np.arange(words)
        # This makes the KV differ by layer, head and word.
        self.flavour = zlib.crc32(name.encode()) * 10_000 + lanes
        self.rows = None

    def spread(self, rows):
        """Set each token's row within a block on this rank, with -1 where another rank has it."""
        self.rows = rows
        self.block = len(rows)

    def forward(self, sequence, table, start, accepted, end, weights):
        """Return whether the KV before `start` is right, and write the KV up to `end`.

        The tokens after `accepted` are rejected drafts, whose KV is garbage.
        """
        table = np.asarray(table[self.group])
        kind = self.kind
        values = sequence.prefixes[:accepted] + weights
        if self.is_draft:  # Its KV depends on the token after.
            values = values + sequence.tokens[1 : accepted + 1] * _MIX

        def kv(at):
            return (values[at, None, None] + self.flavour).astype(self.cache.dtype, copy=False)

        if kind.state:
            running = table[(end - 1) // self.block]  # See `copy_state`.
            right = not start or (self.cache[running, :, 0] == kv(start - 1)).all()
            self.cache[running, :, 0] = GARBAGE if sequence.tainted or not right else kv(end - 1)
            return right
        if not (kind.replayed or kind.ring):  # A replay leaves the KV of a hit as it is.
            start = max(start, sequence.hit)
        if start > accepted:
            return True  # A later step reads it.
        # The last token of each row stands for the row.
        at = np.arange(self._first(sequence, start) // self.ratio + 1, end // self.ratio + 1)
        at = at * self.ratio - 1
        if kind.ring:
            page, row = np.full_like(at, table[0]), at % self.cache.shape[2]
        else:
            if self.rows is not None:
                at = at[self.rows[at % self.block] >= 0]
            block, within = np.divmod(at, self.block)
            within = within if self.rows is None else self.rows[within]
            part, row = np.divmod(within // self.ratio, self.cache.shape[2])
            page = table[block] * self.split + part
        if kind.draft:  # It skips null blocks, but needs all of the window before the last token.
            backed = table[block] > 0
            if end >= sequence.prefill and not backed[at > accepted - kind.window].all():
                return False
            at, page, row = at[backed], page[backed], row[backed]
        read, good = np.searchsorted(at, [start, accepted])
        right = (self.cache[page[:read], :, row[:read]] == kv(at[:read])).all()
        self.cache[page[read:], :, row[read:]] = GARBAGE
        if right and not sequence.tainted:
            self.cache[page[read:good], :, row[read:good]] = kv(at[read:good])
        return right

    def _first(self, sequence, start):
        """Return the first token that a step from `start` reads."""
        kind = self.kind
        if kind.window:
            return max(start - kind.window + 1, sequence.replay_start if kind.replayed else 0)
        return start - start % (kind.chunk or kind.ring) if kind.chunk or kind.ring else 0

    def keep_state(self, sequence, block, tokens, weights):
        """Write the state after this many tokens, from within a step."""
        state = (sequence.prefixes[tokens - 1] + weights + self.flavour).astype(self.cache.dtype)
        self.cache[block, :, 0] = GARBAGE if sequence.tainted else state

    def copy_state(self, table, start, end):
        """A model runner moves a state to the block of the step's last token, before it calls the
        connector. The forward pass reads and writes only that block."""
        if self.kind.state and start:
            blocks = table[self.group]
            self.copy_block(blocks[(start - 1) // self.block], blocks[(end - 1) // self.block])

    def copy_block(self, source, target):
        pages = np.arange(self.split)
        self.cache[target * self.split + pages] = self.cache[source * self.split + pages]
