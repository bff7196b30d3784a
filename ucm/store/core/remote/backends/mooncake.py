"""The backend for Mooncake Store. UCM is only a client: it lends the cluster no memory."""

import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from mooncake.store import MooncakeDistributedStore, ReplicaDescriptor

from ucm.store.core.remote.backends import options


class MooncakeBackend:
    """The `RemoteTier` for `mooncake://` URLs.

    All bytes pass through Mooncake's own buffer. If the pool were registered for RDMA, a transfer
    that arrived after its deadline could overwrite a chunk that had been verified since.
    """

    probes = 2048

    def __init__(self, url: str, timeout: float) -> None:
        given = options(url, "mooncake")
        parts = urlsplit(url)
        port = parts.port or 50051
        # Try the master first, because Mooncake itself would retry a dead one for minutes.
        with socket.create_connection((parts.hostname, port), timeout) as probe:
            hostname = given["hostname"] or probe.getsockname()[0]
        self._store = MooncakeDistributedStore()
        result = self._store.setup(
            hostname,
            given["metadata"],
            0,  # This is the size of the memory that UCM lends to the cluster.
            int(given["buffer_mib"]) << 20,
            given["protocol"],
            given["devices"],
            f"{parts.hostname}:{port}",
        )
        _check(result)

    def sizes(self, names: Sequence[str]) -> Sequence[int]:
        keys = [f"ucm/{name}" for name in names]
        answers = zip(keys, self._store.batch_is_exist(keys), strict=True)
        # Ask only for the replicas of keys that exist, because Mooncake logs an error for others.
        present = [key for key, answer in answers if _check(answer)]
        replicas = self._store.batch_get_replica_desc(present) if present else {}
        return [self._size(key, replicas.get(key, ())) for key in keys]

    def read(self, name: str) -> memoryview | None:
        buffer = self._store.get_buffer(f"ucm/{name}")
        if buffer is not None:
            return memoryview(buffer)
        # Mooncake returns None both for a missing key and for a transfer that has failed.
        if _check(self._store.is_exist(f"ucm/{name}")):
            raise OSError("Mooncake could not transfer a chunk")
        return None

    def write(self, name: str, value: memoryview) -> None:
        _check(self._store.upsert(f"ucm/{name}", value))

    def delete(self, names: Sequence[str]) -> None:
        self._store.batch_remove([f"ucm/{name}" for name in names], True)

    def _size(self, key: str, replicas: Sequence[ReplicaDescriptor]) -> int:
        for replica in replicas:
            if replica.is_memory_replica():
                return int(replica.get_memory_descriptor().buffer_descriptor.size)
            if replica.is_disk_replica():
                return int(replica.get_disk_descriptor().object_size)
        # Python gets no descriptor of a replica on a node's SSD, so its size takes a call.
        return max(int(self._store.get_size(key)), 0) if replicas else 0


def _check(result: int) -> int:
    """Return a result of Mooncake's, or raise OSError if it is an error code."""
    if result < 0:
        raise OSError(f"Mooncake answered with error {result}")
    return result
