"""Which chunks of the pool are whose, while `tenant_share` is set."""

from typing import Protocol

from ucm.store.core.memory.use_order import UseOrder
from ucm.store.features.tenants.usage import Tenants, Usage


class Owned(Protocol):
    key: bytes
    size: int
    tenant: int


class MemoryShares:
    def __init__(self, tenants: Tenants) -> None:
        self.usage = Usage(tenants)
        self._orders: dict[int, UseOrder] = {}  # By tenant.

    def order(self, tenant: int) -> UseOrder:
        return self._orders.get(tenant) or UseOrder()

    def add(self, chunk: Owned) -> None:
        self._orders[chunk.tenant] = self.order(chunk.tenant)
        self.touch(chunk)
        self.usage.add(chunk.tenant, chunk.size)

    def remove(self, chunk: Owned) -> None:
        self._orders[chunk.tenant].remove(chunk.key)
        if not self._orders[chunk.tenant]:
            del self._orders[chunk.tenant]
        self.usage.add(chunk.tenant, -chunk.size)

    def touch(self, chunk: Owned) -> None:
        self._orders[chunk.tenant].use(chunk.key)
