"""Passes a shared store's pool from an old server to a new one, as in an upgrade.

The engines see the old server end, and join the new one. Until a process has left its old session,
it may still copy to or from the slots that this session held. So the new server gets the sessions'
sockets too, and keeps those slots as they are until the sockets have closed.

The old server calls `send`. The new one calls `request`, and gives the result to `AdoptedPool`.
`server/shared.py` does both.
"""

import os
import select
import socket
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import msgspec

from ucm import paging
from ucm.store import handshake, protocol
from ucm.store.chunk import header_or_none, slot_size
from ucm.store.core.cache import Cache
from ucm.store.core.memory.chunk import Chunk

WAIT_SECONDS = 30.0  # The new server waits this long, while the old one flushes its lower tiers.
SEND_SECONDS = 2.0
FDS_AT_ONCE = 200  # Linux passes up to 253 descriptors in one message.

_MORE = b"more"
_END = b"end"


class Snapshot(msgspec.Struct):
    """Describes the old server's pool. Only a server of the same `protocol.VERSION` reads it."""

    version: int
    is_encrypted: bool
    # Each slot has an offset, a size, and a key unless nobody may find it. The oldest is first.
    slots: list[tuple[int, int, bytes | None]]
    holes: list[tuple[int, int]]  # Each free range has a start and a stop.
    # Each `SlotHolder` has its number of sockets, and the offsets of the slots that it holds.
    holders: list[tuple[int, list[int]]]
    unwritten: dict[str, list[bytes]]  # This has the keys that each lower tier lacks, by its label.


class SlotHolder(NamedTuple):
    """Processes that may touch the slots of `chunks`, until all of their `sockets` have closed."""

    sockets: list[socket.socket]
    chunks: list[Chunk]


class Descriptors(NamedTuple):
    """The files that pass from one server to the next. Every release sends them in this order."""

    listener: int  # Engines join through this socket.
    lock: int  # This lock keeps a second server from starting.
    pool: int
    pool_lock: int  # Every process that maps the pool holds this lock.


@dataclass
class HandoffState:
    """What a new server has received from the old one."""

    descriptors: Descriptors
    snapshot: Snapshot | None  # It is None if this server cannot read it.
    sockets: list[socket.socket]  # These belong to the snapshot's holders, in their order.
    old_server: socket.socket  # This closes once no thread of the old server can touch the pool.

    def abandon_pool(self) -> None:
        """Let go of the old pool, for a server that starts with a new one.

        The old clients keep their mapping of the old pool, so they can never touch the new one.
        """
        os.close(self.descriptors.pool)
        os.close(self.descriptors.pool_lock)
        for link in (*self.sockets, self.old_server):
            link.close()


def address_of(path: str) -> str:
    """Return where the server at `path` listens for a new server."""
    return f"{path}.next"


def send(
    link: socket.socket,
    descriptors: Descriptors,
    cache: Cache,
    holders: Sequence[SlotHolder],
    is_encrypted: bool,
) -> None:
    """Hand the pool off to the new server at `link`.

    Unless this raises OSError, the calling server must answer nothing more, and end.
    """
    data = msgspec.msgpack.encode(_take_snapshot(cache, holders, is_encrypted))
    with open(paging.create_file("ucm-snapshot", len(data)), "r+b") as file:
        file.write(data)
        file.flush()
        fds = [file.fileno(), *descriptors]
        fds += [member.fileno() for holder in holders for member in holder.sockets]
        link.settimeout(SEND_SECONDS)
        for start in range(0, len(fds), FDS_AT_ONCE):
            socket.send_fds(link, [_MORE], fds[start : start + FDS_AT_ONCE])
        link.send(_END)


def _take_snapshot(cache: Cache, holders: Sequence[SlotHolder], is_encrypted: bool) -> Snapshot:
    memory = cache.memory
    held = [chunk for holder in holders for chunk in holder.chunks]
    chunks = dict.fromkeys([*held, *memory.chunks.values()])
    slots = []
    for chunk in chunks:
        can_be_found = memory.chunks.get(chunk.key) is chunk and not chunk.filling
        slots.append((chunk.offset, chunk.size, chunk.key if can_be_found else None))
    holds = [(len(each.sockets), [chunk.offset for chunk in each.chunks]) for each in holders]
    # The holder without sockets is this process, whose threads may still read or write slots.
    holds.append((0, [chunk.offset for chunk in chunks if chunk.ref_count]))
    holes = memory.pool.largest_holes(memory.pool.size)
    unwritten = {tier.label: lower.unwritten() for tier, lower in cache.lower.items()}
    return Snapshot(protocol.VERSION, is_encrypted, slots, holes, holds, unwritten)


