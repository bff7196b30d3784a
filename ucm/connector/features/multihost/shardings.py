"""Tells engines of each other's cuts, through small records among the chunks in the store.

A record is only a hint of which keys to ask for, so a lost or a wrong one costs hits and no more.
Engines cannot agree on who writes where. So a cut goes into two slots that its hash picks, and
also into slot 0, which is all that a reader looks at while no engine spans hosts.
"""

import hashlib
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from ucm import runtime
from ucm.connector.layout.groups import Group
from ucm.connector.layout.parts import Sharding
from ucm.store.calls import Call
from ucm.store.connection import Connection
from ucm.store.protocol import STORED, NewChunk, StoreError

T = TypeVar("T")

SLOTS = 32
REFRESH_SECONDS = 5.0  # Between two looks at the records, while requests come.
TIMEOUT = 1.0  # Seconds for the lower tiers to find a record, and to read it.


class ShardingRecords:
    def __init__(self, groups: Sequence[Group], own: Sharding, labels: dict[str, str]) -> None:
        self.others: list[Sharding] = []  # Those that other engines store in.
        self.is_searching = False  # One more may be known in a moment.
        self._groups, self._own = groups, own
        self._description = msgspec.msgpack.encode({"encoding": "cut"} | labels)
        shape = msgspec.msgpack.encode([labels["namespace"], [each.layers for each in groups]])
        self._keys = [hashlib.sha256(b"ucm cut %d " % n + shape).digest() for n in range(SLOTS)]
        self._read: set[bytes] = set()
        self._steps: Generator[None, None, None] | None = None
        self._due = 0.0

    @property
    def busy(self) -> bool:
        return self._steps is not None

    @property
    def is_due(self) -> bool:
        return not self._steps and runtime.now() >= self._due

    def refresh(self, store: Connection) -> None:
        """Begin to read the records, and then to write this engine's."""
        self._due, self._steps = runtime.now() + REFRESH_SECONDS, self._refresh(store)
        self.advance()

    def advance(self) -> None:
        if self._steps:
            try:
                next(self._steps)
            except (StopIteration, StoreError):
                self._steps, self.is_searching = None, False

    def _refresh(self, store: Connection) -> Generator[None, None, None]:
        if self._read or (yield from self._present(store, self._keys[:1])):
            unread = [key for key in self._keys if key not in self._read]
            for key in (yield from self._present(store, unread)):
                if slot := (yield from _result(lease := store.lease([key], TIMEOUT)))[0]:
                    self._learn(key, bytes(store.wire.pool[slot.offset :][: slot.length]))
                store.release(lease)
        self.is_searching = False
        if any(len(parts) > 1 for parts in self._own):
            yield from self._publish(store)

    def _present(self, store: Connection, keys: list[bytes]) -> Generator[None, None, list[bytes]]:
        found = yield from _result(store.find(keys))
        if not found.readable:  # The tier may be up by the next request.
            self._due = 0.0
        # Not before now: a miss that needs no probe must not wait a step for this look.
        self.is_searching = bool(found.probes or any(found.tiers))
        if found.probes and not all(found.tiers):
            found = yield from _result(store.probe(keys, TIMEOUT))
        return [key for key, tier in zip(keys, found.tiers, strict=True) if tier]

    def _learn(self, key: bytes, record: bytes) -> None:
        self._read.add(key)
        with suppress(msgspec.DecodeError):
            cut = msgspec.msgpack.decode(record, type=Sharding)
            if self._fits(cut) and cut not in (self._own, *self.others):
                self.others.append(cut)

    def _fits(self, cut: Sharding) -> bool:
        return len(cut) == len(self._groups) and all(
            len(part) == len(group.layers)
            and all(
                list(heads) == sorted(set(heads).intersection(range(layer.heads)))
                for layer, heads in zip(group.layers, part, strict=True)
            )
            for group, parts in zip(self._groups, cut, strict=True)
            for part in parts
        )

    def _publish(self, store: Connection) -> Generator[None, None, None]:
        """A record that is there already only counts as used, which keeps it from eviction."""
        record = msgspec.msgpack.encode(self._own)
        slots = {0, *(byte % SLOTS for byte in hashlib.sha256(record).digest()[:2])}
        new = [NewChunk(self._keys[n], len(record), self._description) for n in sorted(slots)]
        reservation = store.reserve([chunk.key for chunk in new], new, urgent=True)
        offsets = (yield from _result(reservation)).offsets or ()
        for chunk, offset in zip(new, offsets, strict=False):
            if offset != STORED:
                self._read.add(chunk.key)
                store.wire.pool[offset : offset + len(record)] = record
        store.commit(reservation)


def _result(call: Call[T]) -> Generator[None, None, T]:
    while not call.done:
        yield
    if call.result is None:
        raise StoreError(call.error)
    return call.result
