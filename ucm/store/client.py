"""The store for programs other than vLLM."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, cast

import msgpack

from ucm import runtime
from ucm.settings import read_settings
from ucm.store import handshake, protocol
from ucm.store.catalog import label
from ucm.store.config import size_tiers
from ucm.store.connection import Connection, Wire
from ucm.store.protocol import Found, NewChunk, StoreError

Key = str | bytes
Tier = Literal["memory", "disk", "remote"]


class Client:
    """Keeps byte strings in a private store, or in the one that `server` names. For one thread at
    a time.

    Takes the connector's settings as keywords. This is a cache: a key must always stand for the
    same bytes, and any key may be evicted. Methods raise StoreError if the store does not answer.
    """

    def __init__(self, **settings: Any) -> None:
        parsed = read_settings(settings)
        self._timeout = parsed.load_timeout
        self._namespace = hashlib.sha256(b"ucm client 1 " + parsed.namespace.encode()).digest()
        self._description = msgpack.packb(
            {"encoding": "bytes", "namespace": label(parsed.namespace)}
        )
        address = parsed.server or handshake.address_of(secrets.token_hex(16))
        self._connection = Connection(Wire(address, None if parsed.server else size_tiers(parsed)))

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def put(self, key: Key, value: bytes | bytearray | memoryview) -> bool:
        """Store `value`, unless the key is there already. False if there is no room for it."""
        connection, payload = self._connection, memoryview(value).cast("B")
        new = NewChunk(self._key(key), len(payload), self._description)
        deadline = runtime.now() + self._timeout
        while True:
            call = connection.call("reserve", [new.key], [new], False)
            offsets, soon = connection.wait(call, self._timeout)
            for offset in offsets or ():
                if offset != protocol.STORED:
                    connection.wire.pool[offset : offset + len(payload)] = payload
            connection.commit(call)
            self._ask("ping")  # The commit has arrived. This also paces the retries.
            if offsets or not soon or runtime.now() > deadline:
                return bool(offsets)

    def get(self, key: Key) -> bytes | None:
        with self.lease([key]) as (view,):
            return None if view is None else bytes(view)

    def find(self, keys: Sequence[Key]) -> list[Tier | None]:
        """The fastest tier that has each key."""
        if len(keys) > protocol.MAX_KEYS:
            raise ValueError(f"one call takes at most {protocol.MAX_KEYS} keys")
        hashed = [self._key(key) for key in keys]
        found = Found(*self._ask("find", hashed))
        if found.probes and protocol.ABSENT in found.tiers:
            found = Found(*self._ask("probe", hashed, self._timeout / 2))
        return [cast(Tier | None, protocol.TIER_NAMES.get(tier)) for tier in found.tiers]

    @contextmanager
    def lease(self, keys: Sequence[Key]) -> Iterator[list[memoryview | None]]:
        """Read-only views into the pool, valid within the block. None marks a miss."""
        connection = self._connection
        found = [self._key(key) for key, tier in zip(keys, self.find(keys), strict=True) if tier]
        call = connection.call("lease", found, self._timeout)
        views: dict[bytes, memoryview] = {}
        try:
            for key, slot in zip(found, connection.wait(call, self._timeout + 1), strict=True):
                if slot:
                    views[key] = connection.wire.pool[slot[0] : slot[0] + slot[1]].toreadonly()
            yield [views.get(self._key(key)) for key in keys]
        finally:
            connection.release(call)
            for view in views.values():
                with suppress(BufferError):
                    view.release()

    def flush(self) -> bool:
        """Wait for the writes to the lower tiers. False if they could not take them all."""
        return bool(self._ask("flush"))

    def stats(self) -> dict[str, int]:
        """Sizes in bytes, and the counters that have counted."""
        return dict(self._ask("stats"))

    def close(self) -> None:
        """Flush, and end the store if it is private."""
        with suppress(StoreError):
            self.flush()
        self._connection.close()

    def _ask(self, name: str, *arguments: object) -> Any:
        self._connection.poll()  # A server that was silent may be back.
        return self._connection.wait(self._connection.call(name, *arguments), self._timeout)

    def _key(self, key: Key) -> bytes:
        return hashlib.sha256(
            self._namespace + (key.encode() if isinstance(key, str) else key)
        ).digest()
