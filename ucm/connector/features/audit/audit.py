"""Has some hits recomputed in place of loaded, and judges the stored chunks by what comes out."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import xxhash
from cachetools import FIFOCache

from ucm.connector import compat
from ucm.connector.features.audit.comparisons import Comparisons
from ucm.connector.features.audit.earlier import EarlierGeneration
from ucm.connector.features.audit.invalidations import PendingInvalidations
from ucm.connector.keys.manager import KeyManager, OtherRoot
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.metadata import Difference
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.save.block_refs import Pieces
from ucm.connector.scheduler.state import RequestState, Running
from ucm.connector.scheduler.store_link import StoreLink
from ucm.connector.scheduler.token_stats import Admission
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.calls import Caller

# Rounding stays below these; docs/audits.md has the measurements.
TOLERANCE = Difference(plane=0.25, row=0.5, opaque=0.9)
# Bytes without a known meaning could be close by chance, so an earlier generation's must be equal.
EARLIER_TOLERANCE = TOLERANCE._replace(opaque=0.0)
EQUAL = Difference(0.0, 0.0, 0.0)
EARLIER_RATE = 1 / 64  # At least this fraction of the hits from an earlier generation is audited.
WARY_AUDITS = 8  # A wrong chunk is seldom alone, so after one, this many hits are all audited.
MAX_AUDITS = 16  # At most this many requests are being recomputed for an audit.
MAX_SUSPECTS = 1 << 16


class AuditOptions(NamedTuple):
    """What is fixed about an engine's audits."""

    rate: float  # This fraction of all hits is audited.
    has_drafts: bool  # With drafts, a recurrent state holds rejected tokens, which differ by run.


@dataclass(eq=False)
class Audit:
    """One request that recomputes its hit."""

    state: RequestState
    search: Search  # It knows the root under which each chunk of the hit was found.
    awaited: dict[Span, None]  # The chunks of the hit that the request has not computed yet.
    comparing: int = 0  # This many chunks are being compared.
    has_gaps: bool = False  # A comparison did not come about, so the others prove nothing.
    # The chunks that have matched, by their root.
    matched: dict[bytes, list[Span]] = field(default_factory=lambda: defaultdict(list))


