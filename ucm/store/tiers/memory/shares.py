"""Which chunks of the pool are whose, while `tenant_share` is set."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Protocol

from ucm.store.tenants import Tenants, Usage


class Owned(Protocol):
    key: bytes
    size: int
    tenant: int


class MemoryShares:
    def __init__(self, tenants: Tenants) -> None:
        self.usage = Usage(tenants)
        self._keys: dict[int, OrderedDict[bytes, None]] = {}  # By tenant.

    def keys(self, tenant: int) -> Iterable[bytes]:
        """Least recently used first."""
        return self._keys.get(tenant, ())

    def add(self, chunk: Owned) -> None:
        self._keys.setdefault(chunk.tenant, OrderedDict())[chunk.key] = None
        self.usage.add(chunk.tenant, chunk.size)

    def remove(self, chunk: Owned) -> None:
        del (keys := self._keys[chunk.tenant])[chunk.key]
        if not keys:
            del self._keys[chunk.tenant]
        self.usage.add(chunk.tenant, -chunk.size)

    def touch(self, chunk: Owned) -> None:
        self._keys[chunk.tenant].move_to_end(chunk.key)
