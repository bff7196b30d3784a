"""What the store does for its clients: find, lease, reserve and commit, across its tiers.

Nothing here blocks or touches a socket. A *chain* is a list of keys in which each chunk is useless
without those before it.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.catalog import Choice
from ucm.store.chunk import HEADER_BYTES, Header, header_or_none, slot_size, write_header
from ucm.store.core.eviction.policy import Origin
from ucm.store.core.holds import Lease, Reservation
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.tier import Chunk, Memory
from ucm.store.features.invalidation import Invalidations
from ucm.store.features.tenants.usage import UNKNOWN
from ucm.store.guard import attempt
from ucm.store.protocol import LEASE_SHARE, STORED, Found, NewChunk, Reserved, Slot, Tier

FIND_SECONDS = 3.0  # The longest that a find waits for a tier that has no index yet.
CLOCK_TOLERANCE_NS = 2 * 10**9  # By so much, the clocks of two hosts may differ unnoticed.
URGENT_SECONDS = 0.05  # Other saves stand back this long for an urgent one that found no room.

# Every hit waits for a slot to be made for each chunk. These take half the time of `Slot(...)`.
_new_slot, _MEMORY = partial(tuple.__new__, Slot), Tier.MEMORY


@dataclass(eq=False)
class Search:
    keys: list[bytes]
    answer: Callable[[Found], None]
    deadline: float
    parts_left: int = 0

    def count_down(self) -> None:
        self.parts_left -= 1


class Cache:
    def __init__(
        self,
        memory: Memory,
        lower: Sequence[LowerTier],
        max_age: float,
        condemned: Invalidations,
        monitor: Monitor,
    ) -> None:
        self.memory = memory
        self.invalidations = condemned
        self._monitor = monitor
        self.lower = {each.tier: each for each in lower}  # From the fastest.
        self.paused: set[str] = set()  # "loads" and "saves".
        self._max_age_ns = int(max_age * 1e9)
        self._unanswered: list[Lease] = []  # In order of arrival.
        self._searches: list[Search] = []
        self._reading: dict[Chunk, Tier] = {}  # Each with the tier that it comes from.
        # What has been erased since each read began. Only a chunk's header tells whose it is.
        self._erased_during: dict[Chunk, list[Choice]] = {}
        self._reserved: set[Chunk] = set()  # Also those of silent clients, which memory hides.
        self._lease_wants_room = False
        self._lease_waits = False  # In this tick, an earlier lease has not been admitted.
        self._urgent_until = 0.0  # Until this time, room is kept for an urgent save.

    def find(self, keys: list[bytes], answer: Callable[[Found], None]) -> None:
        """Answers from what is known here: at once, unless a tier has no index yet."""
        starting = [lower for lower in self.lower.values() if not lower.indexed]
        self._search(Search(keys, answer, runtime.now() + FIND_SECONDS), starting)

    def probe(self, keys: list[bytes], timeout: float, answer: Callable[[Found], None]) -> None:
        """As `find`, after asking the tiers that others write to, all at once."""
        self._search(Search(keys, answer, runtime.now() + timeout), self.lower.values())

    def locate(self, keys: list[bytes]) -> bytes | None:
        """For each key, a bit for each of this host's tiers that has it. None if not known yet."""
        if not all(lower.indexed for lower in self.lower.values()):
            return None
        return bytes(
            (key in self.memory.chunks) << Tier.MEMORY
            | sum(lower.keeps(key) << tier for tier, lower in self.lower.items())
            for key in keys
        )

    def lease(
        self, chain: list[bytes], timeout: float, answer: Callable[[list[Slot | None]], None]
    ) -> Lease:
        """Bring a chain into the pool and keep it there. Answers within `timeout`, with None for
        each chunk that is missing, damaged, late or without room."""
        now = runtime.now()
        lease = Lease(chain, answer, now + timeout / 2, now + timeout)
        self._unanswered.append(lease)
        return lease

    def lease_from_memory(self, lease: Lease, keys: list[bytes], room: int) -> list[Slot | None]:
        """Lease at once those of `keys` that are filled in memory, in order, up to `room` bytes of
        slots. Returns each key's slot, or None."""
        memory, leased = self.memory, dict[bytes, Chunk]()
        slots: list[Slot | None] = [None] * len(keys)
        lease.chunks, lease.answered = leased, True
        if "loads" in self.paused or memory.chunks.keys().isdisjoint(keys):
            return slots
        allowance = self._allowance(in_memory=True)
        for position, chunk in enumerate(map(memory.chunks.get, keys)):
            if chunk is None or chunk.length is None:
                continue
            if chunk.key not in leased:
                room -= chunk.size
                allowance -= 0 if chunk.leases else chunk.size
                if room < 0 or allowance < 0:
                    break
                leased[chunk.key] = chunk
            slots[position] = _new_slot((chunk.offset + HEADER_BYTES, chunk.length, _MEMORY))
        memory.lease(leased.values())
        return slots

    def use(self, lease: Lease) -> bool:
        """End a lease's idle time. False if it has expired for good."""
        return lease.use(self.memory, self._allowance(in_memory=True))

    def reserve(self, reservation: Reservation, new: list[NewChunk]) -> Reserved:
        """Give an empty reservation slots for the new chunks of its chain."""
        chain = reservation.chain
        urgent = reservation.urgent
        offsets: list[int] = []
        if "saves" in self.paused:
            return Reserved(None, False)
        keep, shares = set(chain), self.memory.shares
        self._use(chain)
        # A tier that others share may have lost a chunk, and can get it again only from memory.
        lower = self.lower.values()
        trusted = () if urgent and any(tier.shared for tier in lower) else lower
        yields = not urgent and runtime.now() < self._urgent_until

        def spare(chunk: Chunk) -> bool:
            return chunk.key in keep and not any(tier.size_of(chunk.key) for tier in lower)

        for key, length, description in new:
            size = slot_size(length)
            chunk = self.memory.chunks.get(key)
            keepers = () if key in self.invalidations else trusted  # Theirs may be the wrong copy.
            if chunk or any(tier.keeps(key) and tier.size_of(key) == size for tier in keepers):
                offsets.append(STORED)
                if urgent and chunk and chunk.length is not None:
                    for tier in lower:
                        tier.confirm(chunk)
                continue
            if size > self.memory.pool.size * LEASE_SHARE:  # No lease could ever read it.
                break
            tenant = shares.usage.tenants.number_in(description) if shares else UNKNOWN
            waits = self._lease_wants_room or yields
            chunk = None if waits else self.memory.add(key, size, spare, tenant)
            if chunk is None:
                soon = yields or self._holding()
                if urgent and soon:
                    self._urgent_until = runtime.now() + URGENT_SECONDS
                return Reserved(offsets, soon)
            reservation.lengths[chunk] = length
            self._reserved.add(chunk)
            chunk.created_ns = self.invalidations.date_new_copy(key, self._now_ns())
            write_header(self.memory.slot(chunk), key, length, chunk.created_ns, description)
            offsets.append(chunk.offset + HEADER_BYTES)
        return Reserved(offsets, False)

    def commit(self, reservation: Reservation) -> None:
        self._reserved.difference_update(reservation.lengths)
        for chunk, length in reservation.lengths.items():
            chunk.length = length
            if self.invalidations.covers(chunk.key, chunk.created_ns):
                self.memory.drop(chunk)
            if not self.memory.restore(chunk):  # Another has saved it, while this client was away.
                self.memory.drop(chunk)
        saved = [chunk for chunk in reservation.lengths if not chunk.dropped]
        try:
            for lower in self.lower.values():
                lower.invalidate(chunk.key for chunk in saved if chunk.key in self.invalidations)
                lower.add(saved, reservation.urgent)
            self._use(reservation.chain, reservation.urgent)
        finally:
            for chunk in reservation.lengths:
                self.memory.release(chunk)

    def release(self, hold: Lease | Reservation) -> None:
        if isinstance(hold, Reservation):
            self._reserved.difference_update(hold.lengths)
            for chunk in hold.lengths:
                self.memory.drop(chunk)
                self.memory.release(chunk)
            return
        if hold in self._unanswered:
            self._unanswered.remove(hold)
        self.memory.end_lease((hold.chunks or {}).values())

    def finish(
        self, chain: list[bytes], ends: list[bytes], reply: int, session: bytes | None = None
    ) -> None:
        """Tell the eviction policy of a request that has ended."""
        lower = self.lower.values()
        returned = max((tier.count_returned(chain) for tier in lower), default=0)
        runs = self.memory.grade(chain, ends, reply, Origin(session=session, returned=returned))
        for tier in lower:
            tier.finish(runs)
        # A dirty chunk stays active, which gives it time to be written.
        self.memory.retire(k for k in (*chain, *ends) if not any(t.is_dirty(k) for t in lower))

    def erase(self, choice: Choice, pretend: bool) -> list[Chunk]:
        """Drop chunks from memory. Those that are being saved, read or written go too."""
        memory = self.memory
        labelled = [chunk for chunk in memory.chunks.values() if not chunk.filling]
        labelled += [chunk for chunk in self._reserved if not chunk.dropped]
        chosen = [chunk for chunk in labelled if choice.takes(header_or_none(memory.slot(chunk)))]
        if pretend:
            return chosen
        for chunk in chosen:
            memory.drop(chunk)
        for chunk in self._reading:
            self._erased_during.setdefault(chunk, []).append(choice)
        for tier in self.lower.values():
            tier.invalidate([chunk.key for chunk in chosen if tier.is_writing(chunk.key)])
        return chosen

    def discard(self, keys: list[bytes]) -> None:
        """Delete chunks that nobody is expected to want. One that is held stays in memory."""
        for chunk in filter(None, map(self.memory.chunks.get, keys)):
            if not chunk.ref_count:
                self.memory.drop(chunk)
        for tier in self.lower.values():
            tier.discard(keys)

    def invalidate(self, keys: list[bytes]) -> None:
        """Take away chunks that hold wrong bytes, also those that are held or being read."""
        now = self._now_ns()
        for key in keys:
            chunk = self.memory.chunks.get(key)
            # The host that saved it may have had a clock that is ahead.
            self.invalidations.add(key, max(now, chunk.created_ns if chunk else 0))
        self._remove_everywhere(keys)

    def unwritten(self) -> dict[str, list[bytes]]:
        """By the tier's label."""
        return {tier.label: lower.unwritten() for tier, lower in self.lower.items()}

    def resume(self, unwritten: Mapping[str, list[bytes]]) -> None:
        """Write what the server from which this one has taken over could not."""
        for tier, lower in self.lower.items():
            keys = unwritten.get(tier.label, ())
            chunks = list(filter(None, map(self.memory.chunks.get, keys)))
            lower.invalidate(chunk.key for chunk in chunks if chunk.key in self.invalidations)
            lower.resume(chunks)

    def forget(self, keys: list[bytes]) -> None:
        """The lower tiers have lost these."""
        for tier in self.lower.values():
            tier.forget(keys)

    def size_of(self, key: bytes) -> int:
        """The bytes of the slot that a chunk has or needs; 0 if no tier has it."""
        if chunk := self.memory.chunks.get(key):
            return chunk.size
        size = self.lower[tier].size_of(key) if (tier := self._tier(key)) else None
        # A file that is cut is still read, so that the damage is counted and mended.
        return 0 if size is None else slot_size(max(size - HEADER_BYTES, 0))

    def fresh_times(self) -> range:
        """The times of creation, in ns, that `max_age` allows now. A chunk from the future was
        dated by a wrong clock, so its age is unknown."""
        now = self._now_ns()
        return range(now - self._max_age_ns, now + CLOCK_TOLERANCE_NS)

    def tick(self) -> None:
        """Call after every event, and a few times a second."""
        attempt(self._monitor, self._follow_verdicts)
        for lower in self.lower.values():
            attempt(self._monitor, lower.tick)
        for search in [s for s in self._searches if not s.parts_left or runtime.now() > s.deadline]:
            self._searches.remove(search)
            attempt(self._monitor, self._answer, search)
        self._lease_wants_room = False
        self._lease_waits = False
        for lease in list(self._unanswered):
            if not attempt(self._monitor, self._advance, lease) and not lease.answered:
                attempt(self._monitor, self._answer_lease, lease)  # With what it has so far.

    def flushed(self) -> bool:
        """Whether the lower tiers have all that they can take for now."""
        return all(lower.flushed() for lower in self.lower.values())

    def is_clean(self) -> bool:
        """Whether no chunk still waits for a lower tier to take it."""
        return all(lower.is_clean() for lower in self.lower.values())

    def chunks_lost(self) -> int:
        """How many chunks the lower tiers should have got, and never will."""
        return sum(lower.chunks_lost for lower in self.lower.values())

    def _follow_verdicts(self) -> None:
        """Take away what other stores have condemned. A copy below memory is judged when read."""
        keys = self.invalidations.tick(listens=any(tier.shared for tier in self.lower.values()))
        for chunk in filter(None, map(self.memory.chunks.get, keys)):
            if not chunk.filling and self.invalidations.covers(chunk.key, chunk.created_ns):
                self._remove_everywhere([chunk.key])

    def _remove_everywhere(self, keys: list[bytes]) -> None:
        for chunk in filter(None, map(self.memory.chunks.get, keys)):
            self.memory.drop(chunk)
        for tier in self.lower.values():
            tier.invalidate(keys)

    def _now_ns(self) -> int:
        """By the clock of the tier that reaches furthest, on which all of its hosts agree."""
        skews = (tier.skew_ns for tier in reversed(self.lower.values()))
        return time.time_ns() + next(filter(None, skews), 0)

    def _search(self, search: Search, tiers: Iterable[LowerTier]) -> None:
        for tier in tiers:
            unknown = [key for key in search.keys if not self._tier(key)]
            search.parts_left += tier.discover(unknown, search.deadline, search.count_down)
        if search.parts_left:
            self._searches.append(search)
        else:
            self._answer(search)

    def _answer(self, search: Search) -> None:
        tiers, lower = self._tiers(search.keys), self.lower
        rates = [lower[tier].speed.rate if tier in lower else 0.0 for tier in Tier]
        limits = [each.probes for each in lower.values() if each.may_have_more and not each.down]
        readable, writable = True, "saves" not in self.paused
        if lower:  # Engines hand chunks over through the slowest tier, which reaches furthest.
            last = lower[max(lower)]
            readable = not last.down
            writable &= readable and last.indexed and not last.refuses
        if "loads" in self.paused:
            return search.answer(Found(bytes(len(tiers)), rates, 0, False, writable, paused=True))
        search.answer(Found(tiers, rates, min(limits, default=0), readable, writable))

    def _tiers(self, keys: list[bytes]) -> bytes:
        """`_tier` of each key. Every hit and miss waits for this, so it asks tier by tier."""
        tiers = bytearray(map(self.memory.chunks.__contains__, keys))  # True is Tier.MEMORY.
        for tier, lower in self.lower.items():
            if Tier.ABSENT in tiers and (there := lower.readable(keys)):
                pairs = zip(keys, tiers, strict=True)
                tiers = bytearray([found or (tier if key in there else 0) for key, found in pairs])
        return bytes(tiers)

    def _tier(self, key: bytes) -> Tier:
        if key in self.memory.chunks:
            return Tier.MEMORY
        for tier, lower in self.lower.items():
            if lower.size_of(key) is not None:
                return tier
        return Tier.ABSENT

    def _holding(self) -> bool:
        return self.memory.held_bytes > self.memory.stranded_bytes or self._lease_wants_room

    def _lease_room(self) -> int:
        """The bytes that leases may hold, besides what is stranded."""
        return int((self.memory.pool.size - self.memory.stranded_bytes) * LEASE_SHARE)

    def _allowance(self, in_memory: bool) -> int:
        """The bytes that may be leased now. Leases that wait for a lower tier take nothing away
        from a hit that is `in_memory`, which needs no room."""
        reading = sum(lease.size for lease in self._unanswered) if in_memory else 0
        return self._lease_room() + self.memory.stranded_bytes + reading - self.memory.leased_bytes

    def _advance(self, lease: Lease) -> None:
        if lease.chunks is None and not lease.away and not self._admit(lease, self._lease_waits):
            self._lease_waits = True
        elif not self._incomplete(lease) or runtime.now() >= lease.deadline:
            self._answer_lease(lease)

    def _answer_lease(self, lease: Lease) -> None:
        self._unanswered.remove(lease)
        lease.answered = True
        lease.answer([self._slot(lease, key) for key in lease.keys])

    def _admit(self, lease: Lease, overtaking: bool) -> bool:
        """Take all of a lease's room at once, because partial leases could starve each other."""
        memory = self.memory
        hurry = runtime.now() >= lease.hurry_at
        if overtaking and lease.lacks and lease.lacks not in memory.chunks and not hurry:
            return False  # As it would below, after a look at every key.
        absent = (key for key in lease.keys if key not in memory.chunks)
        lease.lacks = next(takewhile(self._tier, absent), b"")
        chunks = filter(None, map(memory.chunks.get, lease.keys))
        in_memory = not lease.lacks and not any(chunk.filling for chunk in chunks)
        room, allowance = self._lease_room(), self._allowance(in_memory)
        wanted: dict[bytes, int] = {}
        total = to_lease = to_hold = 0
        for key in dict.fromkeys(lease.keys):
            size, chunk = self.size_of(key), memory.chunks.get(key)
            total += 0 if chunk in memory.stranded else size
            if not size or total > room:
                break
            to_lease += 0 if chunk and chunk.leases else size
            to_hold += 0 if chunk and chunk.ref_count else size
            if to_lease > max(allowance, 0):
                if hurry:
                    break
                return False
            wanted[key] = size
        present = {key: memory.chunks[key] for key in wanted if key in memory.chunks}
        if len(present) < len(wanted) and not hurry:
            if memory.held_bytes + to_hold > memory.pool.size:
                self._lease_wants_room = True
                return False
            if overtaking:  # Only a hit in memory goes ahead of those that wait.
                return False
        lease.chunks, lease.size = present, 0 if in_memory else to_lease
        memory.lease(present.values())
        for key, size in wanted.items():
            if key not in present:
                tier = self._tier(key)
                tenant = self._guess_tenant(key, present.values()) if memory.shares else UNKNOWN
                if not tier or not (chunk := memory.add(key, size, lambda _: False, tenant)):
                    break
                self._read(chunk, tier)
                present[key] = chunk
                memory.lease([chunk])
        lease.sources = {k: self._reading[c] for k, c in present.items() if c in self._reading}
        self.touch(lease.keys)
        return True

    def _guess_tenant(self, key: bytes, neighbours: Iterable[Chunk]) -> int:
        """Of a chunk that is yet to be read. In doubt, one that has too much makes room."""
        assert self.memory.shares
        known = [tier.tenant_of(key) for tier in self.lower.values()]
        known += [chunk.tenant for chunk in islice(neighbours, 1)]
        return next(filter(None, known + self.memory.shares.usage.over(self.memory.pool.size)), 0)

    def _read(self, chunk: Chunk, tier: Tier) -> None:
        def done(header: Header | None) -> None:
            del self._reading[chunk]
            erased = self._erased_during.pop(chunk, ())
            if not header or chunk.dropped or any(choice.takes(header) for choice in erased):
                self.memory.drop(chunk)
            elif self.invalidations.covers(chunk.key, header.created_ns):
                self.memory.drop(chunk)
                self.lower[tier].invalidate([chunk.key])
            elif self._max_age_ns and header.created_ns not in self.fresh_times():
                self.memory.drop(chunk)
                self.lower[tier].forget([chunk.key])
            else:
                chunk.length = header.length
                chunk.created_ns = header.created_ns
                self.memory.relabel(chunk)

        self._reading[chunk] = tier
        release = partial(self.memory.release, chunk)
        slot = self.memory.slot(chunk)
        if not attempt(self._monitor, self.lower[tier].read, chunk.key, slot, done, release):
            done(None)  # Its slot stays held, because a thread may have begun to fill it.

    def _incomplete(self, lease: Lease) -> bool:
        if lease.chunks is None:
            return True
        return any(chunk.filling and not chunk.overdue for chunk in reversed(lease.chunks.values()))

    def _slot(self, lease: Lease, key: bytes) -> Slot | None:
        chunk = (lease.chunks or {}).get(key)
        if chunk is None or chunk.length is None or chunk.dropped:
            return None
        return Slot(chunk.offset + HEADER_BYTES, chunk.length, lease.sources.get(key, Tier.MEMORY))

    def _use(self, chain: list[bytes], urgent: bool = False) -> None:
        """Mark a chain as used, and pass on to the lower tiers what they lack of it."""
        for lower in self.lower.values():
            lower.write_back(chain, urgent)
        self.touch(chain)

    def touch(self, chain: Sequence[bytes]) -> None:
        """Mark a chain as used, in every tier."""
        self.memory.touch(chain)
        for lower in self.lower.values():
            lower.touch(chain)
