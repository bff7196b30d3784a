"""Under which root a lookup asks for each chunk. The same chunk may be stored under several.

A miss must not cost a search under each. So the lookup's messages carry a few *witnesses* for every
other root: keys at the start of the prompt, without which that root can have no hit. Only a root
with a witness in the store is searched, and only for the chunks that are still lacking.
"""

from collections.abc import Iterable, Mapping, Sequence

from ucm.connector.keys.hashing import Chain
from ucm.connector.keys.manager import OtherRoot
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.store.protocol import Tier

# A root's witness is the first chunk, or the end of a prompt that is shorter. So is every tail of
# the first chunk, until so many lookups in a row have found none, and except in a probe.
MAX_FRUITLESS = 256
MAX_TAILS = 512  # Of one root in one message, where chunks are very long.


class Keyring:
    def __init__(self, layout: ChunkLayout, own: Chain, others: Sequence[OtherRoot]) -> None:
        self.own = self.chain = own  # Chunks that have not been found yet are sought under `chain`.
        self._layout = layout
        self._roots = {own.under(other.root): other for other in others}
        self._found_under: dict[Span, Chain] = {}
        # Only full attention needs the start of the prompt for every hit.
        self._unheard = list(self._roots) if layout.full else []
        self._promising = [] if layout.full else list(self._roots)
        self._asked: list[Chain] = []  # The chain of each witness that is on its way.
        self._first_asked: set[bool] = set()  # Whether in a probe.
        for other in others:
            other.fruitless += 1

    @property
    def chains(self) -> list[Chain]:
        """The engine's own, and then one for each other root."""
        return [self.own, *self._roots]

    @property
    def probe_witnesses(self) -> int:
        """How many the next probe will carry, at most."""
        return len(self._unheard) * (self.chain is self.own)

    def keys(self, spans: Iterable[Span]) -> list[bytes]:
        if not self._found_under:
            return list(map(self.chain.key, spans))
        return [self.chain_of(span).key(span) for span in spans]

    def chain_of(self, span: Span) -> Chain:
        return self._found_under.get(span, self.chain)

    def root_of(self, span: Span) -> OtherRoot | None:
        """Of a chunk that was found. None stands for the engine's own."""
        return self._roots.get(self.chain_of(span))

    def borrowed(self, spans: Iterable[Span]) -> list[Span]:
        """Those of the chunks that were found under another root."""
        if self.chain is self.own and not self._found_under:
            return []
        return list(filter(self.root_of, spans))

    def witnesses(self, spans: list[Span], top: int, probe: bool) -> list[bytes]:
        """To go with a message about these chunks, for a hit that may end at `top`."""
        self._asked, keys, chunk = [], list[bytes](), self._layout.chunk
        if not self._unheard or self.chain is not self.own:
            return keys
        first = [Span(self._layout.full[0], 0, chunk)] if top >= chunk else []
        first = [] if probe in self._first_asked else first
        self._first_asked.add(probe)
        tails = [span for span in spans if span.stop < chunk][:MAX_TAILS]
        for chain in self._unheard:
            ends = [span for span in tails if span.stop == top]
            if tails and not probe and self._roots[chain].fruitless <= MAX_FRUITLESS:
                stops, ends = [span.stop for span in tails], tails
                chain.prepare(range(min(stops), max(stops) + 1, self._layout.alignment))
            keys += map(chain.key, first + ends)
            self._asked += [chain] * len(first + ends)
        return keys

    def hear(self, tiers: bytes) -> bytes:
        """Takes the witnesses' tiers from the start of an answer, and returns the rest."""
        count = len(self._asked)
        for chain, tier in zip(self._asked, tiers, strict=False) if any(tiers[:count]) else ():
            if tier and chain in self._unheard:
                self._unheard.remove(chain)
                self._promising.append(chain)
                self._roots[chain].fruitless = 0
        return tiers[count:]

    def next_chain(self) -> Chain | None:
        """One that is worth a search, and has not had it."""
        return self._promising.pop(0) if self._promising else None

    def turn_to(self, chain: Chain, tiers: Mapping[Span, Tier]) -> None:
        """From now on seek under this chain. What `tiers` has so far keeps its own."""
        if chain is not self.chain:
            self._found_under = {span: self.chain_of(span) for span, tier in tiers.items() if tier}
            self.chain = chain
