"""Answers vLLM's question "how many tokens do you have?", and turns the answer into a load."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from ucm import runtime
from ucm.connector.grid import Grid
from ucm.connector.link import Link
from ucm.connector.load import Load
from ucm.connector.lookup import Limits, Lookup, Question
from ucm.connector.messages import Move
from ucm.connector.track import Track
from ucm.monitor import Monitor
from ucm.store.connection import Call
from ucm.store.protocol import LEASE_SHARE, TIER_NAMES

STEP_WAIT_SECONDS = 0.010  # In all, per step, for replies that need no storage.
LEASE_SECONDS = 5.0  # Since vLLM last asked about the request.
MAX_LOOKUPS = 256  # Requests that have one, and loads under way.
MAX_EXPIRIES = 4  # In one wait of one request.
PROBE_TOKENS = 256  # A smaller step says little about the speed of prefill.


@dataclass
class Part:
    """Of a stream, with the workers."""

    load: Load
    lease: Call
    ranks_left: int


class Loader:
    def __init__(
        self, grid: Grid, link: Link, ranks: int, timeout: float, streams: bool, monitor: Monitor
    ) -> None:
        """A load that `streams` can fail after its promise, so vLLM must be set to recompute."""
        self._grid, self._link, self._ranks = grid, link, ranks
        self._timeout, self._may_stream, self._monitor = timeout, streams, monitor
        self._looking: dict[Track, None] = {}
        self._wait_left = STEP_WAIT_SECONDS
        self._prefill_rate = 0.0  # Tokens per second.
        self._probe: tuple[Track, int, int, float] | None = None
        self._streams: dict[str, Load] = {}
        self._parts: dict[int, Part] = {}
        self._numbers = count()
        self.loads: dict[str, Load] = {}  # By request. Their leases do not expire.
        # For the next plan.
        self.moves: dict[str, list[Move] | None] = {}
        self.part_moves: dict[int, list[Move]] = {}

    def match(self, track: Track, have: int) -> int | None:
        """The tokens that can be loaded beyond `have`, or None for "ask again"."""
        connection, lookup = self._link.ready, track.lookup
        track.last_asked = runtime.now()
        # With fewer tokens on the device than before, the lease no longer covers the gap.
        if lookup and (lookup.connection is not connection or have < lookup.have):
            self.release(track)
        if not track.lookup:
            if track.expiries >= MAX_EXPIRIES:  # Each new lookup could cost it its turn again.
                self._monitor.note("expired_leases", "recomputes a request that waited too long")
                return 0
            if len(self._looking) + len(self.loads) >= MAX_LOOKUPS:
                return None
            assert connection
            room = int(len(connection.wire.pool) * LEASE_SHARE)
            limits = Limits(room, self._may_stream, self._timeout, self._prefill_rate)
            track.lookup = self._look_up(track, have, track.promised or 0, limits, self._monitor)
            self._looking[track] = None
            track.promised = 0  # It is waited for once.
        lookup = track.lookup
        self._advance(lookup)
        if not lookup.done:
            return None
        track.miss = lookup.miss
        return max(min(lookup.hit.end, track.request.num_tokens - 1) - have, 0)

    def prefetch(self, track: Track, room: int) -> Lookup:
        """It counts no fault, and waits for no prefiller."""
        return self._look_up(
            track, 0, 0, Limits(room, False, self._timeout, self._prefill_rate), None
        )

    def start(self, track: Track, table: tuple[list[int], ...], tokens: int) -> None:
        """vLLM has allocated blocks for the last `tokens` of the hit."""
        lookup, name = track.lookup, track.request.request_id
        assert lookup
        # From here on vLLM waits for the workers' report, whatever goes wrong below.
        self.moves[name] = None
        load = self.loads[name] = Load(self._grid, lookup, table)
        track.lookup = None
        del self._looking[track]
        end = min(lookup.hit.end, track.request.num_tokens - 1)
        moves = load.begin(end - tokens, end)
        track.loaded = load.tokens
        if load.streaming:
            self._add_part(load, load.first_part(), moves)
            self._streams[name] = load
            del self.moves[name]
        else:
            self.moves[name] = moves

    def part_copied(self, number: int, good: bool) -> None:
        part = self._parts[number]
        part.ranks_left -= 1
        if not good:
            part.load.fail()
        if not part.ranks_left:
            part.load.release(self._parts.pop(number).lease)

    def fail(self, request_id: str) -> None:
        if load := self.loads.get(request_id):
            load.fail()

    def stop_streams(self, request_id: str | None = None) -> None:
        """That request's, or all."""
        for name, load in self._streams.items():
            if request_id in (name, None):
                load.fail("not_wanted")

    def finished(self, request_id: str) -> None:
        if not (load := self.loads.pop(request_id, None)):
            return
        load.end()
        if load.miss:
            return self._monitor.count(f"missed_tokens {load.miss}", sum(load.tokens.values()))
        self._monitor.moved("memory", "read", load.size, runtime.now() - load.began)
        for tier, tokens in load.tokens.items():
            self._monitor.count(f"hit_tokens {TIER_NAMES[tier]}", tokens)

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
            track.lookup.advance(new_step=True)
            if track.lookup.done and now - track.last_asked > LEASE_SECONDS:
                self.release(track)
                track.expiries += 1
        for name, load in list(self._streams.items()):
            for lease, moves in load.parts():
                self._add_part(load, lease, moves)
            if not load.streaming:  # vLLM takes a load's end only from the workers.
                self.moves[name] = None if self._streams.pop(name).miss else []
        tokens = output.total_num_scheduled_tokens
        # Unless all requests decode, as they mostly do.
        if tokens - len(output.num_scheduled_tokens) >= PROBE_TOKENS - 1 and not self._probe:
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

    def _look_up(
        self, track: Track, have: int, promised: int, limits: Limits, monitor: Monitor | None
    ) -> Lookup:
        assert self._link.ready and track.chain
        content, tokens = track.content.result(), track.request.num_tokens
        most = track.wishes.max_load_tokens
        question = Question(track.chain, content, tokens, have, most, promised, track.read)
        return Lookup(self._link.ready, self._grid, question, limits, monitor)

    def _advance(self, lookup: Lookup) -> None:
        """Memory hits and misses are worth a short wait, because "ask again" costs a step."""
        self._link.poll()
        expecting = lookup.advance()
        while expecting and not lookup.takes_long and self._wait_left > 0.0005:
            began = runtime.now()
            self._link.poll(self._wait_left)
            self._wait_left -= runtime.now() - began
            lookup.advance()
            expecting = not lookup.done

    def _add_part(self, load: Load, lease: Call, moves: list[Move]) -> None:
        number = next(self._numbers)
        self._parts[number], self.part_moves[number] = Part(load, lease, self._ranks), moves
