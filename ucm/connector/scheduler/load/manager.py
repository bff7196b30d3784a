"""Answers vLLM's question "how many tokens do you have?", and turns the answer into a load."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from ucm import runtime
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import Move
from ucm.connector.scheduler.load.lookup import Limits, Lookup, Question
from ucm.connector.scheduler.load.request_load import RequestLoad
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor
from ucm.store.connection import Call
from ucm.store.protocol import LEASE_SHARE, TIER_NAMES

STEP_WAIT_SECONDS = 0.010  # In all, per step, for replies that need no storage.
LEASE_SECONDS = 5.0  # Since vLLM last asked about the request.
MAX_LOOKUPS = 256  # Requests that have one, and loads under way.
MAX_EXPIRIES = 4  # In one wait of one request.
SAMPLE_TOKENS = 256  # A smaller step says little about the speed of prefill.


@dataclass
class Part:
    """Of a stream, with the workers."""

    load: RequestLoad
    lease: Call
    pending_count: int


class LoadManager:
    def __init__(
        self,
        layout: ChunkLayout,
        link: StoreLink,
        ranks: int,
        timeout: float,
        streams: bool,
        monitor: Monitor,
    ) -> None:
        """A load that `streams` can fail after its promise, so vLLM must be set to recompute."""
        self._layout, self._link, self._ranks = layout, link, ranks
        self._timeout, self._may_stream, self._monitor = timeout, streams, monitor
        self._looking: dict[RequestState, None] = {}
        self._wait_left = STEP_WAIT_SECONDS
        self._prefill_rate = 0.0  # Tokens per second.
        self._probe: tuple[RequestState, int, int, float] | None = None
        self._streams: dict[str, RequestLoad] = {}
        self._parts: dict[int, Part] = {}
        self._numbers = count()
        self.loads: dict[str, RequestLoad] = {}  # By request. Their leases do not expire.
        # For the next plan.
        self.moves: dict[str, list[Move] | None] = {}
        self.part_moves: dict[int, list[Move]] = {}

    def match(self, state: RequestState, have: int) -> int | None:
        """The tokens that can be loaded beyond `have`, or None for "ask again"."""
        connection, lookup = self._link.ready, state.lookup
        state.last_asked = runtime.now()
        # With fewer tokens on the device than before, the lease no longer covers the gap.
        if lookup and (lookup.connection is not connection or have < lookup.have):
            self.release(state)
        if not state.lookup:
            if state.expiries >= MAX_EXPIRIES:  # Each new lookup could cost it its turn again.
                self._monitor.note("expired_leases", "recomputes a request that waited too long")
                return 0
            if len(self._looking) + len(self.loads) >= MAX_LOOKUPS:
                return None
            assert connection
            room = int(len(connection.wire.pool) * LEASE_SHARE)
            limits = Limits(room, self._may_stream, self._timeout, self._prefill_rate)
            state.lookup = self._look_up(state, have, state.promised or 0, limits, self._monitor)
            self._looking[state] = None
            state.promised = 0  # It is waited for once.
        lookup = state.lookup
        self._advance(lookup)
        if not lookup.done:
            return None
        state.miss = lookup.miss
        return max(min(lookup.hit.end, state.request.num_tokens - 1) - have, 0)

    def prefetch(self, state: RequestState, room: int) -> Lookup:
        """It counts no fault, and waits for no prefiller."""
        return self._look_up(
            state, 0, 0, Limits(room, False, self._timeout, self._prefill_rate), None
        )

    def start(self, state: RequestState, table: tuple[list[int], ...], tokens: int) -> None:
        """vLLM has allocated blocks for the last `tokens` of the hit."""
        lookup, name = state.lookup, state.request.request_id
        assert lookup
        # From here on vLLM waits for the workers' report, whatever goes wrong below.
        self.moves[name] = None
        load = self.loads[name] = RequestLoad(self._layout, lookup, table)
        state.lookup = None
        del self._looking[state]
        end = min(lookup.hit.end, state.request.num_tokens - 1)
        moves = load.begin(end - tokens, end)
        state.loaded = load.tokens
        if load.streaming:
            self._add_part(load, load.first_part(), moves)
            self._streams[name] = load
            del self.moves[name]
        else:
            self.moves[name] = moves

    def part_copied(self, number: int, good: bool) -> None:
        part = self._parts[number]
        part.pending_count -= 1
        if not good:
            part.load.fail()
        if not part.pending_count:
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

    def release(self, state: RequestState) -> None:
        if state.lookup:
            state.lookup.release()
            state.lookup = None
            del self._looking[state]

    def end_step(self, output: Any, states: dict[str, RequestState]) -> None:
        now = runtime.now()
        self._wait_left = STEP_WAIT_SECONDS
        for state in list(self._looking):
            assert state.lookup
            state.lookup.advance(new_step=True)
            if state.lookup.done and now - state.last_asked > LEASE_SECONDS:
                self.release(state)
                state.expiries += 1
        for name, load in list(self._streams.items()):
            for lease, moves in load.parts():
                self._add_part(load, lease, moves)
            if not load.streaming:  # vLLM takes a load's end only from the workers.
                self.moves[name] = None if self._streams.pop(name).miss else []
        tokens = output.total_num_scheduled_tokens
        # Unless all requests decode, as they mostly do.
        if tokens - len(output.num_scheduled_tokens) >= SAMPLE_TOKENS - 1 and not self._probe:
            request_id, most = max(output.num_scheduled_tokens.items(), key=lambda item: item[1])
            if most >= SAMPLE_TOKENS and (state := states.get(request_id)):  # type: ignore[assignment]
                self._probe = (state, state.request.num_computed_tokens + most, tokens, now)

    def sample_prefill(self) -> None:
        """Call after each step's output."""
        if not self._probe:
            return
        state, end, tokens, began = self._probe
        if state.computed >= end and (elapsed := runtime.now() - began) > 0:
            rate = tokens / elapsed
            self._prefill_rate = 0.75 * (self._prefill_rate or rate) + 0.25 * rate
        if (
            state.computed >= end
            or not state.request.num_in_flight_tokens
            or state.request.is_finished()
        ):
            self._probe = None

    def _look_up(
        self, state: RequestState, have: int, promised: int, limits: Limits, monitor: Monitor | None
    ) -> Lookup:
        assert self._link.ready and state.chain
        extra_keys, tokens = state.extra_keys.result(), state.request.num_tokens
        most = state.params.max_load_tokens
        question = Question(state.chain, extra_keys, tokens, have, most, promised, state.read)
        return Lookup(self._link.ready, self._layout, question, limits, monitor)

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

    def _add_part(self, load: RequestLoad, lease: Call, moves: list[Move]) -> None:
        number = next(self._numbers)
        self._parts[number], self.part_moves[number] = Part(load, lease, self._ranks), moves