class Auditor(Observer):
    """Rejects the hits that are to be audited, and has a chunk invalidated if it differs."""

    def __init__(
        self,
        layout: ChunkLayout,
        keys: KeyManager,
        link: StoreLink,
        comparisons: Comparisons,
        earlier: EarlierGeneration,
        options: AuditOptions,
        monitor: Monitor,
    ) -> None:
        self.comparisons = comparisons
        self._layout = layout
        self._keys = keys
        self._link = link
        self._earlier = earlier
        self._monitor = monitor
        self._rate = options.rate
        self._has_drafts = options.has_drafts
        self._audits: dict[RequestState, Audit] = {}
        self._invalidations = PendingInvalidations()
        self._wary = 0  # This many further hits are audited, whatever the rate.
        # Keys of chunks that differed, or may be copies of such. The store was told to delete the
        # chunk, but whatever is under one of these keys must match before it is served again.
        self._suspects: FIFOCache[bytes, None] = FIFOCache(MAX_SUSPECTS)

    def earlier_roots(self, state: RequestState, search: Search) -> list[OtherRoot]:
        """Return the earlier generation's roots under which a hit could be served or compared."""
        roots = self._earlier.roots
        if self._may_audit(state, search):
            return roots
        tokens = state.request.num_tokens
        return [each for each in roots if self._earlier.is_proven(each.root, state, tokens)]

    def searching(self, state: RequestState, search: Search) -> None:
        self._send_invalidations()  # They must reach the store before this search does.

    def rejects_hit(self, state: RequestState, search: Search) -> MissReason | None:
        if self._suspects and any(key in self._suspects for key in search.keys(_spans(search))):
            return MissReason.AUDITED
        rate = 1.0 if self._wary else self._rate
        for span, chain in search.hit.other_chains.items():
            if chain.root in self._earlier:
                if not self._earlier.is_proven(chain.root, state, span.stop):
                    return MissReason.AUDITED
                rate = max(rate, EARLIER_RATE)
        # The draw depends only on the request's id, so vLLM gets the same answer if it asks again.
        draw = xxhash.xxh3_64_intdigest(state.request.request_id.encode(errors="replace")) / 2**64
        return MissReason.AUDITED if draw < rate and self._may_audit(state, search) else None

    def admitted(self, state: RequestState, admission: Admission) -> None:
        search = admission.search
        if not search or admission.looking.answer.miss is not MissReason.AUDITED:
            return
        # The comparisons need the blocks held as for a save, even those that the store has.
        search.stored = 0
        self._end(state)
        self._wary = max(self._wary - 1, 0)
        incomparable = self._layout.states if self._has_drafts else []
        spans = [span for span in _spans(search) if span.group not in incomparable]
        self._audits[state] = Audit(state, search, dict.fromkeys(spans))
        if self._layout.windows_and_states:
            # With this, the window or the state at the hit's end is held too.
            compat.extend_shared_prefix(state.request, search.hit.end)

    def computed(self, state: RequestState, pieces: Pieces) -> None:
        audit = self._audits.get(state)
        if not audit or not isinstance(state.phase, Running):
            return
        fresh: Pieces = {}
        for piece, blocks in pieces.items():
            size = self._layout.groups[piece.group].block_tokens
            for span in [span for span in audit.awaited if _lies_within(span, piece)]:
                del audit.awaited[span]
                # What vLLM had before the request ran may itself have been loaded from the store.
                if span.start >= state.phase.began:
                    start = span.start - piece.start
                    stop = span.stop - piece.start
                    fresh[span] = blocks[start // size : -(-stop // size)]
        audit.comparing += len(fresh)
        keys = dict(zip(fresh, audit.search.keys(fresh), strict=True))
        self.comparisons.add(keys, fresh, partial(self._judge, audit))
        if not audit.awaited:
            self._end(state)

    def preempted(self, state: RequestState) -> None:
        self._end(state)

    def finished(self, state: RequestState, failed: bool) -> None:
        self._end(state)

    def step(self, ready: bool, idle: bool) -> None:
        self._send_invalidations()
        self.comparisons.advance()

    def busy(self) -> bool:
        return self.comparisons.busy()

    def connected(self, connection: Caller) -> None:
        self._invalidations.start_over()
        self._invalidations.send(connection)

    def release_blocks(self) -> None:
        self._abandon()

    def recover(self) -> None:
        self._abandon()

    def _abandon(self) -> None:
        """End all audits without a result, and give their blocks and leases back."""
        self._audits.clear()
        self.comparisons.abandon()

    def _may_audit(self, state: RequestState, search: Search) -> bool:
        """Whether the request can be audited.

        It cannot if it must load, as a decoder's must, if it was preempted after a save, or if it
        saves nothing, so that its blocks are not held.
        """
        if search.must_load or state.saves.saved or not state.saves.enabled:
            return False
        return len(self._audits) < MAX_AUDITS

    def _end(self, state: RequestState) -> None:
        """Compare no more of the request's blocks."""
        audit = self._audits.pop(state, None)
        if audit:
            audit.awaited.clear()
            self._conclude(audit)

    def _judge(self, audit: Audit, differences: dict[Span, Difference | None]) -> None:
        """Act on the comparisons of some chunks. None stands for one that did not come about."""
        for span, difference in differences.items():
            if difference is None:
                audit.has_gaps = True
                continue
            chain = audit.search.chain_of(span)
            is_earlier = chain.root in self._earlier
            tolerance = TOLERANCE
            if is_earlier:
                tolerance = EARLIER_TOLERANCE if self._earlier.may_round else EQUAL
            matches = all(found <= most for found, most in zip(difference, tolerance, strict=True))
            self._monitor.count("audited_chunks", labels=("match" if matches else "mismatch",))
            if matches:
                self._suspects.pop(chain.key(span), None)
                audit.matched[chain.root].append(span)
                continue
            # An earlier generation's chunk may be right for the engines that still run it.
            if not is_earlier:
                self._invalidate(audit.search, span, difference)
            # Once the earlier generation was served, any wrong chunk may be a copy from it.
            if is_earlier or self._earlier.was_served:
                self._earlier.drop()
        # This comes last, so that an exception above leaves the audit unable to prove anything.
        audit.comparing -= len(differences)
        self._conclude(audit)

    def _invalidate(self, search: Search, span: Span, difference: Difference) -> None:
        key = search.chain_of(span).key(span)
        own = search.query.chain
        others = [own.under(each.root) for each in [*self._keys.other_roots, *self._earlier.roots]]
        for suspect in [key, own.key(span), *(chain.key(span) for chain in others)]:
            self._suspects[suspect] = None
        self._wary = WARY_AUDITS
        self._invalidations.add(key)
        self._send_invalidations()
        self._monitor.note(
            "wrong_chunks",
            f"deletes chunk {key.hex()}, of tokens {span.start} to {span.stop}: it differs from a "
            f"recomputed one by {max(difference):.0%}",
        )

    def _send_invalidations(self) -> None:
        if self._invalidations.busy and self._link.connection:
            self._invalidations.send(self._link.connection)

    def _conclude(self, audit: Audit) -> None:
        """If the whole audit has passed, count it in favour of the earlier generation."""
        if audit.awaited or audit.comparing or audit.has_gaps:
            return
        for root, spans in audit.matched.items():
            has_every_group = {span.group for span in spans} == set(self._layout.cached)
            if root in self._earlier and has_every_group:
                self._earlier.prove(root, audit.state, max(span.stop for span in spans))


def _spans(search: Search) -> list[Span]:
    return [*search.hit.slots, *search.hit.rest]


def _lies_within(span: Span, piece: Span) -> bool:
    return span.group == piece.group and piece.start <= span.start and span.stop <= piece.stop
