"""Real stores on simulated time and a simulated network, which are used as engines use them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tests.sim.store.peers import SETTINGS, Network
from tests.sim.world import Server, Wire, World
from ucm.simulation.requests import TraceRequest
from ucm.store import messages
from ucm.store.chunk import slot_size
from ucm.store.config import Tiers
from ucm.store.connection import Connection
from ucm.store.protocol import NewChunk

SLOT = slot_size(0)  # Chunks have no payload here, since only their number matters.
WAIT_SECONDS = 20.0


class Host:
    """One store with a pool of so many blocks, and one engine's connection to it."""

    def __init__(self, world: Any, blocks: int, has_peers: bool) -> None:
        tiers = Tiers(blocks * SLOT, (), 0, **(SETTINGS if has_peers else {}))  # type: ignore[arg-type]
        self.server = Server(world, tiers)
        world.server = self.server
        wire: Any = Wire(world, tiers)
        self._connection = Connection(wire)

    def serve(self, request: TraceRequest) -> int:
        """Load what the fleet has of a request, save the rest, and return the blocks that hit."""
        connection = self._connection
        chain = [hashlib.sha256(b"%d" % block).digest() for block in request.blocks]
        found = self.ask(messages.Find(chain, probe_timeout=1.0))
        lease = connection.lease(chain[: (found.tiers + b"\0").index(0)], WAIT_SECONDS / 2)
        hit = [*connection.wait(lease, WAIT_SECONDS), None].index(None)
        connection.release(lease)
        new = [NewChunk(key, 0, b"\x80") for key in chain[hit:]]
        reservation = connection.reserve(chain, new, urgent=False)
        connection.wait(reservation, WAIT_SECONDS)
        connection.commit(reservation)
        connection.finish(chain, [], request.reply)
        self.ask(messages.Flush())
        return hit

    def ask(self, request: messages.Request[Any]) -> Any:
        return self._connection.wait(self._connection.ask(request), WAIT_SECONDS)


@contextmanager
def simulated_world(valkey_url: str | None = None) -> Iterator[Any]:
    """Yield a world in which every message takes 10 microseconds."""
    world: Any = World(random.Random(0))
    world.delay = lambda: 1e-5
    with world.patches(), Network(world, 256 * SLOT, valkey_url):
        yield world
