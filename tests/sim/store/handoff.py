"""`ucm serve --take-over` in simulated time. The pool and the sessions' sockets are real."""

import os
import socket

from tests.sim.world import Server
from ucm.store.features import handoff
from ucm.store.features.handoff import AdoptedPool, Descriptors, SlotHolder


def replace_server(sim, crowds=None):
    """Have one server hand off to a new one.

    With `crowds`, a neighbour at once takes all the room that it can. None leaves that to chance.
    """
    old = sim._any_server()
    if not old or old.dead:
        return
    world = sim.world
    state = hand_off(old)
    (host,) = [host for host, server in world.hosts.items() if server is old]
    with world.on(host):
        new = Server(world, old.tiers, state.descriptors.pool)
    world.hosts[host] = new
    new.adopted_pool = AdoptedPool(new.service.cache, state)
    new.adopted_pool.tick()
    if crowds is None:
        crowds = sim.random.random() < 0.5
    memory = new.service.cache.memory
    if crowds:
        for chunk in list(memory.chunks.values()):
            if not chunk.ref_count:
                memory.drop(chunk)
    # Another engine would now write into the free room.
    for start, stop in memory.pool.largest_holes(memory.pool.size):
        memory.pool.memory[start:stop] = bytes(stop - start)


def hand_off(old):
    """End a server, and return what the next one receives from it."""
    own_holders = []
    for token, session in old.service.sessions.items():
        sockets = [member.link() for member in old.members[token] if member.open]
        if sockets:
            own_holders.append(SlotHolder(sockets, list(session.held_chunks())))
    earlier_holders = old.adopted_pool.holders if old.adopted_pool else []
    cache = old.service.cache
    descriptors = Descriptors(*[cache.memory.pool.fd] * 4)
    sending, receiving = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with sending:
        handoff.send(sending, descriptors, cache, own_holders + earlier_holders, False)
        state = handoff.receive(receiving)
    for holder in own_holders:
        for link in holder.sockets:
            link.close()
    old.handed_off = True
    old.kill()
    for fd in set(state.descriptors) - {state.descriptors.pool}:
        os.close(fd)
    return state
