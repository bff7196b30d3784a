"""Keeps the stores' pools from filling with the same chunks.

Behind a round-robin balancer, each turn of a chat brings its chunks to one more host. So a chunk
that a peer has fetched is the first to be evicted here. A chunk that this host has used more than
once, such as a system prompt, keeps its place.
"""

from collections import OrderedDict

from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.memory.chunk import Chunk, IsProtected
from ucm.store.messages import Finish

MAX_TRIES = 32  # One eviction passes over so many chunks that cannot go yet.
KEPT_AFTER_USES = 2  # A copy that this many of the host's own requests have used keeps its place.


class GivenChunks:
    """Names the chunks that peers have fetched as victims, the earliest first."""

    def __init__(self, store: Dispatcher) -> None:
        self._cache = store.cache
        self._memory = store.cache.memory
        self._given: OrderedDict[bytes, None] = OrderedDict()
        self._uses: dict[bytes, int] = {}  # This counts the requests for each chunk in memory.
        self._memory.default_evictor.first_choices.append(self._victim)
        self._memory.on_drop.append(self._forget)
        store.hooks.finish.add(self._count_uses)

    def add(self, key: bytes) -> None:
        """Note that a peer has fetched a chunk."""
        if key in self._memory.chunks and self._uses.get(key, 0) < KEPT_AFTER_USES:
            self._given[key] = None

    def _count_uses(self, request: Finish) -> None:
        for key in (*request.chain, *request.ends):
            if key in self._memory.chunks:
                self._uses[key] = self._uses.get(key, 0) + 1
                self._given.pop(key, None)

    def _forget(self, chunk: Chunk) -> None:
        self._uses.pop(chunk.key, None)
        self._given.pop(chunk.key, None)

    def _victim(self, is_protected: IsProtected) -> Chunk | None:
        for _ in range(min(len(self._given), MAX_TRIES)):
            key = next(iter(self._given))
            self._given.move_to_end(key)
            chunk = self._memory.chunks.get(key)
            if not chunk or chunk.ref_count or is_protected(chunk):
                continue
            if not any(tier.still_needs(key) for tier in self._cache.lower.values()):
                return chunk
        return None
