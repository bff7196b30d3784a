"""A store without a process."""

import copy

import msgspec

from tests.sim.world import Server, Wire
from ucm.store import messages
from ucm.store.catalog import salt_label
from ucm.store.config import Tiers
from ucm.store.connection import Connection
from ucm.store.protocol import NewChunk

SLOT = 8192


class Store:
    """A real service in simulated time. Every chunk takes one slot."""

    def __init__(self, world, folder, pool, disk, **others):
        self.world = world
        self.tiers = Tiers(pool * SLOT, (str(folder),) if disk else (), disk * SLOT, **others)
        self.restart()

    def restart(self):
        self.world.run_for(1)
        if self.world.server:
            self.world.server.kill()
        self.world.server = Server(self.world, self.tiers)
        self.cache = self.world.server.service.cache
        self.connection = Connection(Wire(self.world, self.tiers))

    @staticmethod
    def beside(other):
        """On the world's current host, with the same settings."""
        store = copy.copy(other)
        store.connection = Connection(Wire(other.world, other.tiers))
        store.cache = other.world.hosts[other.world.host].service.cache
        return store

    def reconnect(self):
        self.connection.close()
        self.world.run_for(1)
        self.connection = Connection(Wire(self.world, self.tiers))

    def ask(self, request):
        return self.connection.wait(self.connection.ask(request), 10)

    def status(self):
        return self.ask(messages.Status())

    def resize(self, **sizes):
        return self.ask(messages.Resize(**sizes))

    def request(self, name, length, salt=None, reply=1, urgent=False, finish=True):
        """As an engine would save it."""
        self.connection.awaits([])
        chain = self.chain(name, length)
        labels = msgspec.msgpack.encode({"salt": salt_label(salt)} if salt else {})
        new = [NewChunk(key, 8, labels) for key in chain]
        while new:
            call = self.connection.reserve(chain, new, urgent)
            offsets, soon = self.connection.wait(call, 10)
            self.connection.commit(call)
            new = new[len(offsets) :] if offsets or soon else []
            self.world.run_for(0.4)
        if finish:
            self.connection.finish(chain, [], reply)
        self.world.run_for(0.6)

    def save(self, name, length):
        """One chunk at a time, as a prefill over several steps does."""
        for end in range(1, length + 1):
            chain = self.chain(name, end)
            call = self.connection.reserve(chain, [NewChunk(chain[-1], 8, b"\x80")], False)
            self.connection.wait(call, 10)
            self.connection.commit(call)
            self.world.run_for(1)

    def tiers_of(self, name, length):
        tiers, *_ = self.connection.wait(self.connection.find(self.chain(name, length)), 10)
        return "".join("-mdr"[tier] for tier in tiers)

    def chain(self, name, length):
        return [f"{name} {n}".encode().ljust(32) for n in range(length)]
