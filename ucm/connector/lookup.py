"""Finds the longest prefix of a request that the store can put into memory, and leases it."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field

from ucm import runtime
from ucm.connector.content import Content
from ucm.connector.grid import Grid, Span
from ucm.connector.keys import Chain
from ucm.store.chunk import slot_size
from ucm.store.connection import Call, Connection
from ucm.store.protocol import ABSENT, LEASE_SHARE, MAX_KEYS, MEMORY, REMOTE, Found, Slot

MIN_GAIN = 16  # Tokens. Fewer are computed sooner than the step that a load costs.
MAX_ENDS = 512  # Block ends tried for a model with windows or states.
MAX_LEASES = 4  # Tries, each after the last found a chunk gone.
PROBE_SECONDS = 1.0  # For the tiers that others write to, to say what they have.
PAUSE_SECONDS = (0.002, 0.05)  # Between looks for a prefiller's chunks: at first, and at most.


class Pause:
    def __init__(self, seconds: float) -> None:
        self._until = runtime.now() + seconds

    @property
    def done(self) -> bool:
        return runtime.now() >= self._until


Steps = Generator[Call | Pause, None, None]


@dataclass
class Hit:
    end: int = 0
    slots: dict[Span, Slot] = field(default_factory=dict)
    lease: Call | None = None


class Lookup:
    """`have` tokens are on the device already. `advance` until it is done, then read `hit`.

    A prefiller may have `promised` the tokens up to some end, which are then waited for."""

    def __init__(
        self,
        connection: Connection,
        grid: Grid,
        chain: Chain,
        content: Content,
        faults: runtime.Faults,
        *,
        have: int,
        tokens: int,
        timeout: float,
        prefill_rate: float,
        promised: int = 0,
    ) -> None:
        self.connection, self.have = connection, have
        self.hit = Hit()
        self.stored = 0  # Whole chunks of full attention up to here need no save.
        self.done = False
        self.waits_for_storage = False
        self.found: Found | None = None  # The store's last answer.
        self._grid, self._chain, self._content, self._faults = grid, chain, content, faults
        self._tokens = tokens
        self._top = grid.reach(tokens, content.limit)
        self._promised = min(promised, self._top) // grid.grain * grid.grain
        self._timeout, self._deadline = timeout, runtime.now() + timeout
        self._prefill_rate = 0.0 if promised else prefill_rate  # A decoder is not there to prefill.
        self._rates = [0.0] * (REMOTE + 1)
        self._probes = 0
        self._tiers: dict[Span, int] = {}
        self._probed: set[Span] = set()
        self._sources: dict[Span, int] = {}  # The slowest tier that a leased chunk came from.
        self._steps = self._run()
        self._call: Call | Pause | None = None

    def advance(self) -> bool:
        """Go on as far as the replies allow. True if that sent a new call."""
        sent = False
        while not self.done and (self._call is None or self._call.done):
            self._call = next(self._steps, None)
            self.done, sent = self._call is None, True
        return sent and not self.done

    def release(self) -> None:
        self._end_lease()
        self.done = True

    def _end_lease(self) -> None:
        if self.hit.lease:
            self.connection.release(self.hit.lease)
        self.hit = Hit()

    def _run(self) -> Steps:
        grid = self._grid
        if not self._worthwhile(self._top):
            return
        whole = grid.spans(self._top // grid.chunk * grid.chunk, grid.full)
        needed = [span for span in whole if span.stop > self.have]
        yield from self._find(whole)
        if self._worthwhile(self._promised):
            yield from self._await_prefiller()
        frontier = None
        while frontier != (frontier := self._first_gap(needed)):
            ends = self._ends(frontier)
            yield from self._find([self._last_span(end) for end in ends])
            if self._probes:  # One round trip, unless it finds something.
                yield from self._probe(self._likeliest(needed, ends))
        leases = 0
        for end in self._fitting(ends):
            spans = grid.spans(end, after=self.have)
            yield from self._find(spans)
            if self._probes:
                yield from self._probe([span for span in spans if self._unknown(span)])
            if not all(self._tiers[span] for span in spans) or self._slower_than_prefill(
                end, spans
            ):
                continue
            if not all(span in self.hit.slots for span in spans):
                if (leases := leases + 1) > MAX_LEASES:
                    break
                yield from self._lease(spans)
            if all(span in self.hit.slots for span in spans):
                self.hit.end, self.hit.slots = end, {span: self.hit.slots[span] for span in spans}
                break
        if not self.hit.end:
            self._end_lease()
        self.stored = self._first_gap(whole) if grid.full else 0

    def _await_prefiller(self) -> Steps:
        spans = self._grid.spans(self._promised, after=self.have)
        yield from self._find(spans)
        pause, fetching = PAUSE_SECONDS[0], False
        while missing := [span for span in spans if not self._tiers[span]]:
            if not (self.found and self.found.readable) or runtime.now() > self._deadline:
                self._faults.note("late_handovers", "recomputes what a prefiller did not deliver")
                break
            yield from self._probe(missing[: self._probes or None])
            if not self._tiers[missing[0]]:
                ready = [s for s in spans[: spans.index(missing[0])] if self._tiers[s] > MEMORY]
                if ready and not fetching:  # Read those while the rest is on its way.
                    yield from self._lease(ready)
                    self._end_lease()  # Others may need the room meanwhile.
                    fetching = True
                self.waits_for_storage = True
                yield Pause(pause)
                pause = min(1.5 * pause, PAUSE_SECONDS[1])
        self.waits_for_storage = False
        self._deadline = runtime.now() + self._timeout

    def _unknown(self, span: Span) -> bool:
        return not self._tiers[span] and span not in self._probed

    def _likeliest(self, whole: list[Span], ends: list[int]) -> list[Span]:
        """As many as one probe may ask about: the next whole chunks, and the likeliest ends."""
        grid = self._grid
        if ends and ends[0] == self._top and self._tiers[self._last_span(ends[0])]:
            return []
        ranked = sorted(
            ends, key=lambda e: (e != self._top, e % grid.checkpoint > 0, e % grid.block)
        )
        chunks = list(filter(self._unknown, whole))[: self._probes // 2]
        lasts = filter(self._unknown, map(self._last_span, ranked))
        return list(dict.fromkeys([*chunks, *lasts]))[: self._probes]

    def _worthwhile(self, end: int) -> bool:
        return min(end, self._tokens - 1) - self.have >= min(MIN_GAIN, self._grid.block - 1)

    def _first_gap(self, spans: Iterable[Span]) -> int:
        whole = self._top // self._grid.chunk * self._grid.chunk
        return next((span.start for span in spans if not self._tiers[span]), whole)

    def _ends(self, frontier: int) -> list[int]:
        """Where a hit might end, furthest first: after a whole chunk, or after a short one."""
        grid = self._grid
        last = min(frontier + grid.chunk - grid.grain, self._top)
        # A window or a state is kept where a prompt or a reply once ended, which may lie far back.
        first = max(last - MAX_ENDS * grid.grain, 0) if grid.local else frontier
        short = range(max(first, self.have) + grid.grain, last + 1, grid.grain)
        self._chain.prepare(short)
        ends = sorted({*short, *range(frontier, self.have, -grid.chunk)}, reverse=True)
        for span in self._content.unbroken:
            ends = [end for end in ends if end not in span]
        while ends and not self._worthwhile(ends[-1]):
            ends.pop()
        return ends

    def _last_span(self, end: int) -> Span:
        """The one chunk whose absence most likely rules out this end."""
        grid = self._grid
        start = (end - 1) // grid.chunk * grid.chunk
        for group in grid.states or grid.local:
            if (first := grid.first_needed(group, end)) < end:
                return Span(group, max(first, start), end)
        return Span((grid.full or grid.local)[0], start, end)

    def _fitting(self, ends: list[int]) -> Iterator[int]:
        """Those ends that are still possible, and whose chunks fit into a lease."""
        grid = self._grid
        room = int(len(self.connection.wire.pool) * LEASE_SHARE)
        too_large = self._top + 1
        for end in ends:
            if end >= too_large or not self._tiers[self._last_span(end)]:
                continue
            used = 0
            for span in grid.spans(end, after=self.have):
                used += slot_size(grid.length(span))
                if used > room:
                    self._faults.note("shortened_hits", "shortened a hit to fit cpu_size")
                if used > room or self._tiers.get(span) == ABSENT:
                    # Every end from here on needs this chunk of full attention too.
                    too_large = span.stop if span.group in grid.full else end
                    break
            else:
                yield end

    def _slower_than_prefill(self, end: int, spans: list[Span]) -> bool:
        """If so, the chunks to be read count as absent, and a shorter hit may come from memory."""
        rates = {span: rate for span in spans if (rate := self._rates[self._tiers[span]])}
        if not rates or not self._prefill_rate:
            return False
        reading = sum(self._grid.length(span) / rate for span, rate in rates.items())
        # Without these chunks the hit would end before the first of them.
        head = next(iter(rates))
        first = head.start if head.group in self._grid.full else 0
        if reading <= (end - max(first, self.have)) / self._prefill_rate:
            return False
        self._faults.note("slow_loads", "recomputes a prefix, which is faster than reading it")
        self._tiers.update(dict.fromkeys(rates, ABSENT))
        self._probed.update(rates)
        return True

    def _find(self, spans: list[Span]) -> Steps:
        unknown = [span for span in spans if span not in self._tiers]
        self._tiers.update(dict.fromkeys(unknown, ABSENT))
        if unknown := unknown[:MAX_KEYS]:
            yield from self._ask(unknown, "find")

    def _probe(self, spans: list[Span]) -> Steps:
        self._probed.update(spans)
        if spans := spans[:MAX_KEYS]:
            self.waits_for_storage = True
            left = max(self._deadline - runtime.now(), 0.0)
            yield from self._ask(spans, "probe", min(left, PROBE_SECONDS))
            self.waits_for_storage = False

    def _ask(self, spans: list[Span], name: str, *arguments: float) -> Steps:
        yield (call := self.connection.call(name, [self._chain.key(s) for s in spans], *arguments))
        if call.error:
            self._probes, self.found = 0, None
            return
        self.found = Found(*call.result)
        tiers, self._rates, self._probes, *_ = self.found
        self._tiers.update(zip(spans, tiers, strict=True))

    def _lease(self, spans: list[Span]) -> Steps:
        before, timeout = self.hit.lease, max(self._deadline - runtime.now(), 0.0)
        call = self.connection.call("lease", [self._chain.key(span) for span in spans], timeout)
        self.hit = Hit(lease=call)
        if before:
            self.connection.release(before)
        self.waits_for_storage = any(self._tiers[span] > MEMORY for span in spans)
        yield call
        self.waits_for_storage = False
        for span, answer in zip(spans, call.result or [None] * len(spans), strict=True):
            if answer and (slot := Slot(*answer)).length == self._grid.length(span):
                self._sources[span] = max(self._sources.get(span, MEMORY), slot.tier)
                self.hit.slots[span] = slot._replace(tier=self._sources[span])
                self._tiers[span] = MEMORY
            else:
                self._tiers[span] = ABSENT
                self._probed.add(span)
        if len(self.hit.slots) < len(spans) and runtime.now() >= self._deadline:
            self._faults.note("late_loads", "shortened a hit at load_timeout")
