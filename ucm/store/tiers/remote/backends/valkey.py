"""Valkey and Redis, alone or as a cluster."""

import os
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

from valkey import Valkey
from valkey.cluster import ValkeyCluster

from ucm.store.tiers.remote.backends import options


class Tier:
    probes = 2048

    def __init__(self, url: str, timeout: float) -> None:
        given = options(url, "valkey")
        self._ttl = int(given.pop("ttl")) or None
        url = urlsplit(url)._replace(query=urlencode(given)).geturl()
        # The URL overrides these.
        defaults: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        defaults["password"] = os.environ.get("VALKEYCLI_AUTH") or os.environ.get("REDISCLI_AUTH")
        self._client: Any = Valkey.from_url(url, **defaults)
        if self._client.info("cluster").get("cluster_enabled"):
            self._client.close()
            self._client = ValkeyCluster.from_url(url, require_full_coverage=False, **defaults)

    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        batch = self._client.pipeline(transaction=False)
        for name in names:
            batch.strlen(f"ucm/{name}")
        return list(batch.execute())

    def read(self, name: str) -> bytes | None:
        value: bytes | None = self._client.get(f"ucm/{name}")
        return value

    def write(self, name: str, value: memoryview) -> None:
        self._client.set(f"ucm/{name}", value, ex=self._ttl)

    def starts(self, prefix: str, size: int) -> Iterator[tuple[str, bytes]]:
        for name in self._client.scan_iter(f"ucm/{prefix}*", count=1000):
            yield name.decode().removeprefix("ucm/"), self._client.getrange(name, 0, size - 1)

    def delete(self, names: Sequence[str]) -> None:
        self._client.delete(*(f"ucm/{name}" for name in names))
