"""Finds the longest prefix of a request that the store can put into memory, and leases it."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm import runtime
from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.monitor import Monitor
from ucm.store.chunk import slot_size
from ucm.store.connection import Call, Connection
from ucm.store.protocol import ABSENT, MAX_KEYS, MAX_TIMEOUT, MEMORY, REMOTE, Found, Slot

MIN_GAIN = 16  # Tokens. Fewer are computed sooner than the step that a load costs.
MAX_ENDS = 512  # Block ends tried for a model with windows or states.
MAX_LEASES = 4  # Tries, each after the last found a chunk gone.
PROBE_SECONDS = 1.0  # For the tiers that others write to, to say what they have.
PAUSE_SECONDS = (0.002, 0.05)  # Between looks for a prefiller's chunks: at first, and at most.
STEP_TOKENS = 16384  # Hashed in one step. A longer prompt takes several, so that no step is slow.
FIRST_CHUNKS = 16  # Of such a prompt, asked about first: a miss then costs no more.
WINDOWS = 4  # Parts of a stream that fit into the room for leases.


class Pause:
    def __init__(self, seconds: float) -> None:
        self._until = runtime.now() + seconds

    @property
    def done(self) -> bool:
        return runtime.now() >= self._until


class NextStep:
    done = False


Steps = Generator[Call | Pause | NextStep, None, None]


@dataclass
class Hit:
    end: int = 0
    slots: dict[Span, Slot] = field(default_factory=dict)
    lease: Call | None = None
    rest: list[Span] = field(default_factory=list)  # Stored, but not leased: the hit is a stream.


class Question(NamedTuple):
    """What a request asks for."""

    chain: Chain
    extra_keys: ExtraKeys
    tokens: int
    have: int  # On the device already.
    most: int  # Wanted beyond those.
    promised: int  # By a prefiller. Up to this end, chunks are waited for.
    read: dict[Span, int]  # The tier of each chunk read for it, kept from one lookup to the next.


class Limits(NamedTuple):
    room: int  # Bytes that it may lease.
    streams: bool  # Whether a hit may be larger than that.
    timeout: float
    prefill_rate: float  # Tokens per second, which a read must beat. 0 if unknown.


class Lookup:
    """`advance` until it is done, then read `hit`."""

    def __init__(
        self,
        connection: Connection,
        layout: ChunkLayout,
        question: Question,
        limits: Limits,
        monitor: Monitor | None,
    ) -> None:
        chain, extra_keys, tokens, have, most, promised, self._read = question
        self.room, self._streams, timeout, prefill_rate = limits
        self.connection, self.have = connection, have
        self.hit = Hit()
        self.miss = "absent"  # Why the hit goes no further.
        self.stored = 0  # Whole chunks of full attention up to here need no save.
        self.sources: dict[Span, int] = {}  # Tiers of the hit's chunks; memory if not named.
        self.done = False
        self.takes_long = False  # Its next answer is not worth waiting for within a step.
        self.found: Found | None = None  # The store's last answer.
        self._layout, self._chain, self._extra_keys, self._monitor = (
            layout,
            chain,
            extra_keys,
            monitor,
        )
        self._tokens = tokens
        self._top = layout.reach(tokens, min(extra_keys.limit, have + most + layout.lookahead))
        if self._top < layout.reach(tokens, tokens):
            self.miss = "unkeyable" if extra_keys.limit <= have + most else "not_wanted"
        self._promised = min(promised, self._top) // layout.grain * layout.grain
        self._timeout, self._deadline = timeout, runtime.now() + timeout
        self._prefill_rate = 0.0 if promised else prefill_rate  # A decoder is not there to prefill.
        self._rates = [0.0] * (REMOTE + 1)
        self._probes = 0
        self._tiers: dict[Span, int] = {}
        self._probed: set[Span] = set()
        self._steps = self._run()
        self._call: Call | Pause | NextStep | None = None

    def advance(self, new_step: bool = False) -> bool:
        """Go on as far as the replies allow. True if that sent a new call."""
        sent = False
        while not self.done and (self._call is None or self._call.done):
            self._call = next(self._steps, None)
            self.done, sent = self._call is None, True
        if new_step and isinstance(self._call, NextStep):
            self._call.done = True
        return sent and not self.done

    def release(self) -> None:
        self._end_lease()
        self.done = True

    def bytes_read(self) -> int:
        return self.size(self.sources)

    def size(self, spans: Iterable[Span]) -> int:
        return sum(slot_size(self._layout.length(span)) for span in spans)

    def window(self, spans: list[Span]) -> list[Span]:
        """The first part of a stream of these."""
        return spans[: self._fit(spans, self.room // WINDOWS) or 1]

    def lease_part(self, spans: list[Span]) -> Call:
        """It may have to wait for the reads of the parts before it."""
        return self._call_lease(spans, min(WINDOWS * self._timeout, MAX_TIMEOUT))

    def _run(self) -> Steps:
        layout = self._layout
        if not self._worthwhile(self._top):
            return
        whole = layout.spans(self._top // layout.chunk * layout.chunk, layout.full)
        needed = [span for span in whole if span.stop > self.have]
        yield from self._find_run(whole)
        if self._worthwhile(self._promised):
            yield from self._await_prefiller()
        frontier = None
        while frontier != (frontier := self._first_gap(needed)):
            yield from self._reach(frontier)
            ends = self._ends(frontier)
            yield from self._find([self._last_span(end) for end in ends])
            if self._probes:  # One round trip, unless it finds something.
                yield from self._probe(self._likeliest(needed, ends))
                yield from self._find_run(needed)
        if self.found and not self.found.readable:
            self.miss = "paused" if self.found.paused else "unavailable"
        yield from self._next_step_if_long(frontier or 0)
        yield from self._lease_furthest(ends)
        self.stored = self._first_gap(whole) if layout.full else 0
        yield from self._next_step_if_long(self.hit.end)

    def _lease_furthest(self, ends: list[int]) -> Steps:
        leases = 0
        for end, spans, fits in self._fitting(ends):
            yield from self._next_step_if_long(end)
            yield from self._find(spans)
            if self._probes:
                yield from self._probe([span for span in spans if self._unknown(span)])
            if not all(map(self._tiers.get, spans)) or self._slower_than_prefill(end, spans):
                continue
            head = spans if fits else self.window(spans)
            if not all(span in self.hit.slots for span in head):
                if (leases := leases + 1) > MAX_LEASES:
                    break
                yield from self._lease(head)
            slots = self.hit.slots
            if len(own := {span: slots[span] for span in head if span in slots}) == len(head):
                self.hit = Hit(end, own, self.hit.lease, spans[len(head) :])
                self.sources = {span: self._read[span] for span in head if span in self._read}
                self.sources |= {span: self._tiers[span] for span in self.hit.rest}
                return
        self._end_lease()

    def _await_prefiller(self) -> Steps:
        spans = self._layout.spans(self._promised, after=self.have)
        yield from self._reach(self._promised)
        yield from self._find(spans)
        pause, fetching = PAUSE_SECONDS[0], False
        while missing := [span for span in spans if not self._tiers[span]]:
            if not (self.found and self.found.readable) or runtime.now() > self._deadline:
                self._note("late_handovers", "slow", "recomputes what a prefiller did not deliver")
                break
            yield from self._probe(missing[: self._probes or None])
            if not self._tiers[missing[0]]:
                ready = [s for s in spans[: spans.index(missing[0])] if self._tiers[s] > MEMORY]
                if ready and not fetching:  # Read those while the rest is on its way.
                    yield from self._lease(ready[: self._fit(ready, self.room)])
                    self._end_lease()  # Others may need the room meanwhile.
                    fetching = True
                yield from self._wait(Pause(pause))
                pause = min(1.5 * pause, PAUSE_SECONDS[1])
        self._deadline = runtime.now() + self._timeout

    # What to ask about.

    def _unknown(self, span: Span) -> bool:
        return not self._tiers.get(span) and span not in self._probed

    def _likeliest(self, whole: list[Span], ends: list[int]) -> list[Span]:
        """As many as one probe may ask about: the next whole chunks, and the likeliest ends."""
        layout = self._layout
        if ends and ends[0] == self._top and self._tiers[self._last_span(ends[0])]:
            return []
        ranked = sorted(
            ends, key=lambda e: (e != self._top, e % layout.checkpoint > 0, e % layout.block)
        )
        chunks = list(filter(self._unknown, whole))[: self._probes // 2]
        lasts = filter(self._unknown, map(self._last_span, ranked))
        return list(dict.fromkeys([*chunks, *lasts]))[: self._probes]

    def _worthwhile(self, end: int) -> bool:
        return min(end, self._tokens - 1) - self.have >= min(MIN_GAIN, self._layout.block - 1)

    def _first_gap(self, spans: Iterable[Span]) -> int:
        whole = self._top // self._layout.chunk * self._layout.chunk
        return next((span.start for span in spans if not self._tiers.get(span)), whole)

    def _ends(self, frontier: int) -> list[int]:
        """Where a hit might end, furthest first: after a whole chunk, or after a short one."""
        layout = self._layout
        last = min(frontier + layout.chunk - layout.grain, self._top)
        # A window or a state is kept where a prompt or a reply once ended, which may lie far back.
        first = max(last - MAX_ENDS * layout.grain, 0) if layout.local else frontier
        short = range(max(first, self.have) + layout.grain, last + 1, layout.grain)
        self._chain.prepare(short)
        ends = sorted({*short, *range(frontier, self.have, -layout.chunk)}, reverse=True)
        for span in self._extra_keys.unbroken:
            ends = [end for end in ends if end not in span]
        while ends and not self._worthwhile(ends[-1]):
            ends.pop()
        return ends

    def _last_span(self, end: int) -> Span:
        """The one chunk whose absence most likely rules out this end."""
        layout = self._layout
        start = (end - 1) // layout.chunk * layout.chunk
        for group in layout.states or layout.local:
            if (first := layout.first_needed(group, end)) < end:
                return Span(group, max(first, start), end)
        return Span((layout.full or layout.local)[0], start, end)

    def _fitting(self, ends: list[int]) -> Iterator[tuple[int, list[Span], bool]]:
        """Those ends that are still possible, with their chunks and whether these fit the room."""
        layout, too_far = self._layout, self._top + 1
        for end in ends:
            if end >= too_far or not self._tiers[self._last_span(end)]:
                continue
            spans = layout.spans(end, after=self.have)
            bad = next((n for n, s in enumerate(spans) if self._tiers.get(s) == ABSENT), len(spans))
            fit = self._fit(spans, self.room)
            if fit < bad and not (self._streams and fit):
                advice = "" if self._streams else ", or set kv_load_failure_policy to recompute"
                self._note(
                    "shortened_hits", "too_large", f"shortened a hit: raise cpu_size{advice}"
                )
                bad = fit
            if bad == len(spans):
                yield end, spans, fit == len(spans)
            else:  # Every end from here on needs this chunk of full attention too.
                too_far = spans[bad].stop if spans[bad].group in layout.full else end

    def _fit(self, spans: list[Span], room: int) -> int:
        """How many of the first do."""
        if len(spans) * slot_size(self._layout.longest) <= room:
            return len(spans)
        for count, span in enumerate(spans):
            if (room := room - slot_size(self._layout.length(span))) < 0:
                return count
        return len(spans)

    def _slower_than_prefill(self, end: int, spans: list[Span]) -> bool:
        """If so, the chunks to be read count as absent, and a shorter hit may come from memory."""
        rates = {span: rate for span in spans if (rate := self._rates[self._tiers[span]])}
        if not rates or not self._prefill_rate:
            return False
        reading = sum(self._layout.length(span) / rate for span, rate in rates.items())
        # Without these chunks the hit would end before the first of them.
        head = next(iter(rates))
        first = head.start if head.group in self._layout.full else 0
        if reading <= (end - max(first, self.have)) / self._prefill_rate:
            return False
        self._note("slow_loads", "slow", "recomputes a prefix, which is faster than reading it")
        self._tiers.update(dict.fromkeys(rates, ABSENT))
        self._probed.update(rates)
        return True

    def _note(self, fault: str, miss: str, message: str) -> None:
        self.miss = miss
        if self._monitor:
            self._monitor.note(fault, message)

    # Asking, and waiting.

    def _find_run(self, spans: list[Span]) -> Steps:
        """As far as the first that the hit needs and the store lacks."""
        most = max(STEP_TOKENS // self._layout.chunk, 1) * len(self._layout.full)
        size = FIRST_CHUNKS if len(spans) > most else len(spans)
        start = 0
        while some := spans[start : start + size]:
            yield from self._reach(some[-1].stop)
            yield from self._find(some)
            if any(span.stop > self.have and not self._tiers[span] for span in some):
                break
            start, size = start + size, most

    def _reach(self, position: int) -> Steps:
        """Hash this far, a step's worth at a time."""
        while position - self._chain.hashed > STEP_TOKENS + self._layout.chunk:
            self._chain.hash_to(self._chain.hashed + STEP_TOKENS)
            yield from self._next_step()

    def _next_step_if_long(self, tokens: int) -> Steps:
        if tokens - self.have > STEP_TOKENS:
            yield from self._next_step()

    def _next_step(self) -> Steps:
        began = runtime.now()
        yield from self._wait(NextStep())
        self._deadline += runtime.now() - began  # That was no wait for storage.

    def _wait(self, until: Call | Pause | NextStep, long: bool = True) -> Steps:
        self.takes_long = long
        yield until
        self.takes_long = False

    def _find(self, spans: list[Span]) -> Steps:
        unknown = [span for span in spans if span not in self._tiers]
        self._tiers.update(dict.fromkeys(unknown, ABSENT))
        if unknown := unknown[:MAX_KEYS]:
            yield from self._ask(unknown, "find")

    def _probe(self, spans: list[Span]) -> Steps:
        self._probed.update(spans)
        if spans := spans[:MAX_KEYS]:
            left = max(self._deadline - runtime.now(), 0.0)
            yield from self._ask(spans, "probe", min(left, PROBE_SECONDS))

    def _ask(self, spans: list[Span], name: str, *arguments: float) -> Steps:
        call = self.connection.call(name, [self._chain.key(s) for s in spans], *arguments)
        yield from self._next_step_if_long(self._top if name == "find" else 0)
        yield from self._wait(call, long=name == "probe")
        if call.error:
            self._probes, self.found, self.miss = 0, None, "unavailable"
            return
        self.found = Found(*call.result)
        tiers, self._rates, self._probes, *_ = self.found
        self._tiers.update(zip(spans, tiers, strict=True))

    def _call_lease(self, spans: list[Span], timeout: float) -> Call:
        return self.connection.call("lease", [self._chain.key(span) for span in spans], timeout)

    def _lease(self, spans: list[Span]) -> Steps:
        tiers, before = self._tiers, self.hit.lease
        call = self._call_lease(spans, max(self._deadline - runtime.now(), 0.0))
        self.hit = Hit(lease=call)
        if before:
            self.connection.release(before)
        self._read |= (lower := {span: tiers[span] for span in spans if tiers[span] > MEMORY})
        yield from self._next_step_if_long(spans[-1].stop if spans else 0)
        yield from self._wait(call, long=bool(lower))
        for span, answer in zip(spans, call.result or [None] * len(spans), strict=True):
            if answer and (slot := Slot(*answer)).length == self._layout.length(span):
                self.hit.slots[span], tiers[span] = slot, MEMORY
                if slot.tier > MEMORY:
                    self._read[span] = slot.tier
            else:
                tiers[span] = ABSENT
                self._probed.add(span)
                self.miss = "unavailable" if call.error else "unreadable"
        if len(self.hit.slots) < len(spans) and runtime.now() >= self._deadline:
            self._note("late_loads", "slow", "shortened a hit at load_timeout")

    def _end_lease(self) -> None:
        if self.hit.lease:
            self.connection.release(self.hit.lease)
        self.hit = Hit()
