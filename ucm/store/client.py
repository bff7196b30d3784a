"""The store for programs other than vLLM."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal, TypeVar, cast

import msgspec

from ucm import runtime
from ucm.settings import read_settings
from ucm.store import handshake, messages, protocol
from ucm.store.catalog import label
from ucm.store.config import check_shared, size_tiers
from ucm.store.connection import Connection, Wire
from ucm.store.protocol import NewChunk, StoreError, Tier

T = TypeVar("T")

Key = str | bytes
TierName = Literal["memory", "disk", "remote"]


class Client:
    """Keeps byte strings in a private store, or in the one that `server` names. For one thread at
    a time.

    Takes the connector's settings as keywords. This is a cache: a key must always stand for the
    same bytes, and any key may be evicted. Methods raise StoreError if the store does not answer.
    """

    def __init__(self, **settings: object) -> None:
        parsed = read_settings(settings)
        if parsed.server:  # A client has always been allowed a max_age.
            check_shared(replace(parsed, max_age=0))
        self._timeout = parsed.load_timeout
        self._namespace = hashlib.sha256(b"ucm client 1 " + parsed.namespace.encode()).digest()
        self._description = msgspec.msgpack.encode(
            {"encoding": "bytes", "namespace": label(parsed.namespace)}
        )
        address = parsed.server or handshake.address_of(secrets.token_hex(16))
        self._connection = Connection(Wire(address, None if parsed.server else size_tiers(parsed)))

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, key: Key, value: bytes | bytearray | memoryview) -> bool:
        """Store `value`, unless the key is there already. False if there is no room for it.
        A value may take three quarters of the pool."""
        connection, payload = self._connection, memoryview(value).cast("B")
        new = NewChunk(self._key(key), len(payload), self._description)
        deadline = runtime.now() + self._timeout
        while True:
            call = connection.reserve([new.key], [new], False)
            offsets, soon = connection.wait(call, self._timeout)
            for offset in offsets or ():
                if offset != protocol.STORED:
                    connection.wire.pool[offset : offset + len(payload)] = payload
            connection.commit(call)
            self._ask(messages.Ping())  # The commit has arrived. This also paces the retries.
            if offsets or not soon or runtime.now() > deadline:
                return bool(offsets)

    def get(self, key: Key) -> bytes | None:
        with self.lease([key]) as (view,):
            return None if view is None else bytes(view)

    def find(self, keys: Sequence[Key]) -> list[TierName | None]:
        """The fastest tier that has each key."""
        if len(keys) > protocol.MAX_KEYS:
            raise ValueError(f"one call takes at most {protocol.MAX_KEYS} keys")
        hashed = [self._key(key) for key in keys]
        found = self._ask(messages.Find(hashed))
        if found.probes and Tier.ABSENT in found.tiers:
            found = self._ask(messages.Probe(hashed, self._timeout / 2))
        return [cast(TierName, Tier(tier).label) if tier else None for tier in found.tiers]

    @contextmanager
    def lease(self, keys: Sequence[Key]) -> Iterator[list[memoryview | None]]:
        """Read-only views into the pool, valid within the block. None marks a miss."""
        connection = self._connection
        found = [self._key(key) for key, tier in zip(keys, self.find(keys), strict=True) if tier]
        call = connection.lease(found, self._timeout)
        views: dict[bytes, memoryview] = {}
        try:
            for key, slot in zip(found, connection.wait(call, self._timeout + 1), strict=True):
                if slot:
                    views[key] = connection.wire.pool[slot.offset :][: slot.length].toreadonly()
            yield [views.get(self._key(key)) for key in keys]
        finally:
            connection.release(call)
            for view in views.values():
                with suppress(BufferError):
                    view.release()

    def flush(self) -> bool:
        """Wait for the writes to the lower tiers. False while a value is still unwritten, and if
        one has been given up since the last flush."""
        return self._ask(messages.Flush())

    def stats(self) -> dict[str, int]:
        """Sizes in bytes, and the counters that have counted."""
        return self._ask(messages.Stats())

    def close(self) -> None:
        """Flush, and end the store if it is private."""
        with suppress(StoreError):
            self.flush()
        self._connection.close()

    def _ask(self, request: messages.Request[T]) -> T:
        self._connection.poll()  # A server that was silent may be back.
        return self._connection.wait(self._connection.ask(request), self._timeout)

    def _key(self, key: Key) -> bytes:
        return hashlib.sha256(
            self._namespace + (key.encode() if isinstance(key, str) else key)
        ).digest()
