"""Notices that a request shares a prefix with earlier ones, whose end has no stored state.

Windows and states are saved at only a few positions. A system prompt's end is not one until a
second request shows where it is. That request saves it, and the third one hits.
"""

from collections.abc import Sequence

from cachetools import LRUCache

from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span

MAX_SEEN = 32_768  # This many chunks of recent prompts are remembered.


class SharedPrefixes:
    """Finds where a request's prefix was shared, for a model with windows or states."""

    def __init__(self, layout: ChunkLayout) -> None:
        self._layout = layout
        # The id of the first request that had each chunk. Only a model without full attention
        # needs this, since stored chunks of full attention show what earlier prompts had.
        self._seen: LRUCache[bytes, str] = LRUCache(MAX_SEEN)

    def find(self, request_id: str, chain: Chain, ends: Sequence[int]) -> int:
        """Return the furthest end up to which an earlier request had the same whole chunks, or 0.

        The `ends` come furthest first, and the store has all full attention up to each of them.
        """
        layout = self._layout
        if not layout.windows_and_states:
            return 0
        ends = [end for end in ends if end % layout.chunk == 0]
        if layout.full:
            return ends[0] if ends else 0
        shared = 0
        for end in ends:
            key = chain.key(Span(layout.windows_and_states[0], end - layout.chunk, end))
            if self._seen.setdefault(key, request_id) != request_id:
                shared = shared or end
        return shared
