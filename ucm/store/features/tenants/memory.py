"""Keeps each tenant to its share of memory."""

from collections.abc import Iterable, Sequence

from ucm.store.chunk import header_or_none
from ucm.store.core.eviction.history import Run
from ucm.store.core.eviction.order import EvictionOrder
from ucm.store.core.memory.chunk import NO_TENANT, Chunk, IsProtected
from ucm.store.core.memory.tier import Memory
from ucm.store.core.memory.use_order import UseOrder
from ucm.store.features.tenants.disk import DiskShares
from ucm.store.features.tenants.usage import Tenants, Usage


class MemoryShares:
    """A `MemoryEvictor` that wraps the default one, and evicts first from tenants over their share.

    Free room is anybody's, so a share matters only once something must be evicted. `disk` tells
    whose a chunk is before it has been read.
    """

    def __init__(self, tenants: Tenants, memory: Memory, disk: DiskShares | None) -> None:
        self.usage = Usage(tenants)
        self._memory = memory
        self._inner = memory.default_evictor
        self._disk = disk
        # Each tenant's chunks are in two orders of their own: by last use, and by score.
        self._orders: dict[int, UseOrder] = {}
        self._by_score: dict[int, EvictionOrder[bytes]] = {}
        for chunk in memory.chunks.values():
            chunk.tenant = self.tenant_in_header(chunk)
            self._count(chunk)

    def tenant_in_header(self, chunk: Chunk) -> int:
        return self.usage.tenants.number(header_or_none(self._memory.slot(chunk)))

    def expect(self, chunk: Chunk, description: bytes | None, neighbour: Chunk | None) -> None:
        self._inner.expect(chunk, description, neighbour)
        if description is None:
            chunk.tenant = self._guess_tenant(chunk.key, neighbour)
        else:
            chunk.tenant = self.usage.tenants.number_in(description)

    def add(self, chunk: Chunk) -> None:
        self._inner.add(chunk)
        self._count(chunk)

    def filled(self, chunk: Chunk) -> None:
        """Replace the guess at the chunk's tenant with what its header says."""
        self._inner.filled(chunk)
        if self._memory.chunks.get(chunk.key) is not chunk:
            return
        tenant = self.tenant_in_header(chunk)
        if tenant != chunk.tenant:
            self._uncount(chunk)
            chunk.tenant = tenant
            self._count(chunk)

    def remove(self, chunk: Chunk) -> None:
        self._inner.remove(chunk)
        self._uncount(chunk)

    def restore(self, chunk: Chunk) -> None:
        self._inner.restore(chunk)
        # Shares may have been turned on while the chunk was hidden.
        chunk.tenant = self.tenant_in_header(chunk)
        self._count(chunk)

    def released(self, chunk: Chunk) -> None:
        self._inner.released(chunk)
        if chunk.tenant in self._orders:
            self._orders[chunk.tenant].unpark(chunk.key)

    def touch(self, chain: Sequence[bytes]) -> None:
        self._inner.touch(chain)
        for chunk in map(self._memory.chunks.get, reversed(chain)):
            if chunk:
                self._orders[chunk.tenant].use(chunk.key)

    def finish(self, runs: list[Run[bytes]]) -> None:
        self._inner.finish(runs)
        chunks = (self._memory.chunks.get(key) for run in runs for key in run.keys)
        present = next(filter(None, chunks), None)
        if present:
            self._by_score[present.tenant].add(runs)

    def retire(self, keys: Iterable[bytes]) -> None:
        self._inner.retire(keys)

    def victim(self, is_protected: IsProtected, newcomer: Chunk | None) -> Chunk | None:
        asker = newcomer.tenant if newcomer else NO_TENANT
        wanted = newcomer.size if newcomer else 0
        over = self.usage.over(self._memory.pool.size, asker, wanted)
        for tenant in over:
            if tenant not in self._orders:
                continue
            victim = self._inner.victim_among(
                self._orders[tenant], self._by_score[tenant], is_protected
            )
            if victim:
                return victim
        if asker in over:
            return None  # A tenant that is over its share gets no room from one that is not.
        return self._inner.victim(is_protected, newcomer)

    def _guess_tenant(self, key: bytes, neighbour: Chunk | None) -> int:
        """Guess whose a chunk is before it is read. In doubt, the largest tenant makes room."""
        guesses = []
        if self._disk:
            guesses.append(self._disk.tenant_of(key))
        if neighbour:
            guesses.append(neighbour.tenant)
        guesses += self.usage.over(self._memory.pool.size)
        return next((tenant for tenant in guesses if tenant != NO_TENANT), NO_TENANT)

    def _count(self, chunk: Chunk) -> None:
        if chunk.tenant not in self._orders:
            self._orders[chunk.tenant] = UseOrder()
            self._by_score[chunk.tenant] = EvictionOrder(self._memory.history)
        self._orders[chunk.tenant].use(chunk.key)
        self.usage.add(chunk.tenant, chunk.size)

    def _uncount(self, chunk: Chunk) -> None:
        self._orders[chunk.tenant].remove(chunk.key)
        if not self._orders[chunk.tenant]:
            del self._orders[chunk.tenant]
            del self._by_score[chunk.tenant]
        self.usage.add(chunk.tenant, -chunk.size)
