"""Answers vLLM's question "how many tokens do you have?", and turns the answer into a load."""

from collections import Counter
from typing import Any

from ucm import runtime
from ucm.connector.grid import Grid
from ucm.connector.link import Link
from ucm.connector.lookup import Lookup
from ucm.connector.messages import Move
from ucm.connector.track import Track

STEP_WAIT_SECONDS = 0.010  # In all, per step, for replies that need no storage.
LEASE_SECONDS = 5.0  # Since vLLM last asked about the request.
MAX_LOOKUPS = 256  # Requests that have one, and loads under way.
MAX_EXPIRIES = 4  # In one wait of one request.
PROBE_TOKENS = 256  # A smaller step says little about the speed of prefill.


class Loader:
    def __init__(self, grid: Grid, link: Link, timeout: float, faults: runtime.Faults) -> None:
        self._grid, self._link, self._timeout, self._faults = grid, link, timeout, faults
        self._looking: dict[Track, None] = {}
        self._wait_left = STEP_WAIT_SECONDS
        self._prefill_rate = 0.0  # Tokens per second.
        self._probe: tuple[Track, int, int, float] | None = None
        self.loads: dict[str, Lookup] = {}  # By request. These leases do not expire.
        self.moves: dict[str, list[Move] | None] = {}  # For the next plan.

    def match(self, track: Track, have: int) -> int | None:
        """The tokens that are leased beyond `have`, or None for "ask again"."""
        connection, lookup = self._link.ready, track.lookup
        assert connection and track.chain
        track.last_asked = runtime.now()
        # With fewer tokens on the device than before, the lease no longer covers the gap.
        if lookup and (lookup.connection is not connection or have < lookup.have):
            self.release(track)
        if not track.lookup:
            if track.expiries >= MAX_EXPIRIES:  # Each new lookup could cost it its turn again.
                self._faults.note("expired_leases", "recomputes a request that waited too long")
                return 0
            if len(self._looking) + len(self.loads) >= MAX_LOOKUPS:
                return None
            self._looking[track] = None
            track.lookup = Lookup(
                connection,
                self._grid,
                track.chain,
                track.content.result(),
                self._faults,
                have=have,
                tokens=track.request.num_tokens,
                timeout=self._timeout,
                prefill_rate=self._prefill_rate,
                promised=track.promised,
            )
            track.promised = 0  # It is waited for once.
        lookup = track.lookup
        self._advance(lookup)
        if not lookup.done:
            return None
        return max(min(lookup.hit.end, track.request.num_tokens - 1) - have, 0)

    def start(self, track: Track, table: tuple[list[int], ...], tokens: int) -> None:
        """vLLM has allocated blocks for the last `tokens` of the hit."""
        lookup, request = track.lookup, track.request
        assert lookup
        # From here on vLLM waits for the workers' report, whatever goes wrong below.
        self.moves[request.request_id] = None
        self.loads[request.request_id] = lookup
        track.lookup = None
        del self._looking[track]
        end = min(lookup.hit.end, request.num_tokens - 1)
        moves, have = [], end - tokens
        for span, slot in lookup.hit.slots.items():
            group, blocks = self._grid.groups[span.group], table[span.group]
            size = group.block_tokens
            start, stop = max(span.start, have), min(span.stop, len(blocks) * size)
            if start < stop:
                position, rows = group.rows(start - span.start), group.rows(stop - start)
                ids = blocks[start // size : -(-stop // size)]
                moves.append(
                    Move(span.group, slot.offset, self._grid.rows(span), position, rows, ids)
                )
        self.moves[request.request_id] = moves
        # A token counts for the slowest tier that it needed.
        tiers: Counter[int] = Counter()
        slowest: dict[int, int] = {}
        for span, slot in lookup.hit.slots.items():
            cell = span.start // self._grid.chunk
            slowest[cell] = max(slowest.get(cell, 0), slot.tier)
        for cell in range(have // self._grid.chunk, -(-end // self._grid.chunk)):
            start, stop = cell * self._grid.chunk, (cell + 1) * self._grid.chunk
            tiers[slowest.get(cell) or max(slowest.values())] += min(stop, end) - max(start, have)
        track.loaded = dict(tiers)

    def finished(self, request_id: str) -> None:
        if lookup := self.loads.pop(request_id, None):
            lookup.release()

    def release(self, track: Track) -> None:
        if track.lookup:
            track.lookup.release()
            track.lookup = None
            del self._looking[track]

    def end_step(self, output: Any, tracks: dict[str, Track]) -> None:
        now = runtime.now()
        self._wait_left = STEP_WAIT_SECONDS
        for track in list(self._looking):
            assert track.lookup
            track.lookup.advance()
            if track.lookup.done and now - track.last_asked > LEASE_SECONDS:
                self.release(track)
                track.expiries += 1
        tokens = output.total_num_scheduled_tokens
        if tokens >= PROBE_TOKENS and not self._probe:
            request_id, most = max(output.num_scheduled_tokens.items(), key=lambda item: item[1])
            if most >= PROBE_TOKENS and (track := tracks.get(request_id)):  # type: ignore[assignment]
                self._probe = (track, track.request.num_computed_tokens + most, tokens, now)

    def measure_prefill(self) -> None:
        """Call after each step's output."""
        if not self._probe:
            return
        track, end, tokens, began = self._probe
        if track.computed >= end and (elapsed := runtime.now() - began) > 0:
            rate = tokens / elapsed
            self._prefill_rate = 0.75 * (self._prefill_rate or rate) + 0.25 * rate
        if (
            track.computed >= end
            or not track.request.num_in_flight_tokens
            or track.request.is_finished()
        ):
            self._probe = None

    def _advance(self, lookup: Lookup) -> None:
        """Memory hits and misses are worth a short wait, because "ask again" costs a step."""
        self._link.poll()
        expecting = lookup.advance()
        while expecting and not lookup.waits_for_storage and self._wait_left > 0.0005:
            began = runtime.now()
            self._link.poll(self._wait_left)
            self._wait_left -= runtime.now() - began
            lookup.advance()
            expecting = not lookup.done
