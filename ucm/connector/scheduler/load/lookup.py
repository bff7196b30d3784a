"""Finds the longest prefix of a request that the store has under one root, and leases it.

A hit can end only at a token where every cache group can resume. There, full attention needs all
earlier chunks, a sliding window needs its last window, and a recurrent layer needs one state. So a
lookup first finds how far the whole chunks of full attention reach, then lists the *ends* that are
possible up to there, and leases the chunks of the furthest end that has them all.

A hit that is all in memory takes one message, and so is found within the step that asks for it.

The *root* is the hash that all keys start from, and stands for the model and its settings. A *tail*
is a stored chunk that is shorter than a whole one. `finder.py` says what a find and a probe are.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.finder import ChunkFinder, LookupMemo
from ucm.connector.scheduler.load.room import count_fitting, first_batch, slot_bytes
from ucm.connector.scheduler.load.waiting import SearchClock, Steps
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.calls import Caller
from ucm.store.protocol import Slot, Tier

MIN_GAIN = 16  # A hit of fewer tokens is not worth a lookup.
MAX_ENDS = 512  # For a model with windows or states, this many block ends are tried.
MAX_LEASES = 4  # A lease is tried this often, each time after the last one found a chunk gone.


class Query(NamedTuple):
    """What a lookup is to find."""

    chain: Chain  # Gives the request's keys under the root that is searched.
    extra_keys: ExtraKeys
    num_tokens: int
    num_computed_tokens: int  # The device has these tokens already.
    max_load_tokens: int  # The request wants at most this many tokens beyond the device's.
    memo: LookupMemo
    barred: frozenset[Tier] = frozenset()  # Chunks in these tiers count as absent.
    earlier_end: int = 0  # An earlier lookup has a hit up to here, so only a longer one is of use.


class LookupLimits(NamedTuple):
    """What a lookup may spend."""

    room: int  # The bytes that it may lease.
    streams: bool  # Whether a hit may be larger than `room`, and then be loaded in batches.
    timeout: float  # The seconds that it may wait for storage.
    prefill_rate: float  # A read must beat this many tokens a second. With 0, any read does.
    taken: int = 0  # These bytes of `room` are left to the earlier hit that this one goes on from.

    @property
    def free_room(self) -> int:
        return self.room - self.taken


@dataclass
class Hit:
    """The chunks with which a request can resume at the token `end`. With 0, there is no hit."""

    end: int = 0
    size: int = 0  # The bytes of all its chunks.
    slots: dict[Span, Slot] = field(default_factory=dict)  # These are verified and leased.
    # These are stored, but not leased yet. A hit that has any is a *stream*.
    rest: list[Span] = field(default_factory=list)
    # Another prompt's chunk, verified and leased, of which only the blocks before `end` are right.
    partial: dict[Span, Slot] = field(default_factory=dict)
    sources: dict[Span, Tier] = field(default_factory=dict)  # The chunks that were not in memory.
    # The chunks that are stored under another root than the engine's own, with their keys' chain.
    other_chains: dict[Span, Chain] = field(default_factory=dict)


class Lookup:
    """Drive `run` to its end, and then read `hit`. The leases last until `finder.release`."""

    def __init__(
        self,
        connection: Caller,
        layout: ChunkLayout,
        query: Query,
        limits: LookupLimits,
        clock: SearchClock,
        monitor: Monitor | None,
    ) -> None:
        """Without a `monitor`, a shortened hit is not counted as a fault."""
        self.limits = limits
        self.hit = Hit()
        self.stored = 0  # The store has the whole chunks of full attention up to this token.
        self.ends: list[int] = []  # Where full attention would let a hit end, furthest first.
        self.found_top = False  # The store has a chunk that ends at `top`.
        self._layout = layout
        self._query = query
        self._clock = clock
        self._monitor = monitor
        self._whole: list[Span] = []  # The whole chunks of full attention up to `top`.

        # The hit's chunks are those that end after `start`. It goes on from an earlier hit's whole
        # chunks, unless windows or states tie a hit to its end.
        self.start = query.num_computed_tokens
        if not layout.windows_and_states:
            self.start = max(self.start, query.earlier_end // layout.chunk * layout.chunk)
        self.finder = ChunkFinder(
            connection,
            layout,
            query.chain,
            clock,
            query.memo,
            start=self.start,
            room=limits.free_room,
            barred=query.barred,
        )

        # No hit can end after the token `top`.
        keyable = query.extra_keys.limit
        wanted = query.num_computed_tokens + query.max_load_tokens
        self.top = layout.reach(query.num_tokens, min(keyable, wanted + layout.lookahead))
        if self.top < layout.reach(query.num_tokens, query.num_tokens):
            self.finder.miss = MissReason.UNKEYABLE if keyable <= wanted else MissReason.NOT_WANTED

    @property
    def may_hit(self) -> bool:
        """Whether `find` has found the last chunk of any end, so that a lease is worth a try."""
        return any(self.finder.tiers[self._last_span(end)] for end in self.ends)

    def run(self) -> Steps:
        yield from self.find()
        yield from self.lease_furthest()
        if self._layout.full and self.is_worthwhile(self.top):
            self.stored = self._first_gap(self._whole)

    def find(self) -> Steps:
        """Find where a hit could end. This reads nothing from the lower tiers."""
        layout = self._layout
        finder = self.finder
        if not self.is_worthwhile(self.top):
            return
        self._whole = layout.spans(self.top // layout.chunk * layout.chunk, layout.full)
        yield from finder.find_until_gap(self._whole)
        yield from self._find_ends([span for span in self._whole if span.stop > self.start])
        self.found_top = self._has_top()
        if finder.found and not finder.found.readable:
            finder.miss = MissReason.PAUSED if finder.found.paused else MissReason.UNAVAILABLE

    def is_worthwhile(self, end: int) -> bool:
        """Whether a hit that ends at this token would save enough to be loaded."""
        query = self._query
        gain = min(end, query.num_tokens - 1) - query.num_computed_tokens
        if end <= max(self._layout.replay, query.earlier_end):
            return False
        return gain >= min(MIN_GAIN, self._layout.block - 1)

    def lease(self, spans: list[Span]) -> Steps:
        """Lease these chunks in place of all others, and count a fault if time runs out."""
        yield from self.finder.lease(spans)
        if len(self.finder.slots) < len(spans) and not self._clock.seconds_left:
            self.note_fault("late_loads", MissReason.SLOW, "shortened a hit at load_timeout")

    def note_fault(self, fault: str, miss: MissReason, message: str) -> None:
        """Record that the hit is shorter for the reason `miss`, and tell the operator."""
        self.finder.miss = miss
        if self._monitor:
            self._monitor.note(fault, message)

    # First, find where a hit could end.

    def _find_ends(self, needed: list[Span]) -> Steps:
        """Fill `ends`. A probe may find more of the `needed` chunks, which opens further ends."""
        finder = self.finder
        while True:
            gap = self._first_gap(needed)
            yield from finder.hash_to(gap)
            self.ends = self._list_ends(gap)
            # Of the many windows or states that may be found here, a hit needs only one.
            lease = not self._layout.windows_and_states
            yield from finder.find(list(map(self._last_span, self.ends)), lease)
            if finder.probe_size:  # This is one round trip, unless it finds something.
                yield from finder.probe(self._choose_probes(needed))
                yield from finder.find_until_gap(needed)
            if self._first_gap(needed) == gap:
                return

    def _first_gap(self, spans: Iterable[Span]) -> int:
        """Return the start of the first absent chunk, or else the end of the last whole chunk."""
        tiers = self.finder.tiers
        whole = self.top // self._layout.chunk * self._layout.chunk
        return next((span.start for span in spans if not tiers.get(span)), whole)

    def _list_ends(self, gap: int) -> list[int]:
        """List where a hit might end, furthest first, if the whole chunks reach to `gap`.

        That is after any whole chunk, or after a tail.
        """
        layout = self._layout
        step = layout.alignment
        last = min(gap + layout.chunk - step, self.top)
        first = gap
        if layout.windows_and_states:
            # These are kept where a prompt or a reply once ended, which may lie far back.
            first = max(last - MAX_ENDS * step, 0)
        tails = range(max(first, self.start) + step, last + 1, step)
        self._query.chain.prepare(tails)
        ends = sorted({*tails, *range(gap, self.start, -layout.chunk)}, reverse=True)
        for unbroken in self._query.extra_keys.unbroken:  # A hit cannot end within these tokens.
            ends = [end for end in ends if end not in unbroken]
        while ends and not self.is_worthwhile(ends[-1]):
            ends.pop()
        return ends

    def _last_span(self, end: int) -> Span:
        """Return the one chunk whose absence most likely rules out this end."""
        layout = self._layout
        start = (end - 1) // layout.chunk * layout.chunk
        for group in layout.states or layout.windows_and_states:
            first = layout.first_needed(group, end)
            if max(first, layout.first_read(group, self._query.num_tokens)) < end:
                return Span(group, max(first, start), end)
        return Span((layout.full or layout.windows_and_states)[0], start, end)

    def _has_top(self) -> bool:
        return self.ends[:1] == [self.top] and bool(self.finder.tiers[self._last_span(self.top)])

    def _choose_probes(self, needed: list[Span]) -> list[Span]:
        """Choose what one probe asks about: the next whole chunks, and the likeliest ends."""
        if self._has_top():
            return []
        layout = self._layout
        finder = self.finder
        most = finder.probe_size
        if finder.sentinels:  # They may take up to half of the probe.
            most = max(most - finder.sentinels.num_probe_keys, (most + 1) // 2)
        likeliest = [self.top]
        if layout.windows_and_states:
            # A shared prefix's window or state was saved where the stored whole chunks end.
            likeliest.append(next((end for end in self.ends if end % layout.chunk == 0), 0))

        def rank(end: int) -> tuple[bool, bool, int]:
            """After the likeliest ends come checkpoints, and then the ends of blocks."""
            return end not in likeliest, end % layout.checkpoint > 0, end % layout.block

        chunks = [span for span in needed if not finder.tiers.get(span)][: most // 2]
        last_spans = map(self._last_span, sorted(self.ends, key=rank))
        lasts = [span for span in last_spans if not finder.tiers.get(span)]
        chosen = list(dict.fromkeys([*chunks, *lasts]))[:most]
        return list(filter(finder.is_worth_probing, chosen))

    # Second, lease the chunks of the furthest end.

    def lease_furthest(self) -> Steps:
        """Lease the longest hit that `find` has left possible, and set `hit`."""
        finder = self.finder
        tries = 0
        for end, spans, fitting in self._possible_hits():
            yield from finder.find(spans)
            if finder.probe_size:
                yield from finder.probe(list(filter(finder.is_worth_probing, spans)))
            if not all(map(finder.tiers.get, spans)) or self._rule_out_slow_reads(end, spans):
                continue
            fits = fitting == len(spans)
            if not fits and not fitting:  # The earlier hit serves as this stream's first batch.
                finder.release()
                self.hit = self._make_hit(end, [], spans)
                return
            head = spans if fits else first_batch(self._layout, spans, self.limits.free_room)
            # A stream must hold no more than its first batch, or the next ones find no room.
            if not fits or not all(span in finder.slots for span in head):
                tries += 1
                if tries > MAX_LEASES:
                    break
                yield from self.lease(head)
            if all(span in finder.slots for span in head):
                self.hit = self._make_hit(end, head, spans[len(head) :])
                return
        finder.release()

    def _possible_hits(self) -> Iterator[tuple[int, list[Span], int]]:
        """Yield each end that is still possible, its chunks, and how many of them fit the room."""
        layout = self._layout
        streams = self.limits.streams
        too_far = self.top + 1
        for end in self.ends:
            if end >= too_far or not self.finder.tiers[self._last_span(end)]:
                continue
            spans = layout.spans(end, after=self.start, tokens=self._query.num_tokens)
            tiers = list(map(self.finder.tiers.get, spans))
            usable = tiers.index(Tier.ABSENT) if Tier.ABSENT in tiers else len(spans)
            fitting = count_fitting(layout, spans, self.limits.free_room)
            can_stream = streams and count_fitting(layout, spans[:1], self.limits.room) > 0
            if fitting < usable and not can_stream:
                advice = "" if streams else ", or set kv_load_failure_policy to recompute"
                message = f"shortened a hit: raise cpu_size{advice}"
                self.note_fault("shortened_hits", MissReason.TOO_LARGE, message)
                usable = fitting
            if usable == len(spans):
                yield end, spans, fitting
            elif spans[usable].group in layout.full:
                too_far = spans[usable].stop  # Every end from there on needs this chunk too.

    def _rule_out_slow_reads(self, end: int, spans: list[Span]) -> bool:
        """Return whether reading this hit from the lower tiers would be slower than a prefill.

        If so, the chunks to be read count as absent, and a shorter hit may still come from memory.
        """
        found = self.finder.found
        if not found or not self.limits.prefill_rate:
            return False
        tiers = self.finder.tiers
        unread = [span for span in spans if found.rates[tiers[span]]]
        if not unread:
            return False
        reading = sum(self._layout.length(span) / found.rates[tiers[span]] for span in unread)
        # Without these chunks, the hit would end before the first of them.
        shorter_end = unread[0].start if unread[0].group in self._layout.full else 0
        if reading <= (end - max(shorter_end, self.start)) / self.limits.prefill_rate:
            return False
        message = "recomputes a prefix, which is faster than reading it"
        self.note_fault("slow_loads", MissReason.SLOW, message)
        for span in unread:
            self.finder.rule_out(span)
        return True

    def _make_hit(self, end: int, leased: list[Span], rest: list[Span]) -> Hit:
        read = self._query.memo.read
        sources = {span: read[span] for span in leased if span in read}
        sources |= {span: self.finder.tiers[span] for span in rest}
        slots = {span: self.finder.slots[span] for span in leased}
        size = sum(slot.length for slot in slots.values()) + slot_bytes(self._layout, rest)
        return Hit(end, size, slots, rest, sources=sources)
