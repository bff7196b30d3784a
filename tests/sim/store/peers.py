"""The directory and the network of peers in simulated time, and their faults.

All else is the real code. tests/peers runs the real directory and transport, and holds this
directory to the same answers.
"""

import os
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from tests.sim.world import Server
from ucm.store import messages
from ucm.store.core.memory.pool import Pool
from ucm.store.core.session import IncomingCall, Session
from ucm.store.features.peers import directory as real
from ucm.store.features.peers import feature
from ucm.store.features.peers.transport import Started, Written
from ucm.store.features.peers.wire import Contact
from ucm.store.protocol import StoreError

SETTINGS = {"peer_directory": "simulated://", "peer_address": "simulated"}


class Network:
    """What all peers of a world share. Use it as a context, within the world's own patches."""

    def __init__(self, world, buffer_size=256 << 10, valkey_url=None):
        """With `valkey_url`, the stores use that real directory."""
        self.world = world
        self.transports = {}  # Each goes by its contact.
        self.down_until = 0.0  # The directory refuses connections until this time.
        self.loss = 0.0  # This share of messages and writes is lost, late or damaged.
        self.start_seconds = 0.0  # A new store's transport takes this long to start.
        self.calls = 0  # This counts the lookups in the directory.
        self._buffer_size = buffer_size
        self._valkey_url = valkey_url
        self._stack = ExitStack()
        self.restart_directory()

    def __enter__(self):
        world = self.world
        module = "ucm.store.features.peers.membership"
        patchers = [
            patch.object(feature, "Transport", lambda *given: Transport(self, *given)),
            patch.multiple(feature, MIN_BUFFER=self._buffer_size, MAX_BUFFER=self._buffer_size),
            patch(f"{module}.time", SimpleNamespace(time_ns=world.time_ns)),
            patch(f"{module}.secrets", SimpleNamespace(token_bytes=world.random.randbytes)),
        ]
        patchers.append(patch(f"{module}.Directory", lambda _, *own: self._open_directory(*own)))
        for patcher in patchers:
            self._stack.enter_context(patcher)
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def _open_directory(self, *own):
        return real.Directory(self._valkey_url, *own) if self._valkey_url else Directory(self, *own)

    def restart_directory(self):
        self.stores = {}  # Each store's card and the time of its last heartbeat go by its id.
        self.entries = {}  # Each chunk's size and holders go by its folder and key.
        self.orders = []


