"""Finds chunks that are stored under other roots than the engine's own.

Every key starts from a *root*, a hash of the engine's configuration and weights. Earlier releases
hashed more of the configuration, so the same KV may lie under an *older root*. An operator may also
name an earlier generation, which has roots of its own.

A miss must not cost a lookup under each root. So the lookup under the engine's own root carries a
few *sentinel keys* for every other root: keys at the start of the prompt, without which that root
can have no hit. Only a root with a sentinel key in the store gets a lookup of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ucm.connector.keys.hashing import Chain
from ucm.connector.keys.manager import KeyManager, OtherRoot
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.lookup import Hit, Lookup
from ucm.connector.scheduler.load.room import slot_bytes
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.load.waiting import Steps
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.metrics import MissReason
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.protocol import StoreStatus

# A root's sentinel key is that of the first chunk, or of the prompt's end if the prompt is shorter.
# A find also carries every tail of the first chunk, until this many searches in a row have found
# nothing under the root.
MAX_FRUITLESS = 256
MAX_TAILS = 512  # Where chunks are very long, one message carries only this many tails of a root.

# Returns the roots of an earlier generation under which a request's search may look.
EarlierRoots = Callable[[RequestState, Search], list[OtherRoot]]


class OlderRoots(Observer):
    """Adds to each search the lookups under those other roots that may have chunks."""

    def __init__(
        self,
        layout: ChunkLayout,
        keys: KeyManager,
        link: StoreLink,
        earlier_roots: EarlierRoots | None,
    ) -> None:
        self._layout = layout
        self._keys = keys
        self._link = link
        self._earlier_roots = earlier_roots
        self._emptiness: EmptinessCheck | None = None

    def connected(self, connection: Caller) -> None:
        # Over several hosts, a status describes only the first host's store.
        self._emptiness = None if self._link.spans_hosts else EmptinessCheck(connection)

    def step(self, ready: bool, idle: bool) -> None:
        if self._emptiness:
            self._emptiness.advance()

    def searching(self, state: RequestState, search: Search) -> None:
        roots = [] if self._began_empty() else list(self._keys.other_roots)
        if self._earlier_roots:
            roots += self._earlier_roots(state, search)
        if roots:
            selector = RootSelector(self._layout, search.query.chain, roots, search.lookup.top)
            search.lookup.finder.sentinels = selector
            search.after.append(_look_under_other_roots(self._layout, search, selector))

    def _began_empty(self) -> bool:
        if not self._emptiness:
            return False
        self._emptiness.advance()
        return bool(self._emptiness.is_empty)


class EmptinessCheck:
    """Finds out whether a store holds no chunk at all when the engine reaches it.

    No engine writes under an older root any more, so such a store will never have a chunk there.
    Nothing less is proof: a release that wrote under those roots left no record of doing so, and a
    remote tier cannot be listed.
    """

    def __init__(self, connection: Caller) -> None:
        self.is_empty: bool | None = None  # None until the store has told.
        self._connection = connection
        self._scanned, self._status = self._ask()

    def advance(self) -> None:
        """Take in the store's answers, and ask again if its disk is still being scanned."""
        if self.is_empty is not None or not (self._scanned.done and self._status.done):
            return
        status = self._status.result
        if not status or self._scanned.error or not _holds_nothing(status):
            self.is_empty = False
        elif self._scanned.result is None:
            self._scanned, self._status = self._ask()
        else:
            self.is_empty = True

    def _ask(self) -> tuple[Call[bytes | None], Call[StoreStatus]]:
        """The store answers in order, so the status counts all that the scan has found."""
        return self._connection.locate([]), self._connection.ask(messages.Status())