def request(path: str) -> HandoffState | None:
    """Ask the server at `path` for its pool, and block. Returns None if none has handed off."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(WAIT_SECONDS)
    if link.connect_ex(address_of(path)):
        link.close()
        return None
    return receive(link)


def receive(link: socket.socket) -> HandoffState | None:
    """Receive what `send` sends. Returns None, and closes `link`, unless all of it arrives."""
    with ExitStack() as unless_complete:
        unless_complete.enter_context(link)
        word = _MORE
        fds: list[int] = []
        try:
            while word == _MORE and handshake.same_user(link):
                word, received, _, _ = socket.recv_fds(link, 16, FDS_AT_ONCE)
                for fd in received:
                    os.set_inheritable(fd, False)
                    unless_complete.callback(os.close, fd)
                fds += received
        except OSError:
            return None
        if word != _END:
            return None
        unless_complete.pop_all()
    snapshot_fd, listener, lock, pool, pool_lock, *members = fds
    descriptors = Descriptors(listener, lock, pool, pool_lock)
    sockets = [socket.socket(fileno=fd) for fd in members]
    return HandoffState(descriptors, _read_snapshot(snapshot_fd, len(sockets)), sockets, link)


def _read_snapshot(fd: int, socket_count: int) -> Snapshot | None:
    with open(fd, "rb") as file:
        file.seek(0)
        try:
            snapshot = msgspec.msgpack.decode(file.read(), type=Snapshot)
        except msgspec.DecodeError:
            return None
    if snapshot.version != protocol.VERSION:
        return None
    # Linux drops descriptors that exceed this process's limit. Their slots would go unprotected.
    if sum(count for count, _ in snapshot.holders) != socket_count:
        return None
    return snapshot


class AdoptedPool:
    """Fills the memory tier of a new server that has the old server's pool.

    It holds the slots that old processes may still touch. Call `tick` to release them in time.
    """

    def __init__(self, cache: Cache, state: HandoffState) -> None:
        assert state.snapshot
        snapshot = state.snapshot
        memory = cache.memory
        self._memory = memory
        memory.pool.allocate(memory.pool.size)
        for start, stop in snapshot.holes:
            memory.pool.free(start, stop - start)
        chunks = {offset: self._adopt(offset, size, key) for offset, size, key in snapshot.slots}
        # What is neither slot nor hole may be anybody's, such as the end of a pool that has shrunk.
        gaps = [
            self._adopt(start, stop - start, None)
            for start, stop in _unlisted_ranges(snapshot, memory.pool.size)
        ]
        self.holders: list[SlotHolder] = []
        sockets = iter(state.sockets)
        for socket_count, offsets in snapshot.holders:
            links = list(islice(sockets, socket_count)) or [state.old_server]
            held = [*(chunks[offset] for offset in offsets), *gaps]
            self.holders.append(SlotHolder(links, held))
            for chunk in held:
                memory.hold(chunk)
        for chunk in (*chunks.values(), *gaps):
            memory.release(chunk)
        _resume_writes(cache, snapshot)

    def tick(self) -> None:
        """Release the slots of the holders whose last socket has closed."""
        for holder in self.holders:
            for link in list(_closed(holder.sockets)):
                holder.sockets.remove(link)
                link.close()
            if not holder.sockets:
                for chunk in holder.chunks:
                    self._memory.release(chunk)
        self.holders = [holder for holder in self.holders if holder.sockets]

    def _adopt(self, offset: int, size: int, key: bytes | None) -> Chunk:
        """Return a held chunk for a slot. It can be found only if its own header agrees."""
        memory = self._memory
        chunk = Chunk(key or offset.to_bytes(8, "big"), offset, size)
        memory.insert(chunk)
        header = header_or_none(memory.slot(chunk)) if key else None
        if header and header.key == key and slot_size(header.length) == size:
            chunk.length = header.length
            chunk.created_ns = header.created_ns
            memory.evictor.filled(chunk)
        else:
            memory.drop(chunk)
        return chunk


def _unlisted_ranges(snapshot: Snapshot, pool_size: int) -> list[tuple[int, int]]:
    listed = [*snapshot.holes, *((offset, offset + size) for offset, size, _ in snapshot.slots)]
    unlisted = []
    position = 0
    for start, stop in [*sorted(listed), (pool_size, pool_size)]:
        if position < start:
            unlisted.append((position, start))
        position = stop
    return unlisted


def _resume_writes(cache: Cache, snapshot: Snapshot) -> None:
    """Have the lower tiers write what the old server could not."""
    for tier, lower in cache.lower.items():
        keys = [key for key in snapshot.unwritten.get(tier.label, ()) if key in cache.memory.chunks]
        suspects = cache.suspects(keys)
        lower.invalidate(key for key in keys if key in suspects)
        lower.resume(cache.memory.chunks[key] for key in keys)


def _closed(sockets: Iterable[socket.socket]) -> Iterable[socket.socket]:
    """A process sends nothing after its token, so a socket that can be read has been closed."""
    by_fd = {link.fileno(): link for link in sockets}
    poller = select.poll()
    for fd in by_fd:
        poller.register(fd, select.POLLIN)
    return [by_fd[fd] for fd, _ in poller.poll(0)]
