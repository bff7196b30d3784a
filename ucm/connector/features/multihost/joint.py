"""The stores of all hosts, called as if they were one that held whole chunks.

One host, the *lookup host*, says what is stored. Where it can, that is the scheduler's own, so that
a miss costs no step. But a chunk counts as leased only once every host has leased its parts of it.
"""

import copy
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from operator import and_
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import msgspec
from cachetools import FIFOCache

from ucm.connector.features.multihost.relayed import RelayedWire
from ucm.connector.keys.hashing import group_and_tokens
from ucm.connector.layout.groups import Group
from ucm.connector.layout.parts import Part, Placement, Sharding, cover, host_labels
from ucm.monitor import Readings
from ucm.store import messages
from ucm.store.calls import Call, Caller
from ucm.store.connection import Connection
from ucm.store.messages import Message, Request
from ucm.store.protocol import (
    MAX_KEYS,
    STORED,
    End,
    Found,
    NewChunk,
    Recalled,
    Reported,
    Reserved,
    Slot,
    StoreError,
    StoreStatus,
    Tier,
)

T = TypeVar("T")

INVALIDATED_AT_ONCE = 256  # The parts of this many chunks, in all shardings, fit into one message.

# How a group's chunks are read from one sharding: the parts that each host needs, by host.
ReadPlan = dict[str, list[Part]]
Steps = Generator[None, None, T]  # Such a generator yields while it waits for a store.


@dataclass(eq=False)
class JointCall(Call[T]):
    """One call to all stores. Its `steps` make the `members`, which are the calls to each."""

    steps: Steps[T] | None = None
    members: list[tuple[Connection, Call[Any]]] = field(default_factory=list)


