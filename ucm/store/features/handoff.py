"""Passes a shared store's pool from one process to the next, as in an upgrade.

The engines see the old server end, and join the new one. Until a process has left its old session,
it may still copy to or from the slots that this session held. So the new server gets the sessions'
sockets too, and keeps those slots as they are until the sockets have closed.
"""

import os
import select
import socket
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from ucm import paging
from ucm.store import chunk, handshake
from ucm.store.core.cache import Cache
from ucm.store.core.memory.tier import Chunk

VERSION = 1
WAIT_SECONDS = 30.0  # For the old server, which first writes what it can to the lower tiers.
SEND_SECONDS = 2.0
FDS_AT_ONCE = 200  # Linux passes up to 253 in a message.

_MORE, _END = b"more", b"end"


class Snapshot(msgspec.Struct):
    """A later release may add fields. One that cannot be read costs the pool."""

    version: int
    is_encrypted: bool
    # Offset, size, and the key unless nobody may find it. Least recently used first.
    slots: list[tuple[int, int, bytes | None]]
    holes: list[tuple[int, int]]  # Start and stop.
    holders: list[
        tuple[int, list[int]]
    ]  # How many sockets each has, and the offsets that it holds.
    unwritten: dict[str, list[bytes]] = {}  # The keys that each lower tier lacks, by its label.


class Holder(NamedTuple):
    sockets: list[socket.socket]
    chunks: list[Chunk]


class Descriptors(NamedTuple):
    listener: int
    lock: int
    pool: int
    pool_lock: int


@dataclass
class HandoffState:
    """What a new server has received."""

    descriptors: Descriptors
    snapshot: Snapshot | None
    sockets: list[socket.socket]  # The holders', in their order.
    predecessor: socket.socket  # It closes once no thread of the old server can touch the pool.


def address_of(path: str) -> str:
    return f"{path}.next"


def bequeath(
    heir: socket.socket,
    descriptors: Descriptors,
    cache: Cache,
    holders: Sequence[Holder],
    is_encrypted: bool,
) -> None:
    """Unless this raises OSError, the server must answer nothing more, and end."""
    memory = cache.memory
    chunks = dict.fromkeys(
        [*(c for holder in holders for c in holder.chunks), *memory.chunks.values()]
    )
    slots = [
        (c.offset, c.size, c.key if memory.chunks.get(c.key) is c and not c.filling else None)
        for c in chunks
    ]
    held = [(len(each.sockets), [c.offset for c in each.chunks]) for each in holders]
    held.append((0, [c.offset for c in chunks if c.ref_count]))  # By this process's own threads.
    holes = memory.pool.largest_holes(memory.pool.size)
    snapshot = Snapshot(VERSION, is_encrypted, slots, holes, held, cache.unwritten())
    data = msgspec.msgpack.encode(snapshot)
    with open(paging.create_file("ucm-snapshot", len(data)), "r+b") as file:
        file.write(data)
        file.flush()
        fds = [file.fileno(), *descriptors, *(s.fileno() for each in holders for s in each.sockets)]
        heir.settimeout(SEND_SECONDS)
        for start in range(0, len(fds), FDS_AT_ONCE):
            socket.send_fds(heir, [_MORE], fds[start : start + FDS_AT_ONCE])
        heir.send(_END)


def inherit(path: str) -> HandoffState | None:
    """Blocks. None if no server there has handed over all that it has."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(WAIT_SECONDS)
    if link.connect_ex(address_of(path)):
        link.close()
        return None
    return receive(link)


def receive(link: socket.socket) -> HandoffState | None:
    with ExitStack() as stack:
        stack.enter_context(link)
        word, fds = _MORE, []
        try:
            while word == _MORE and handshake.same_user(link):
                word, some, _, _ = socket.recv_fds(link, 16, FDS_AT_ONCE)
                for fd in some:
                    os.set_inheritable(fd, False)
                    stack.callback(os.close, fd)
                fds += some
        except OSError:
            return None
        if word != _END:
            return None
        stack.pop_all()
    with open(fds[0], "rb") as file:
        file.seek(0)
        try:
            snapshot = msgspec.msgpack.decode(file.read(), type=Snapshot)
        except msgspec.DecodeError:
            snapshot = None
    sockets = [socket.socket(fileno=fd) for fd in fds[5:]]
    is_whole = snapshot and sum(count for count, _ in snapshot.holders) == len(sockets)
    known = snapshot if snapshot and is_whole and snapshot.version == VERSION else None
    return HandoffState(Descriptors(*fds[1:5]), known, sockets, link)


class Inheritance:
    """Fills a new server's memory tier, whose pool is the old one's."""

    def __init__(self, cache: Cache, handoff_state: HandoffState) -> None:
        assert handoff_state.snapshot
        snapshot = handoff_state.snapshot
        self._memory = memory = cache.memory
        memory.pool.allocate(memory.pool.size)
        for start, stop in snapshot.holes:
            memory.pool.free(start, stop - start)
        chunks = {slot[0]: self._adopt(*slot) for slot in snapshot.slots}
        # What is neither slot nor hole may be anybody's, such as the end of a pool that has shrunk.
        known = sorted([*snapshot.holes, *((at, at + size) for at, size, _ in snapshot.slots)])
        gaps = zip(
            [0, *(stop for _, stop in known)],
            [*(at for at, _ in known), memory.pool.size],
            strict=True,
        )
        unknown = [self._adopt(start, stop - start, None) for start, stop in gaps if start < stop]
        sockets, self.holders = iter(handoff_state.sockets), []
        for count, offsets in snapshot.holders:
            own = [next(sockets) for _ in range(count)] or [handoff_state.predecessor]
            self.holders.append(Holder(own, [*map(chunks.__getitem__, offsets), *unknown]))
            for each in self.holders[-1].chunks:
                memory.hold(each)
        for each in (*chunks.values(), *unknown):
            memory.release(each)
        cache.resume(snapshot.unwritten)

    def tick(self) -> None:
        for holder in self.holders:
            for link in list(_closed(holder.sockets)):
                holder.sockets.remove(link)
                link.close()
            for each in () if holder.sockets else holder.chunks:
                self._memory.release(each)
        self.holders = [holder for holder in self.holders if holder.sockets]

    def _adopt(self, offset: int, size: int, key: bytes | None) -> Chunk:
        """Held. It can be found only if its slot's own header agrees."""
        memory = self._memory
        each = memory.occupy(key or offset.to_bytes(8, "big"), offset, size)
        header = chunk.header_or_none(memory.slot(each)) if key else None
        if header and header.key == key and chunk.slot_size(header.length) == size:
            each.length, each.created_ns = header.length, header.created_ns
            memory.relabel(each)
        else:
            memory.drop(each)
        return each


def _closed(sockets: Iterable[socket.socket]) -> Iterable[socket.socket]:
    """A member sends nothing more after its token, so one that can be read has gone."""
    by_fd, poller = {each.fileno(): each for each in sockets}, select.poll()
    for fd in by_fd:
        poller.register(fd, select.POLLIN)
    return [by_fd[fd] for fd, _ in poller.poll(0)]
