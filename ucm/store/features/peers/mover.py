"""The transport's process, which `transport.py` starts. Only this process touches peers' sockets.

Messages travel over ZeroMQ, whose CURVE encrypts them and turns away whoever lacks this store's key
from the directory. Chunks travel over NIXL. The process's arguments are `peer_address`, and the
descriptors of its link to the store, of the inbox and of the outbox.
"""

import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import zmq
from cachetools import TTLCache

from ucm import paging
from ucm.store.features.peers import interfaces
from ucm.store.features.peers.transport import (
    Check,
    Command,
    Crashed,
    Event,
    Expect,
    Send,
    Started,
    Write,
    Written,
)
from ucm.store.features.peers.wire import MAX_MESSAGE_BYTES, AnyPeerMessage, Contact

# NIXL's own thread would spin on a core all day. So this process polls, and only during transfers.
POLL_SECONDS = 0.0001
IDLE_POLL_MS = 250
WRITE_SECONDS = 3.0  # A write is given up after this time, plus what it needs at the slowest rate.
SLOWEST_RATE = 5e6  # This is in bytes per second.
MAX_SOCKETS = 1000  # Sockets to this many peers stay open, each until it has been unused for long.
UNUSED_SECONDS = 60.0
MAX_QUEUED = 256  # This many messages may wait for one peer. Further ones are lost.


class _Inbox(msgspec.Struct, array_like=True):
    """What a peer needs to write into this store's inbox."""

    metadata: bytes  # This describes NIXL's agent, and of its memory only the inbox.
    address: int


class _Running(NamedTuple):
    """A write that NIXL is carrying out."""

    command: Send
    write: Write
    agent: str  # The name of the peer's agent.
    handle: Any
    deadline: float


class Nixl:
    """Writes from the outbox into peers' inboxes."""

    def __init__(self, inbox: memoryview, outbox: memoryview) -> None:
        from nixl_cu12 import nixl_agent, nixl_agent_config  # It reads variables when imported.

        self.running: list[_Running] = []
        self._agent = nixl_agent(secrets.token_hex(8), nixl_agent_config(enable_prog_thread=False))
        self._outbox = paging.address_of(outbox)
        self._register(outbox)
        metadata = self._agent.get_partial_agent_metadata(self._register(inbox), True)
        self.inbox = msgspec.msgpack.encode(_Inbox(metadata, paging.address_of(inbox)))
        self._names: dict[bytes, str] = {}  # The agents of peers, by metadata, the oldest first.

    def start(self, command: Send, write: Write) -> bool:
        """Start a write. Returns False if NIXL refuses it, as when it lies outside the inbox."""
        agent = self._agent
        name = ""
        try:
            inbox = msgspec.msgpack.decode(write.inbox, type=_Inbox)
            name = self._connect(inbox.metadata)
            source = agent.get_xfer_descs([(self._outbox + write.source, write.size, 0)], "DRAM")
            target = agent.get_xfer_descs([(inbox.address + write.target, write.size, 0)], "DRAM")
            handle = agent.initialize_xfer("WRITE", source, target, name)
            agent.transfer(handle)
        except Exception:  # noqa: BLE001 - NIXL's errors have no common base.
            self._disconnect(name)
            return False
        bytes_ahead = sum(each.write.size for each in self.running if each.agent == name)
        deadline = time.monotonic() + WRITE_SECONDS + (bytes_ahead + write.size) / SLOWEST_RATE
        self.running.append(_Running(command, write, name, handle, deadline))
        return True

    def poll(self) -> list[tuple[_Running, bool]]:
        """Let bytes move in both directions. Returns the writes that have ended, and how."""
        self._agent.get_new_notifs()
        ended = []
        for each in list(self.running):
            try:
                state = self._agent.check_xfer_state(each.handle)
            except Exception:  # noqa: BLE001 - As above.
                state = "ERR"
            if state == "PROC" and time.monotonic() < each.deadline:
                continue
            self.running.remove(each)
            with suppress(Exception):  # This fails for a write whose peer has been disconnected.
                each.handle.release()
            if state != "DONE":
                self._disconnect(each.agent)
            ended.append((each, state == "DONE"))
        return ended

    def _register(self, buffer: memoryview) -> Any:
        address = paging.address_of(buffer)
        paging.populate(address, len(buffer))
        return self._agent.register_memory([(address, len(buffer), 0, "")], "DRAM")

    def _connect(self, metadata: bytes) -> str:
        name = self._names.pop(metadata, "") or self._agent.add_remote_agent(metadata).decode()
        self._names[metadata] = name
        if len(self._names) > MAX_SOCKETS:
            self._disconnect(next(iter(self._names.values())))
        return name

    def _disconnect(self, name: str) -> None:
        """Drop the connection to a peer, so that the next write makes a new one."""
        if name in self._names.values():
            self._names = {key: each for key, each in self._names.items() if each != name}
            with suppress(Exception):  # NIXL may have dropped it already.
                self._agent.remove_remote_agent(name)


