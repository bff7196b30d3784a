"""The store for programs other than vLLM."""

import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, TypeVar, cast

import msgspec

from ucm import runtime
from ucm.settings import read_settings
from ucm.store import handshake, messages, protocol
from ucm.store.calls import Call
from ucm.store.catalog import label
from ucm.store.config import check_shared, size_tiers
from ucm.store.connection import Connection, Wire
from ucm.store.protocol import NewChunk, Slot, StoreError, Tier

T = TypeVar("T")

Key = str | bytes
TierName = Literal["memory", "disk", "remote"]


class Client:
    """Keeps byte strings in a private store, or in the one that `server` names. For one thread at
    a time, in the process that made it.

    Takes the connector's settings as keywords. This is a cache: a key must always stand for the
    same bytes, and any key may be evicted. Methods raise StoreError if the store does not answer.
    """

    def __init__(self, **settings: object) -> None:
        parsed = read_settings(settings)
        if parsed.server:
            check_shared(parsed)
        self._timeout = parsed.load_timeout
        self._namespace = hashlib.sha256(b"ucm client 1 " + parsed.namespace.encode()).digest()
        self._description = msgspec.msgpack.encode(
            {"encoding": "bytes", "namespace": label(parsed.namespace)}
        )
        self._pid = os.getpid()
        self._server = parsed.server  # Joined again if its store is replaced. Empty after `close`.
        self._leases: Counter[Connection] = Counter()  # Those that are open, by their connection.
        # What a shared store has been given since the last flush, up to one past the limit.
        self._unflushed: set[bytes] = set()
        self._has_rejoined = False  # Since the last flush.
        if parsed.server:
            wire = Wire(parsed.server, None)
        else:
            address = handshake.address_of(secrets.token_hex(16))
            wire = Wire(address, size_tiers(parsed, for_client=True))
        self._connection = Connection(wire)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, key: Key, value: bytes | bytearray | memoryview) -> bool:
        """Store `value`, unless the key is there already. False if there is no room for it.
        A value may take three quarters of the pool."""
        payload = memoryview(value).cast("B")
        new = NewChunk(self._key(key), len(payload), self._description)
        is_stored = self._run(lambda connection: self._put(connection, new, payload))
        if is_stored and self._server and len(self._unflushed) <= protocol.MAX_KEYS:
            self._unflushed.add(new.key)
        return is_stored

    def get(self, key: Key) -> bytes | None:
        with self.lease([key]) as (view,):
            return None if view is None else bytes(view)

    def find(self, keys: Sequence[Key]) -> list[TierName | None]:
        """The fastest tier that has each key."""
        if len(keys) > protocol.MAX_KEYS:
            raise ValueError(f"one call takes at most {protocol.MAX_KEYS} keys")
        tiers = self._find([self._key(key) for key in keys])
        return [cast(TierName, Tier(tier).label) if tier else None for tier in tiers]

    @contextmanager
    def lease(self, keys: Sequence[Key]) -> Iterator[list[memoryview | None]]:
        """Read-only views into the pool, valid within the block. None marks a miss."""
        found = [self._key(key) for key, tier in zip(keys, self.find(keys), strict=True) if tier]
        call = self._run(lambda connection: self._lease(connection, found))
        connection = self._connection
        self._leases[connection] += 1
        views: dict[bytes, memoryview] = {}
        try:
            for key, slot in zip(found, call.result or [], strict=True):
                if slot:
                    views[key] = connection.wire.pool[slot.offset :][: slot.length].toreadonly()
            yield [views.get(self._key(key)) for key in keys]
        finally:
            for view in views.values():
                with suppress(BufferError):
                    view.release()
            self._end_lease(connection, call)

    def flush(self) -> bool:
        """Wait for the writes to the lower tiers. False while a value is still unwritten, and if
        one has been given up since the last flush."""
        is_written = self._ask(messages.Flush())
        if self._has_rejoined:  # The new store knows nothing of what the old one has lost.
            keys = list(self._unflushed)
            is_kept = len(keys) <= protocol.MAX_KEYS and Tier.ABSENT not in self._find(keys)
            self._has_rejoined = False
            if not is_kept:
                self._unflushed.clear()
                return False
        if is_written:
            self._unflushed.clear()
        return is_written

    def stats(self) -> dict[str, int]:
        """Sizes in bytes, and the counters that have counted."""
        return self._ask(messages.Stats())

    def close(self) -> None:
        """Flush, and end the store if it is private. In a forked child this does nothing."""
        if os.getpid() != self._pid:
            return
        self._server = ""
        with suppress(StoreError):
            self._ask(messages.Flush())
        for connection in {self._connection, *self._leases}:
            connection.close()

    def _put(self, connection: Connection, new: NewChunk, payload: memoryview) -> bool:
        deadline = runtime.now() + self._timeout
        while True:
            call = connection.reserve([new.key], [new], False)
            offsets, soon = connection.wait(call, self._timeout)
            for offset in offsets or ():
                if offset != protocol.STORED:
                    connection.wire.pool[offset : offset + len(payload)] = payload
            connection.commit(call)
            # The answer shows that the commit has arrived. It also paces the retries.
            connection.wait(connection.ask(messages.Ping()), self._timeout)
            if offsets or not soon or runtime.now() > deadline:
                return bool(offsets)

    def _find(self, keys: list[bytes]) -> bytes:
        found = self._ask(messages.Find(keys))
        if found.probes and Tier.ABSENT in found.tiers:
            found = self._ask(messages.Find(keys, self._timeout / 2))
        return found.tiers

    def _lease(self, connection: Connection, keys: list[bytes]) -> Call[list[Slot | None]]:
        call = connection.lease(keys, self._timeout)
        try:
            connection.wait(call, self._timeout + 1)
        except BaseException:
            connection.release(call)
            raise
        return call

    def _end_lease(self, connection: Connection, call: Call[list[Slot | None]]) -> None:
        if os.getpid() != self._pid:  # The lease is the parent's.
            return
        connection.release(call)
        self._leases -= Counter([connection])
        if connection is not self._connection and connection not in self._leases:
            connection.close()

    def _ask(self, request: messages.Request[T]) -> T:
        return self._run(lambda connection: connection.wait(connection.ask(request), self._timeout))

    def _run(self, work: Callable[[Connection], T]) -> T:
        """If a shared store ends meanwhile, `work` is repeated on the one that has replaced it."""
        if os.getpid() != self._pid:
            raise StoreError("a Client cannot be used in a forked child; make a new one there")
        self._connection.poll()  # A server that was silent may be back.
        if self._server and self._connection.lost:
            self._rejoin()
        try:
            return work(self._connection)
        except StoreError:
            if not (self._server and self._connection.wire.broken()):
                raise
        self._rejoin()
        return work(self._connection)

    def _rejoin(self) -> None:
        """The old session stays open for its leases: the new store keeps their slots until then."""
        self._connection.lost = True
        if self._connection not in self._leases:
            self._connection.close()  # First, because a new store may be waiting for its room.
        self._connection = Connection(Wire(self._server, None, self._timeout))
        self._has_rejoined = True

    def _key(self, key: Key) -> bytes:
        return hashlib.sha256(
            self._namespace + (key.encode() if isinstance(key, str) else key)
        ).digest()
