"""The server process: sockets around a `Service`."""

import logging
import math
import os
import secrets
import socket
import struct
from collections.abc import Callable, Container
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import partial

import zmq

from ucm import paging, runtime
from ucm.store import handshake, protocol
from ucm.store.config import Tiers
from ucm.store.core.service import Service
from ucm.store.features.handoff import Holder, Inheritance
from ucm.store.guard import attempt
from ucm.store.server.capacity import Capacity

log = logging.getLogger("vllm.ucm")

FIRST_CLIENT_SECONDS = 5.0  # A private server ends if nobody has joined it by then.
FLUSH_SECONDS = 10.0  # The longest that a server writes on for, once it is to end.
TICK_MS = 100  # The longest sleep of the loop.
CLOSE_SECONDS = 3.0  # After that, for the files that keep its history and its policy.
MAX_UNHEARD = 8  # Processes that a full server accepts all the same, to tell them why it refuses.


class Server:
    def __init__(self, listener: socket.socket, tiers: Tiers, pool_fd: int | None = None) -> None:
        address = os.fsdecode(listener.getsockname())
        self._private = handshake.is_private(address)
        self._capacity = Capacity(has_remote=bool(tiers.remote_url))
        if tiers.remote_url:  # Its library copies KV into buffers of its own.
            paging.keep_process_out_of_dumps()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        wake = partial(os.eventfd_write, self._wakeup, 1)
        self.service = Service(tiers, wake, handshake.name_of(address), pool_fd)
        self.stopping, self.stepped_at = False, runtime.now()
        # Only a shared server has these.
        self.pool_lock: int | None = None  # Each member keeps it while it maps the pool.
        self.inheritance: Inheritance | None = None
        self.heir: socket.socket | None = None  # To the server that has taken over.
        self._succession: tuple[socket.socket, Callable[[socket.socket], None]] | None = None
        self._listener = listener
        self._members: dict[int, tuple[socket.socket, bytes]] = {}  # By descriptor, with the token.
        self._endpoint = secrets.token_hex(16)
        self._calls = zmq.Context().socket(zmq.ROUTER)
        self._calls.setsockopt(zmq.MAXMSGSIZE, protocol.MAX_MESSAGE_BYTES)
        self._calls.setsockopt(zmq.SNDHWM, 4 * protocol.MAX_HOLDS)
        if self._private:
            # Any user can connect to an abstract socket, and ZeroMQ would buffer all that it sends.
            (user,) = struct.unpack("i", struct.pack("I", os.geteuid()))  # pyzmq takes a C int.
            self._calls.setsockopt(zmq.IPC_FILTER_UID, user)
        self._calls.bind(handshake.calls_address(address, self._endpoint))
        self._poller = zmq.Poller()
        for source in (self._calls, self._wakeup, listener.fileno()):
            self._poller.register(source, zmq.POLLIN)

    def stop(self, *_: object) -> None:
        self.stopping = True

    def await_heir(self, door: socket.socket, bequeath: Callable[[socket.socket], None]) -> None:
        door.listen(1)
        self._poller.register(door.fileno(), zmq.POLLIN)
        self._succession = (door, bequeath)

    def holders(self) -> list[Holder]:
        """All that may be using slots of the pool."""
        own = [
            Holder([m for m, its in self._members.values() if its == token], list(session.held()))
            for token, session in self.service.sessions.items()
        ]
        return own + (self.inheritance.holders if self.inheritance else [])

    def run(self) -> None:
        """Serve until told to stop, or until a private server's last client goes. Then flush."""
        patience = runtime.now() + (FIRST_CLIENT_SECONDS if self._private else math.inf)
        while not self.stopping and (self._members or runtime.now() < patience):
            ready = self._step()
            if self._succession and self._succession[0].fileno() in ready:
                attempt(self.service.monitor, self._hand_over, *self._succession)
                if self.heir:
                    return
            patience = 0 if self._members and self._private else patience
        self._poller.unregister(self._listener.fileno())
        self._listener.close()  # The next engine may start a server of its own.
        if self._succession:
            self._poller.unregister(self._succession[0].fileno())
            self._succession[0].close()
        self._flush()

    def _hand_over(self, door: socket.socket, bequeath: Callable[[socket.socket], None]) -> None:
        try:
            heir, _ = door.accept()
            with ExitStack() as unless_handed_over:
                unless_handed_over.enter_context(heir)
                if not handshake.same_user(heir):
                    return
                self._flush()
                bequeath(heir)
                unless_handed_over.pop_all()
        except OSError as error:
            return self.service.monitor.note("failed_successions", f"serves on itself: {error}")
        self.heir = heir
        log.info("UCM has handed its pool over")
        for member, _ in self._members.values():
            with suppress(OSError):
                member.shutdown(socket.SHUT_WR)  # The heir's copy would keep it open.

    def _flush(self) -> None:
        deadline = runtime.now() + FLUSH_SECONDS
        while not self.service.cache.flushed() and runtime.now() < deadline:
            self._step()
        wait(list(map(runtime.spawn, self.service.closers())), CLOSE_SECONDS)

    def _step(self) -> Container[object]:
        """Returns the descriptors that were ready."""
        self.stepped_at = runtime.now()
        monitor = self.service.monitor
        if self.inheritance and self.inheritance.holders:
            attempt(monitor, self.inheritance.tick)
        self.service.tick()
        ready = dict(self._poller.poll(TICK_MS))
        # Calls come before departures, so that a client's last commit counts.
        for _ in range(256):
            try:
                token, *frames = self._calls.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                break
            # Only a process that has joined has a token.
            if session := self.service.sessions.get(token):
                self.service.handle(session, frames[-1])
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        for fd in ready.keys() & self._members.keys():
            attempt(monitor, self._hear, fd)
        if self._listener.fileno() in ready:
            attempt(monitor, self._accept)
        return ready

    def _accept(self) -> None:
        try:
            member, _ = self._listener.accept()
        except OSError as error:  # Such as no descriptor to spare. The caller goes on waiting.
            self.service.monitor.note("failed_accepts", f"cannot let a process in for now: {error}")
            return runtime.sleep(0.001)
        is_allowed = handshake.same_user(member) or not self._private
        if is_allowed and len(self._members) < self._capacity.members + MAX_UNHEARD:
            self._members[member.fileno()] = (member, b"")
            self._poller.register(member.fileno(), zmq.POLLIN)
        else:
            member.close()

    def _hear(self, fd: int) -> None:
        """A member speaks once, to give its token. Anything else means that it has gone."""
        member, token = self._members[fd]
        with suppress(OSError):
            if not token and self._greet(member, member.recv(256)):
                return
        self._poller.unregister(fd)
        del self._members[fd]
        member.close()
        if token and all(token != other for _, other in self._members.values()):
            self.service.close_session(token)

    def _greet(self, member: socket.socket, token: bytes) -> bool:
        """Returns whether the process has joined."""
        if len(token) != handshake.TOKEN_BYTES:
            return False
        joined = sum(1 for _, its_token in self._members.values() if its_token)
        if refusal := self._capacity.refusal(joined, member.fileno()):
            self.service.monitor.note("refused_clients", f"refused a process: {refusal}")
            member.send(protocol.encode(protocol.VERSION, refusal))
            return False
        greeting = protocol.encode(protocol.VERSION, self._endpoint, os.getpid())
        fds = [self.service.cache.memory.pool.fd, self.pool_lock]
        socket.send_fds(member, [greeting], [fd for fd in fds if fd is not None])
        self._members[member.fileno()] = (member, token)
        self.service.open_session(token, partial(self._send, token))
        return True

    def _send(self, token: bytes, message: bytes) -> None:
        self._calls.send_multipart([token, message])
