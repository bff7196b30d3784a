"""The server's sockets and its loop, around a `Service`.

A process *joins* through a Unix socket, on which it gives its session's token and gets the pool. It
is then a *member* until that socket closes. Its calls travel over ZeroMQ.
"""

import math
import os
import secrets
import socket
import struct
import sys
from collections.abc import Container
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import zmq

from ucm import paging, runtime
from ucm.store import handshake, protocol
from ucm.store.config import Tiers
from ucm.store.guard import attempt
from ucm.store.server.capacity import Capacity
from ucm.store.server.service import Service

FIRST_CLIENT_SECONDS = 5.0  # A private server ends if nobody has joined it by then.
FLUSH_SECONDS = 10.0  # A server that is to end goes on writing chunks for at most this long.
CLOSE_SECONDS = 3.0  # After that, it waits this long for its other files to be written.
TICK_MS = 100  # The longest sleep of the loop.
CALLS_PER_STEP = 256  # After this many calls, the loop turns to its other work.
# An I/O thread waits at most this long for the GIL. With Python's 5 ms, a long hit's first read
# would start only once the loop has queued all the others.
SWITCH_SECONDS = 0.0005
MAX_UNHEARD = 8  # A full server accepts this many more processes, to tell them why it refuses.


@dataclass
class _Member:
    link: socket.socket
    token: bytes = b""  # It is empty until the process has joined a session.


class Server:
    """Serves the processes that connect to `listener`. `pool_fd` is an earlier server's pool."""

    def __init__(self, listener: socket.socket, tiers: Tiers, pool_fd: int | None = None) -> None:
        address = os.fsdecode(listener.getsockname())
        self._private = handshake.is_private(address)
        self._capacity = Capacity(has_remote=bool(tiers.remote_url))
        if tiers.remote_url:  # A remote tier's library copies KV into buffers of its own.
            paging.keep_process_out_of_dumps()
        sys.setswitchinterval(SWITCH_SECONDS)
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        wake = partial(os.eventfd_write, self._wakeup, 1)
        self.service = Service(tiers, wake, handshake.name_of(address), pool_fd)
        self.stopping = False
        self.stepped_at = runtime.now()
        # A shared server gives this lock to each member, which keeps it while it maps the pool.
        self.pool_lock: int | None = None
        self._listener = listener
        self._members: dict[int, _Member] = {}  # Each goes by its socket's descriptor.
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
        """Have `serve` return soon. This may be a signal's handler."""
        self.stopping = True

    def serve(self) -> None:
        """Serve until told to stop, or until a private server's last client has gone."""
        idle_until = runtime.now() + FIRST_CLIENT_SECONDS if self._private else math.inf
        while not self.stopping and (self._members or runtime.now() < idle_until):
            self._step()
            if self._members and self._private:
                idle_until = 0.0

    def serve_until_readable(self, other: socket.socket) -> bool:
        """Serve until `other` can be read, and return True. Returns False if told to stop."""
        self._poller.register(other.fileno(), zmq.POLLIN)
        try:
            while not self.stopping:
                if other.fileno() in self._step():
                    return True
            return False
        finally:
            self._poller.unregister(other.fileno())

    def shut_down(self) -> None:
        """Let no more processes in, and flush."""
        self._poller.unregister(self._listener.fileno())
        self._listener.close()  # The next engine may now start a server of its own.
        self.flush()

    def flush(self) -> None:
        """Serve until the lower tiers have what they can take, and then write the other files."""
        deadline = runtime.now() + FLUSH_SECONDS
        while not self.service.cache.flushed() and runtime.now() < deadline:
            self._step()
        wait([runtime.spawn(closer) for closer in self.service.closers()], CLOSE_SECONDS)

    def member_sockets(self, token: bytes | None = None) -> list[socket.socket]:
        """Return the sockets of one session's processes, or of all processes."""
        members = self._members.values()
        return [member.link for member in members if token is None or member.token == token]

    def _step(self) -> Container[object]:
        """Do one turn of the loop. Returns the descriptors that were ready."""
        self.stepped_at = runtime.now()
        self.service.tick()
        ready = dict(self._poller.poll(TICK_MS))
        # Calls are handled before departures, so that a client's last commit counts.
        for _ in range(CALLS_PER_STEP):
            try:
                token, *frames = self._calls.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                break
            session = self.service.sessions.get(token)
            if session:  # Only a process that has joined knows a token.
                self.service.handle(session, frames[-1])
        if self._wakeup in ready:
            os.eventfd_read(self._wakeup)
        for fd in ready.keys() & self._members.keys():
            attempt(self.service.monitor, self._hear, fd)
        if self._listener.fileno() in ready:
            attempt(self.service.monitor, self._accept)
        return ready

    def _accept(self) -> None:
        try:
            link, _ = self._listener.accept()
        except OSError as error:
            # There may be no descriptor to spare. The process that connects goes on waiting.
            self.service.monitor.note("failed_accepts", f"cannot let a process in for now: {error}")
            runtime.sleep(0.001)
            return
        is_allowed = handshake.same_user(link) or not self._private
        if is_allowed and len(self._members) < self._capacity.members + MAX_UNHEARD:
            self._members[link.fileno()] = _Member(link)
            self._poller.register(link.fileno(), zmq.POLLIN)
        else:
            link.close()

    def _hear(self, fd: int) -> None:
        """A member speaks once, to give its token. Anything else means that it has gone."""
        member = self._members[fd]
        with suppress(OSError):
            if not member.token and self._greet(member, member.link.recv(256)):
                return
        self._poller.unregister(fd)
        del self._members[fd]
        member.link.close()
        if member.token and not self.member_sockets(member.token):
            self.service.close_session(member.token)

    def _greet(self, member: _Member, token: bytes) -> bool:
        """Let a process join the session of `token`. Returns False if it is refused."""
        if len(token) != handshake.TOKEN_BYTES:
            return False
        joined = sum(1 for other in self._members.values() if other.token)
        refusal = self._capacity.refusal(joined, member.link.fileno())
        if refusal:
            self.service.monitor.note("refused_clients", f"refused a process: {refusal}")
            member.link.send(protocol.encode(protocol.VERSION, refusal))
            return False
        fds = [self.service.cache.memory.pool.fd]
        if self.pool_lock is not None:
            fds.append(self.pool_lock)
        greeting = protocol.encode(protocol.VERSION, self._endpoint, os.getpid())
        socket.send_fds(member.link, [greeting], fds)
        member.token = token
        self.service.open_session(token, partial(self._send, token))
        return True

    def _send(self, token: bytes, message: bytes) -> None:
        self._calls.send_multipart([token, message])
