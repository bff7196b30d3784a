"""The memory tier: which chunks are in the pool, and who holds them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from ucm.monitor import Monitor
from ucm.store.core.admission import AdmissionRule
from ucm.store.core.eviction.history import UseHistory
from ucm.store.core.memory.chunk import Chunk, IsProtected
from ucm.store.core.memory.compaction import Compactor
from ucm.store.core.memory.evictor import DefaultMemoryEvictor, MemoryEvictor
from ucm.store.core.memory.pool import Pool

SLACK_FRACTION = 0.04  # Chunks are moved at the latest when this much of the pool lies in holes.


class Memory:
    """Gives chunks their slots in the pool, and evicts others to make room."""

    def __init__(self, pool: Pool, monitor: Monitor) -> None:
        self.pool = pool
        self.compactor = Compactor(pool)
        # These are the chunks that can be found, with the least recently used first.
        self.chunks: OrderedDict[bytes, Chunk] = OrderedDict()
        self.history: UseHistory[bytes] = UseHistory()  # The disk evicts by this history too.
        self.admission = AdmissionRule()
        self.default_evictor = DefaultMemoryEvictor(self.chunks, self.history)
        self.evictor: MemoryEvictor = self.default_evictor
        self.on_drop: list[Callable[[Chunk], None]] = []  # Each hears of every dropped chunk.
        self.held_bytes = 0
        self.leased_bytes = 0
        # This counts the holds that stalled clients have on each chunk. They count as leases too.
        self.stalled_holds: Counter[Chunk] = Counter()
        self.stalled_bytes = 0
        self._monitor = monitor

    def slot(self, chunk: Chunk) -> memoryview:
        """Return the chunk's bytes in the pool, including its header."""
        return self.pool.memory[chunk.offset : chunk.offset + chunk.size]

    def add(
        self,
        key: bytes,
        size: int,
        is_protected: IsProtected,
        description: bytes | None = None,
        neighbour: Chunk | None = None,
    ) -> Chunk | None:
        """Return a new, held chunk with an empty slot of `size` bytes, or None if no room is left.

        It evicts for the slot, but never a chunk that is held or protected. `description` and
        `neighbour` are passed to `MemoryEvictor.expect`.
        """
        if size > self.pool.size - self.held_bytes:
            return None
        chunk = Chunk(key, offset=-1, size=size)
        self.evictor.expect(chunk, description, neighbour)
        offset = self.allocate(size, is_protected, chunk)
        if offset is None:
            return None
        chunk.offset = offset
        self.insert(chunk)
        return chunk

    def insert(self, chunk: Chunk) -> None:
        """Add and hold a chunk whose slot has been allocated already."""
        self.chunks[chunk.key] = chunk
        self.compactor.add(chunk)
        self.evictor.add(chunk)
        self.hold(chunk)

    def allocate(
        self, size: int, is_protected: IsProtected, newcomer: Chunk | None = None
    ) -> int | None:
        """Allocate `size` bytes by evicting and moving chunks, and return their offset.

        Moving chunks costs a copy. So it waits until `size` bytes have been evicted, or until much
        of the pool is free.
        """
        pool = self.pool
        free = pool.size - pool.used
        compact_when_free = max(size, min(free + size, pool.size * SLACK_FRACTION))
        while (offset := pool.allocate(size)) is None:
            free = pool.size - pool.used
            if free >= compact_when_free:
                if self.compactor.make_hole(size):
                    continue
                compact_when_free = free + size / 4
            victim = self.evictor.victim(is_protected, newcomer)
            if not victim:
                return pool.allocate(size) if self.compactor.make_hole(size) else None
            self._monitor.count("evictions", labels=("memory",))
            self.drop(victim)
        return offset

    def drop(self, chunk: Chunk) -> None:
        """Forget a chunk now, and free its slot when the last hold ends.

        Its bytes are given to no further client, and its writes to the lower tiers are cancelled.
        """
        if chunk.dropped:
            return
        self.hide(chunk)
        self.compactor.remove(chunk)
        chunk.dropped = True
        if not chunk.ref_count:
            self.pool.free(chunk.offset, chunk.size)
        for observer in self.on_drop:
            observer(chunk)

    def hide(self, chunk: Chunk, overdue: bool = False) -> None:
        """Let nobody find a held chunk, so that another copy may take its key.

        If it is `overdue`, the leases that wait for it to be filled stop waiting.
        """
        chunk.overdue = overdue
        if self.chunks.get(chunk.key) is chunk:
            del self.chunks[chunk.key]
            self.evictor.remove(chunk)

    def restore(self, chunk: Chunk) -> bool:
        """Undo any `hide`. Returns False if the chunk was dropped, or another copy has its key."""
        if chunk.dropped:
            return False
        chunk.overdue = False
        if chunk.key not in self.chunks:
            self.chunks[chunk.key] = chunk
            self.evictor.restore(chunk)
        return self.chunks[chunk.key] is chunk

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used. Its head counts as used last, so its end is evicted first."""
        for key in reversed(chain):
            if key in self.chunks:
                self.chunks.move_to_end(key)
        self.evictor.touch(chain)

    def hold(self, chunk: Chunk) -> None:
        """Keep the chunk's slot where it is until `release`."""
        if not chunk.ref_count:
            self.held_bytes += chunk.size
        chunk.ref_count += 1

    def release(self, chunk: Chunk) -> None:
        """End one hold."""
        chunk.ref_count -= 1
        if chunk.ref_count:
            return
        self.held_bytes -= chunk.size
        if chunk.dropped:
            self.pool.free(chunk.offset, chunk.size)
        else:
            self.evictor.released(chunk)

    def lease(self, chunks: Iterable[Chunk]) -> None:
        """Hold chunks for a reader until `end_lease`."""
        leased = 0
        held = 0
        for chunk in chunks:  # `hold` is inlined here, because every hit waits for this loop.
            if not chunk.leases:
                leased += chunk.size
                if not chunk.ref_count:
                    held += chunk.size
            chunk.leases += 1
            chunk.ref_count += 1
        self.leased_bytes += leased
        self.held_bytes += held

    def end_lease(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            chunk.leases -= 1
            if not chunk.leases:
                self.leased_bytes -= chunk.size
            self.release(chunk)

    def add_stalled_holds(self, chunks: list[Chunk]) -> None:
        """Note that a stalled client holds these chunks, so their room will not come free soon."""
        self.lease(chunks)
        for chunk in chunks:
            if chunk not in self.stalled_holds:
                self.stalled_bytes += chunk.size
            self.stalled_holds[chunk] += 1

    def end_stalled_holds(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.stalled_holds[chunk] -= 1
            if not self.stalled_holds[chunk]:
                del self.stalled_holds[chunk]
                self.stalled_bytes -= chunk.size
        self.end_lease(chunks)
