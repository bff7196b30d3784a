"""Turns tenants' shares on and off, by wrapping and unwrapping each tier's evictor."""

from ucm.store.config import Tiers
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.memory.chunk import NO_TENANT
from ucm.store.features.tenants.disk import DiskShares
from ucm.store.features.tenants.memory import MemoryShares
from ucm.store.features.tenants.usage import Tenants
from ucm.store.protocol import StoreStatus


class TenantShares:
    """Follows the setting `tenant_share`. While it is 0, the tiers keep their default evictors."""

    def __init__(self, store: Dispatcher) -> None:
        self.memory: MemoryShares | None = None
        self.disk: DiskShares | None = None
        self._store = store
        self._apply(store.tiers)
        store.hooks.resize.add(self._apply)
        store.hooks.status.add(self._describe)

    def _apply(self, tiers: Tiers) -> None:
        if self.memory and tiers.tenant_share:
            self.memory.usage.tenants.share = tiers.tenant_share  # The disk has the same `Tenants`.
        elif tiers.tenant_share:
            self._turn_on(Tenants(tiers.tenant_share))
        elif self.memory:
            self._turn_off()

    def _turn_on(self, tenants: Tenants) -> None:
        disk = self._store.disk
        if disk:
            self.disk = DiskShares(tenants, disk)
            disk.evictor = self.disk
            disk.index.observer = self.disk
        memory = self._store.cache.memory
        self.memory = MemoryShares(tenants, memory, self.disk)
        memory.evictor = self.memory

    def _turn_off(self) -> None:
        self.memory = None
        self.disk = None
        disk = self._store.disk
        if disk:
            disk.evictor = disk.default_evictor
            disk.index.observer = None
        memory = self._store.cache.memory
        memory.evictor = memory.default_evictor
        for chunk in memory.chunks.values():
            chunk.tenant = NO_TENANT

    def _describe(self, status: StoreStatus) -> None:
        status.tenant_share = self._store.tiers.tenant_share
        if self.memory:
            status.tenants["memory"] = self.memory.usage.largest()
        if self.disk:
            status.tenants["disk"] = self.disk.usage.largest()
