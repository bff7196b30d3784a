"""Tells engines of each other's shardings, through small records among the chunks in the store.

A record is only a hint of which keys to ask for, so a lost or a wrong one costs hits and no more.
Engines cannot agree on who writes where. So a sharding goes into two slots that its hash picks,
and also into slot 0, which is all that a reader looks at while no engine spans hosts.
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

SLOTS = 32  # A model has this many well-known keys for its records.
REFRESH_SECONDS = 5.0  # While requests come, the records are looked at this often.
TIMEOUT = 1.0  # The lower tiers get this many seconds to find a record, and again to read it.


class ShardingRecords:
    """Reads the records of one model and namespace, and writes that of the `own` sharding."""

    def __init__(self, groups: Sequence[Group], own: Sharding, labels: dict[str, str]) -> None:
        self.others: list[Sharding] = []  # The shardings that other engines store in.
        self.is_searching = False  # A further sharding may be known in a moment.
        self._groups = groups
        self._own = own
        # The word "cut" for a sharding is part of the stored format, here and in the keys.
        self._description = msgspec.msgpack.encode({"encoding": "cut"} | labels)
        shape = msgspec.msgpack.encode([labels["namespace"], [each.layers for each in groups]])
        self._keys = [hashlib.sha256(b"ucm cut %d " % n + shape).digest() for n in range(SLOTS)]
        self._read: set[bytes] = set()  # The keys of the records that are known.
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
        self._due = runtime.now() + REFRESH_SECONDS
        self._steps = self._refresh(store)
        self.advance()

    def advance(self) -> None:
        """Go on with a `refresh` as far as the store's replies allow."""
        if self._steps:
            try:
                next(self._steps)
            except (StopIteration, StoreError):
                self._steps = None
                self.is_searching = False

    def _refresh(self, store: Connection) -> Generator[None, None, None]:
        if self._read or (yield from self._present(store, self._keys[:1])):
            unread = [key for key in self._keys if key not in self._read]
            for key in (yield from self._present(store, unread)):
                lease = store.lease([key], TIMEOUT)
                (slot,) = yield from _result(lease)
                if slot:
                    self._learn(key, bytes(store.wire.pool[slot.offset :][: slot.length]))
                store.release(lease)
        self.is_searching = False
        if any(len(parts) > 1 for parts in self._own):
            yield from self._publish(store)

    def _present(self, store: Connection, keys: list[bytes]) -> Generator[None, None, list[bytes]]:
        """Return those of the keys that the store has, in any tier."""
        found = yield from _result(store.find(keys))
        if not found.readable:  # The tier may be up by the next request.
            self._due = 0.0
        # This is set only now, so that a miss which needs no probe never waits a step for it.
        self.is_searching = bool(found.probes or any(found.tiers))
        if found.probes and not all(found.tiers):
            found = yield from _result(store.probe(keys, TIMEOUT))
        return [key for key, tier in zip(keys, found.tiers, strict=True) if tier]

    def _learn(self, key: bytes, record: bytes) -> None:
        self._read.add(key)
        with suppress(msgspec.DecodeError):
            sharding = msgspec.msgpack.decode(record, type=Sharding)
            if self._fits(sharding) and sharding not in (self._own, *self.others):
                self.others.append(sharding)

    def _fits(self, sharding: Sharding) -> bool:
        """Whether each part names, in rising order, only heads that the model's layers have."""
        if len(sharding) != len(self._groups):
            return False
        for group, parts in zip(self._groups, sharding, strict=True):
            for part in parts:
                if len(part) != len(group.layers):
                    return False
                for layer, heads in zip(group.layers, part, strict=True):
                    if list(heads) != sorted(set(heads).intersection(range(layer.heads))):
                        return False
        return True

    def _publish(self, store: Connection) -> Generator[None, None, None]:
        """Write this engine's records. One that exists only counts as used, and so is kept."""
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
