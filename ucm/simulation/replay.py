"""Replays a trace through memory, and a disk behind it.

As in the store, every save goes to both, and a hit may take each block from either.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ucm.simulation.rankers import RANKERS, Ranker
from ucm.simulation.trace import Request, Trace


class Row(NamedTuple):
    blocks: int  # Of memory.
    policy: str
    hit_rate: float  # Of the tokens that were asked for, as the next but one.
    disk_blocks: int
    memory_hit_rate: float
    disk_writes: float  # Blocks.


class Tier:
    def __init__(self, ranker: Ranker, capacity: int, block_tokens: int) -> None:
        self.kept: dict[int, int] = {}  # The tokens of each key.
        self.written = 0  # Tokens, as the next two.
        self._used, self._room = 0, capacity * block_tokens
        self._ranker, self._block_tokens = ranker, block_tokens

    def save(self, request: Request) -> None:
        kept, size = self.kept, self._block_tokens
        new = {key: size for key in request.blocks if key not in kept}
        new |= {key: stop % size for stop, key in request.tails if key not in kept}
        kept |= new
        self.written += (added := sum(new.values()))
        self._used += added
        self._ranker.use(request, len(kept) * self._room // max(self._used, self._room))
        while self._used > self._room:
            if (key := self._ranker.evict()) is not None:
                self._used -= kept.pop(key, 0)


def replay(trace: Trace, policy: str, blocks: int, disk_blocks: int = 0) -> Row:
    size = trace.block_tokens
    tiers = [Tier(RANKERS[policy](trace, blocks), blocks, size)]
    if disk_blocks:
        tiers.append(_disk(trace, policy, blocks, disk_blocks))
    asked = hit = in_memory = 0
    for request in trace.requests:
        pieces = _hit(request, tiers, size)
        asked += len(request.wanted)
        hit += sum(pieces.values())
        in_memory += sum(tokens for key, tokens in pieces.items() if key in tiers[0].kept)
        for tier in tiers:
            tier.save(request)
    writes = tiers[1].written / size if disk_blocks else 0.0
    return Row(blocks, policy, hit / asked, disk_blocks, in_memory / asked, writes)


def _disk(trace: Trace, policy: str, blocks: int, disk_blocks: int) -> Tier:
    # A bound must allow for tiers that hold nothing twice.
    capacity = disk_blocks + blocks * (policy == "belady")
    ranker = RANKERS["lru" if policy == "ucm" else policy](trace, capacity)
    return Tier(ranker, capacity, trace.block_tokens)


def _hit(request: Request, tiers: Sequence[Tier], size: int) -> dict[int, int]:
    """The tokens that each key gives: a run of whole blocks, and perhaps a tail after them."""
    start, stop = request.wanted.start, request.wanted.stop
    first, last = tiers[0].kept, tiers[-1].kept
    pieces: dict[int, int] = {}
    at = start // size * size
    for key in request.blocks[start // size : request.tokens // size]:
        if key not in first and key not in last:
            break
        pieces[key] = max(min(at + size, stop) - max(at, start), 0)
        at += size
    tails = [t for t in request.passed if at < t.stop < at + size]
    if tail := max((t for t in tails if t.key in first or t.key in last), default=None):
        pieces[tail.key] = max(min(tail.stop, stop) - max(at, start), 0)
    return pieces
