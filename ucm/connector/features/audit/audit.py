"""Has some hits recomputed in place of loaded, and judges the stored chunks by what comes out."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import xxhash

from ucm.connector import compat
from ucm.connector.features.audit.comparisons import Comparisons
from ucm.connector.features.audit.earlier import EarlierGeneration
from ucm.connector.keys.manager import OtherRoot
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.metadata import Difference
from ucm.connector.scheduler.load.keyring import Keyring
from ucm.connector.scheduler.load.lookup import Lookup
from ucm.connector.scheduler.save.block_refs import Pieces
from ucm.connector.scheduler.state import RequestState, Running
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor

# Rounding stays below these; docs/guarantees.md has the measurements.
TOLERANCE = Difference(plane=0.25, row=0.5, opaque=0.9)
# Bytes without a known meaning could be close by chance, so an earlier generation's must be equal.
EARLIER_TOLERANCE = TOLERANCE._replace(opaque=0.0)
EQUAL = Difference(0.0, 0.0, 0.0)
EARLIER_RATE = 1 / 64  # Of the hits from an earlier generation, at least these are audited.
WARY_AUDITS = 8  # A wrong chunk is seldom alone, so after one the next so many hits are audited.
MAX_AUDITS = 16  # Requests that are being recomputed for one.
MAX_SUSPECTS = 1 << 16


class AuditOptions(NamedTuple):
    rate: float
    has_drafts: bool  # Then a recurrent state also holds rejected tokens, which differ by run.


@dataclass(eq=False)
class Audit:
    state: RequestState
    keyring: Keyring
    awaited: dict[Span, None]  # Chunks of the hit that the request has not computed yet.
    comparing: int = 0  # Chunks.
    has_gaps: bool = False  # A comparison did not come about, so the others prove nothing.
    matched: dict[OtherRoot | None, list[Span]] = field(default_factory=lambda: defaultdict(list))


class Auditor:
    def __init__(
        self,
        layout: ChunkLayout,
        link: StoreLink,
        comparisons: Comparisons,
        earlier: EarlierGeneration,
        options: AuditOptions,
        monitor: Monitor,
    ) -> None:
        self.comparisons = comparisons
        self._layout, self._link, self._earlier, self._monitor = layout, link, earlier, monitor
        self._rate, self._has_drafts = options
        self._audits: dict[RequestState, Audit] = {}
        self._wary = 0  # Hits that are still to be audited, whatever the rate.
        # Keys of chunks that differed, or may be copies of such. The store was told to delete the
        # chunk, but whatever is under one of these keys must match before it is served again.
        self._suspects: dict[bytes, None] = {}

    def earlier_roots(self, state: RequestState, promised: int) -> list[OtherRoot]:
        """Those under which a hit of this request could be served or compared."""
        may_audit, tokens = self._may_audit(state, promised), state.request.num_tokens
        roots = self._earlier.roots
        return [root for root in roots if may_audit or self._earlier.is_proven(root, state, tokens)]

    def withholds(self, state: RequestState, lookup: Lookup) -> bool:
        """Whether the request must recompute its hit. Asking again gives the same draw."""
        keyring, spans, rate = lookup.keyring, _spans(lookup), 1 if self._wary else self._rate
        if self._suspects and not self._suspects.keys().isdisjoint(keyring.keys(spans)):
            return True
        for span in keyring.borrowed(spans):
            if (root := keyring.root_of(span)) and root in self._earlier:
                if not self._earlier.is_proven(root, state, span.stop):
                    return True
                rate = max(rate, EARLIER_RATE)
        draw = xxhash.xxh3_64_intdigest(state.request.request_id.encode(errors="replace")) / 2**64
        return draw < rate and self._may_audit(state, lookup.question.promised)

    def begin(self, state: RequestState, lookup: Lookup) -> None:
        """vLLM admits a request whose hit was withheld. It must hold its blocks as for a save, even
        those that the store has."""
        self.end(state)
        self._wary = max(self._wary - 1, 0)
        untold = self._layout.states if self._has_drafts else []
        spans = [span for span in _spans(lookup) if span.group not in untold]
        self._audits[state] = Audit(state, lookup.keyring, dict.fromkeys(spans))
        if (
            self._layout.windows_and_states
        ):  # So that the window or the state at the hit's end is held too.
            compat.extend_shared_prefix(state.request, lookup.hit.end)

    def computed(self, state: RequestState, pieces: Pieces) -> None:
        """These blocks of a request are final."""
        if not (audit := self._audits.get(state)) or not isinstance(state.phase, Running):
            return
        fresh: Pieces = {}
        for piece, blocks in pieces.items():
            size = self._layout.groups[piece.group].block_tokens
            for span in [span for span in audit.awaited if _lies_within(span, piece)]:
                del audit.awaited[span]
                if span.start >= state.phase.began:  # What vLLM had before may have been loaded.
                    start, stop = span.start - piece.start, span.stop - piece.start
                    fresh[span] = blocks[start // size : -(-stop // size)]
        audit.comparing += len(fresh)
        keys = dict(zip(fresh, audit.keyring.keys(fresh), strict=True))
        self.comparisons.add(keys, fresh, partial(self._judge, audit))
        if not audit.awaited:
            self.end(state)

    def end(self, state: RequestState) -> None:
        """No more of the request's blocks will be compared."""
        if audit := self._audits.pop(state, None):
            audit.awaited.clear()
            self._conclude(audit)

    def abandon(self) -> None:
        """vLLM needs its blocks, or the weights have changed."""
        self._audits.clear()
        self.comparisons.abandon()

    def _may_audit(self, state: RequestState, promised: int) -> bool:
        """Not a decoder's request, one that was preempted, or one whose blocks are not held."""
        saves = state.saves
        return saves.enabled and not (promised or saves.saved or len(self._audits) >= MAX_AUDITS)

    def _judge(self, audit: Audit, differences: dict[Span, Difference | None]) -> None:
        audit.comparing -= len(differences)
        for span, difference in differences.items():
            if difference is None:
                audit.has_gaps = True
                continue
            root, key = audit.keyring.root_of(span), audit.keyring.chain_of(span).key(span)
            is_earlier, tolerance = root in self._earlier, TOLERANCE
            if is_earlier:
                tolerance = EARLIER_TOLERANCE if self._earlier.may_round else EQUAL
            matches = all(found <= most for found, most in zip(difference, tolerance, strict=True))
            self._monitor.count(f"audited_chunks {'match' if matches else 'mismatch'}")
            if matches:
                self._suspects.pop(key, None)
                audit.matched[root].append(span)
                continue
            # An earlier generation may be right for the engines that still run it.
            if not is_earlier:
                self._invalidate(audit.keyring, span, difference)
            if is_earlier or self._earlier.was_served:  # Then the chunk may be a copy from it.
                self._earlier.drop()
        self._conclude(audit)

    def _invalidate(self, keyring: Keyring, span: Span, difference: Difference) -> None:
        key = keyring.chain_of(span).key(span)
        self._wary = WARY_AUDITS
        self._suspects |= dict.fromkeys(chain.key(span) for chain in keyring.chains)
        while len(self._suspects) > MAX_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]
        self._link.invalidate(key)
        self._monitor.note(
            "wrong_chunks",
            f"deletes chunk {key.hex()}, of tokens {span.start} to {span.stop}: it differs from a "
            f"recomputed one by {max(difference):.0%}",
        )

    def _conclude(self, audit: Audit) -> None:
        if audit.awaited or audit.comparing or audit.has_gaps:
            return
        for root, spans in audit.matched.items():
            is_whole = {span.group for span in spans} == set(self._layout.cached)
            if root and root in self._earlier and is_whole:
                self._earlier.prove(root, audit.state, max(span.stop for span in spans))


def _spans(lookup: Lookup) -> list[Span]:
    return [*lookup.hit.slots, *lookup.hit.rest]


def _lies_within(span: Span, piece: Span) -> bool:
    return span.group == piece.group and piece.start <= span.start and span.stop <= piece.stop