class RootSelector:
    """Chooses, by their sentinel keys, the other roots that are worth a lookup for one request."""

    def __init__(
        self, layout: ChunkLayout, own: Chain, others: Sequence[OtherRoot], top: int
    ) -> None:
        """`own` is the request's chain under the engine's root. No hit ends after `top`."""
        self._layout = layout
        self._top = top
        self._roots = {own.under(other.root): other for other in others}
        self.promising: list[Chain] = []  # The chains whose roots are worth a lookup.
        self._undecided: list[Chain] = []  # No sentinel key of these has been found so far.
        if layout.full:
            self._undecided = list(self._roots)
        else:  # Without full attention a hit need not have the prompt's start, so try them all.
            self.promising = list(self._roots)
        self._asked: list[Chain] = []  # The chain of each sentinel key that is on its way.
        # The first chunk's key goes with the first find (False), and with the first probe (True).
        self._sent_first_chunk: set[bool] = set()
        for other in others:
            other.fruitless += 1

    @property
    def num_probe_keys(self) -> int:
        return len(self._undecided)

    def keys_for(self, spans: list[Span], is_probe: bool) -> list[bytes]:
        self._asked = []
        if not self._undecided:
            return []
        chunk = self._layout.chunk
        first = []
        if self._top >= chunk and is_probe not in self._sent_first_chunk:
            first = [Span(self._layout.full[0], 0, chunk)]
            self._sent_first_chunk.add(is_probe)
        tails = [span for span in spans if span.stop < chunk][:MAX_TAILS]
        keys: list[bytes] = []
        for chain in self._undecided:
            if tails and not is_probe and self._roots[chain].fruitless <= MAX_FRUITLESS:
                stops = [span.stop for span in tails]
                chain.prepare(range(min(stops), max(stops) + 1, self._layout.alignment))
                sentinels = first + tails
            else:
                sentinels = first + [span for span in tails if span.stop == self._top]
            keys += map(chain.key, sentinels)
            self._asked += [chain] * len(sentinels)
        return keys

    def hear(self, tiers: bytes) -> None:
        if not any(tiers):
            return
        for chain, tier in zip(self._asked, tiers, strict=True):
            if tier and chain in self._undecided:
                self._undecided.remove(chain)
                self.promising.append(chain)
                self._roots[chain].fruitless = 0


def _holds_nothing(status: StoreStatus) -> bool:
    """A remote tier has no figure for `used`, so it never counts as empty."""
    return all(tier.readable and tier.used == 0 for tier in status.tiers.values())


def _look_under_other_roots(layout: ChunkLayout, search: Search, selector: RootSelector) -> Steps:
    """Try each promising root for a longer hit."""
    holder = search.lookup  # This is the last lookup that has lengthened the hit.
    found_top = search.lookup.found_top
    for chain in selector.promising:
        if found_top:
            return
        lookup = search.lookup_under(chain)
        yield from lookup.find()
        earlier = search.hit
        # With windows or states a longer hit keeps nothing of the earlier one, and the store may
        # have no room to lease both.
        displaces = bool(layout.windows_and_states and earlier.slots) and lookup.may_hit
        if displaces:
            search.hit = Hit()
            holder.finder.release()
        yield from lookup.lease_furthest()
        found_top = lookup.found_top
        if lookup.finder.miss is not MissReason.ABSENT:
            search.miss = lookup.finder.miss
        if lookup.ends[:1] > search.ends[:1]:
            search.ends = lookup.ends
        # `search.stored` stays as it is, so these chunks are saved again under the engine's root.
        if lookup.hit.end:
            search.hit = _join(layout, search.hit, lookup, chain)
            holder = lookup
        elif displaces:
            yield from _restore(search, earlier, holder)


def _restore(search: Search, hit: Hit, holder: Lookup) -> Steps:
    """Have `holder` lease its `hit` again. The chunks may have moved or gone in the meantime."""
    yield from holder.lease(list(hit.slots))
    if holder.finder.slots.keys() == hit.slots.keys():
        search.hit = replace(hit, slots=dict(holder.finder.slots))
    else:
        holder.finder.release()
        search.miss = holder.finder.miss


def _join(layout: ChunkLayout, earlier: Hit, lookup: Lookup, chain: Chain) -> Hit:
    """Return the lookup's hit, together with the chunks of the `earlier` one that it builds on."""
    later = lookup.hit
    slots = {span: slot for span, slot in earlier.slots.items() if span.stop <= lookup.start}
    rest = [span for span in earlier.rest if span.stop <= lookup.start]
    kept = {*slots, *rest}
    sources = {span: tier for span, tier in earlier.sources.items() if span in kept}
    chains = {span: other for span, other in earlier.other_chains.items() if span in kept}
    return Hit(
        end=later.end,
        size=later.size + sum(slot.length for slot in slots.values()) + slot_bytes(layout, rest),
        slots=slots | later.slots,
        rest=rest + later.rest,
        sources=sources | later.sources,
        other_chains=chains | dict.fromkeys([*later.slots, *later.rest], chain),
    )
