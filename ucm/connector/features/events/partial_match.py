"""Extends a hit into a stored chunk that only begins like the prompt's own: a *partial match*.

KV events announce single blocks, so a router expects a hit up to the last block that two prompts
have in common. Mostly that lies within a chunk, whose key depends on the tokens after it too.
"""

from dataclasses import replace

from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.room import slot_bytes
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.load.waiting import Steps
from ucm.metrics import MissReason


class PartialMatches:
    """An index of the announced chunks by their blocks, for a model with only full attention."""

    def __init__(self, layout: ChunkLayout) -> None:
        self._layout = layout
        # A *link* is a digest of all tokens before a position, here the end of a block.
        self._links: dict[bytes, list[bytes]] = {}  # The links within each chunk, by its key.
        self._keys: dict[bytes, list[bytes]] = {}  # The keys of the chunks that have each link.

    def add(self, key: bytes, chain: Chain, start: int) -> None:
        """Index the whole chunk of `chain` that begins at the token `start`, and has this `key`."""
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

    def extend_hit(self, search: Search) -> Steps:
        """Lease a partial match for the chunk in which the search's hit ends, if there is one."""
        layout = self._layout
        hit = search.hit
        if search.miss is not MissReason.ABSENT or hit.rest:
            return
        reached = max(hit.end, search.query.num_computed_tokens)
        start = reached // layout.chunk * layout.chunk
        span = Span(layout.full[0], start, start + layout.chunk)
        end, key = self._find(search, start)
        if end <= reached or not search.lookup.is_worthwhile(end):
            return
        if slot_bytes(layout, [span]) > search.room_left:
            return
        slot = yield from search.lookup.finder.lease_key(key)
        if not slot or slot.length != layout.length(span):
            return
        # The partial match takes the place of the hit's tail.
        search.hit = replace(
            hit,
            end=end,
            size=hit.size + slot.length,
            slots={each: kept for each, kept in hit.slots.items() if each.start < start},
            partial={span: slot},
            sources={each: tier for each, tier in hit.sources.items() if each.start < start}
            | {span: slot.tier},
            other_chains={each: c for each, c in hit.other_chains.items() if each.start < start},
        )

    def _find(self, search: Search, start: int) -> tuple[int, bytes]:
        """Return the furthest end within the chunk at `start`, and the key that gives it."""
        ends = self._ends(start, search.lookup.top)
        links = self._links_at(search.query.chain, ends)
        unbroken = search.query.extra_keys.unbroken
        for end, link in zip(reversed(ends), reversed(links), strict=True):
            if link in self._keys and not any(end in tokens for tokens in unbroken):
                return end, self._keys[link][-1]
        return 0, b""

    def _ends(self, start: int, top: int) -> range:
        layout = self._layout
        return range(start + layout.block, min(start + layout.chunk, top + 1), layout.block)

    def _links_at(self, chain: Chain, ends: range) -> list[bytes]:
        return list(chain.links(end + self._layout.lookahead for end in ends))
