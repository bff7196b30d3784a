"""Calls to a server that never block, and that fail at once while the server is silent."""

import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, Protocol, TypeVar

import msgspec
import zmq

from ucm import runtime
from ucm.store import handshake, messages, protocol
from ucm.store.calls import Call, Caller
from ucm.store.config import Tiers
from ucm.store.messages import Message, Request
from ucm.store.protocol import Reserved

T = TypeVar("T")

PING_SECONDS = 0.25  # A server that leaves calls unanswered for this long is pinged.
SILENT_SECONDS = 2.0  # Once a ping has been unanswered for this long, calls fail.
KILL_SECONDS = 10.0  # And after this long, a private server is killed to make way for a new one.
THAW_SECONDS = 0.5  # After a longer pause between polls, an answer gets this long to be read.
IDLE_WATCH_SECONDS = 0.1  # The pause between checks for the server's end, while no call waits.

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_REPLY = msgspec.msgpack.Decoder(tuple[int, str | None, msgspec.Raw])  # Id, error and result.


class Channel(Protocol):
    """What carries one session's messages."""

    ticket: handshake.Ticket
    pool: memoryview  # Empty for a store on another host.
    pool_size: int

    def send(self, message: bytes) -> bool:
        """False if it cannot be queued."""

    def receive(self, timeout: float) -> bytes | None: ...

    def now(self) -> float:
        """The clock by which the server's silence is judged."""

    def broken(self) -> bool: ...

    def watch(self, on_end: Callable[[], None]) -> None:
        """Have any thread call `on_end` when the session ends, also if nobody polls."""

    def kill_server(self) -> None: ...

    def close(self) -> None: ...


class Wire:
    """The sockets of one session. With `tiers`, it starts a private server if none is there."""

    def __init__(
        self, address: str, tiers: Tiers | None, timeout: float = handshake.TIMEOUT
    ) -> None:
        if tiers:
            handshake.start_server(address, tiers)
        self._member = handshake.join(address, handshake.new_token(), timeout)
        self.ticket, self.pool = self._member.ticket, self._member.pool
        self.pool_size = len(self.pool)
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.setsockopt(zmq.ROUTING_ID, self.ticket.token)
        self._socket.setsockopt(zmq.SNDHWM, 4 * protocol.MAX_HOLDS)
        self._socket.setsockopt(zmq.RECONNECT_IVL, -1)
        self._socket.connect(handshake.calls_address(address, self.ticket.endpoint))
        self._departure = select.poll()
        self._departure.register(self._member.link, select.POLLIN)

    def send(self, message: bytes) -> bool:
        try:
            self._socket.send(message, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout: float) -> bytes | None:
        # Reading the option takes a tenth of the time of a poll.
        ready = self._socket.poll(round(timeout * 1000)) if timeout else self._socket.get(_EVENTS)
        return self._socket.recv() if int(ready) & _READABLE else None

    def now(self) -> float:
        return runtime.now()

    def broken(self) -> bool:
        return bool(self._departure.poll(0))

    def watch(self, on_end: Callable[[], None]) -> None:
        departure = select.poll()
        departure.register(self._member.link, select.POLLIN)
        runtime.spawn(departure.poll).add_done_callback(lambda _: on_end())

    def kill_server(self) -> None:
        # While the socket is open, the pid is still the server's. A shared one is not ours to end.
        if handshake.is_private(self.ticket.address) and not self.broken():
            with suppress(OSError):
                os.kill(self._member.server_pid, signal.SIGKILL)

    def close(self) -> None:
        self._socket.close(linger=0)
        self._member.close()
        self.pool = self._member.pool


class Connection(Caller):
    """One session with one server."""

    silent = lost = False

    def __init__(self, wire: Channel) -> None:
        self.wire, self.pool_size = wire, wire.pool_size
        self._ids = count(1)
        self._calls: dict[int, Call[Any]] = {}  # Those not answered yet, by id.
        self._quiet_since = self._watched_at = self._thawed_at = 0.0
        self._ping: tuple[int, float] | None = None  # The unanswered ping's id, and when it went.

    def ask(self, request: Request[T]) -> Call[T]:
        call = Call(next(self._ids), request)
        if self.silent or self.lost:
            call.done, call.error, call.held = True, "the store does not answer", False
            return call
        if not self._calls:
            self._quiet_since = self.wire.now()
        self._calls[call.id] = call
        self._send(request, call.id)
        return call

    def tell(self, message: Message) -> None:
        self._send(message)

    def commit(self, call: Call[Reserved]) -> None:
        call.held = False
        self._send(messages.Commit(call.id))

    def release(self, call: Call[T]) -> None:
        """Sends nothing if the server keeps nothing for the call."""
        self._calls.pop(call.id, None)
        if call.held:
            call.held = False
            self._send(messages.Release(call.id))

    def poll(self, timeout: float = 0.0) -> None:
        if self.lost:
            return
        while (timeout or self._calls or self._ping) and (message := self.wire.receive(timeout)):
            number, error, result = _REPLY.decode(message)
            self._quiet_since, timeout = self.wire.now(), 0.0
            if self._ping and number == self._ping[0]:
                self._ping, self.silent = None, False
            elif number == protocol.RESIZED:
                self.pool_size = msgspec.msgpack.decode(result, type=int)
            elif call := self._calls.pop(number, None):
                self._hear(call, error, result)
        self._watch()

    def close(self) -> None:
        self.lost = True
        self._fail_calls()
        self.wire.close()

    def _watch(self) -> None:
        # Judged by a ping's age after reading, so a caller that was itself busy blames nobody.
        now = self.wire.now()
        if not self._calls and not self._ping and now < self._watched_at + IDLE_WATCH_SECONDS:
            return
        # If this process was stopped, so was the thread that sends its pings and takes in the
        # answers. It must not end a healthy server, which other ranks may share.
        if self._ping and now - self._watched_at > THAW_SECONDS and self._thawed_at < self._ping[1]:
            self._thawed_at = now
        self._watched_at = now
        if self.wire.broken():
            self.lost = True
        elif self._ping and now - self._thawed_at < THAW_SECONDS:
            return
        elif self._ping and now - self._ping[1] > KILL_SECONDS:
            self.wire.kill_server()
            self.lost = True
        elif self._ping:
            self.silent = now - self._ping[1] > SILENT_SECONDS
        elif self._calls and now - self._quiet_since > PING_SECONDS:
            self._ping = (next(self._ids), now)
            self._send(messages.Ping(), self._ping[0])
        if self.silent or self.lost:
            self._fail_calls()

    def _hear(self, call: Call[Any], error: str | None, result: msgspec.Raw) -> None:
        request = call.request
        call.done = True
        call.error = error
        if error:
            call.held = False
            return
        call.result = answer = messages.read_result(request, result)
        if isinstance(request, messages.Find):
            call.held = any(answer.slots)
        else:
            call.held = isinstance(request, messages.Lease | messages.Reserve)

    def _send(self, message: Message, call_id: int = 0) -> None:
        # A message that cannot be queued may be a release. Only a new session makes up for it.
        if not self.lost and not self.wire.send(messages.encode(call_id, message)):
            self.lost = True
            self._fail_calls()

    def _fail_calls(self) -> None:
        while self._calls:
            call = next(iter(self._calls.values()))
            call.done, call.error = True, "the store does not answer"
            self.release(call)
