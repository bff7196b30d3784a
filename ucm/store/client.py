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
TierName = Literal["memory", "disk", "peer", "remote"]


class Client:
    """Keeps byte strings in a private store, or in the shared one that the setting `server` names.

    The keywords are the connector's settings. A client is for one thread at a time, in the process
    that made it. Its methods raise StoreError if the store does not answer.

    This is a cache: a key must always stand for the same bytes, and any key may be evicted.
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
        # The address to join again if the shared store is replaced. `close` empties it.
        self._server = parsed.server
        # How many leases are open on each connection, including connections to replaced stores.
        self._leases: Counter[Connection] = Counter()
        # The keys that were put into a shared store since the last flush. The set stops growing
        # once it has more than MAX_KEYS, which is too many to check.
        self._unflushed: set[bytes] = set()
        self._has_rejoined = False  # True if the store has been replaced since the last flush.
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
        """Store `value`, unless the key is there already. Returns False if there is no room for it.

        A value may take up to three quarters of the pool.
        """
        payload = memoryview(value).cast("B")
        new = NewChunk(self._key(key), len(payload), self._description)
        is_stored = self._run(lambda connection: self._put(connection, new, payload))
        if is_stored and self._server and len(self._unflushed) <= protocol.MAX_KEYS:
            self._unflushed.add(new.key)
        return is_stored

    def get(self, key: Key) -> bytes | None:
        """Return a copy of the key's value, or None on a miss."""
        with self.lease([key]) as (view,):
            return None if view is None else bytes(view)

    def find(self, keys: Sequence[Key]) -> list[TierName | None]:
        """Return the fastest tier that has each key, or None for a key that no tier has."""
        if len(keys) > protocol.MAX_KEYS:
            raise ValueError(f"one call takes at most {protocol.MAX_KEYS} keys")
        tiers = self._find([self._key(key) for key in keys])
        return [cast(TierName, Tier(tier).label) if tier else None for tier in tiers]

    @contextmanager
    def lease(self, keys: Sequence[Key]) -> Iterator[list[memoryview | None]]:
        """Give a read-only view of each key's value, or None on a miss, without copying.

        The views point into the pool, and are valid only within the `with` block.
        """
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
                with suppress(BufferError):  # The caller still has an object that uses the view.
                    view.release()
            self._end_lease(connection, call)

    def flush(self) -> bool:
        """Wait for the writes to the lower tiers.

        Returns False if a value is still unwritten, or if one was given up since the last flush.
        """
        is_written = self._ask(messages.Flush())
        if self._has_rejoined:
            # The new store cannot know what the old one has lost, so look each key up.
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
        """Return the tiers' sizes in bytes, and the store's counters that are not zero."""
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
        """Reserve a slot, fill it and commit it. Tries again while room is about to come free."""
        deadline = runtime.now() + self._timeout
        while True:
            call = connection.reserve([new.key], [new], urgent=False)
            offsets, room_soon = connection.wait(call, self._timeout)
            for offset in offsets or ():
                if offset != protocol.STORED:
                    connection.wire.pool[offset : offset + len(payload)] = payload
            connection.commit(call)
            # The reply to a ping shows that the commit has arrived. It also paces the retries.
            connection.wait(connection.ask(messages.Ping()), self._timeout)
            if offsets or not room_soon or runtime.now() > deadline:
                return bool(offsets)

    def _find(self, keys: list[bytes]) -> bytes:
        found = self._ask(messages.Find(keys))
        if found.probes and Tier.ABSENT in found.tiers:
            # Another store may have written the missing keys to a tier that this one reads too.
            found = self._ask(messages.Find(keys, probe_timeout=self._timeout / 2))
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
        if os.getpid() != self._pid:  # This is a forked child, and the lease is its parent's.
            return
        connection.release(call)
        self._leases -= Counter([connection])
        # A connection to a replaced store was kept open only for its leases.
        if connection is not self._connection and connection not in self._leases:
            connection.close()

    def _ask(self, request: messages.Request[T]) -> T:
        return self._run(lambda connection: connection.wait(connection.ask(request), self._timeout))

    def _run(self, work: Callable[[Connection], T]) -> T:
        """Call `work` on the connection, and again if a shared store is replaced meanwhile."""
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
        """Join the store that has replaced the old one.

        The old session stays open while it has leases, because the new store leaves their slots
        untouched only until that session closes.
        """
        self._connection.lost = True
        if self._connection not in self._leases:
            # Close before joining: the new store may be waiting for the old pool's memory.
            self._connection.close()
        self._connection = Connection(Wire(self._server, None, self._timeout))
        self._has_rejoined = True

    def _key(self, key: Key) -> bytes:
        """Turn a caller's key into a chunk's key, which also depends on the namespace."""
        data = key.encode() if isinstance(key, str) else key
        return hashlib.sha256(self._namespace + data).digest()
