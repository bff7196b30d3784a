"""Holds chunks in memory for a time, at a request's wish and within the operator's limits."""

from collections import Counter
from dataclasses import dataclass, field

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.cache.holds import Lease
from ucm.store.cache.manager import Cache
from ucm.store.config import Tiers
from ucm.store.protocol import Slot
from ucm.store.tiers.memory.tier import Chunk

CHECK_SECONDS = 1.0
READ_SECONDS = 10.0
MAX_READS = 64
MAX_NAMES = 4096
MAX_NAMED = 200_000  # Chunks under all names together. A chunk counts for each of its names.


@dataclass(eq=False)
class _Named:
    tenant: int
    until: float = 0.0
    chunks: dict[Chunk, None] = field(default_factory=dict)


class Pinned:
    """With `tenant_share`, a tenant gets that part of each limit."""

    def __init__(self, cache: Cache, tiers: Tiers, monitor: Monitor) -> None:
        self._cache, self._tiers, self._monitor = cache, tiers, monitor
        self.chunks: dict[Chunk, int] = {}  # All that are held, with the tenant that pays.
        self.reads: dict[Lease, bytes] = {}  # With the name that each is for.
        self._until: dict[Chunk, float] = {}  # Those of pins without a name.
        self._names: dict[bytes, _Named] = {}
        self._pins: Counter[Chunk] = Counter()  # How many of those hold each chunk.
        self._bytes = _Limit(tiers.pin_size)
        self._name_count, self._named_count = _Limit(MAX_NAMES), _Limit(MAX_NAMED)
        self._check_at = 0.0

    @property
    def size(self) -> int:
        return self._bytes.total

    def add(self, chain: list[bytes], seconds: float, name: bytes = b"") -> None:
        """A name that is in use gets these chunks too, and its time is never shortened."""
        if not self._tiers.pin_size:
            return self._refuse("pin_size is 0")
        if len(self.reads) >= MAX_READS:
            return self._refuse("too many wait already")

        def leased(slots: list[Slot | None]) -> None:
            del self.reads[lease]
            until = runtime.now() + min(seconds, self._tiers.max_pin_time)
            for key, slot in zip(chain, slots, strict=True):
                if not slot or not self._hold((lease.chunks or {})[key], until, name):
                    self._refuse("pin_size is used up" if slot else "the store lacks a chunk")
                    break
            self._cache.release(lease)

        self.reads[lease := self._cache.lease(chain, READ_SECONDS, leased)] = name

    def release(self, name: bytes) -> None:
        for lease in [lease for lease, own in self.reads.items() if own == name]:
            del self.reads[lease]
            self._cache.release(lease)
        self._end(name)

    def tick(self) -> None:
        if (now := runtime.now()) < self._check_at:
            return
        self._check_at = now + CHECK_SECONDS
        for name in [name for name, named in self._names.items() if named.until <= now]:
            self._end(name)
        for chunk in [chunk for chunk, until in self._until.items() if until <= now]:
            del self._until[chunk]
            self._unpin(chunk)
        for chunk in [chunk for chunk in self.chunks if chunk.dropped]:
            self._let_go(chunk)

    def _hold(self, chunk: Chunk, until: float, name: bytes) -> bool:
        shares, named = self._cache.memory.shares, self._names.get(name)
        is_new = not (named and chunk in named.chunks) if name else chunk not in self._until
        needs = {
            self._bytes: chunk.size * (chunk not in self.chunks),
            self._name_count: int(bool(name) and not named),
            self._named_count: int(bool(name) and is_new),
        }
        tenant, share = (
            named.tenant if named else chunk.tenant,
            shares and shares.usage.tenants.share,
        )
        if not all(limit.allows(tenant, need, share or 1) for limit, need in needs.items()):
            return False
        for limit, need in needs.items():
            limit.add(tenant, need)
        if chunk not in self.chunks:
            self.chunks[chunk] = tenant
            self._cache.memory.hold(chunk)
        self._pins[chunk] += is_new
        if name:
            named = self._names[name] = named or _Named(tenant)
            named.until = max(named.until, until)
            named.chunks[chunk] = None
        else:
            self._until[chunk] = max(self._until.get(chunk, 0.0), until)
        return True

    def _end(self, name: bytes) -> None:
        if named := self._names.pop(name, None):
            self._name_count.add(named.tenant, -1)
            self._named_count.add(named.tenant, -len(named.chunks))
            for chunk in named.chunks:
                self._unpin(chunk)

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
