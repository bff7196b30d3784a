"""Asks the store about one request's chunks under one root, and keeps what it has answered.

There are three kinds of question. A *find* is answered from the store's own index, and leases what
is in memory in the same message. A *probe* also asks the tiers that other stores write to. A
*lease* has chunks read into memory, verified and kept there.

The *root* is the hash that all keys start from, and stands for the model and its settings.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ucm import runtime
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.scheduler.load.waiting import SearchClock, Steps, Wait
from ucm.metrics import MissReason
from ucm.store.calls import Call, Caller
from ucm.store.chunk import slot_size
from ucm.store.protocol import MAX_KEYS, Found, Slot, Tier

PROBE_SECONDS = 1.0  # The tiers that others write to get this long to say what they have.
ABSENCE_SECONDS = 5.0  # For this long, a chunk that a probe did not find is not probed for again.
MAX_SPANS = MAX_KEYS * 3 // 4  # The most chunks in one message. The rest is room for sentinel keys.

_TIERS = list(Tier)  # Indexing this by a tier's number is ten times quicker than calling the enum.


@dataclass
class LookupMemo:
    """What one lookup of a request leaves to the next, as the prefetcher's does to vLLM's."""

    read: dict[Span, Tier] = field(default_factory=dict)  # Chunks that came from a lower tier.
    absent: dict[Span, float] = field(default_factory=dict)  # When a probe did not find a chunk.
    # The connection that `absent` holds for. Another one may look in more places.
    probed_by: Caller | None = None


class Sentinels(Protocol):
    """Keys that a feature wants to ask about, such as the first chunk's under an older root.

    They travel in a finder's messages, and so cost no round trip of their own.
    """

    @property
    def num_probe_keys(self) -> int:
        """About how many keys the next probe will carry."""

    def keys_for(self, spans: list[Span], is_probe: bool) -> list[bytes]:
        """Return the keys that are to go with a message about these chunks."""

    def hear(self, tiers: bytes) -> None:
        """Take the tier of each key that `keys_for` last returned."""


class ChunkFinder:
    """Each method that returns `Steps` is to be run with `yield from`."""

    def __init__(
        self,
        connection: Caller,
        layout: ChunkLayout,
        chain: Chain,
        clock: SearchClock,
        memo: LookupMemo,
        *,
        start: int,
        room: int,
        barred: frozenset[Tier],
    ) -> None:
        """`chain` gives the keys. Chunks that end by the token `start` need no lease.

        A find leases at most `room` bytes, and chunks in the `barred` tiers count as absent.
        """
        self.tiers: dict[Span, Tier] = {}  # The tier of each chunk that has been asked about.
        self.slots: dict[Span, Slot] = {}  # The chunks that are leased.
        self.calls: list[Call[Any]] = []  # The calls that may hold leases.
        self.found: Found | None = None  # The store's last answer to a find or a probe.
        self.miss = MissReason.ABSENT  # The latest reason why a chunk cannot be had.
        self.sentinels: Sentinels | None = None
        self._connection = connection
        self._layout = layout
        self._chain = chain
        self._clock = clock
        self._memo = memo
        self._start = start
        self._room = room
        self._barred = barred
        if memo.probed_by is not connection:
            memo.probed_by = connection
            memo.absent = {}
        now = runtime.now()
        self._probed = {span for span, at in memo.absent.items() if now - at < ABSENCE_SECONDS}

    @property
    def in_memory_only(self) -> bool:
        """Whether the request may load from no lower tier."""
        return self._barred >= {Tier.DISK, Tier.PEER, Tier.REMOTE}

    @property
    def probe_size(self) -> int:
        """How many keys one probe should ask about. It is 0 if a probe could find nothing new."""
        return self.found.probes if self.found and not self.in_memory_only else 0

    @property
    def leased_bytes(self) -> int:
        return sum(slot_size(slot.length) for slot in self.slots.values())

    def is_worth_probing(self, span: Span) -> bool:
        """Whether the chunk has not been found, and no recent probe has looked for it."""
        return not self.tiers.get(span) and span not in self._probed

    def rule_out(self, span: Span) -> None:
        """Count the chunk as absent, and do not probe for it."""
        self.tiers[span] = Tier.ABSENT
        self._probed.add(span)

    def hash_to(self, position: int) -> Steps:
        """Hash the prompt up to this token, over as many steps as that takes."""
        while self._chain.hash_until(position, self._clock.hash_until) < position:
            yield from self._clock.await_hashing_time()

    def find_until_gap(self, spans: list[Span]) -> Steps:
        """Find these chunks in order, as far as the first that is needed and absent.

        What is hashed already is asked about first, so that a long prompt that misses never waits
        for the rest of its hashes.
        """
        hash_until = 0.0
        while spans:
            hashed = self._chain.hash_until(spans[-1].stop, hash_until)
            batch = [span for span in spans if span.stop <= hashed]
            yield from self.find(batch)
            if any(span.stop > self._start and not self.tiers[span] for span in batch):
                break
            spans = spans[len(batch) :]
            if spans:
                yield from self._clock.await_hashing_time()
            hash_until = self._clock.hash_until

    def find(self, spans: list[Span], lease: bool = True) -> Steps:
        """Learn the tiers of those chunks that have not been asked about yet.

        With `lease`, the needed ones that are in memory are leased at once.
        """
        spans = [span for span in spans if span not in self.tiers]
        self.tiers.update(dict.fromkeys(spans, Tier.ABSENT))
        spans = spans[:MAX_SPANS]
        if not spans:
            return
        num_skipped = sum(span.stop <= self._start for span in spans) if lease else len(spans)
        extra = self.sentinels.keys_for(spans, is_probe=False) if self.sentinels else []
        keys = extra + list(map(self._chain.key, spans))
        call = self._connection.find(keys, len(extra) + num_skipped, self._room - self.leased_bytes)
        self.calls.append(call)
        yield Wait(call, is_long=call.relayed)
        self._hear(spans, len(extra), call.result)
        slots = call.result.slots[len(extra) :] if call.result else ()
        for span, slot in zip(spans, slots, strict=False):
            if slot and slot.length == self._layout.length(span):
                self.slots[span] = slot

    def probe(self, spans: list[Span]) -> Steps:
        """Learn the tiers of these chunks, after a look in the tiers that others write to."""
        self._probed.update(spans)
        spans = spans[:MAX_SPANS]
        if not spans:
            return
        extra = self.sentinels.keys_for(spans, is_probe=True) if self.sentinels else []
        keys = extra + list(map(self._chain.key, spans))
        call = self._connection.probe(keys, min(self._clock.seconds_left, PROBE_SECONDS))
        yield Wait(call, is_long=True)
        self._hear(spans, len(extra), call.result)
        if self.found and self.found.readable:
            absent = [span for span in spans if not self.tiers[span]]
            self._memo.absent.update(dict.fromkeys(absent, runtime.now()))

    def lease(self, spans: list[Span]) -> Steps:
        """Have these chunks read into memory and leased. The new lease replaces all earlier ones.

        A chunk that could not be leased counts as absent from now on.
        """
        call = self._connection.lease(list(map(self._chain.key, spans)), self._clock.seconds_left)
        self.release()  # This comes second, so that no chunk of both leases is evicted between.
        self.calls.append(call)
        unread = {span: self.tiers[span] for span in spans if self.tiers[span] > Tier.MEMORY}
        self._memo.read |= unread
        yield Wait(call, is_long=bool(unread) or call.relayed)
        for span, slot in zip(spans, call.result or [None] * len(spans), strict=True):
            if slot and slot.length == self._layout.length(span):
                self.slots[span] = slot
                self.tiers[span] = Tier.MEMORY
                if slot.tier > Tier.MEMORY:
                    self._memo.read[span] = slot.tier
            else:
                self.rule_out(span)
                self.miss = MissReason.UNAVAILABLE if call.error else MissReason.UNREADABLE

    def lease_key(self, key: bytes) -> Generator[Wait, None, Slot | None]:
        """Lease one chunk of another prompt, besides all that is leased already."""
        call = self._connection.lease([key], self._clock.seconds_left)
        self.calls.append(call)
        yield Wait(call, is_long=call.relayed)
        return call.result[0] if call.result else None

    def release(self) -> None:
        """End all leases."""
        while self.calls:
            self._connection.release(self.calls.pop())
        self.slots = {}

    def _hear(self, spans: list[Span], num_sentinels: int, found: Found | None) -> None:
        self.found = found
        if not found:
            self.miss = MissReason.UNAVAILABLE
            return
        if self.sentinels:
            self.sentinels.hear(found.tiers[:num_sentinels])
        tiers = map(_TIERS.__getitem__, found.tiers[num_sentinels:])
        self.tiers.update(zip(spans, tiers, strict=True))
        if self._barred:
            for span in spans:
                if self.tiers[span] in self._barred:
                    self.tiers[span] = Tier.ABSENT
                    self.miss = MissReason.NOT_WANTED
