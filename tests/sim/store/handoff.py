"""`ucm serve --take-over` in simulated time. The pool and the sessions' sockets are real."""

import os
import socket

from tests.sim.world import Server
from ucm.store.features import handoff
from ucm.store.features.handoff import Descriptors, Holder, Inheritance


def replace_server(sim, crowds=None):
    """With `crowds`, a neighbour at once takes all the room that it can."""
    if not (old := sim._any_server()) or old.dead:
        return
    world, memory = sim.world, old.service.cache.memory
    holders = [
        Holder([each.link() for each in old.members[token] if each.open], list(session.held()))
        for token, session in old.service.sessions.items()
    ]
    holders = [holder for holder in holders if holder.sockets]
    inherited = old.inheritance.holders if old.inheritance else []
    one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with one:
        handoff.bequeath(
            one, Descriptors(*[memory.pool.fd] * 4), old.service.cache, holders + inherited, False
        )
        handoff_state = handoff.receive(other)
    for holder in holders:
        for link in holder.sockets:
            link.close()
    old.kill()
    for fd in set(handoff_state.descriptors) - {handoff_state.descriptors.pool}:
        os.close(fd)
    (host,) = [host for host, server in world.hosts.items() if server is old]
    with world.on(host):
        new = world.hosts[host] = Server(world, old.tiers, handoff_state.descriptors.pool)
    new.inheritance = Inheritance(new.service.cache, handoff_state)
    new.inheritance.tick()
    if crowds is None:
        crowds = sim.random.random() < 0.5
    memory = new.service.cache.memory
    for chunk in [each for each in memory.chunks.values() if crowds and not each.ref_count]:
        memory.drop(chunk)
    for start, stop in memory.pool.largest_holes(memory.pool.size):  # As another engine would.
        memory.pool.memory[start:stop] = bytes(stop - start)
