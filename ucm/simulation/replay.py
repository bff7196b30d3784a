"""Replays a trace through memory, and a disk behind it.

As in the store, every save goes to both unless the disk has a budget of writes, and a hit may take
each block from either.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ucm.simulation.rankers import RANKERS, Learned, LearnedDisk, Ranker
from ucm.simulation.trace import Request, Trace
from ucm.store.features.write_budget.budget import DAY, Budget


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
        self.ranker, self._block_tokens = ranker, block_tokens

    def lacks(self, request: Request) -> dict[int, int]:
        kept, size = self.kept, self._block_tokens
        new = {key: size for key in request.blocks if key not in kept}
        return new | {key: stop % size for stop, key in request.tails if key not in kept}

    def save(self, request: Request) -> None:
        kept, new = self.kept, self.lacks(request)
        kept |= new
        self.written += (added := sum(new.values()))
        self._used += added
        self.ranker.use(request, len(kept) * self._room // max(self._used, self._room))
        while self._used > self._room:
            if (key := self.ranker.evict()) is not None:
                self._used -= kept.pop(key, 0)


def replay(
    trace: Trace, policy: str, blocks: int, disk_blocks: int = 0, disk_writes: float | None = None
) -> Row:
    """`disk_writes` is the disk's budget in blocks, as if the trace lasted a day."""
    size = trace.block_tokens
    tiers = [memory := Tier(RANKERS[policy](trace, blocks), blocks, size)]
    if disk_blocks:
        # A bound must allow for tiers that hold nothing twice, and for any choice of writes.
        capacity = disk_blocks + blocks * (policy == "belady")
        own = memory.ranker
        ranker = LearnedDisk(own) if isinstance(own, Learned) else RANKERS[policy](trace, capacity)
        tiers.append(Tier(ranker, capacity, size))
    budget = Budget(disk_writes * size) if disk_writes and policy != "belady" else None
    asked = hit = in_memory = 0
    for request in trace.requests:
        pieces = _hit(request, tiers, size)
        asked += len(request.wanted)
        hit += sum(pieces.values())
        in_memory += sum(tokens for key, tokens in pieces.items() if key in tiers[0].kept)
        memory.save(request)
        for disk in tiers[1:]:
            if budget:
                budget.left = budget.refilled(budget.left, DAY / len(trace.requests))
            disk.save(_admitted(request, memory.ranker, disk, budget) if budget else request)
    writes = tiers[1].written / size if disk_blocks else 0.0
    return Row(blocks, policy, hit / asked, disk_blocks, in_memory / asked, writes)


def _admitted(request: Request, ranker: Ranker, disk: Tier, budget: Budget) -> Request:
    """The part of a request that the disk has or gets. The yardsticks take what comes first."""
    lacking, is_open = disk.lacks(request), True
    graded = [(0, list(lacking))]
    if isinstance(ranker, Learned):
        graded = [(run.grade, [key for key in run.keys if key in lacking]) for run in ranker.runs]
    for grade, keys in graded:
        is_open = is_open and (not keys or budget.wants(grade, sum(lacking[key] for key in keys)))
        for key in keys:
            if is_open := is_open and budget.affords(lacking.get(key, 0)):
                budget.left -= lacking.pop(key, 0)
    tails = [tail for tail in request.tails if tail.key not in lacking]
    return request._replace(
        blocks=[key for key in request.blocks if key not in lacking], tails=tails
    )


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