class JointConnection(Caller):
    """Takes the keys of whole chunks, and asks each host's store about its own parts of them."""

    def __init__(
        self,
        stores: Mapping[str, Connection],
        parts: Mapping[str, Sequence[Part]],
        groups: Sequence[Group],
    ) -> None:
        """`stores` and `parts` are by host, with the scheduler's host first if it has ranks.

        Each host has one part for each cache group.
        """
        self._stores = stores
        self._parts = parts
        self._groups = groups
        self._first = next(iter(stores.values()))
        self._ids = count(-1, -1)  # The ids are negative, unlike those of the stores' own calls.
        self._calls: WeakValueDictionary[int, JointCall[Any]] = WeakValueDictionary()  # By id.
        self._open: list[JointCall[Any]] = []  # These calls are not done.
        # Each group's plans. The first is for this engine's sharding, the next for whole chunks.
        self._plans: list[list[ReadPlan]] = [[] for _ in groups]
        self._add_plans(sharding_of(parts.values()))
        self._add_plans(tuple((Part.whole(group).heads,) for group in groups))
        # The plan of each chunk that was last found in another sharding than this engine's.
        self._found_in: FIFOCache[bytes, ReadPlan] = FIFOCache(MAX_KEYS)
        # Each group's lookup host is the first that holds a part of it.
        self._lookup_hosts = [next((h for h in stores if plans[0][h]), "") for plans in self._plans]
        # For each host, this is the largest fraction that it holds of any group's bytes.
        self._fractions = {
            host: max(p.row_bytes / (g.row_bytes or 1) for p, g in zip(own, groups, strict=True))
            for host, own in parts.items()
        }
        self._measure_pools()

    def reading(self, shardings: Iterable[Sharding]) -> "JointConnection":
        """Return a connection that reads these shardings too. The two have the same calls."""
        other = copy.copy(self)
        other._plans = [list(plans) for plans in self._plans]
        for sharding in shardings:
            other._add_plans(sharding)
        return other

    @property
    def silent(self) -> bool:
        return any(store.silent for store in self._stores.values())

    @property
    def lost(self) -> bool:
        return any(store.lost for store in self._stores.values())

    def ask(self, request: Request[T]) -> Call[T]:
        call = JointCall(next(self._ids), request)
        self._calls[call.id] = call
        steps: Callable[..., Steps[T]] = _STEPS.get(type(request), JointConnection._ask_first)
        call.steps = steps(self, call, request)
        self._open.append(call)
        self._advance(call)
        return call

    def tell(self, message: Message) -> None:
        for host, store in self._stores.items():
            match message:
                case messages.Finish(chain, ends, reply, session):
                    store.finish(self._keys(host, chain), self._keys(host, ends), reply, session)
                case messages.Pin(chain):
                    store.tell(msgspec.structs.replace(message, chain=self._keys(host, chain)))
                case _:
                    store.tell(message)

    def commit(self, call: Call[Reserved]) -> None:
        for store, member in self._take_members(call):
            store.commit(member)

    def release(self, call: Call[T]) -> None:
        if call in self._open:
            self._open.remove(cast(JointCall[T], call))
        for store, member in self._take_members(call):
            store.release(member)

    def poll(self, timeout: float = 0.0) -> None:
        for store in self._stores.values():
            store.poll(timeout)
        self._measure_pools()
        for call in list(self._open):
            self._advance(call)

    def fail_calls(self) -> None:
        """End all open calls with an error."""
        for call in list(self._open):
            self._fail(call, "a host's store has ended")

    def _measure_pools(self) -> None:
        """The host with the least room for its parts decides how many whole chunks fit."""
        sizes = [
            self._stores[host].pool_size / fraction
            for host, fraction in self._fractions.items()
            if fraction
        ]
        self.pool_size = int(min(sizes))

    # Running a call.

    def _advance(self, call: JointCall[Any]) -> None:
        assert call.steps
        try:
            next(call.steps)
        except StopIteration as end:
            self._open.remove(call)
            call.done = True
            call.result = end.value
        except StoreError as error:
            self._fail(call, str(error))

    def _fail(self, call: JointCall[Any], error: str) -> None:
        self.release(call)
        call.done = True
        call.error = error

    def _take_members(self, call: Call[Any]) -> list[tuple[Connection, Call[Any]]]:
        # An engine on one host makes plain calls, until it first meets another sharding.
        if not isinstance(call, JointCall):
            return [(self._first, call)]
        members = call.members
        call.members = []
        return members

    def _ask(
        self, call: JointCall[Any], requests: Mapping[str, Request[T]], awaited: bool = False
    ) -> Steps[dict[str, T]]:
        """Ask these hosts at once. `awaited` says that one of vLLM's requests waits for this."""
        calls = {host: self._stores[host].ask(request) for host, request in requests.items()}
        for host, member in calls.items():
            call.members.append((self._stores[host], member))
            wire = self._stores[host].wire
            if isinstance(wire, RelayedWire):
                call.relayed = True
                if awaited:
                    wire.hurry()
        while True:
            errors = [member.error for member in calls.values() if member.error]
            if errors:
                raise StoreError(errors[0])
            if all(member.done for member in calls.values()):
                return {host: cast(T, member.result) for host, member in calls.items()}
            yield

    def _ask_first(self, call: JointCall[Any], request: Request[T]) -> Steps[T]:
        host = next(iter(self._stores))
        answers = yield from self._ask(call, {host: request})
        return answers[host]

    # From chunks to parts.

    def _add_plans(self, sharding: Sharding) -> None:
        """Add a plan for each group in which the sharding covers what every host needs."""
        for index, (group, offered) in enumerate(zip(self._groups, sharding, strict=True)):
            parts = [Part.of(group, heads) for heads in offered]
            plan = {host: cover(own[index], parts) for host, own in self._parts.items()}
            if None not in plan.values() and plan not in self._plans[index]:
                self._plans[index].append(cast(ReadPlan, plan))

    def _own_plan(self, key: bytes) -> ReadPlan:
        return self._plans[group_and_tokens(key)[0]][0]

    def _keys(self, host: str, keys: list[bytes]) -> list[bytes]:
        """Return the keys of a host's own parts of these chunks."""
        return [part.key(key) for key in keys for part in self._own_plan(key)[host]]

    def _rows(self, key: bytes) -> tuple[Group, int]:
        index, tokens = group_and_tokens(key)
        return self._groups[index], self._groups[index].rows(tokens)

    # Each kind of call.

    def _find(self, call: JointCall[Any], request: messages.Find) -> Steps[Found]:
        """Ask only the lookup hosts, and lease nothing. A `_lease` of the chosen hit follows."""
        groups = [group_and_tokens(key)[0] for key in request.keys]
        asked: dict[str, list[bytes]] = {}
        for key, group in zip(request.keys, groups, strict=True):
            host = self._lookup_hosts[group]
            keys = (part.key(key) for plan in self._plans[group] for part in plan[host])
            asked.setdefault(host, []).extend(keys)
        asked = asked or {next(iter(self._stores)): []}
        requests = {h: messages.Find(keys, request.probe_timeout) for h, keys in asked.items()}
        answers = yield from self._ask(call, requests, awaited=True)
        heard = {host: iter(found.tiers) for host, found in answers.items()}
        tiers = bytearray()
        for key, group in zip(request.keys, groups, strict=True):
            host = self._lookup_hosts[group]
            plans = self._plans[group]
            by_plan = [_slowest([next(heard[host]) for _ in plan[host]]) for plan in plans]
            best = min(filter(None, by_plan), default=Tier.ABSENT)
            tiers.append(best)
            self._found_in.pop(key, None)
            chosen = by_plan.index(best)
            if chosen:
                self._found_in[key] = plans[chosen]
        host, found = next(iter(answers.items()))
        keys_per_chunk = max(sum(len(plan[host]) for plan in plans) for plans in self._plans)
        return found._replace(
            tiers=bytes(tiers),
            # The hosts read their parts at the same time.
            rates=[rate / self._fractions[host] for rate in found.rates],
            probes=-(-found.probes // keys_per_chunk),
        )

    def _lease(self, call: JointCall[Any], request: messages.Lease) -> Steps[list[Slot | None]]:
        chunks = [(key, self._found_in.get(key) or self._own_plan(key)) for key in request.keys]
        # Only a group's lookup host has looked for its chunks in the tiers that others write to.
        probe = len(self._stores) > 1
        requests = {
            host: messages.Lease(
                [part.key(key) for key, plan in chunks for part in plan[host]],
                request.timeout,
                probe,
            )
            for host in self._stores
        }
        answers = yield from self._ask(call, requests, awaited=True)
        slots = {host: iter(own) for host, own in answers.items()}
        return [
            self._join_slots(key, [(h, part, next(slots[h])) for h in slots for part in plan[h]])
            for key, plan in chunks
        ]

    def _join_slots(self, key: bytes, slots: list[tuple[str, Part, Slot | None]]) -> Slot | None:
        """Return the whole chunk's slot, or None unless every host has each part that it needs."""
        group, rows = self._rows(key)
        placement: Placement = {}
        tier = Tier.MEMORY
        for host, part, slot in slots:
            if not slot or slot.length != rows * part.row_bytes:
                return None
            placement.setdefault(host, []).append((part, slot.offset))
            tier = max(tier, slot.tier)
        return Slot(_as_offset(placement), rows * group.row_bytes, tier)

    def _reserve(self, call: JointCall[Reserved], request: messages.Reserve) -> Steps[Reserved]:
        """Reserve the first new chunks, as far as every host has room for its parts."""
        new = request.new
        room_soon = True
        while True:
            requests = {
                host: messages.Reserve(
                    self._keys(host, request.chain), self._new_parts(host, new), request.urgent
                )
                for host in self._stores
            }
            answers = yield from self._ask(call, requests)
            if any(answer.offsets is None for answer in answers.values()):
                return Reserved(None, False)
            left = {host: list(reversed(answer.offsets or ())) for host, answer in answers.items()}
            offsets = list(self._join_offsets(new, left))
            for host, answer in answers.items():
                if len(answer.offsets or ()) < len(requests[host].new):
                    room_soon &= answer.room_soon
            if not any(offset != STORED for unused in left.values() for offset in unused):
                return Reserved(offsets, room_soon and len(offsets) < len(request.new))
            # Some host has more room than another. A commit would cover slots that nobody fills.
            for store, member in self._take_members(call):
                store.release(member)
            new = new[: len(offsets)]

    def _new_parts(self, host: str, chunks: list[NewChunk]) -> list[NewChunk]:
        return [
            NewChunk(part.key(key), self._rows(key)[1] * part.row_bytes, _describe(part, text))
            for key, _, text in chunks
            for part in self._own_plan(key)[host]
        ]

    def _join_offsets(self, new: list[NewChunk], left: dict[str, list[int]]) -> Iterable[int]:
        """Yield the offsets of the first chunks, as far as every host has room.

        `left` has each host's offsets in reverse, and loses those that are used.
        """
        for chunk in new:
            parts = {host: own[0] for host, own in self._own_plan(chunk.key).items() if own}
            if not all(left[host] for host in parts):
                return
            offsets = {host: left[host].pop() for host in parts}
            placement = {h: [(parts[h], at)] for h, at in offsets.items() if at != STORED}
            yield _as_offset(placement) if placement else STORED

    def _ask_of_leases(
        self, call: JointCall[Any], request: messages.Idle | messages.Use
    ) -> Steps[bool | None]:
        """Ask only the first host, since only leases on the scheduler's own are ever idle."""
        ids = [
            member.id
            for number in request.calls
            for _, member in self._calls[number].members
            if member.held
        ]
        own: Request[Any] = type(request)(ids)
        return cast(bool | None, (yield from self._ask_first(call, own)))

    def _turn(self, call: JointCall[None], request: messages.Turn) -> Steps[None]:
        def on(host: str) -> messages.Turn:
            def rename(key: bytes) -> bytes:
                return self._parts[host][group_and_tokens(key)[0]].key(key)

            ends = [End(rename(end.key), self._keys(host, end.tails)) for end in request.ends]
            return messages.Turn(rename(request.prompt), list(map(rename, request.passed)), ends)

        yield from self._ask(call, {host: on(host) for host in self._stores})

    def _recall(self, call: JointCall[Recalled], request: messages.Recall) -> Steps[Recalled]:
        """The first host keeps the history, and its part stands for a chunk."""
        own = self._parts[next(iter(self._stores))]
        lacking, wanted = (
            [own[group_and_tokens(key)[0]].key(key) for key in keys]
            for keys in (request.lacking, request.wanted)
        )
        renamed = msgspec.structs.replace(request, lacking=lacking, wanted=wanted)
        return (yield from self._ask_first(call, renamed))

    def _demand(self, call: JointCall[None], request: messages.Demand) -> Steps[None]:
        requests = {
            host: msgspec.structs.replace(request, keys=self._keys(host, request.keys))
            for host in self._stores
        }
        yield from self._ask(call, requests)

    def _invalidate(self, call: JointCall[None], request: messages.Invalidate) -> Steps[None]:
        """The wrong bytes may have come from the parts of any sharding that this engine reads."""
        for start in range(0, len(request.keys), INVALIDATED_AT_ONCE):
            parts: dict[str, set[bytes]] = {host: set() for host in self._stores}
            for key in request.keys[start : start + INVALIDATED_AT_ONCE]:
                for plan in self._plans[group_and_tokens(key)[0]]:
                    for host, own in plan.items():
                        parts[host].update(part.key(key) for part in own)
            requests = {host: messages.Invalidate(sorted(keys)) for host, keys in parts.items()}
            yield from self._ask(call, requests)

    def _locate(self, call: JointCall[Any], request: messages.Locate) -> Steps[bytes | None]:
        requests = {host: messages.Locate(self._keys(host, request.keys)) for host in self._stores}
        answers = yield from self._ask(call, requests)
        if None in answers.values():
            return None
        bits = {host: iter(answer or b"") for host, answer in answers.items()}
        return bytes(
            reduce(and_, [next(bits[host]) for host, own in self._own_plan(key).items() if own])
            for key in request.keys
        )

    def _report(self, call: JointCall[Reported], request: messages.Report) -> Steps[Reported]:
        reports = (yield from self._ask(call, dict.fromkeys(self._stores, request))).values()
        readings = Readings()
        for report in reports:
            readings.add(report.readings)
        return Reported(readings, all(report.flushed for report in reports))

    def _status(self, call: JointCall[StoreStatus], request: messages.Status) -> Steps[StoreStatus]:
        """Return the first host's status, with all that any has paused. Tell each of the others."""
        answers = yield from self._ask(call, dict.fromkeys(self._stores, request))
        if len(answers) > 1:
            tiers = [status.tiers for status in answers.values()]
            self.tell(messages.Hosts(dict(zip(host_labels(answers), tiers, strict=True))))
        paused = sorted({what for status in answers.values() for what in status.paused})
        return msgspec.structs.replace(next(iter(answers.values())), paused=paused)


_STEPS: dict[type, Callable[..., Steps[Any]]] = {
    messages.Find: JointConnection._find,
    messages.Lease: JointConnection._lease,
    messages.Reserve: JointConnection._reserve,
    messages.Idle: JointConnection._ask_of_leases,
    messages.Use: JointConnection._ask_of_leases,
    messages.Turn: JointConnection._turn,
    messages.Recall: JointConnection._recall,
    messages.Demand: JointConnection._demand,
    messages.Invalidate: JointConnection._invalidate,
    messages.Locate: JointConnection._locate,
    messages.Report: JointConnection._report,
    messages.Status: JointConnection._status,
}


def sharding_of(parts: Iterable[Sequence[Part]]) -> Sharding:
    """Return an engine's sharding, given each host's parts by group."""
    by_group = zip(*parts, strict=True)
    return tuple(tuple(sorted({p.heads for p in own if p.row_bytes})) for own in by_group)


def _slowest(tiers: list[int]) -> int:
    """Return the slowest of the tiers of a chunk's parts, or ABSENT if any part is."""
    return Tier.ABSENT if Tier.ABSENT in tiers else max(tiers)


def _as_offset(placement: Placement) -> int:
    """Pass a placement off as an offset. The scheduler side only hands it on, in a `Move`."""
    return cast(int, placement)


def _describe(part: Part, description: bytes) -> bytes:
    """Return the description for a part's header, given that of its whole chunk."""
    if not part.name:
        return description
    own = {"part": part.name[:4].hex(), "row_bytes": part.row_bytes}
    return msgspec.msgpack.encode(msgspec.msgpack.decode(description) | own)
