"""Holds chunks in memory for a time, at a request's wish and within the operator's limits."""

import math
from collections import Counter
from dataclasses import dataclass, field

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.core.holds import Lease
from ucm.store.core.memory.tier import Chunk
from ucm.store.features.tenants.usage import UNKNOWN
from ucm.store.protocol import Slot

CHECK_SECONDS = 1.0
READ_SECONDS = 10.0
MAX_READS = 64
MAX_NAMES = 4096
MAX_NAMED = 200_000  # Chunks under all names together. A chunk counts for each of its names.


@dataclass(eq=False)
class _Named:
    tenant: int
    check_at: float = math.inf  # No chunk's time ends sooner.
    chunks: dict[Chunk, float] = field(default_factory=dict)  # With the end of each one's time.


class Pinned:
    """With `tenant_share`, a tenant gets that part of each limit."""

    def __init__(self, cache: Cache, tiers: Tiers, monitor: Monitor) -> None:
        self._cache, self._tiers, self._monitor = cache, tiers, monitor
        self.chunks: dict[Chunk, int] = {}  # All that are held, with the tenant that pays.
        self.reads: dict[Lease, tuple[bytes, int]] = {}  # With the name and tenant of each.
        self._until: dict[Chunk, float] = {}  # Those of pins without a name.
        self._names: dict[bytes, _Named] = {}
        self._pins: Counter[Chunk] = Counter()  # How many of those hold each chunk.
        self._bytes = _Limit(tiers.pin_size)
        self._name_count, self._named_count = _Limit(MAX_NAMES), _Limit(MAX_NAMED)
        self._check_at = 0.0

    @property
    def size(self) -> int:
        return self._bytes.total

    @property
    def _share(self) -> float:
        shares = self._cache.memory.shares
        return shares.usage.tenants.share if shares else 1.0

    def add(self, chain: list[bytes], seconds: float, name: bytes = b"") -> None:
        """A name that is in use gets these chunks too, and no chunk's time is ever shortened."""
        if not self._tiers.pin_size:
            return self._refuse("pin_size is 0")
        first = chain and self._cache.memory.chunks.get(chain[0])
        tenant = first.tenant if first else UNKNOWN
        own = sum(its == tenant for _, its in self.reads.values())
        if len(self.reads) >= MAX_READS or own >= MAX_READS * self._share:
            return self._refuse("too many wait already")

        def leased(slots: list[Slot | None]) -> None:
            del self.reads[lease]
            until = runtime.now() + min(seconds, self._tiers.max_pin_time)
            for key, slot in zip(chain, slots, strict=True):
                if not slot or not self._hold((lease.chunks or {})[key], until, name):
                    self._refuse("pin_size is used up" if slot else "the store lacks a chunk")
                    break
            self._cache.release(lease)

        self.reads[lease := self._cache.lease(chain, READ_SECONDS, leased)] = (name, tenant)

    def release(self, name: bytes) -> None:
        for lease in [lease for lease, (own, _) in self.reads.items() if own == name]:
            del self.reads[lease]
            self._cache.release(lease)
        self._end(name, math.inf)

    def tick(self) -> None:
        if (now := runtime.now()) < self._check_at:
            return
        self._check_at = now + CHECK_SECONDS
        for name in [name for name, named in self._names.items() if named.check_at <= now]:
            self._end(name, now)
        for chunk in [chunk for chunk, until in self._until.items() if until <= now]:
            del self._until[chunk]
            self._unpin(chunk)
        for chunk in [chunk for chunk in self.chunks if chunk.dropped]:
            self._let_go(chunk)

    def _hold(self, chunk: Chunk, until: float, name: bytes) -> bool:
        named = self._names.get(name)
        is_new = not (named and chunk in named.chunks) if name else chunk not in self._until
        needs = {
            self._bytes: chunk.size * (chunk not in self.chunks),
            self._name_count: int(bool(name) and not named),
            self._named_count: int(bool(name) and is_new),
        }
        tenant = named.tenant if named else chunk.tenant
        if not all(limit.allows(tenant, need, self._share) for limit, need in needs.items()):
            return False
        for limit, need in needs.items():
            limit.add(tenant, need)
        if chunk not in self.chunks:
            self.chunks[chunk] = tenant
            self._cache.memory.hold(chunk)
        self._pins[chunk] += is_new
        if name:
            named = self._names[name] = named or _Named(tenant)
            named.check_at = min(named.check_at, until)
            named.chunks[chunk] = max(named.chunks.get(chunk, 0.0), until)
        else:
            self._until[chunk] = max(self._until.get(chunk, 0.0), until)
        return True

    def _end(self, name: bytes, time: float) -> None:
        """For those of a name's chunks whose time has ended by then."""
        if not (named := self._names.get(name)):
            return
        for chunk in [chunk for chunk, until in named.chunks.items() if until <= time]:
            del named.chunks[chunk]
            self._named_count.add(named.tenant, -1)
            self._unpin(chunk)
        named.check_at = min(named.chunks.values(), default=math.inf)
        if not named.chunks:
            del self._names[name]
            self._name_count.add(named.tenant, -1)

    def _unpin(self, chunk: Chunk) -> None:
        self._pins[chunk] -= 1
        if not self._pins[chunk]:
            del self._pins[chunk]
            self._let_go(chunk)

    def _let_go(self, chunk: Chunk) -> None:
        if chunk in self.chunks:
            self._bytes.add(self.chunks.pop(chunk), -chunk.size)
            self._cache.memory.release(chunk)

    def _refuse(self, reason: str) -> None:
        self._monitor.note("refused_pins", f"has not pinned all of a prompt: {reason}")


class _Limit:
    def __init__(self, most: int) -> None:
        self.total, self._most = 0, most
        self._by_tenant: dict[int, int] = {}

    def allows(self, tenant: int, more: int, share: float) -> bool:
        own = self._by_tenant.get(tenant, 0) + more
        return not more or (self.total + more <= self._most and own <= self._most * share)

    def add(self, tenant: int, more: int) -> None:
        self.total += more
        if own := self._by_tenant.pop(tenant, 0) + more:
            self._by_tenant[tenant] = own
