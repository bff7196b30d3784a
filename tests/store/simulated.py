"""A store without a process, for tests in simulated time."""

import copy

import msgspec

from tests.sim.world import Server, Wire
from ucm.store import messages
from ucm.store.catalog import salt_label
from ucm.store.config import Tiers
from ucm.store.connection import Connection
from ucm.store.protocol import NewChunk

SLOT = 8192
# These are the arguments for a store with one lower tier of each kind.
TIERS = {"disk": {"disk": 20}, "remote": {"disk": 0, "remote_url": "simulated://"}}


def delay_storage(store, seconds):
    """Make the disk and the remote tier hang for so long."""
    store.world.mount_hangs_until = store.world.time + seconds
    store.world.remote.hangs_until = store.world.time + seconds


class Store:
    """A real service in simulated time, with one client. `pool` and `disk` count slots.

    Every chunk takes one slot. A test names a chain of keys by a word and a length.
    """

    def __init__(self, world, folder, pool, disk, **others):
        self.world = world
        self.tiers = Tiers(pool * SLOT, (str(folder),) if disk else (), disk * SLOT, **others)
        self.restart()

    def restart(self):
        self.world.run_for(1)
        if self.world.server:
            self.world.server.kill()
        self.world.server = Server(self.world, self.tiers)
        self.service = self.world.server.service
        self.cache = self.service.cache
        self.connection = Connection(Wire(self.world, self.tiers))

    @staticmethod
    def beside(other):
        """Start a store with the same settings on the world's current host."""
        store = copy.copy(other)
        store.connection = Connection(Wire(other.world, other.tiers))
        store.service = other.world.hosts[other.world.host].service
        store.cache = store.service.cache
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
        """Save a chain as an engine would, and tell of the request's end if it should `finish`."""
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
        """Save a chain one chunk at a time, as a prefill over several steps does."""
        for end in range(1, length + 1):
            chain = self.chain(name, end)
            call = self.connection.reserve(chain, [NewChunk(chain[-1], 8, b"\x80")], False)
            self.connection.wait(call, 10)
            self.connection.commit(call)
            self.world.run_for(1)

    def take_errors(self):
        """Return and reset the count of unexpected errors, for which the fixture fails a test."""
        return self.service.monitor.totals.pop(("faults", "unexpected_errors"), 0)

    def find_and_lease(self, keys, first=0, room=1 << 30):
        """Return the call, and a letter for each key's tier, which is a capital if it is leased."""
        call = self.connection.find(keys, first, room)
        found = self.connection.wait(call, 10)
        letters = ""
        for tier, slot in zip(found.tiers, found.slots, strict=True):
            letters += "-MD"[tier] if slot else "-md"[tier]
        return call, letters

    def tiers_of(self, name, length):
        """Return each chunk's tier as a letter: memory, disk, peer or remote, or - for absent."""
        tiers, *_ = self.connection.wait(self.connection.find(self.chain(name, length)), 10)
        return "".join("-mdpr"[tier] for tier in tiers)

    def chain(self, name, length):
        return [f"{name} {n}".encode().ljust(32) for n in range(length)]
