"""Saving: a client reserves slots, fills them, and commits them. Then the lower tiers get them."""

from ucm import runtime
from ucm.store.chunk import HEADER_BYTES, slot_size, write_header
from ucm.store.core.cache import Cache
from ucm.store.core.holds import Reservation
from ucm.store.core.leaser import Leaser
from ucm.store.core.memory.chunk import Chunk
from ucm.store.protocol import LEASE_FRACTION, STORED, NewChunk, Reserved

URGENT_SECONDS = 0.05  # Other saves stand back this long for an urgent one that found no room.


class Saver:
    """Hands out slots for new chunks. Loads get room first, then urgent saves, then the others."""

    def __init__(self, cache: Cache, leaser: Leaser) -> None:
        # These chunks await their commit, also those that are hidden because their client stalls.
        self.reserved: set[Chunk] = set()
        self._cache = cache
        self._memory = cache.memory
        self._leaser = leaser
        self._urgent_until = 0.0  # Until this time, room is kept for an urgent save.

    def reserve(self, reservation: Reservation, new: list[NewChunk]) -> Reserved:
        """Give an empty reservation slots for the `new` chunks of its chain, while room lasts."""
        if "saves" in self._cache.paused:
            return Reserved(None, room_soon=False)
        memory = self._memory
        urgent = reservation.urgent
        lower = self._cache.lower.values()
        self._use(reservation.chain, urgent=False)
        # A tier that others write to may have lost a chunk, and can get it again only from memory.
        trusts_lower = not (urgent and any(tier.shared for tier in lower))
        suspects = self._cache.suspects(each.key for each in new)
        stands_back = not urgent and runtime.now() < self._urgent_until
        in_chain = set(reservation.chain)

        def is_protected(chunk: Chunk) -> bool:
            """The new chunks would be useless if the only copy of an earlier one were evicted."""
            return chunk.key in in_chain and not any(tier.size_of(chunk.key) for tier in lower)

        offsets: list[int] = []
        for key, length, description in new:
            size = slot_size(length)
            existing = memory.chunks.get(key)
            if existing and urgent and existing.length is not None:
                for tier in lower:
                    tier.confirm(existing)
            if existing or (trusts_lower and key not in suspects and self._is_kept(key, size)):
                offsets.append(STORED)
                continue
            if size > memory.pool.size * LEASE_FRACTION:  # No lease could ever read this chunk.
                break
            if not memory.admission.admits(key, size, urgent):
                break
            chunk = None
            if not self._leaser.wants_room and not stands_back:
                chunk = memory.add(key, size, is_protected, description)
            if chunk is None:
                room_soon = stands_back or self._is_room_expected()
                if urgent and room_soon:
                    self._urgent_until = runtime.now() + URGENT_SECONDS
                return Reserved(offsets, room_soon)
            reservation.lengths[chunk] = length
            self.reserved.add(chunk)
            chunk.created_ns = self._creation_time(key)
            write_header(memory.slot(chunk), key, length, chunk.created_ns, description)
            offsets.append(chunk.offset + HEADER_BYTES)
        return Reserved(offsets, room_soon=False)

    def commit(self, reservation: Reservation) -> None:
        """Serve the chunks that the client has filled, and pass them on to the lower tiers."""
        try:
            saved = []
            for chunk, length in reservation.lengths.items():
                accepted = all(check.accepts_commit(chunk) for check in self._cache.checks)
                # `restore` fails if another client saved the chunk while this one was stalled.
                if accepted and self._memory.restore(chunk):
                    chunk.length = length
                    saved.append(chunk)
                else:
                    self._memory.drop(chunk)
            suspects = self._cache.suspects(chunk.key for chunk in saved)
            for lower in self._cache.lower.values():
                lower.invalidate(chunk.key for chunk in saved if chunk.key in suspects)
                lower.add(saved, reservation.urgent)
            self._use(reservation.chain, reservation.urgent)
        finally:
            self.release(reservation)

    def release(self, reservation: Reservation) -> None:
        """End a reservation, and drop those of its chunks that were not committed."""
        self.reserved.difference_update(reservation.lengths)
        for chunk in reservation.lengths:
            if chunk.filling:
                self._memory.drop(chunk)
            self._memory.release(chunk)

    def _is_kept(self, key: bytes, size: int) -> bool:
        lower = self._cache.lower.values()
        return any(tier.keeps(key) and tier.size_of(key) == size for tier in lower)

    def _is_room_expected(self) -> bool:
        """Whether some room is held by work that is expected to end soon."""
        return self._memory.held_bytes > self._memory.stalled_bytes or self._leaser.wants_room

    def _creation_time(self, key: bytes) -> int:
        time_ns = self._cache.now_ns()
        for check in self._cache.checks:
            time_ns = check.creation_time(key, time_ns)
        return time_ns

    def _use(self, chain: list[bytes], urgent: bool) -> None:
        """Mark a chain as used, and pass on to the lower tiers what they lack of it."""
        for lower in self._cache.lower.values():
            lower.write_back(chain, urgent)
        self._cache.touch(chain)
