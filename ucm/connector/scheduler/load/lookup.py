"""Finds the longest prefix of a request that the store can put into memory, and leases it.

A lookup is a generator that yields whatever it waits for, so it can span steps. One that stays in
memory ends within the step that asks: the store finds and leases its chunks in one message.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ucm import runtime
from ucm.connector.features.events.partial_match import PartialMatches
from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.keys.manager import OtherRoot
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.keyring import Keyring
from ucm.metrics import MissReason
from ucm.monitor import Monitor
from ucm.store.calls import Call, Caller
from ucm.store.chunk import slot_size
from ucm.store.protocol import MAX_KEYS, MAX_TIMEOUT, Found, Slot, Tier

MIN_GAIN = 16  # Tokens. A shorter hit is not worth a lookup.
MAX_ENDS = 512  # Block ends that are tried for a model with windows or states.
MAX_LEASES = 4  # Tries, each after the last one found a chunk gone.
PROBE_SECONDS = 1.0  # The tiers that others write to get this long to say what they have.
ABSENCE_SECONDS = 5.0  # How long to trust that those tiers still lack a chunk.
PAUSE_SECONDS = (0.002, 0.05)  # Between looks for a prefiller's chunks: at first, and at most.
MAX_SPANS = MAX_KEYS * 3 // 4  # In one message. The rest is room for the witnesses of other roots.
WINDOWS = 4  # Parts of a stream that fit into the room for leases.

Lease = Call[list[Slot | None]]


class Awaited(Protocol):
    @property
    def done(self) -> bool: ...


class Pause:
    def __init__(self, seconds: float) -> None:
        self._until = runtime.now() + seconds

    @property
    def done(self) -> bool:
        return runtime.now() >= self._until


class MoreTime:
    """The step's time for hashing is used up."""

    done = False


Steps = Generator[Awaited, None, None]


@dataclass
class Learned:
    """What one lookup of a request leaves to the next, as the prefetcher's does to vLLM's."""

    read: dict[Span, Tier] = field(default_factory=dict)  # Chunks read from a lower tier for it.
    absent: dict[Span, float] = field(default_factory=dict)  # When a probe did not find a chunk.
    probed_by: Caller | None = None  # Another connection may look in more places.


@dataclass
class Hit:
    end: int = 0
    size: int = 0  # Bytes.
    slots: dict[Span, Slot] = field(default_factory=dict)  # Verified and leased.
    rest: list[Span] = field(default_factory=list)  # Stored, but not leased: the hit is a stream.
    # Another prompt's chunk, verified and leased, of which only the blocks before `end` are right.
    donated: dict[Span, Slot] = field(default_factory=dict)
    sources: dict[Span, Tier] = field(default_factory=dict)  # Of the chunks not found in memory.


class Question(NamedTuple):
    """What a request asks for."""

    chain: Chain
    extra_keys: ExtraKeys
    num_tokens: int
    num_computed_tokens: int  # On the device already.
    max_load_tokens: int  # Wanted beyond those.
    promised: int  # A prefiller is publishing the tokens up to here, so they are waited for.
    learned: Learned
    other_roots: Sequence[OtherRoot] = ()  # Under which the same chunks may be stored.
    donors: PartialMatches | None = None
    barred: frozenset[Tier] = frozenset()  # Chunks in these tiers count as absent.


class Limits(NamedTuple):
    room: int  # Bytes that the lookup may lease.
    streams: bool  # Whether a hit may be larger than that.
    timeout: float  # Seconds that it may wait for storage.
    prefill_rate: float  # Tokens per second, which a read must beat. 0 if unknown.


