"""`ucm drain`: a store that is about to be removed offers its chunks, and its peers fetch them."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from ucm import runtime
from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.eviction.history import Run
from ucm.store.core.holds import ReadLease
from ucm.store.core.session import IncomingCall
from ucm.store.features.peers.directory import LIVE_SECONDS, Holding, Listed
from ucm.store.features.peers.inventory import Inventory
from ucm.store.features.peers.membership import PeerMembership
from ucm.store.features.peers.orders import NO_DIRECTORY
from ucm.store.features.peers.tier import PROBES, PeerTier
from ucm.store.features.peers.transport import Transport
from ucm.store.features.peers.wire import MAX_BATCH, Card, Offer, Taken
from ucm.store.protocol import DrainStatus, Slot, StoreError

OFFER_BYTES = 256 << 20  # One offer has at most this many bytes, or else one chunk.
POOL_FRACTION = 0.25  # A peer takes from one offer at most this much of its pool.
TAKE_SECONDS = 10.0  # A peer answers an offer within this time.
OFFER_SECONDS = 15.0  # One that has not answered by this time gets no more.
MAX_OFFERS = 8  # This many peers are offered chunks at a time.


@dataclass(eq=False)
class _Taker:
    """A peer to which chunks are offered."""

    card: Card
    room: int  # The bytes that it may still be given.
    offer: Offer | None = None  # The offer that it has yet to answer.
    offered_at: float = 0.0


@dataclass
class _DrainState:
    """The state of one drain."""

    status: DrainStatus = field(default_factory=DrainStatus)
    unchecked: deque[bytes] = field(default_factory=deque)  # Peers may have these already.
    unplaced: deque[bytes] = field(default_factory=deque)  # No peer that stays has these.
    takers: list[_Taker] | None = None  # This is None until the directory has listed the peers.
    is_asking: bool = False  # A call to the directory is under way.


class Drainer:
    """Handles `messages.Drain`, and offers this store's chunks, the most valuable first."""

    def __init__(
        self,
        store: Dispatcher,
        membership: PeerMembership,
        transport: Transport,
        inventory: Inventory,
    ) -> None:
        self._store = store
        self._membership = membership
        self._transport = transport
        self._inventory = inventory
        self._progress: _DrainState | None = None
        self._ids = count()
        store.register(messages.Drain, self._handle)

    def taken(self, message: Taken) -> None:
        progress = self._progress
        takers = progress.takers if progress else None
        taker = next((each for each in takers or () if each.card.contact == message.sender), None)
        if progress and taker and taker.offer and taker.offer.id == message.id:
            self._end_offer(progress, taker, set(message.keys))

    def tick(self) -> None:
        progress = self._progress
        if not progress or progress.status.done or not self._transport.started:
            return
        if progress.takers is None:
            if self._inventory.is_complete and not progress.is_asking:
                progress.is_asking = True
                listed = partial(self._choose_takers, progress)
                self._membership.call("list", self._membership.directory.list_stores, listed)
            return
        if progress.unchecked and len(progress.unplaced) < PROBES and not progress.is_asking:
            self._check_next(progress)
        for taker in progress.takers:
            if taker.offer and runtime.now() - taker.offered_at > OFFER_SECONDS:
                self._end_offer(progress, taker, set())
        for taker in sorted(progress.takers, key=lambda each: -each.room):
            if not taker.offer and sum(bool(each.offer) for each in progress.takers) < MAX_OFFERS:
                self._offer(progress, taker)
        if not any(taker.offer for taker in progress.takers):
            # No peer has room for what is unplaced now. Peers may still have some of the rest.
            progress.status.left += len(progress.unplaced)
            progress.unplaced.clear()
            progress.status.done = not progress.unchecked and not progress.is_asking

    def _handle(self, call: IncomingCall, message: messages.Drain) -> None:
        if not self._membership.is_joined:
            raise StoreError(NO_DIRECTORY)
        if message.start and (not self._progress or self._progress.status.done):
            self._progress = _DrainState()
            self._membership.draining = True
            self._membership.beat_soon()
        if not self._progress:
            raise StoreError("the store is not being drained")
        call.reply(self._progress.status)

    def _choose_takers(self, progress: _DrainState, stores: dict[bytes, Listed] | None) -> None:
        progress.is_asking = False
        if stores is None:
            return
        stores.pop(self._membership.id, None)
        live = [each.card for each in stores.values() if each.silent_seconds <= LIVE_SECONDS]
        cards = [card for card in live if card.folder == self._membership.folder]
        staying = [card for card in cards if not card.draining]
        # If one of N full stores goes, each of the others should give up about an Nth of its own.
        share = 1 / (len(cards) + 1)
        progress.takers = [
            _Taker(card, max(card.free, int(card.capacity * share))) for card in staying
        ]
        progress.unchecked.extend(self._by_value())
        progress.status.peers = len(staying)
        progress.status.chunks = len(progress.unchecked)

    def _by_value(self) -> list[bytes]:
        """Return the keys by the eviction policy's score. Those that it does not know come last."""
        history = self._store.cache.memory.history
        now = runtime.now()
        keys = list(reversed(self._inventory.announced))
        known = {key for key in keys if history.run_of(key)}
        runs = list(filter(None, dict.fromkeys(map(history.run_of, keys))))

        def rank(run: Run[bytes]) -> tuple[float, int]:
            """A chunk is useless without those before it, so a run outranks all that follow it."""
            scores = []
            following: Run[bytes] | None = run
            while following:
                scores.append(history.score(following, now) if following.keys else -math.inf)
                following = following.next
            return max(scores), len(scores)

        runs.sort(key=rank, reverse=True)
        ranked = [key for run in runs for key in run.keys if key in known]
        return list(dict.fromkeys([*ranked, *keys]))

    def _check_next(self, progress: _DrainState) -> None:
        """Ask the directory which of the next chunks a peer has already."""
        keys = [progress.unchecked.popleft() for _ in range(min(PROBES, len(progress.unchecked)))]

        def checked(found: dict[bytes, Holding] | None) -> None:
            progress.is_asking = False
            for key in keys:
                holding = (found or {}).get(key)
                if holding and not all(card.draining for card in holding.holders):
                    progress.status.shared += 1
                else:
                    progress.unplaced.append(key)

        progress.is_asking = True
        self._membership.call("list", partial(self._membership.directory.look_up, keys), checked)

    def _offer(self, progress: _DrainState, taker: _Taker) -> None:
        started = self._transport.started
        chunks: list[tuple[bytes, int]] = []
        total = 0
        while started and progress.unplaced and len(chunks) < MAX_BATCH and total < OFFER_BYTES:
            size = self._inventory.size_of(progress.unplaced[0])
            if total + size > taker.room:
                break
            key = progress.unplaced.popleft()
            if size:
                chunks.append((key, size))
                total += size
            else:  # It has been evicted since the drain began.
                progress.status.left += 1
        if started and chunks:
            taker.offer = Offer(started.contact, next(self._ids), chunks)
            taker.offered_at = runtime.now()
            self._transport.send(taker.card.contact, taker.offer)

    def _end_offer(self, progress: _DrainState, taker: _Taker, taken: set[bytes]) -> None:
        assert taker.offer
        sizes = [size for key, size in taker.offer.chunks if key in taken]
        progress.unplaced.extendleft(key for key, _ in taker.offer.chunks[::-1] if key not in taken)
        progress.status.given += len(sizes)
        progress.status.given_bytes += sum(sizes)
        taker.offer = None
        taker.room -= sum(sizes)
        if not sizes:
            taker.room = 0
            progress.status.failed_peers.append(str(taker.card))


