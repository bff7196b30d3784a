"""The store's tiers taken together. `finder.py`, `leaser.py` and `saver.py` work on top of this.

Nothing here blocks or touches a socket. A *chain* is a list of keys in which each chunk is useless
without those before it.
"""

import time
from collections.abc import Iterable, Sequence

from ucm import runtime
from ucm.store.chunk import HEADER_BYTES, slot_size
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.tier import Memory
from ucm.store.messages import Finish
from ucm.store.protocol import Tier


class Cache:
    """Memory and the tiers below it. `lower` lists those from the fastest to the slowest."""

    def __init__(self, memory: Memory, lower: Sequence[LowerTier]) -> None:
        self.memory = memory
        self.lower = {each.tier: each for each in lower}
        self.checks: list[ChunkCheck] = []
        self.paused: set[str] = set()  # An operator may pause "loads", "saves" or both.

    def tier_of(self, key: bytes) -> Tier:
        """Return the fastest tier that is known to have the chunk."""
        if key in self.memory.chunks:
            return Tier.MEMORY
        for tier, lower in self.lower.items():
            if lower.size_of(key) is not None:
                return tier
        return Tier.ABSENT

    def size_of(self, key: bytes) -> int:
        """Return the bytes of the slot that a chunk has or needs, or 0 if no tier has it."""
        chunk = self.memory.chunks.get(key)
        if chunk:
            return chunk.size
        for lower in self.lower.values():
            size = lower.size_of(key)
            if size is not None:
                # A truncated file is still read, so that the damage is counted and mended.
                return slot_size(max(size - HEADER_BYTES, 0))
        return 0

    def suspects(self, keys: Iterable[bytes]) -> set[bytes]:
        """Return the keys for which some check does not trust the lower tiers' copies."""
        keys = list(keys)
        return {key for check in self.checks for key in check.suspects(keys)}

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used, in every tier."""
        self.memory.touch(chain)
        for lower in self.lower.values():
            lower.touch(chain)

    def finish(self, request: Finish) -> None:
        """Tell each tier's evictor of a request that has ended."""
        lower = self.lower.values()
        kept = max([len(self.memory.chunks), *(tier.count_chunks() for tier in lower)])
        runs = self.memory.history.use(
            request.chain, request.ends, request.reply, runtime.now(), kept, request.session
        )
        self.memory.evictor.finish(runs)
        for tier in lower:
            tier.finish(runs)
        # A dirty chunk is not retired, which gives it time to be written.
        keys = (*request.chain, *request.ends)
        self.memory.evictor.retire(
            key for key in keys if not any(tier.is_dirty(key) for tier in lower)
        )

    def now_ns(self) -> int:
        """Return the time by the clock of the slowest tier, on which all of its hosts agree."""
        skews = (tier.skew_ns for tier in reversed(self.lower.values()))
        return time.time_ns() + next(filter(None, skews), 0)

    def flushed(self) -> bool:
        """Whether the lower tiers have all that they can take for now."""
        return all(lower.flushed() for lower in self.lower.values())

    def is_clean(self) -> bool:
        """Whether no chunk still waits for a lower tier to take it."""
        return all(lower.is_clean() for lower in self.lower.values())

    def chunks_lost(self) -> int:
        """Return how many chunks the lower tiers should have got, and never will."""
        return sum(lower.chunks_lost for lower in self.lower.values())