class Mailbox:
    """Receives the messages of all peers on one socket, and has another to send to each peer."""

    def __init__(self, address: str) -> None:
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.IPV6, ":" in address)
        self._context.setsockopt(zmq.SNDHWM, MAX_QUEUED)
        self._context.set(zmq.MAX_SOCKETS, 2 * MAX_SOCKETS)
        self._client_keys = zmq.curve_keypair()  # A peer that this one calls learns only these.
        # pyzmq closes a socket that has dropped out of this cache.
        self._sockets: TTLCache[Contact, zmq.Socket[bytes]] = TTLCache(MAX_SOCKETS, UNUSED_SECONDS)
        self._decoder = msgspec.msgpack.Decoder(AnyPeerMessage)

        public_key, secret_key = zmq.curve_keypair()
        self.incoming = self._context.socket(zmq.PULL)
        self.incoming.curve_secretkey = secret_key
        self.incoming.curve_server = True
        self.incoming.setsockopt(zmq.MAXMSGSIZE, MAX_MESSAGE_BYTES)
        self.incoming.bind(_endpoint(address, "*"))
        port = self.incoming.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self.contact = Contact(address, int(port), public_key)

    def send(self, to: Contact, message: AnyPeerMessage) -> None:
        with suppress(zmq.ZMQError):  # The peer's queue is full, or its contact is malformed.
            outgoing = self._sockets.get(to) or self._open(to)
            self._sockets[to] = outgoing
            outgoing.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)

    def receive(self) -> AnyPeerMessage | None:
        """Return the message that has arrived, or None if it cannot be read."""
        try:
            message: AnyPeerMessage = self._decoder.decode(self.incoming.recv(zmq.NOBLOCK))
        except (zmq.Again, msgspec.DecodeError, ValueError):
            return None
        return message

    def close_unused(self) -> None:
        self._sockets.expire()

    def _open(self, to: Contact) -> "zmq.Socket[bytes]":
        outgoing = self._context.socket(zmq.PUSH)
        outgoing.curve_publickey, outgoing.curve_secretkey = self._client_keys
        outgoing.curve_serverkey = to.curve_key
        outgoing.connect(_endpoint(to.address, str(to.port)))
        return outgoing


class Mover:
    """The process's loop, between the store's `link` and the peers."""

    def __init__(self, link: socket.socket, mailbox: Mailbox, nixl: Nixl) -> None:
        self._link = link
        self._mailbox = mailbox
        self._nixl = nixl
        self._expects_writes = False

    def serve(self) -> None:
        """Serve until the store has gone."""
        decoder = msgspec.msgpack.Decoder(Command)
        poller = zmq.Poller()
        poller.register(self._link.fileno(), zmq.POLLIN)
        poller.register(self._mailbox.incoming, zmq.POLLIN)
        while True:
            is_busy = self._expects_writes or self._nixl.running
            ready = dict(poller.poll(0 if is_busy else IDLE_POLL_MS))
            if self._link.fileno() in ready:
                data = self._link.recv(MAX_MESSAGE_BYTES)
                if not data:
                    return
                self._carry_out(decoder.decode(data))
            if self._mailbox.incoming in ready:
                message = self._mailbox.receive()
                if message:
                    _tell(self._link, message)
            for running, succeeded in self._nixl.poll():
                if succeeded:
                    self._mailbox.send(running.command.to, running.command.message)
                _tell(self._link, Written(running.write.id, succeeded))
            if is_busy and not ready:
                time.sleep(POLL_SECONDS)

    def _carry_out(self, command: Command) -> None:
        if isinstance(command, Check):
            self._mailbox.close_unused()
            _tell(self._link, command)
        elif isinstance(command, Expect):
            self._expects_writes = command.writes
        elif not command.after:
            self._mailbox.send(command.to, command.message)
        elif not self._nixl.start(command, command.after):
            _tell(self._link, Written(command.after.id, succeeded=False))


def _endpoint(address: str, port: str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def _tell(link: socket.socket, event: Event) -> None:
    link.send(msgspec.msgpack.encode(event))


def main() -> None:
    address = sys.argv[1]
    link_fd, inbox_fd, outbox_fd = map(int, sys.argv[2:])
    link = socket.socket(fileno=link_fd)
    try:
        paging.keep_process_out_of_dumps()
        os.environ.update(interfaces.ucx_variables(address, os.environ))
        buffers = [paging.map_shared(inbox_fd), paging.map_shared(outbox_fd)]
        nixl = Nixl(*buffers)
        mailbox = Mailbox(address)
        interfaces.check_listens_only_on(address)
        _tell(link, Started(mailbox.contact, nixl.inbox))
        Mover(link, mailbox, nixl).serve()
    except Exception as error:  # noqa: BLE001 - This is the process's boundary.
        with suppress(OSError):
            _tell(link, Crashed(f"{error!r:.400}"))
    os._exit(0)  # A normal exit would wait for NIXL to close connections to peers that hang.


if __name__ == "__main__":
    main()
