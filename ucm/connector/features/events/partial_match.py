"""Chunks that another prompt can use the first blocks of.

KV events announce single blocks, so a router expects a hit up to the last block that two prompts
share. Mostly that lies within a chunk, whose key depends on the tokens after it too.
"""

from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout


class PartialMatches:
    """For a model with one cache group, of full attention."""

    def __init__(self, layout: ChunkLayout) -> None:
        self._layout = layout
        self._links: dict[bytes, list[bytes]] = {}  # By a chunk's key: those at its blocks' ends.
        self._keys: dict[bytes, list[bytes]] = {}  # The reverse.

    def add(self, key: bytes, chain: Chain, start: int) -> None:
        """The whole chunk of this chain that begins at `start`."""
        self._links[key] = self._links_at(chain, self._ends(start, start + self._layout.chunk))
        for link in self._links[key]:
            self._keys.setdefault(link, []).append(key)

    def remove(self, key: bytes) -> None:
        for link in self._links.pop(key):
            self._keys[link].remove(key)
            if not self._keys[link]:
                del self._keys[link]

    def clear(self) -> None:
        self._links.clear()
        self._keys.clear()

    def find(self, chain: Chain, start: int, top: int, extra_keys: ExtraKeys) -> tuple[int, bytes]:
        """The furthest end up to `top` within the chunk at `start`, and the key that gives it."""
        ends = self._ends(start, top)
        for end, link in reversed(list(zip(ends, self._links_at(chain, ends), strict=True))):
            if link in self._keys and not any(end in span for span in extra_keys.unbroken):
                return end, self._keys[link][-1]
        return 0, b""

    def _ends(self, start: int, top: int) -> range:
        layout = self._layout
        return range(start + layout.block, min(start + layout.chunk, top + 1), layout.block)

    def _links_at(self, chain: Chain, ends: range) -> list[bytes]:
        return list(chain.links(end + self._layout.lookahead for end in ends))
