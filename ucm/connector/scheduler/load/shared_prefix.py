"""Notices that a request shares a prefix with earlier ones, though no hit can end there.

A window or a state is kept at few tokens, and the end of a system prompt is none of them until a
second request shows where it is. That request saves it, and the third one hits.
"""

from collections import OrderedDict
from collections.abc import Sequence

from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span

MAX_SEEN = 32_768  # Chunks of recent prompts that are remembered.


class SharedPrefixes:
    def __init__(self, layout: ChunkLayout) -> None:
        self._layout = layout
        # Stored full attention shows what earlier prompts had. A model without any needs this.
        self._seen: OrderedDict[bytes, str] = OrderedDict()  # The first request with each chunk.

    def find(self, request_id: str, chain: Chain, ends: Sequence[int]) -> int:
        """The furthest of these `ends` up to which an earlier request had the same whole chunks,
        or 0. They come furthest first, and all their full attention is stored."""
        layout = self._layout
        ends = [end for end in ends if end % layout.chunk == 0] if layout.windows_and_states else []
        if layout.full or not ends:
            return ends[0] if ends else 0
        shared = 0
        for end in ends:
            key = chain.key(Span(layout.windows_and_states[0], end - layout.chunk, end))
            if self._seen.setdefault(key, request_id) != request_id:
                shared = shared or end
            self._seen.move_to_end(key)
        while len(self._seen) > MAX_SEEN:
            self._seen.popitem(last=False)
        return shared
