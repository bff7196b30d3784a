"""Valkey and Redis, alone or as a cluster."""

import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

from valkey import ConnectionPool, Valkey
from valkey.cluster import ValkeyCluster
from valkey.connection import PythonRespSerializer

from ucm.store.tiers.remote.backends import options

PIECE_BYTES = 2 << 20  # The most to read at once. The library holds several copies of a reply.


class _Pool(ConnectionPool):
    """Sends a value from where it lies. libvalkey's packer, the default, would copy it twice."""

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        packer = PythonRespSerializer(PIECE_BYTES, self.get_encoder().encode)
        self.connection_kwargs["command_packer"] = packer


class Tier:
    probes = 2048

    def __init__(self, url: str, timeout: float) -> None:
        given = options(url, "valkey")
        self._ttl = int(given.pop("ttl")) or None
        url = urlsplit(url)._replace(query=urlencode(given)).geturl()
        # The URL overrides these.
        defaults: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        defaults["password"] = os.environ.get("VALKEYCLI_AUTH") or os.environ.get("REDISCLI_AUTH")
        self._client: Any = Valkey.from_pool(_Pool.from_url(url, **defaults))
        if self._client.info("cluster").get("cluster_enabled"):
            self._client.close()
            self._client = ValkeyCluster.from_url(
                url, require_full_coverage=False, connection_pool_class=_Pool, **defaults
            )

    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        batch = self._client.pipeline(transaction=False)
        for name in names:
            batch.strlen(f"ucm/{name}")
        return list(batch.execute())

    def read(self, name: str) -> bytes | None:
        value: bytes | None = self._client.get(f"ucm/{name}")
        return value

    def read_into(self, name: str, slot: memoryview) -> int:
        size = 0
        while True:
            # One byte more than a piece tells whether another piece follows.
            piece = self._client.getrange(f"ucm/{name}", size, size + PIECE_BYTES)
            if size + len(piece) <= len(slot):
                slot[size : size + len(piece)] = piece
            if len(piece) <= PIECE_BYTES or size + len(piece) > len(slot):
                return size + len(piece)
            size += PIECE_BYTES

    def write(self, name: str, value: memoryview) -> None:
        self._client.set(f"ucm/{name}", value, ex=self._ttl)

    def starts(self, prefix: str, size: int) -> Iterator[tuple[str, bytes]]:
        for name in self._client.scan_iter(f"ucm/{prefix}*", count=1000):
            yield name.decode().removeprefix("ucm/"), self._client.getrange(name, 0, size - 1)

    def delete(self, names: Sequence[str]) -> None:
        self._client.delete(*(f"ucm/{name}" for name in names))
