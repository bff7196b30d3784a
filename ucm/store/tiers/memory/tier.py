"""The memory tier: the chunks in the pool, who holds them, and which go first."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ucm.monitor import Monitor
from ucm.store.eviction.policy import Policy
from ucm.store.tiers.memory.compaction import Compactor
from ucm.store.tiers.memory.pool import Pool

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
        self._policy: Policy[bytes] = Policy()
        # The chunks of requests that have not ended, which the policy knows nothing of yet. Least
        # recently used first, each with the value of `_added` at that use.
        self._active: OrderedDict[bytes, int] = OrderedDict()
        self._added = 0

    def slot(self, chunk: Chunk) -> memoryview:
        return self.pool.memory[chunk.offset : chunk.offset + chunk.size]

    def add(self, key: bytes, size: int, spare: Callable[[Chunk], bool]) -> Chunk | None:
        """A held, empty slot. Evicts for it, but never a chunk that is held or spared."""
        if size > self.pool.size - self.held_bytes or (offset := self._room(size, spare)) is None:
            return None
        chunk = self.chunks[key] = Chunk(key, offset, size)
        self._compactor.add(chunk)
        self._active[key] = self._added = self._added + 1
        self.hold(chunk)
        return chunk

    def drop(self, chunk: Chunk) -> None:
        """Forget a chunk now, and free its slot when the last hold goes."""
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
            self._active.pop(chunk.key, None)

    def restore(self, chunk: Chunk) -> bool:
        """Undo `withdraw`, if there was one. False if another chunk has the key."""
        chunk.overdue = False
        if self.chunks.setdefault(chunk.key, chunk) is not chunk:
            return False
        self._active.setdefault(chunk.key, self._added)
        return True

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used, its head last, so that its end is evicted first."""
        for key in reversed(chain):
            if key in self.chunks:
                self.chunks.move_to_end(key)
                self._active[key] = self._added
                self._active.move_to_end(key)

    def finish(
        self, chain: list[bytes], ends: list[bytes], reply: int, is_dirty: Callable[[bytes], bool]
    ) -> None:
        """A request has ended. A dirty chunk stays active, which gives it time to be written."""
        chain = list(dict.fromkeys(chain))
        ends = list(dict.fromkeys(ends).keys() - chain)
        self._policy.use(chain, reply, len(self.chunks), sorted(ends))
        for key in (*chain, *ends):
            if not is_dirty(key):
                self._active.pop(key, None)

    def hold(self, chunk: Chunk) -> None:
        self.held_bytes += 0 if chunk.ref_count else chunk.size
        chunk.ref_count += 1

    def release(self, chunk: Chunk) -> None:
        chunk.ref_count -= 1
        if not chunk.ref_count:
            self.held_bytes -= chunk.size
            if chunk.dropped:
                self.pool.free(chunk.offset, chunk.size)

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

    def _room(self, size: int, spare: Callable[[Chunk], bool]) -> int | None:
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
            if not (victim := self._victim(lambda chunk: not chunk.ref_count and not spare(chunk))):
                return pool.allocate(size) if self._compactor.make_hole(size) else None
            self._monitor.count("evictions memory")
            self.drop(victim)
        return offset

    def _victim(self, may_go: Callable[[Chunk], bool]) -> Chunk | None:
        active = next(filter(may_go, map(self.chunks.__getitem__, self._active)), None)
        if active and self._added - self._active[active.key] >= len(self.chunks):
            return active  # Not used while all of memory could have been replaced.
        while key := self._policy.evict():
            if (chunk := self.chunks.get(key)) and key not in self._active:
                if may_go(chunk):
                    return chunk
                self._active[key] = -len(self.chunks)  # It goes first, once it may.
                self._active.move_to_end(key, last=False)
        return active
