"""The backend for Valkey and Redis, as a single server or as a cluster."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlencode, urlsplit

from valkey import Valkey, exceptions
from valkey.cluster import ClusterNode, ValkeyCluster

from ucm.store.core.remote.backends import options
from ucm.store.core.remote.backends.valkey_direct import DirectPool, KeyWithSlot

# These errors may mean that the servers have changed roles. A former primary gives ReadOnlyError.
_FAILOVER_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.ValkeyClusterException,
)


class ValkeyBackend:
    """The `RemoteTier` for `valkey://` and `redis://` URLs, and for their forms with TLS."""

    probes = 2048

    def __init__(self, url: str, timeout: float) -> None:
        given = options(url, "valkey")
        self._ttl = int(given.pop("ttl")) or None
        self._url = urlsplit(url)._replace(query=urlencode(given)).geturl()
        self._defaults = {  # The URL's options override these.
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "password": os.environ.get("VALKEYCLI_AUTH") or os.environ.get("REDISCLI_AUTH"),
        }
        self._nodes: list[tuple[str, int]] = []  # The hosts and ports of a cluster, as last seen.
        self._connecting = threading.Lock()
        self._client: Valkey | ValkeyCluster | None = self._connect()

    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        with self._connected() as client:
            batch = client.pipeline(transaction=False)
            for name in names:
                batch.strlen(f"ucm/{name}")
            return list(batch.execute())

    def read(self, name: str) -> bytes | None:
        with self._connected() as client:
            value: bytes | None = client.get(f"ucm/{name}")
        return value

    def read_into(self, name: str, slot: memoryview) -> int:
        key = KeyWithSlot(f"ucm/{name}")
        key.slot = slot
        with self._connected() as client:
            return int(client.get(key))

    def write(self, name: str, value: memoryview) -> None:
        with self._connected() as client:
            client.set(f"ucm/{name}", value, ex=self._ttl)

    def starts(self, prefix: str, size: int) -> Iterator[tuple[str, bytes]]:
        with self._connected() as client:
            for name in client.scan_iter(f"ucm/{prefix}*", count=1000):
                yield name.decode().removeprefix("ucm/"), client.getrange(name, 0, size - 1)

    def delete(self, names: Sequence[str]) -> None:
        with self._connected() as client:
            client.delete(*(f"ucm/{name}" for name in names))

    def read_clock(self) -> float:
        with self._connected() as client:
            # In a cluster every host asks the same node, so that all of them read the same clock.
            node = {"target_nodes": client.get_node_from_key("ucm/clock")} if self._nodes else {}
            seconds, microseconds = client.time(**node)
        return float(seconds + microseconds / 1e6)

    @contextmanager
    def _connected(self) -> Iterator[Valkey | ValkeyCluster]:
        """Give the library's client, and have the next call make a new one if this call fails.

        The old client would keep its connections to a former primary. In a cluster, it would also
        forget every node that it once could not reach.
        """
        with self._connecting:
            client = self._client or self._connect()
            self._client = client
        try:
            yield client
        except _FAILOVER_ERRORS:
            if self._client is client:  # Another thread may have made a new client already.
                self._client = None
            raise
        except exceptions.ResponseError as error:
            if isinstance(client, ValkeyCluster) or "MOVED " not in str(error):
                raise
            # Only a cluster redirects. This node was busy or refused when `_is_cluster` asked it.
            self._client = None
            raise OSError("it is a cluster, so its user must be allowed CLUSTER SLOTS") from error

    def _connect(self) -> Valkey | ValkeyCluster:
        if not self._nodes:
            client = Valkey.from_pool(DirectPool.from_url(self._url, **self._defaults))
            if not _is_cluster(client):
                return client
            client.close()
        cluster = ValkeyCluster.from_url(
            self._url,
            startup_nodes=[ClusterNode(*node) for node in self._nodes],
            require_full_coverage=False,
            connection_pool_class=DirectPool,
            **self._defaults,
        )
        self._nodes = [(node.host, node.port) for node in cluster.get_nodes()]
        return cluster


def _is_cluster(client: Valkey) -> bool:
    """Return whether the server is a node of a cluster.

    This uses CLUSTER SLOTS, which a cluster's client needs in any case. INFO would tell too, but it
    is among the dangerous commands, which many users are denied.
    """
    try:
        client.execute_command("CLUSTER SLOTS")
    except exceptions.ResponseError:
        return False
    return True
