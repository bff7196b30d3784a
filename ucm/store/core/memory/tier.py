"""The memory tier: the chunks in the pool, who holds them, and which go first."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ucm.monitor import Monitor
from ucm.store.chunk import header_or_none
from ucm.store.core.eviction.policy import Origin, Policy, Run
from ucm.store.core.memory.compaction import Compactor
from ucm.store.core.memory.pool import Pool
from ucm.store.core.memory.use_order import UseOrder
from ucm.store.features.tenants.memory import MemoryShares
from ucm.store.features.tenants.usage import UNKNOWN, Tenants

SLACK_SHARE = 0.04  # The part of the pool that may lie in small holes before chunks are moved.


@dataclass(eq=False, slots=True)
class Chunk:
    key: bytes
    offset: int
    size: int  # Bytes of its slot.
    length: int | None = None  # Bytes of its payload; None until the slot is filled.
    created_ns: int = 0
    dropped: bool = False
    ref_count: int = 0  # Leases, a reservation and file jobs. A held slot is never reused.
    leases: int = 0
    overdue: bool = False  # Whoever fills it has fallen silent, so no lease waits for it.
    tenant: int = UNKNOWN

    @property
    def filling(self) -> bool:
        return self.length is None and not self.dropped


class Memory:
    def __init__(self, pool: Pool, monitor: Monitor) -> None:
        self.pool, self._monitor = pool, monitor
        self.chunks: OrderedDict[bytes, Chunk] = OrderedDict()  # Least recently used first.
        self.held_bytes = 0
        self.leased_bytes = 0
        # Chunks that silent clients hold, each with their number of holds. They count as leased.
        self.stranded: Counter[Chunk] = Counter()
        self.stranded_bytes = 0
        self._compactor = Compactor(pool)
        self.policy: Policy[bytes] = Policy()
        self.shares: MemoryShares | None = None
        # The chunks of requests that have not ended, which the policy knows nothing of yet. The
        # time of a use is the value that `_added` then had.
        self._active = UseOrder()
        self._added = 0

    def slot(self, chunk: Chunk) -> memoryview:
        return self.pool.memory[chunk.offset : chunk.offset + chunk.size]

    def add(
        self, key: bytes, size: int, spare: Callable[[Chunk], bool], tenant: int = UNKNOWN
    ) -> Chunk | None:
        """A held, empty slot. Evicts for it, but never a chunk that is held or spared."""
        fits = size <= self.pool.size - self.held_bytes
        if not fits or (offset := self._room(size, spare, tenant)) is None:
            return None
        return self.occupy(key, offset, size, tenant)

    def occupy(self, key: bytes, offset: int, size: int, tenant: int = UNKNOWN) -> Chunk:
        """As `add`, in a slot that has been allocated."""
        chunk = self.chunks[key] = Chunk(key, offset, size, tenant=tenant)
        if self.shares:
            self.shares.add(chunk)
        self._compactor.add(chunk)
        self._added += 1
        self._active.use(key, self._added)
        self.hold(chunk)
        return chunk

    def drop(self, chunk: Chunk) -> None:
        """Forget a chunk now, and free its slot when the last hold goes. Its bytes are given to
        nobody else, and its writes to the lower tiers are cancelled."""
        if chunk.dropped:
            return
        self.withdraw(chunk)
        self._compactor.remove(chunk)
        chunk.dropped = True
        if not chunk.ref_count:
            self.pool.free(chunk.offset, chunk.size)

    def withdraw(self, chunk: Chunk, overdue: bool = False) -> None:
        """Let nobody find a chunk, so that another may take its key. It must be held or dropped."""
        chunk.overdue = overdue
        if self.chunks.get(chunk.key) is chunk:
            del self.chunks[chunk.key]
            self._active.remove(chunk.key)
            if self.shares:
                self.shares.remove(chunk)

    def restore(self, chunk: Chunk) -> bool:
        """Undo `withdraw`, if there was one. False if it was dropped, or another has its key."""
        if chunk.dropped:
            return False
        chunk.overdue = False
        if chunk.key not in self.chunks:
            self.chunks[chunk.key] = chunk
            if self.shares:
                chunk.tenant = self.tenant_of(chunk)
                self.shares.add(chunk)
        if self.chunks[chunk.key] is not chunk:
            return False
        if chunk.key not in self._active:
            self._active.use(chunk.key, self._added)
        return True

    def share(self, tenants: Tenants | None) -> None:
        """Begin or cease to keep each tenant to its share."""
        self.shares = MemoryShares(tenants) if tenants else None
        for chunk in self.chunks.values():
            chunk.tenant = self.tenant_of(chunk)
            if self.shares:
                self.shares.add(chunk)

    def tenant_of(self, chunk: Chunk) -> int:
        """By its header."""
        if not self.shares:
            return UNKNOWN
        return self.shares.usage.tenants.number(header_or_none(self.slot(chunk)))

    def relabel(self, chunk: Chunk) -> None:
        """A chunk has been read, so its tenant is no longer a guess."""
        if not self.shares or self.chunks.get(chunk.key) is not chunk:
            return
        if chunk.tenant != (tenant := self.tenant_of(chunk)):
            self.shares.remove(chunk)
            chunk.tenant = tenant
            self.shares.add(chunk)

    def lies_outside(self, chunk: Chunk) -> bool:
        """Of a pool that has shrunk."""
        return not chunk.dropped and chunk.offset + chunk.size > self.pool.size

    def move_inside(self, chunk: Chunk) -> None:
        """To make room for it may evict it, or move it already."""
        offset = self._room(chunk.size, lambda _: False, UNKNOWN)
        if offset is not None:
            outside = self.lies_outside(chunk)
            self.pool.free(self._compactor.move(chunk, offset) if outside else offset, chunk.size)
        elif self.lies_outside(chunk):
            self.drop(chunk)

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used, its head last, so that its end is evicted first."""
        for key in reversed(chain):
            if key in self.chunks:
                self.chunks.move_to_end(key)
                self._active.use(key, self._added)
                if self.shares:
                    self.shares.touch(self.chunks[key])

    def grade(
        self, chain: list[bytes], ends: list[bytes], reply: int, origin: Origin
    ) -> list[Run[bytes]]:
        """Tell the policy of a request that has ended."""
        if self.shares:
            present = filter(None, map(self.chunks.get, (*chain, *ends)))
            origin = origin._replace(tenant=next((each.tenant for each in present), UNKNOWN))
        chain = list(dict.fromkeys(chain))
        ends = list(dict.fromkeys(ends).keys() - chain)
        return self.policy.use(chain, reply, len(self.chunks), sorted(ends), origin)

    def retire(self, keys: Iterable[bytes]) -> None:
        """From now on these go by their grade."""
        for key in keys:
            self._active.remove(key)

    def hold(self, chunk: Chunk) -> None:
        self.held_bytes += 0 if chunk.ref_count else chunk.size
        chunk.ref_count += 1

    def release(self, chunk: Chunk) -> None:
        chunk.ref_count -= 1
        if not chunk.ref_count:
            self.held_bytes -= chunk.size
            if chunk.dropped:
                self.pool.free(chunk.offset, chunk.size)
                return
            self._active.unpark(chunk.key)
            if self.shares:
                self.shares.order(chunk.tenant).unpark(chunk.key)

    def lease(self, chunks: Iterable[Chunk]) -> None:
        leased = held = 0
        for chunk in chunks:  # `hold` is written out, because every hit waits for this loop.
            if not chunk.leases:
                leased += chunk.size
                held += 0 if chunk.ref_count else chunk.size
            chunk.leases += 1
            chunk.ref_count += 1
        self.leased_bytes += leased
        self.held_bytes += held

    def end_lease(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            chunk.leases -= 1
            self.leased_bytes -= 0 if chunk.leases else chunk.size
            self.release(chunk)

    def strand(self, chunks: list[Chunk]) -> None:
        self.lease(chunks)
        for chunk in chunks:
            self.stranded_bytes += 0 if chunk in self.stranded else chunk.size
            self.stranded[chunk] += 1

    def unstrand(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.stranded[chunk] -= 1
            if not self.stranded[chunk]:
                del self.stranded[chunk]
                self.stranded_bytes -= chunk.size
        self.end_lease(chunks)

    def _room(self, size: int, spare: Callable[[Chunk], bool], tenant: int) -> int | None:
        """Allocate `size` bytes. Moving chunks costs a copy, so it waits until as much has been
        evicted, or until much of the pool is free."""
        pool = self.pool
        free = pool.size - pool.used
        compact_at = max(size, min(free + size, pool.size * SLACK_SHARE))  # Free bytes.
        while (offset := pool.allocate(size)) is None:
            if (free := pool.size - pool.used) >= compact_at:
                if self._compactor.make_hole(size):
                    continue
                compact_at = free + size / 4
            if not (victim := self._victim(spare, tenant, size)):
                return pool.allocate(size) if self._compactor.make_hole(size) else None
            self._monitor.count("evictions memory")
            self.drop(victim)
        return offset

    def _victim(self, spare: Callable[[Chunk], bool], asker: int, size: int) -> Chunk | None:
        """A tenant that is over its share gets no room from one that is not."""
        over = self.shares.usage.over(self.pool.size, asker, size) if self.shares else []
        for tenant in over:
            assert self.shares
            if victim := self._choose(spare, self.shares.order(tenant), tenant):
                return victim
        return None if asker in over else self._choose(spare, self._active, UNKNOWN)

    def _choose(self, spare: Callable[[Chunk], bool], order: UseOrder, tenant: int) -> Chunk | None:
        """Among a tenant's chunks, or all. The oldest in `order` goes if the policy names none."""
        if oldest := order.oldest(self.chunks, spare):
            if (used := self._active.time_of(oldest.key)) is None:
                if not self.policy.ranks(oldest.key, tenant):
                    return oldest
            elif self._added - used >= len(self.chunks):
                return oldest  # Not used while all of memory could have been replaced.
        while key := self.policy.evict(tenant):
            if (chunk := self.chunks.get(key)) and key not in self._active:
                if not chunk.ref_count and not spare(chunk):
                    return chunk
                self._active.add_oldest(key, -len(self.chunks))  # It goes first, once it may.
        return oldest
