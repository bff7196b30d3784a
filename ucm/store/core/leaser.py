"""Loading: brings chunks into the pool, and keeps them there while a client reads them."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.chunk import HEADER_BYTES, Header
from ucm.store.core.cache import Cache
from ucm.store.core.holds import ReadLease
from ucm.store.core.memory.chunk import Chunk, protect_none
from ucm.store.guard import attempt
from ucm.store.protocol import LEASE_FRACTION, Slot, Tier

# Every hit waits for a `Slot` to be made for each chunk. These shortcuts halve that time.
_new_slot = partial(tuple.__new__, Slot)
_MEMORY = Tier.MEMORY


class Leaser:
    """Grants leases in the order of their arrival, and reads the chunks that memory lacks.

    All leases together may hold only a fraction of the pool, so that saves keep moving.
    """

    def __init__(self, cache: Cache, monitor: Monitor) -> None:
        self.reading: dict[Chunk, Tier] = {}  # The chunks being read, each with its source.
        self.wants_room = False  # A lease waits for slots to come free, so saves take none.
        self._cache = cache
        self._memory = cache.memory
        self._monitor = monitor
        self._unanswered: list[ReadLease] = []  # The earliest comes first.
        self._earlier_waits = False  # In this tick, an earlier lease could not be granted.

    @property
    def is_idle(self) -> bool:
        """Whether no lease waits, and no chunk is being read."""
        return not (self._unanswered or self.reading)

    def lease(
        self, chain: list[bytes], timeout: float, answer: Callable[[list[Slot | None]], None]
    ) -> ReadLease:
        """Bring a chain into the pool, and keep it there until `release`.

        `answer` is called within `timeout` seconds, with a slot for each key. It gets None for a
        chunk that is damaged or late, and for all from the first that is missing or finds no room.
        """
        now = runtime.now()
        lease = ReadLease(chain, answer, hurry_at=now + timeout / 2, deadline=now + timeout)
        self._unanswered.append(lease)
        return lease

    def lease_from_memory(
        self, lease: ReadLease, keys: list[bytes], room: int
    ) -> list[Slot | None]:
        """Give an empty lease those of `keys` that are ready in memory, without any wait.

        It takes them in order, up to `room` bytes of slots. Returns each key's slot, or None.
        """
        memory = self._memory
        leased = lease.chunks
        slots: list[Slot | None] = [None] * len(keys)
        lease.granted = True
        lease.answered = True
        if "loads" in self._cache.paused or memory.chunks.keys().isdisjoint(keys):
            return slots
        allowance = self._allowance(in_memory=True)
        for position, chunk in enumerate(map(memory.chunks.get, keys)):
            if chunk is None or chunk.length is None:
                continue
            if chunk.key not in leased:
                room -= chunk.size
                if not chunk.leases:
                    allowance -= chunk.size
                if room < 0 or allowance < 0:
                    break
                leased[chunk.key] = chunk
            slots[position] = _new_slot((chunk.offset + HEADER_BYTES, chunk.length, _MEMORY))
        memory.lease(leased.values())
        return slots

    def release(self, lease: ReadLease) -> None:
        if lease in self._unanswered:
            self._unanswered.remove(lease)
        self._memory.end_lease(lease.chunks.values())

    def expire(self, lease: ReadLease) -> None:
        """Let go of the chunks of an idle lease, and remember where they were for `use`."""
        chunks = lease.chunks.values()
        lease.chunks = {}
        lease.expired |= {chunk: chunk.offset for chunk in chunks if chunk.length is not None}
        self._memory.end_lease(chunks)

    def use(self, lease: ReadLease) -> bool:
        """End a lease's idle time. Returns whether the slots in its answer are still right.

        An expired lease takes its chunks again, if all are where they were and there is room.
        """
        if any(chunk.dropped for chunk in lease.chunks.values()):
            return False
        expired = lease.expired
        if expired:
            if any(chunk.dropped or chunk.offset != offset for chunk, offset in expired.items()):
                return False
            needed = sum(chunk.size for chunk in expired if not chunk.leases)
            if needed > max(self._allowance(in_memory=True), 0):
                return False
            lease.chunks = {chunk.key: chunk for chunk in expired}
            lease.expired = {}
            self._memory.lease(expired)
        lease.idle = False
        return True

    def tick(self) -> None:
        """Grant the leases for which there is room, and answer those that are complete or late."""
        self.wants_room = False
        self._earlier_waits = False
        for lease in list(self._unanswered):
            if not attempt(self._monitor, self._advance, lease) and not lease.answered:
                # After an unexpected error, the client gets what the lease has so far.
                attempt(self._monitor, self._answer, lease)

    def _advance(self, lease: ReadLease) -> None:
        if not lease.granted and not lease.unresponsive and not self._grant(lease):
            self._earlier_waits = True
        elif self._is_complete(lease) or runtime.now() >= lease.deadline:
            self._answer(lease)

    def _room(self) -> int:
        """Return the bytes that all leases may hold, not counting those of stalled clients."""
        return int((self._memory.pool.size - self._memory.stalled_bytes) * LEASE_FRACTION)

    def _allowance(self, in_memory: bool) -> int:
        """Return the bytes that may still be leased.

        A hit that is wholly `in_memory` needs no new slots. So the leases that wait for a lower
        tier do not count against it.
        """
        allowance = self._room() + self._memory.stalled_bytes - self._memory.leased_bytes
        if in_memory:
            allowance += sum(lease.granted_bytes for lease in self._unanswered)
        return allowance

    def _grant(self, lease: ReadLease) -> bool:
        """Give a lease all of its room, or return False if it must wait.

        It takes the room all at once, because partly granted leases could starve each other.
        """
        memory = self._memory
        hurry = runtime.now() >= lease.hurry_at
        must_queue = self._earlier_waits and not hurry
        # Fast path: a lease that still needs a read may not overtake earlier ones.
        if must_queue and lease.first_to_read and lease.first_to_read not in memory.chunks:
            return False

        absent = (key for key in lease.keys if key not in memory.chunks)
        lease.first_to_read = next(takewhile(self._cache.tier_of, absent), b"")
        readiness = (check.is_ready for check in self._cache.checks)
        if lease.first_to_read and not hurry and not all(readiness):
            return False
        chunks = filter(None, map(memory.chunks.get, lease.keys))
        in_memory = not lease.first_to_read and not any(chunk.filling for chunk in chunks)

        room = self._room()
        allowance = max(self._allowance(in_memory), 0)
        sizes: dict[bytes, int] = {}  # These are the chunks that the lease will get.
        total = 0
        newly_leased = 0
        newly_held = 0
        for key in dict.fromkeys(lease.keys):
            size = self._cache.size_of(key)
            chunk = memory.chunks.get(key)
            if chunk not in memory.stalled_holds:
                total += size
            if not size or total > room:
                break
            if not chunk or not chunk.leases:
                newly_leased += size
            if not chunk or not chunk.ref_count:
                newly_held += size
            if newly_leased > allowance:
                if hurry:
                    break
                return False
            sizes[key] = size

        present = {key: memory.chunks[key] for key in sizes if key in memory.chunks}
        if len(present) < len(sizes) and not hurry:
            if memory.held_bytes + newly_held > memory.pool.sure_room:
                self.wants_room = True
                return False
            if must_queue:  # Only a hit in memory goes ahead of the leases that wait.
                return False

        lease.granted = True
        lease.chunks = present
        lease.granted_bytes = 0 if in_memory else newly_leased
        memory.lease(present.values())
        self._read_missing(lease, sizes)
        if lease.counts_as_use:
            self._cache.touch(lease.keys)
        return True

    def _read_missing(self, lease: ReadLease, sizes: dict[bytes, int]) -> None:
        """Start to read the chunks of `sizes` that the lease does not hold yet."""
        held = lease.chunks
        for key, size in sizes.items():
            if key in held:
                continue
            tier = self._cache.tier_of(key)
            if not tier:
                break
            neighbour = next(iter(held.values()), None)
            chunk = self._memory.add(key, size, protect_none, neighbour=neighbour)
            if not chunk:
                break
            self._read(chunk, tier)
            held[key] = chunk
            self._memory.lease([chunk])
        lease.sources = {
            key: self.reading[chunk] for key, chunk in held.items() if chunk in self.reading
        }

    def _read(self, chunk: Chunk, tier: Tier) -> None:
        source = self._cache.lower[tier]

        def done(header: Header | None) -> None:
            del self.reading[chunk]
            try:
                if not header or chunk.dropped:
                    return
                if all(check.accepts_read(chunk, header, source) for check in self._cache.checks):
                    chunk.length = header.length
                    chunk.created_ns = header.created_ns
                    self._memory.evictor.filled(chunk)
            finally:
                if chunk.filling:  # The read has failed, or a check has refused or raised.
                    self._memory.drop(chunk)

        self.reading[chunk] = tier
        release = partial(self._memory.release, chunk)
        slot = self._memory.slot(chunk)
        if not attempt(self._monitor, source.read, chunk.key, slot, done, release):
            done(None)  # The slot stays held, because a thread may have begun to fill it.

    def _is_complete(self, lease: ReadLease) -> bool:
        # The last chunks are filled last, so looking from the end finds one soonest.
        chunks = reversed(lease.chunks.values())
        return lease.granted and not any(chunk.filling and not chunk.overdue for chunk in chunks)

    def _answer(self, lease: ReadLease) -> None:
        self._unanswered.remove(lease)
        lease.answered = True
        lease.answer([_slot_of(lease, key) for key in lease.keys])


def _slot_of(lease: ReadLease, key: bytes) -> Slot | None:
    chunk = lease.chunks.get(key)
    if chunk is None or chunk.length is None or chunk.dropped:
        return None
    return Slot(chunk.offset + HEADER_BYTES, chunk.length, lease.sources.get(key, Tier.MEMORY))
