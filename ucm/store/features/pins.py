"""Holds chunks in memory for a time, at a request's wish and within the operator's limits.

A pin may have a name, by which its client can extend it or end it early.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm import runtime
from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.holds import ReadLease
from ucm.store.core.hooks import Gauges
from ucm.store.core.memory.chunk import NO_TENANT, Chunk
from ucm.store.core.session import IncomingCall
from ucm.store.protocol import Slot, StoreStatus

CHECK_SECONDS = 1.0  # The pause between two looks for pins whose time has ended.
READ_SECONDS = 10.0  # A pin waits this long for its chunks to be read into memory.
MAX_READS = 64  # This many pins may wait for their chunks.
MAX_NAMES = 4096
MAX_NAMED = 200_000  # All names together may have this many chunks. Each name counts its own.


@dataclass(eq=False)
class _NamedPin:
    tenant: int
    check_at: float = math.inf  # No chunk's time ends sooner than this.
    chunks: dict[Chunk, float] = field(default_factory=dict)  # Each has the end of its time.


class _WaitingPin(NamedTuple):
    name: bytes | None
    tenant: int


class PinnedChunks:
    """Handles `messages.Pin` and `Unpin`. Each tenant gets only its share of each limit."""

    def __init__(self, store: Dispatcher) -> None:
        self.chunks: dict[
            Chunk, int
        ] = {}  # These are all pinned chunks, each with who pays for it.
        self.reads: dict[ReadLease, _WaitingPin] = {}
        self._store = store
        self._memory = store.cache.memory
        self._unnamed: dict[Chunk, float] = {}  # Each has the end of its time.
        self._names: dict[bytes, _NamedPin] = {}
        self._pin_counts: Counter[Chunk] = Counter()  # All unnamed pins of a chunk count as one.
        self._byte_limit = _Limit(store.tiers.pin_size)
        self._name_limit = _Limit(MAX_NAMES)
        self._named_chunk_limit = _Limit(MAX_NAMED)
        self._check_at = 0.0
        store.register(messages.Pin, self._pin)
        store.register(messages.Unpin, self._unpin)
        store.hooks.status.add(self._describe)
        store.hooks.gauges.add(self._add_gauges)
        if store.tiers.pin_size:
            store.hooks.tick.add(self._tick)

    @property
    def size(self) -> int:
        """The bytes of all pinned chunks."""
        return self._byte_limit.total

    @property
    def _share(self) -> float:
        return self._store.tiers.tenant_share or 1.0

    def _pin(self, call: IncomingCall, message: messages.Pin) -> None:
        """A name that is in use gets these chunks too, and no chunk's time is ever shortened."""
        tiers = self._store.tiers
        if not tiers.pin_size:
            self._refuse("pin_size is 0")
            return
        chain = message.chain
        first = self._memory.chunks.get(chain[0]) if chain else None
        tenant = first.tenant if first else NO_TENANT
        own_reads = sum(waiting.tenant == tenant for waiting in self.reads.values())
        if len(self.reads) >= MAX_READS or own_reads >= MAX_READS * self._share:
            self._refuse("too many wait already")
            return

        def leased(slots: list[Slot | None]) -> None:
            del self.reads[lease]
            until = runtime.now() + min(message.seconds, tiers.max_pin_time)
            for key, slot in zip(chain, slots, strict=True):
                if not slot:
                    self._refuse("the store lacks a chunk")
                    break
                if not self._hold(lease.chunks[key], until, message.name):
                    self._refuse("pin_size is used up")
                    break
            self._store.leaser.release(lease)

        lease = self._store.leaser.lease(chain, READ_SECONDS, leased)
        self.reads[lease] = _WaitingPin(message.name, tenant)

    def _unpin(self, call: IncomingCall, message: messages.Unpin) -> None:
        for lease, waiting in list(self.reads.items()):
            if waiting.name == message.name:
                del self.reads[lease]
                self._store.leaser.release(lease)
        if message.name in self._names:
            self._end_named(message.name, math.inf)

    def _tick(self) -> None:
        now = runtime.now()
        if now < self._check_at:
            return
        self._check_at = now + CHECK_SECONDS
        for name in [name for name, pin in self._names.items() if pin.check_at <= now]:
            self._end_named(name, now)
        for chunk in [chunk for chunk, until in self._unnamed.items() if until <= now]:
            del self._unnamed[chunk]
            self._end_one_pin(chunk)
        for chunk in [chunk for chunk in self.chunks if chunk.dropped]:
            self._let_go(chunk)

    def _hold(self, chunk: Chunk, until: float, name: bytes | None) -> bool:
        """Pin one chunk. Returns False if that would exceed a limit."""
        pin = self._names.get(name) if name else None
        if pin:
            is_new = chunk not in pin.chunks
        elif name:
            is_new = True
        else:
            is_new = chunk not in self._unnamed
        needs = {}
        if chunk not in self.chunks:
            needs[self._byte_limit] = chunk.size
        if name and not pin:
            needs[self._name_limit] = 1
        if name and is_new:
            needs[self._named_chunk_limit] = 1
        tenant = pin.tenant if pin else chunk.tenant
        if not all(limit.allows(tenant, need, self._share) for limit, need in needs.items()):
            return False

        for limit, need in needs.items():
            limit.add(tenant, need)
        if chunk not in self.chunks:
            self.chunks[chunk] = tenant
            self._memory.hold(chunk)
        if is_new:
            self._pin_counts[chunk] += 1
        if name:
            pin = self._names.setdefault(name, _NamedPin(tenant))
            pin.check_at = min(pin.check_at, until)
            pin.chunks[chunk] = max(pin.chunks.get(chunk, 0.0), until)
        else:
            self._unnamed[chunk] = max(self._unnamed.get(chunk, 0.0), until)
        return True

    def _end_named(self, name: bytes, time: float) -> None:
        """Unpin those of a name's chunks whose time has ended by `time`."""
        pin = self._names[name]
        for chunk in [chunk for chunk, until in pin.chunks.items() if until <= time]:
            del pin.chunks[chunk]
            self._named_chunk_limit.add(pin.tenant, -1)
            self._end_one_pin(chunk)
        pin.check_at = min(pin.chunks.values(), default=math.inf)
        if not pin.chunks:
            del self._names[name]
            self._name_limit.add(pin.tenant, -1)

    def _end_one_pin(self, chunk: Chunk) -> None:
        self._pin_counts[chunk] -= 1
        if not self._pin_counts[chunk]:
            del self._pin_counts[chunk]
            self._let_go(chunk)

    def _let_go(self, chunk: Chunk) -> None:
        if chunk in self.chunks:  # A dropped chunk is let go before its pins end.
            self._byte_limit.add(self.chunks.pop(chunk), -chunk.size)
            self._memory.release(chunk)

    def _refuse(self, reason: str) -> None:
        self._store.monitor.note("refused_pins", f"has not pinned all of a prompt: {reason}")

    def _describe(self, status: StoreStatus) -> None:
        status.pinned_bytes = self.size

    def _add_gauges(self, gauges: Gauges) -> None:
        gauges[("pinned_bytes",)] = self.size


class _Limit:
    """Counts something up to `maximum`, of which each tenant may take only its share."""

    def __init__(self, maximum: int) -> None:
        self.total = 0
        self._maximum = maximum
        self._by_tenant: dict[int, int] = {}

    def allows(self, tenant: int, more: int, share: float) -> bool:
        own = self._by_tenant.get(tenant, 0) + more
        return self.total + more <= self._maximum and own <= self._maximum * share

    def add(self, tenant: int, more: int) -> None:
        self.total += more
        own = self._by_tenant.pop(tenant, 0) + more
        if own:
            self._by_tenant[tenant] = own