class OfferTaker:
    """Fetches what a draining peer offers, and passes it on to this store's own lower tiers."""

    def __init__(
        self, store: Dispatcher, membership: PeerMembership, transport: Transport, tier: PeerTier
    ) -> None:
        self._store = store
        self._membership = membership
        self._transport = transport
        self._tier = tier

    def take(self, offer: Offer) -> None:
        store = self._store
        name = "a draining store"
        holder = Card(name, offer.sender, self._membership.folder, 0, 0, True, (0, 0))
        room = store.cache.memory.pool.size * POOL_FRACTION
        wanted: dict[bytes, Holding] = {}
        for key, size in offer.chunks:
            room -= size
            if self._membership.draining or "saves" in store.cache.paused or (wanted and room < 0):
                break
            wanted[key] = Holding(size, [holder])
        self._tier.learn(wanted)
        keys = list(wanted)

        def leased(slots: list[Slot | None]) -> None:
            taken = [key for key, slot in zip(keys, slots, strict=True) if slot]
            if store.disk:
                store.disk.write_back(taken, urgent=False)
            store.leaser.release(lease)
            store.wake()
            started = self._transport.started
            if started:
                self._transport.send(offer.sender, Taken(started.contact, offer.id, taken))

        lease: ReadLease = store.leaser.lease(keys, TAKE_SECONDS, leased)
