"""Puts the peer tier together, if the store has a `peer_directory`."""

from ucm.settings import MIB
from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.session import IncomingCall
from ucm.store.features.peers import wire
from ucm.store.features.peers.drain import Drainer, OfferTaker
from ucm.store.features.peers.fetcher import Fetcher
from ucm.store.features.peers.follower import OrderFollower
from ucm.store.features.peers.given import GivenChunks
from ucm.store.features.peers.inventory import Inventory
from ucm.store.features.peers.membership import PeerMembership
from ucm.store.features.peers.orders import OrderPublisher
from ucm.store.features.peers.sender import Sender
from ucm.store.features.peers.tier import PeerTier
from ucm.store.features.peers.transport import Transport, Written
from ucm.store.guard import attempt
from ucm.store.key_file import open_codec

# The inbox and the outbox each have this fraction of the pool's size, within these limits.
BUFFER_FRACTION = 1 / 8
MIN_BUFFER = 64 * MIB
MAX_BUFFER = 512 * MIB


class PeerSharing:
    """Adds the peer tier to a store, and passes each message from a peer to its part."""

    def __init__(self, store: Dispatcher) -> None:
        store.register(messages.PreferPeer, self._prefer)
        self._store = store
        if not store.tiers.peer_directory:
            return
        codec = open_codec(store.tiers.key_file)
        size = min(max(int(store.tiers.cpu_size * BUFFER_FRACTION), MIN_BUFFER), MAX_BUFFER)
        transport = Transport(store.tiers.peer_address, size, store.wake, store.monitor)
        membership = PeerMembership(store, transport, codec.folder)
        self.transport = transport
        self.membership = membership
        self._follower = OrderFollower(store, membership)
        self._publisher = OrderPublisher(store, membership)
        self.inventory = Inventory(store, membership, transport.outbox.size)
        self._fetcher = Fetcher(transport, codec, membership.jobs, store.monitor)
        self._sender = Sender(store, transport, codec, membership.jobs, self.inventory)
        self._sender.on_sent.add(GivenChunks(store).add)
        self._tier = PeerTier(store, membership, transport, self._fetcher, self.inventory)
        self._drainer = Drainer(store, membership, transport, self.inventory)
        self._taker = OfferTaker(store, membership, transport, self._tier)

        store.cache.lower = dict(sorted({**store.cache.lower, self._tier.tier: self._tier}.items()))
        store.hooks.tick.add(self._receive)
        for part in (self._follower, self._publisher, membership, self._drainer):
            store.hooks.tick.add(part.tick)
        # These act on what the leaser and the disk have just done, without waiting for a new turn.
        for late_part in (self.inventory, self._fetcher, self._sender):
            store.hooks.after_tick.add(late_part.tick)

    def _prefer(self, call: IncomingCall, message: messages.PreferPeer) -> None:
        if self._store.tiers.peer_directory:
            self._tier.prefer(message.keys, message.address)

    def _receive(self) -> None:
        for event in self.transport.receive():
            attempt(self._store.monitor, self._handle, event)
        self.membership.jobs.collect()

    def _handle(self, event: Written | wire.AnyPeerMessage) -> None:
        if isinstance(event, Written):
            self._sender.written(event)
            return
        self._fetcher.hear(event.sender)
        started = self.transport.started
        if isinstance(event, wire.Fetch):
            self._sender.fetch(event)
        elif isinstance(event, wire.Fetched):
            self._fetcher.fetched(event)
        elif isinstance(event, wire.Offer):
            self._taker.take(event)
        elif isinstance(event, wire.Taken):
            self._drainer.taken(event)
        elif isinstance(event, wire.Knock) and started:
            self.transport.send(event.sender, wire.Present(started.contact))
