"""The names by which the simulator's tests still know the store's parts.

Nothing in the package imports this. Delete it once they use `ucm.store.server.service`.
"""

from types import SimpleNamespace
from typing import Any

from ucm.store.features.erase import Eraser
from ucm.store.features.pins import PinnedChunks
from ucm.store.features.resize.feature import Resizing
from ucm.store.features.saved_policy import SavedPolicy
from ucm.store.features.status import StoreReporter
from ucm.store.features.tenants.feature import TenantShares
from ucm.store.server import service


class Service(service.Service):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._pinned = self.feature(PinnedChunks)
        self._learned = getattr(self.feature(SavedPolicy), "file", None)
        self.resize = self.feature(Resizing).resize
        self.stats = self.feature(StoreReporter).stats
        self.status = SimpleNamespace(describe=lambda _: self.feature(StoreReporter).status())
        vars(self.cache).update(erase=self.feature(Eraser).erase)
        self._name_parts()
        self.hooks.resize.add(self._name_parts)

    def _name_parts(self, *_: object) -> None:
        shares = self.feature(TenantShares)
        memory = self.cache.memory
        vars(memory).update(shares=shares.memory)
        if shares.memory:
            vars(memory).update(tenant_of=shares.memory.tenant_in_header)
        if self.disk:
            vars(self.disk).update(shares=shares.disk, _index=self.disk.index)