class Lookup:
    """`advance` until it is done, then read `hit`."""

    def __init__(
        self,
        connection: Caller,
        layout: ChunkLayout,
        question: Question,
        limits: Limits,
        monitor: Monitor | None,
    ) -> None:
        self.connection, self.question, self.room = connection, question, limits.room
        self.hit = Hit()
        self.miss = MissReason.ABSENT  # Why the hit goes no further.
        self.stored = 0  # Whole chunks of full attention up to this token need no save.
        self.ends: list[int] = []  # Where full attention would let a hit end, furthest first.
        self.found: Found | None = None  # The store's last answer.
        self.done = False
        self.takes_long = False  # What it waits for is not worth waiting for within a step.
        self._layout, self._limits, self._monitor = layout, limits, monitor
        self.keyring = Keyring(layout, question.chain, question.other_roots)
        self._learned = question.learned
        self._computed, tokens = question.num_computed_tokens, question.num_tokens
        keyable, wanted = question.extra_keys.limit, self._computed + question.max_load_tokens
        self._top = layout.reach(tokens, min(keyable, wanted + layout.lookahead))  # Furthest end.
        if self._top < layout.reach(tokens, tokens):
            self.miss = MissReason.UNKEYABLE if keyable <= wanted else MissReason.NOT_WANTED
        now = runtime.now()
        self._deadline = now + limits.timeout  # For storage.
        self._hash_until = 0.0
        self._tiers: dict[Span, Tier] = {}  # Of every chunk that the store was asked about.
        if self._learned.probed_by is not connection:
            self._learned.probed_by, self._learned.absent = connection, {}
        self._probed = {
            span for span, at in self._learned.absent.items() if now - at < ABSENCE_SECONDS
        }
        self.calls: list[Call[Any]] = []  # Those that may hold leases.
        self._slots: dict[Span, Slot] = {}  # What those calls hold.
        self._steps = self._run()
        self._awaited: Awaited | None = None

    def advance(self, hash_until: float) -> bool:
        """Go on as far as the replies allow, and hash no longer than until that time. True if the
        lookup now waits for something new."""
        self._hash_until, moved = hash_until, False
        if isinstance(self._awaited, MoreTime):
            self._awaited.done = runtime.now() < hash_until
        while not self.done and (self._awaited is None or self._awaited.done):
            self._awaited = next(self._steps, None)
            self.done, moved = self._awaited is None, True
        return moved and not self.done

    @property
    def is_short(self) -> bool:
        """The store has answered, and the hit ends before it could."""
        return bool(self.found) and self.hit.end < self._top

    def lacking(self) -> Iterator[Span]:
        """The chunks that it has looked for in vain."""
        yield from (span for span, tier in self._tiers.items() if not tier)

    def release(self) -> None:
        self._end_leases()
        self.done = True

    def size(self, spans: Iterable[Span]) -> int:
        """The bytes of their slots."""
        return sum(slot_size(self._layout.length(span)) for span in spans)

    def window(self, spans: list[Span]) -> list[Span]:
        """The first part of a stream of these."""
        return spans[: self._fit(spans, self.room // WINDOWS) or 1]

    def lease_part(self, spans: list[Span]) -> Lease:
        """For a stream. It may have to wait for the reads of the parts before it."""
        timeout = min(WINDOWS * self._limits.timeout, MAX_TIMEOUT)
        return self.connection.lease(self.keyring.keys(spans), timeout)

    def _run(self) -> Steps:
        layout = self._layout
        if not self._worthwhile(self._top):
            return
        whole = layout.spans(self._top // layout.chunk * layout.chunk, layout.full)
        needed = [span for span in whole if span.stop > self._computed]
        yield from self._find_run(whole)
        promised = min(self.question.promised, self._top) // layout.alignment * layout.alignment
        if self._worthwhile(promised) and not self._in_memory_only:
            yield from self._await_prefiller(promised)
        yield from self._find_ends(needed)
        while not self._found_top and (chain := self.keyring.next_chain()):
            self._turn_to(chain)
            yield from self._find_run(needed)
            yield from self._find_ends(needed)
        if self.found and not self.found.readable:
            self.miss = MissReason.PAUSED if self.found.paused else MissReason.UNAVAILABLE
        yield from self._lease_furthest(self.ends)
        # What was found under another root is saved again, under the engine's own.
        borrowed = [span.start for span in self.keyring.borrowed(whole)[:1]]
        self.stored = min([self._first_gap(whole), *borrowed]) if layout.full else 0
        donors = None if self.question.barred else self.question.donors  # Their tier is unknown.
        if donors and self.miss is MissReason.ABSENT and not self.hit.rest:
            yield from self._lease_donor(donors)

    def _lease_donor(self, donors: PartialMatches) -> Steps:
        """Go on into a chunk that only begins like the prompt's."""
        layout, hit = self._layout, self.hit
        reached = max(hit.end, self._computed)
        start = reached // layout.chunk * layout.chunk
        span = Span(layout.full[0], start, start + layout.chunk)
        end, key = donors.find(self.question.chain, start, self._top, self.question.extra_keys)
        fits = self.size([*self._slots, span]) <= self.room
        if end <= reached or not self._worthwhile(end) or not fits:
            return
        call = self.connection.lease([key], max(self._deadline - runtime.now(), 0.0))
        self.calls.append(call)
        yield from self._wait(call, long=call.relayed)
        if call.result and (slot := call.result[0]) and slot.length == layout.length(span):
            slots = {each: leased for each, leased in hit.slots.items() if each.start < start}
            sources = {each: tier for each, tier in hit.sources.items() if each.start < start}
            sources[span], size = slot.tier, hit.size + slot.length
            self.hit = Hit(end, size, slots, donated={span: slot}, sources=sources)

    def _find_ends(self, needed: list[Span]) -> Steps:
        frontier = None
        while frontier != (frontier := self._first_gap(needed)):
            yield from self._hash_to(frontier)
            self.ends = ends = self._ends(frontier)
            # Of the many windows or states that may be found here, a hit needs only one.
            yield from self._find(
                list(map(self._last_span, ends)), lease=not self._layout.windows_and_states
            )
            if self._probe_size:  # One round trip, unless it finds something.
                yield from self._probe(self._likeliest(needed, ends))
                yield from self._find_run(needed)

    def _turn_to(self, chain: Chain) -> None:
        """Seek what is still lacking under another root."""
        self.keyring.turn_to(chain, self._tiers)
        self._tiers = {span: tier for span, tier in self._tiers.items() if tier}
        self._probed = set()

    def _lease_furthest(self, ends: list[int]) -> Steps:
        tries = 0
        for end, spans, fits in self._fitting(ends):
            self.keyring.turn_to(self.keyring.chain_of(self._last_span(end)), self._tiers)
            yield from self._find(spans)
            if self._probe_size:
                yield from self._probe([span for span in spans if self._unknown(span)])
            if not all(map(self._tiers.get, spans)) or self._slower_than_prefill(end, spans):
                continue
            head = spans if fits else self.window(spans)
            # A stream must hold no more than its first part, or the next ones find no room.
            if not fits or not all(span in self._slots for span in head):
                if (tries := tries + 1) > MAX_LEASES:
                    break
                yield from self._lease(head)
            if all(span in self._slots for span in head):
                read, rest = self._learned.read, spans[len(head) :]
                sources = {span: read[span] for span in head if span in read}
                sources |= {span: self._tiers[span] for span in rest}
                slots = {span: self._slots[span] for span in head}
                size = sum(slot.length for slot in slots.values()) + self.size(rest)
                self.hit = Hit(end, size, slots, rest, sources=sources)
                return
        self._end_leases()

    def _await_prefiller(self, promised: int) -> Steps:
        # The prefiller may lack the first chunk of a drafter's window, so that is not waited for.
        tokens = self.question.num_tokens + self._layout.chunk
        spans = self._layout.spans(promised, after=self._computed, tokens=tokens)
        yield from self._hash_to(promised)
        yield from self._find(spans)
        pause, fetching = PAUSE_SECONDS[0], False
        while missing := [span for span in spans if not self._tiers[span]]:
            self._end_leases()  # Others may need the room meanwhile.
            if not (self.found and self.found.readable) or runtime.now() > self._deadline:
                message = "recomputes what a prefiller did not deliver"
                self._note("late_handovers", MissReason.SLOW, message)
                break
            yield from self._probe(missing[: self.found.probes or None])
            if not self._tiers[missing[0]]:
                arrived = spans[: spans.index(missing[0])]
                unread = [span for span in arrived if self._tiers[span] > Tier.MEMORY]
                if unread and not fetching:  # Read those while the rest is on its way.
                    yield from self._lease(unread[: self._fit(unread, self.room)])
                    self._end_leases()
                    fetching = True
                yield from self._wait(Pause(pause), long=True)
                pause = min(1.5 * pause, PAUSE_SECONDS[1])
        self._deadline = runtime.now() + self._limits.timeout

    # What to ask about.

    @property
    def _probe_size(self) -> int:
        """How many keys one probe should ask about. 0 if no tier could know more than the store."""
        return self.found.probes if self.found and not self._in_memory_only else 0

    @property
    def _in_memory_only(self) -> bool:
        return self.question.barred >= {Tier.DISK, Tier.REMOTE}

    @property
    def _found_top(self) -> bool:
        return self.ends[:1] == [self._top] and bool(self._tiers[self._last_span(self._top)])

    def _unknown(self, span: Span) -> bool:
        return not self._tiers.get(span) and span not in self._probed

    def _likeliest(self, whole: list[Span], ends: list[int]) -> list[Span]:
        """As many as one probe may ask about: the next whole chunks, and the likeliest ends."""
        layout, size = self._layout, self._probe_size
        most = max(size - self.keyring.probe_witnesses, (size + 1) // 2)
        if self._found_top:
            return []
        # A shared prefix was saved where the stored whole chunks end.
        shared = (
            next((end for end in ends if end % layout.chunk == 0), 0)
            if layout.windows_and_states
            else 0
        )
        ranked = sorted(
            ends,
            key=lambda end: (
                end not in (self._top, shared),
                end % layout.checkpoint > 0,
                end % layout.block,
            ),
        )
        chunks = [span for span in whole if not self._tiers.get(span)][: most // 2]
        lasts = [span for span in map(self._last_span, ranked) if not self._tiers.get(span)]
        return list(filter(self._unknown, list(dict.fromkeys([*chunks, *lasts]))[:most]))

    def _worthwhile(self, end: int) -> bool:
        gain = min(end, self.question.num_tokens - 1) - self._computed
        return end > self._layout.replay and gain >= min(MIN_GAIN, self._layout.block - 1)

    def _first_gap(self, spans: Iterable[Span]) -> int:
        whole = self._top // self._layout.chunk * self._layout.chunk
        return next((span.start for span in spans if not self._tiers.get(span)), whole)

    def _ends(self, frontier: int) -> list[int]:
        """Where a hit might end, furthest first: after a whole chunk, or after a tail."""
        layout = self._layout
        last = min(frontier + layout.chunk - layout.alignment, self._top)
        # A window or a state is kept where a prompt or a reply once ended, which may lie far back.
        first = (
            max(last - MAX_ENDS * layout.alignment, 0) if layout.windows_and_states else frontier
        )
        tails = range(max(first, self._computed) + layout.alignment, last + 1, layout.alignment)
        self.keyring.chain.prepare(tails)
        ends = sorted({*tails, *range(frontier, self._computed, -layout.chunk)}, reverse=True)
        for span in self.question.extra_keys.unbroken:
            ends = [end for end in ends if end not in span]
        while ends and not self._worthwhile(ends[-1]):
            ends.pop()
        return ends

    def _last_span(self, end: int) -> Span:
        """The one chunk whose absence most likely rules out this end."""
        layout = self._layout
        start = (end - 1) // layout.chunk * layout.chunk
        for group in layout.states or layout.windows_and_states:
            first = layout.first_needed(group, end)
            if max(first, layout.first_read(group, self.question.num_tokens)) < end:
                return Span(group, max(first, start), end)
        return Span((layout.full or layout.windows_and_states)[0], start, end)

    def _fitting(self, ends: list[int]) -> Iterator[tuple[int, list[Span], bool]]:
        """Those ends that are still possible, with their chunks and whether these fit the room."""
        layout, too_far, streams = self._layout, self._top + 1, self._limits.streams
        for end in ends:
            if end >= too_far or not self._tiers[self._last_span(end)]:
                continue
            spans = layout.spans(end, after=self._computed, tokens=self.question.num_tokens)
            tiers = list(map(self._tiers.get, spans))
            bad = tiers.index(Tier.ABSENT) if Tier.ABSENT in tiers else len(spans)
            fit = self._fit(spans, self.room)
            if fit < bad and not (streams and fit):
                advice = "" if streams else ", or set kv_load_failure_policy to recompute"
                message = f"shortened a hit: raise cpu_size{advice}"
                self._note("shortened_hits", MissReason.TOO_LARGE, message)
                bad = fit
            if bad == len(spans):
                yield end, spans, fit == len(spans)
            else:  # Every end from here on needs this chunk of full attention too.
                too_far = spans[bad].stop if spans[bad].group in layout.full else end

    def _fit(self, spans: list[Span], room: int) -> int:
        """How many of the first spans fit into so many bytes."""
        if len(spans) * slot_size(self._layout.longest) <= room:
            return len(spans)
        for count, span in enumerate(spans):
            if (room := room - slot_size(self._layout.length(span))) < 0:
                return count
        return len(spans)

    def _slower_than_prefill(self, end: int, spans: list[Span]) -> bool:
        """If so, the chunks to be read count as absent, and a shorter hit may come from memory."""
        # A decoder is not there to prefill.
        if not self.found or not self._limits.prefill_rate or self.question.promised:
            return False
        rates = {span: rate for span in spans if (rate := self.found.rates[self._tiers[span]])}
        if not rates:
            return False
        reading = sum(self._layout.length(span) / rate for span, rate in rates.items())
        # Without these chunks the hit would end before the first of them.
        head = next(iter(rates))
        first = head.start if head.group in self._layout.full else 0
        if reading <= (end - max(first, self._computed)) / self._limits.prefill_rate:
            return False
        message = "recomputes a prefix, which is faster than reading it"
        self._note("slow_loads", MissReason.SLOW, message)
        self._tiers.update(dict.fromkeys(rates, Tier.ABSENT))
        self._probed.update(rates)
        return True

    def _note(self, fault: str, miss: MissReason, message: str) -> None:
        self.miss = miss
        if self._monitor:
            self._monitor.note(fault, message)

    # Asking, and waiting.

    def _find_run(self, spans: list[Span]) -> Steps:
        """As far as the first that the hit needs and the store lacks. What is hashed is asked about
        first, so that a long prompt which misses never waits for the rest of its hashes."""
        deadline = 0.0
        while spans:
            hashed = self.keyring.chain.hash_until(spans[-1].stop, deadline)
            some = [span for span in spans if span.stop <= hashed]
            yield from self._find(some)
            if any(span.stop > self._computed and not self._tiers[span] for span in some):
                break
            if spans := spans[len(some) :]:
                yield from self._await_more_time()
            deadline = self._hash_until

    def _hash_to(self, position: int) -> Steps:
        while self.keyring.chain.hash_until(position, self._hash_until) < position:
            yield from self._await_more_time()

    def _await_more_time(self) -> Steps:
        began = runtime.now()
        if began >= self._hash_until:
            yield from self._wait(MoreTime(), long=True)
            self._deadline += runtime.now() - began  # That was no wait for storage.

    def _wait(self, awaited: Awaited, long: bool) -> Steps:
        self.takes_long = long
        yield awaited
        self.takes_long = False

    def _find(self, spans: list[Span], lease: bool = True) -> Steps:
        """With `lease`, those that are in memory and not on the device are leased at once."""
        spans = [span for span in spans if span not in self._tiers]
        self._tiers.update(dict.fromkeys(spans, Tier.ABSENT))
        if not (spans := spans[:MAX_SPANS]):
            return
        first = sum(span.stop <= self._computed for span in spans) if lease else len(spans)
        room = self.room - sum(slot_size(slot.length) for slot in self._slots.values())
        witnesses = self.keyring.witnesses(spans, self._top, probe=False)
        keys = witnesses + self.keyring.keys(spans)
        call = self.connection.find(keys, len(witnesses) + first, room)
        self.calls.append(call)
        yield from self._wait(call, long=call.relayed)
        found = call.result
        slots = found.slots if found else ()
        self._hear(spans, found)
        for span, slot in zip(spans, slots[len(witnesses) :], strict=False):
            if slot and slot.length == self._layout.length(span):
                self._slots[span] = slot

    def _probe(self, spans: list[Span]) -> Steps:
        self._probed.update(spans)
        if not (spans := spans[:MAX_SPANS]):
            return
        timeout = min(max(self._deadline - runtime.now(), 0.0), PROBE_SECONDS)
        keys = self.keyring.witnesses(spans, self._top, probe=True) + self.keyring.keys(spans)
        yield from self._wait(call := self.connection.probe(keys, timeout), long=True)
        self._hear(spans, call.result)
        if self.found and self.found.readable and self.keyring.chain is self.keyring.own:
            absent = [span for span in spans if not self._tiers[span]]
            self._learned.absent.update(dict.fromkeys(absent, runtime.now()))

    def _hear(self, spans: list[Span], found: Found | None) -> None:
        self.found = found
        if found:
            tiers = map(_TIERS.__getitem__, self.keyring.hear(found.tiers))
            self._tiers.update(zip(spans, tiers, strict=True))
            for span in spans if self.question.barred else ():
                if self._tiers[span] in self.question.barred:
                    self._tiers[span], self.miss = Tier.ABSENT, MissReason.NOT_WANTED
        else:
            self.miss = MissReason.UNAVAILABLE

    def _lease(self, spans: list[Span]) -> Steps:
        """Have these read into memory. The new lease replaces all earlier ones."""
        tiers, read = self._tiers, self._learned.read
        call = self.connection.lease(
            self.keyring.keys(spans), max(self._deadline - runtime.now(), 0.0)
        )
        self._end_leases()
        self.calls.append(call)
        read |= (lower := {span: tiers[span] for span in spans if tiers[span] > Tier.MEMORY})
        yield from self._wait(call, long=bool(lower) or call.relayed)
        for span, slot in zip(spans, call.result or [None] * len(spans), strict=True):
            if slot and slot.length == self._layout.length(span):
                self._slots[span], tiers[span] = slot, Tier.MEMORY
                if slot.tier > Tier.MEMORY:
                    read[span] = slot.tier
            else:
                tiers[span] = Tier.ABSENT
                self._probed.add(span)
                self.miss = MissReason.UNAVAILABLE if call.error else MissReason.UNREADABLE
        if len(self._slots) < len(spans) and runtime.now() >= self._deadline:
            self._note("late_loads", MissReason.SLOW, "shortened a hit at load_timeout")

    def _end_leases(self) -> None:
        while self.calls:
            self.connection.release(self.calls.pop())
        self._slots = {}


_TIERS = list(Tier)  # By number. Indexing is ten times quicker than calling the enum.