class Directory:
    """Stands in for `Directory` and for Valkey behind it."""

    def __init__(self, network, own_id, folder):
        self._network = network
        self._id = own_id
        self._folder = folder

    def beat(self, card, cursor):
        now = self._now_us()
        network = self._network
        _, before = network.stores.get(self._id, (None, 0))
        if card:
            network.stores[self._id] = (card, now)
        orders = [each for each in network.orders if each[0] > cursor][: real.ORDERS_PER_BEAT]
        return real.Beat(before, now, len(self._live()), orders)

    def look_up(self, keys):
        live = self._live()
        live.pop(self._id, None)
        self._network.calls += 1
        found = {}
        for key in keys:
            size, ids = self._network.entries.get((self._folder, key), (0, []))
            holders = [live[each] for each in ids if each in live]
            if holders:
                found[key] = real.Holding(size, holders)
        return found

    def update(self, sizes):
        self._now_us()
        entries = self._network.entries
        for key, size in sizes.items():
            old_size, ids = entries.pop((self._folder, key), (0, []))
            ids = [self._id] * bool(size) + [each for each in ids if each != self._id]
            if ids:
                entries[self._folder, key] = (size or old_size, ids[: real.MAX_HOLDERS])

    def publish(self, order):
        order_id = (self._now_us() // 1000, len(self._network.orders))
        self._network.orders.append((order_id, order))
        return order_id

    def list_stores(self):
        now = self._now_us()
        stores = self._network.stores.items()
        return {each: real.Listed(card, (now - at) / 1e6) for each, (card, at) in stores}

    def leave(self):
        self._now_us()
        self._network.stores.pop(self._id, None)

    def reconnect(self):
        pass

    def _live(self):
        stores = self.list_stores().items()
        return {each: card for each, (card, silent) in stores if silent <= real.LIVE_SECONDS}

    def _now_us(self):
        """Every call reads the clock, and so fails here while the directory is down."""
        if self._network.world.time < self._network.down_until:
            raise ConnectionError
        return self._network.world.time_ns() // 1000


class Transport:
    """Stands in for `Transport` and its process."""

    def __init__(self, network, address, buffer_size, wake, monitor):
        self.inbox = Pool(buffer_size)
        self.outbox = Pool(buffer_size)
        for buffer in (self.inbox, self.outbox):
            os.close(buffer.fd)
        self.cut_off_until = 0.0
        self._network = network
        self._world = network.world
        self._address = address
        self._wake = wake
        self._events = []
        self.started = None
        if network.start_seconds:
            self._world.later(network.start_seconds, self._start)
        else:
            self._start()

    def crash(self):
        if self.started:
            self.started = None
            self._world.later(1, self._start)

    def send(self, to, message, after=None):
        world = self._world
        peer = self._network.transports[to]
        is_faulty = world.random.random() < self._network.loss
        fate = world.random.choice(["lost", "late", "damaged"]) if is_faulty else "fine"
        started = self.started

        def arrive():
            is_cut = world.time < max(self.cut_off_until, peer.cut_off_until)
            is_there = peer.started and peer.started.contact == to and self.started is started
            arrives = is_there and not is_cut and fate != "lost"
            if after and arrives:
                target = peer.inbox.memory[after.target :][: after.size]
                target[:] = self.outbox.memory[after.source :][: after.size]
                if fate == "damaged":
                    target[world.random.randrange(after.size)] ^= 1
            if arrives:
                peer._hear(message)
            if after and self.started is started:
                world.later(0 if arrives else 3, lambda: self._hear(Written(after.id, arrives)))

        assert len(msgspec.msgpack.encode(message)) < 64 << 10
        world.later(world.delay() + (4 if fate == "late" else 0), arrive)

    def expect_writes(self, expected):
        pass

    def receive(self):
        events = self._events
        self._events = []
        return events

    def _start(self):
        self._events = []
        self.started = Started(Contact(self._address, len(self._network.transports), b""), b"")
        self._network.transports[self.started.contact] = self

    def _hear(self, event):
        if self.started:
            self._events.append(event)
            self._wake()


def sharing(server):
    return server.service.feature(feature.PeerSharing)


def order(server, message):
    """Give a store a message whose reply is of no interest, and which it may refuse."""
    call = IncomingCall(Session(lambda reply: None), 0)
    try:
        server.service._handlers[type(message)](call, message)
    except StoreError:
        return


class Neighbour:
    """Another host's store, which keeps fetching some of what the simulation's stores announce."""

    def __init__(self, sim):
        self._sim = sim
        self.server = None
        self._fetch()

    def _fetch(self):
        sim = self._sim
        world = sim.world
        world.later(0.05, self._fetch)
        if not self.server or self.server.dead:
            size = 16 * sim.tiers.cpu_size
            own = {"cpu_size": size, "disk_path": (), "invalidation_folders": ()}
            self.server = Server(world, replace(sim.tiers, **own, peer_address="neighbour"))
        service = self.server.service
        keys = [key for _, key in sim.network.entries if key not in service.cache.memory.chunks]
        if not keys or not service.leaser.is_idle:
            return

        def probed(_):
            there = [key for key in keys[-512:] if service.cache.tier_of(key)][-64:]
            lease = service.leaser.lease(there, 1, lambda _: service.leaser.release(lease))

        service.finder.probe(keys[-512:], 1, probed)


def break_peers(sim):
    """One of the faults of the directory, of the network, or of a peer."""
    network = sim.network
    if not network:
        return
    choose = sim.random.choice
    until = sim.world.time + choose([0.2, 0.2, 6])
    servers = [each for each in (sim._any_server(), sim.neighbour.server) if each]
    server = choose(servers)
    fault = choose(["down", "restart", "loss", "loss", "cut", "crash", "kill", "stop", "drain"])
    sim.counts[f"peers {fault}"] += 1
    if fault == "down":
        network.down_until = until
    elif fault == "restart":
        network.restart_directory()
    elif fault == "loss":
        network.loss = choose([0, 0.05, 0.3])
    elif fault == "cut":
        sharing(server).transport.cut_off_until = until
    elif fault == "crash":
        sharing(server).transport.crash()
    elif fault == "kill":
        sim.neighbour.server.kill()
    elif fault == "stop":
        sim.neighbour.server.stopped_until = until
    else:
        order(server, messages.Drain(start=True))
