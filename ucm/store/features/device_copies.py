"""Spends the pool on chunks that the engine's device lacks.

A chunk that vLLM's own cache holds adds no hit in the pool. So when the pool needs room, such a
*copy* goes first, provided that the disk has the chunk: a restart then hits as far as before. Once
the device evicts the chunk, the store reads it back, if the eviction policy would have kept it.

This is off while several engines use the store, since each could hit on what another's device
holds. It is also off with a disk that is smaller than the pool, and so may lose a chunk sooner.
"""

from collections import OrderedDict, deque
from functools import partial

from ucm import runtime
from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.holds import ReadLease
from ucm.store.core.memory.chunk import Chunk, IsProtected
from ucm.store.core.session import IncomingCall, Session
from ucm.store.protocol import Slot, Tier

MAX_HELD = 1 << 20  # The store remembers so many of the device's chunks.
MAX_QUEUED = 1 << 16  # So many chunks may wait to be read back. The earliest are given up.
MAX_TRIES = 32  # One eviction passes over so many copies that cannot go yet.
READ_CHUNKS = 8  # So many chunks are read back at a time, so that a client's read hardly waits.
READ_SECONDS = 10.0
MAX_HELD_FRACTION = 0.5  # With a read, at most this much of the pool is in use.
MAX_CONSIDERED = 1024  # One tick looks at so many of the chunks that wait.


class DeviceCopies:
    """Handles `messages.OnDevice`."""

    def __init__(self, store: Dispatcher) -> None:
        self.read_back = 0  # This counts the chunks that have been read back.
        self._store = store
        self._memory = store.cache.memory
        self._engine: Session | None = None  # The engine whose device holds `_copies`.
        self._copies: OrderedDict[bytes, None] = OrderedDict()  # The oldest comes first.
        self._dropped: set[bytes] = set()  # The device holds these, and the pool no longer does.
        self._to_read: deque[bytes] = deque(maxlen=MAX_QUEUED)
        self._reading: ReadLease | None = None
        store.register(messages.OnDevice, self._handle)
        if store.disk:
            self._memory.default_evictor.first_choices.append(self._copy_to_evict)
            store.hooks.tick.add(self._tick)
            store.hooks.stats.add(self._add_stats)

    def _handle(self, call: IncomingCall, message: messages.OnDevice) -> None:
        if message.emptied or call.session is not self._engine:
            self._forget_device()
        self._engine = call.session
        if not self._is_on():
            return
        for key in reversed(message.held):
            if key in self._memory.chunks:
                self._copies[key] = None
                self._copies.move_to_end(key)
            elif len(self._dropped) < MAX_HELD:
                self._dropped.add(key)
        while len(self._copies) > MAX_HELD:
            self._copies.popitem(last=False)
        for key in message.evicted:
            self._copies.pop(key, None)
            if key in self._dropped:
                self._dropped.remove(key)
                self._to_read.append(key)

    def _is_on(self) -> bool:
        disk = self._store.disk
        engines = [session for session in self._store.sessions.values() if session.may_be_engine]
        if disk and engines == [self._engine] and disk.quota.room >= self._memory.pool.size:
            return True
        self._forget_device()
        return False

    def _forget_device(self) -> None:
        """From now on the pool's copies are ordinary chunks, and the dropped ones hit on disk."""
        self._copies.clear()
        self._dropped.clear()

    def _copy_to_evict(self, is_protected: IsProtected) -> Chunk | None:
        if not (self._copies and self._is_on()):
            return None
        tries = 0
        while self._copies and tries < MAX_TRIES:
            key, _ = self._copies.popitem(last=False)
            chunk = self._memory.chunks.get(key)
            if not chunk:
                continue
            if chunk.ref_count or is_protected(chunk) or not self._is_stored_below(chunk):
                self._copies[key] = None
                tries += 1
                continue
            if len(self._dropped) < MAX_HELD:
                self._dropped.add(key)
            return chunk
        return None

    def _is_stored_below(self, chunk: Chunk) -> bool:
        """Whether the disk has the chunk, and no lower tier waits for it."""
        lower = self._store.cache.lower
        if any(tier.still_needs(chunk.key) for tier in lower.values()):
            return False
        return lower[Tier.DISK].size_of(chunk.key) == chunk.size

    def _tick(self) -> None:
        """Start the next read, unless a client's lease waits or much of the pool is in use.

        The lease is thus granted at once, and never makes a load or a save wait for room.
        """
        store = self._store
        if not self._to_read or self._reading or not store.leaser.is_idle:
            return
        room = self._memory.pool.size * MAX_HELD_FRACTION - self._memory.held_bytes
        keys: list[bytes] = []
        for _ in range(min(len(self._to_read), MAX_CONSIDERED)):
            room_left = room - store.cache.size_of(self._to_read[0])
            if room_left < 0 or len(keys) == READ_CHUNKS:
                break
            key = self._to_read.popleft()
            if self._is_wanted(key, len(keys)):
                keys.append(key)
                room = room_left
        if keys:
            self._reading = store.leaser.lease(keys, READ_SECONDS, partial(self._read, keys))
            self._reading.counts_as_use = False

    def _is_wanted(self, key: bytes, num_chosen: int) -> bool:
        """Whether to read the chunk back, along with the `num_chosen` that are chosen already."""
        cache = self._store.cache
        if cache.tier_of(key) is not Tier.DISK or "loads" in cache.paused:
            return False
        # Where copies can make the room, no chunk that could add a hit has to go for this one.
        is_free = len(self._copies) > num_chosen
        return is_free or self._memory.default_evictor.order.outranks_victim(key, runtime.now())

    def _read(self, keys: list[bytes], slots: list[Slot | None]) -> None:
        assert self._reading
        self._store.leaser.release(self._reading)
        self._reading = None
        self.read_back += sum(slot is not None for slot in slots)
        self._memory.default_evictor.adopt(keys)
        self._store.wake()

    def _add_stats(self, stats: dict[str, int]) -> None:
        if self.read_back:
            stats["chunks_read_back"] = self.read_back
