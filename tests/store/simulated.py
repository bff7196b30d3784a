"""A store without a process."""

from tests.sim.world import Server, Wire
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
