"""SIGSTOP for the simulated engine, while a neighbour goes on using its store."""

from contextlib import closing, suppress

from tests.sim.world import Wire
from ucm.store import messages
from ucm.store.catalog import ChunkFilter
from ucm.store.connection import Connection
from ucm.store.protocol import STORED, NewChunk, StoreError

JUNK = b"\xee" * 4096


def freeze(sim, seconds, meanwhile):
    """Freeze the scheduler and all copies. `meanwhile` is called with a neighbour's connection."""
    world = sim.world
    until = world.time + seconds
    world.engine_frozen_until = until
    with closing(Connection(Wire(world, sim.tiers))) as neighbour:
        meanwhile(neighbour)
    world.run_for(max(until - world.time, 0))


def overwrite(sim, neighbour, chunks=40):
    """Put other bytes into all the room that the store gives away."""
    neighbour.wait(neighbour.ask(messages.Ping()), 1)
    neighbour.wait(neighbour.ask(messages.Erase(ChunkFilter(), False)), 1)
    new = [NewChunk(sim.random.randbytes(32), len(JUNK), b"\x80") for _ in range(chunks)]
    call = neighbour.reserve([], new, False)
    offsets, _ = neighbour.wait(call, 1)
    for offset in offsets or ():
        assert offset != STORED
        neighbour.wire.pool[offset : offset + len(JUNK)] = JUNK
    neighbour.release(call)


def freeze_engine(sim):
    """This fault strikes within a step, as the engine is about to send or to read a message."""
    choose = sim.random
    left = choose.randrange(12)  # This many messages pass before the freeze.
    links = [side.link.local_store for side in sim._schedulers()]
    if not any(links):
        return
    wire = choose.choice(list(filter(None, links))).wire
    if "send" in vars(wire):  # An earlier fault has set its trap already.
        return

    def meanwhile(neighbour):
        sim.world.run_for(1.1)
        with suppress(StoreError):  # Another fault has stopped the store.
            if choose.random() < 0.8:
                overwrite(sim, neighbour)
            else:
                sim.world.run_for(0.1)

    def trap(method):
        def trapped(argument):
            nonlocal left
            left -= 1
            if left < 0:
                del wire.send, wire.receive
                if not sim.world.server.dead:
                    freeze(sim, choose.choice([1.5, 1.5, 12]), meanwhile)
            return method(argument)

        return trapped

    wire.send = trap(wire.send)
    wire.receive = trap(wire.receive)
