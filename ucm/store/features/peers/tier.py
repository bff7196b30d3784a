"""The peer tier: the chunks that other stores are known to have. Nothing is written to it."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from cachetools import TTLCache

from ucm import runtime
from ucm.store.chunk import ALIGNMENT, Header
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.remote import backends
from ucm.store.features.peers.directory import Holding
from ucm.store.features.peers.fetcher import Fetcher, PeerRead
from ucm.store.features.peers.inventory import Inventory
from ucm.store.features.peers.membership import PeerMembership
from ucm.store.features.peers.transport import Transport
from ucm.store.protocol import Tier, TierStatus

PROBES = 2048  # One call to the directory asks about this many keys.
TTL_SECONDS = 30.0  # The directory's answer, or a request's hint, is trusted for this long.
MAX_KNOWN = 100_000  # The holders of this many chunks are remembered.


class PeerTier(LowerTier):
    """Finds chunks in the directory, and reads them from peers. See `LowerTier` for the methods."""

    tier = Tier.PEER

    def __init__(
        self,
        store: Dispatcher,
        membership: PeerMembership,
        transport: Transport,
        fetcher: Fetcher,
        inventory: Inventory,
    ) -> None:
        super().__init__(store.cache.memory, membership.jobs)
        self.down = True  # It is down until the first heartbeat has come back.
        self._url = backends.public(store.tiers.peer_directory)
        self._membership = membership
        self._transport = transport
        self._fetcher = fetcher
        self._inventory = inventory
        # This has each known chunk's holders, and when that was learned. The oldest comes first.
        self._known: OrderedDict[bytes, tuple[Holding, float]] = OrderedDict()
        # This has the address that a request has named as the source of each chunk.
        self._preferred: TTLCache[bytes, str] = TTLCache(
            MAX_KNOWN, TTL_SECONDS, timer=lambda: runtime.now()
        )

    @property
    def probes(self) -> int:
        return PROBES

    @property
    def skew_ns(self) -> int:
        return self._membership.skew_ns

    def learn(self, found: dict[bytes, Holding]) -> None:
        """Remember who has these chunks, unless one could not be a slot that fits the inbox."""
        for key, holding in found.items():
            self._known.pop(key, None)
            if 0 < holding.size <= self._transport.inbox.size and not holding.size % ALIGNMENT:
                self._known[key] = (holding, runtime.now())
        while len(self._known) > MAX_KNOWN:
            self._known.popitem(last=False)

    def prefer(self, keys: Iterable[bytes], address: str) -> None:
        """Ask the holder with this address first. It is only ever compared, and never called."""
        self._preferred.update(dict.fromkeys(keys, address))

    def discover(self, keys: Sequence[bytes], deadline: float, done: Callable[[], None]) -> int:
        if self.down:
            return 0

        def look(some: Sequence[bytes]) -> dict[bytes, Holding]:
            return self._membership.directory.look_up(some) if runtime.now() < deadline else {}

        def looked(found: dict[bytes, Holding] | None) -> None:
            self.learn(found or {})
            done()

        starts = range(0, len(keys), PROBES)
        for start in starts:
            self._membership.call("look", partial(look, keys[start : start + PROBES]), looked)
        return len(starts)

    def size_of(self, key: bytes) -> int | None:
        holding, learned_at = self._known.get(key, (None, 0.0))
        if not holding or self.down or runtime.now() - learned_at >= TTL_SECONDS:
            return None
        shunned = self._fetcher.shunned
        if all(card.contact in shunned for card in holding.holders):
            return None
        return holding.size

    def readable(self, keys: Sequence[bytes]) -> set[bytes]:
        return set(filter(self.size_of, filter(self._known.__contains__, keys)))

    def keeps(self, key: bytes) -> bool:
        return False  # A peer evicts without telling.

    def read(
        self,
        key: bytes,
        slot: memoryview,
        done: Callable[[Header | None], None],
        release: Callable[[], None],
    ) -> None:
        def finished(header: Header | None) -> None:
            self._known.pop(key, None)  # The chunk may have moved on by the next time.
            if header:
                self.speed.add(len(slot))
            try:
                done(header)
            finally:
                release()

        if self._fetcher.is_idle:
            self.speed.begin()
        preferred = self._preferred.get(key)
        holding, _ = self._known[key]
        holders = sorted(holding.holders, key=lambda card: card.contact.address != preferred)
        self._fetcher.read(PeerRead(key, slot, holders, finished))

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._known.pop(key, None)

    def invalidate(self, keys: Iterable[bytes]) -> None:
        self.forget(keys)  # The peers hear of it through `orders.py`.

    def flushed(self) -> bool:
        return self.down or self._inventory.is_announced

    def tick(self) -> None:
        self.down = not (self._membership.is_joined and self._transport.started)

    def status(self) -> TierStatus:
        works = not self.down
        peers = self._membership.peers if works else 0
        return TierStatus(readable=works, writable=works, url=self._url, peers=peers)

    def close(self) -> None:
        self._membership.leave()

    # Peers fetch what they want, so this tier takes no writes, and keeps no order of use.

    def add(self, chunks: Iterable[Chunk], urgent: bool) -> None:
        pass

    def confirm(self, chunk: Chunk) -> None:
        self._inventory.announce_again(chunk.key)

    def write_back(self, chain: Sequence[bytes], urgent: bool) -> None:
        pass

    def unwritten(self) -> list[bytes]:
        return []

    def is_dirty(self, key: bytes) -> bool:
        return False

    def is_writing(self, key: bytes) -> bool:
        return False

    def is_clean(self) -> bool:
        return True

    def touch(self, chain: Sequence[bytes]) -> None:
        pass

    def discard(self, keys: Iterable[bytes]) -> None:
        pass
