"""A client's session with one server.

No call blocks. If replies stop coming, the connection pings the server. A server that ignores the
ping counts as *silent*, and calls then fail at once, so that the engine does not wait for it.
"""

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
KILL_SECONDS = 10.0  # After this long without a reply to the ping, a private server is killed.
# A longer pause between two polls suggests that this process was frozen itself. The reply to a ping
# then gets this much more time to arrive.
THAW_SECONDS = 0.5
IDLE_WATCH_SECONDS = 0.1  # How often to check whether the server has ended, while no call waits.

# Plain integers are faster to use than pyzmq's enums.
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)
# A reply has the call's id, an error or None, and the result.
_REPLY = msgspec.msgpack.Decoder(tuple[int, str | None, msgspec.Raw])
_NO_ANSWER = "the store does not answer"


class Channel(Protocol):
    """The transport of one session's messages: local sockets, or a relay to another host."""

    ticket: handshake.Ticket
    pool: memoryview  # The mapped pool, which is empty for a store on another host.
    pool_size: int

    def send(self, message: bytes) -> bool:
        """Queue a message without blocking. Returns False if the queue is full."""

    def receive(self, timeout: float) -> bytes | None:
        """Return the next reply, or None if none arrives within `timeout` seconds."""

    def now(self) -> float:
        """Return the time on the clock by which the server's silence is judged."""

    def broken(self) -> bool:
        """Return whether the server has ended the session, or has ended itself."""

    def was_handed_off(self) -> bool:
        """Return whether the session is `broken` because a new server has taken over."""

    def watch(self, on_end: Callable[[], None]) -> None:
        """Have any thread call `on_end` when the session ends, even if nobody polls."""

    def kill_server(self) -> None:
        """Kill a private server that hangs, so that a new one can take its address."""

    def close(self) -> None:
        """Leave the session."""


class Wire:
    """The `Channel` to a server on this host.

    It joins the server at `address`, and waits up to `timeout` seconds for that. With `tiers`, it
    first starts a private server with that configuration, unless one is there.
    """

    def __init__(
        self, address: str, tiers: Tiers | None, timeout: float = handshake.TIMEOUT
    ) -> None:
        if tiers:
            handshake.start_server(address, tiers)
        self._member = handshake.join(address, handshake.new_token(), timeout)
        self.ticket = self._member.ticket
        self.pool = self._member.pool
        self.pool_size = len(self.pool)
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.setsockopt(zmq.ROUTING_ID, self.ticket.token)
        self._socket.setsockopt(zmq.SNDHWM, 4 * protocol.MAX_HOLDS)
        self._socket.setsockopt(zmq.RECONNECT_IVL, -1)
        self._socket.connect(handshake.calls_address(address, self.ticket.endpoint))
        # After the greeting, the link turns readable only at the end of the session.
        self._departure = select.poll()
        self._departure.register(self._member.link, select.POLLIN)

    def send(self, message: bytes) -> bool:
        try:
            self._socket.send(message, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def receive(self, timeout: float) -> bytes | None:
        # With no time to wait, reading the socket's EVENTS option is ten times as fast as a poll.
        ready = self._socket.poll(round(timeout * 1000)) if timeout else self._socket.get(_EVENTS)
        return self._socket.recv() if int(ready) & _READABLE else None

    def now(self) -> float:
        return runtime.now()

    def broken(self) -> bool:
        return bool(self._departure.poll(0))

    def was_handed_off(self) -> bool:
        return self._member.was_handed_off()

    def watch(self, on_end: Callable[[], None]) -> None:
        departure = select.poll()
        departure.register(self._member.link, select.POLLIN)
        runtime.spawn(departure.poll).add_done_callback(lambda _: on_end())

    def kill_server(self) -> None:
        # A client never kills a shared server. While the link is open, the server has not exited,
        # so no other process can have been given its pid.
        if handshake.is_private(self.ticket.address) and not self.broken():
            with suppress(OSError):
                os.kill(self._member.server_pid, signal.SIGKILL)

    def close(self) -> None:
        self._socket.close(linger=0)
        self._member.close()
        self.pool = self._member.pool


class Connection(Caller):
    """The `Caller` for one session with one server, whose messages `wire` carries."""

    silent = False
    lost = False

    def __init__(self, wire: Channel) -> None:
        self.wire = wire
        self.pool_size = wire.pool_size
        self._ids = count(1)
        self._calls: dict[int, Call[Any]] = {}  # The calls that have no reply yet, by id.
        self._quiet_since = 0.0  # When the last reply came, or else when the waiting began.
        self._checked_at = 0.0  # When `_check_server` last ran.
        self._thawed_at = 0.0  # When this process last noticed that it had been frozen.
        self._ping_id: int | None = None  # The id of the ping that has no reply yet.
        self._pinged_at = 0.0

    def ask(self, request: Request[T]) -> Call[T]:
        call = Call(next(self._ids), request)
        if self.silent or self.lost:
            call.done = True
            call.error = _NO_ANSWER
            call.held = False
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
        """End a call. The server is told only if it may keep something for that call."""
        self._calls.pop(call.id, None)
        if call.held:
            call.held = False
            self._send(messages.Release(call.id))

    def poll(self, timeout: float = 0.0) -> None:
        if self.lost:
            return
        while timeout or self._calls or self._ping_id:
            message = self.wire.receive(timeout)
            if not message:
                break
            timeout = 0.0  # Only the first reply is waited for.
            call_id, error, result = _REPLY.decode(message)
            self._quiet_since = self.wire.now()
            if call_id == self._ping_id:
                self._ping_id = None
                self.silent = False
            elif call_id == protocol.RESIZED:
                self.pool_size = msgspec.msgpack.decode(result, type=int)
            elif call_id in self._calls:
                self._complete(self._calls.pop(call_id), error, result)
        self._check_server()

    def close(self) -> None:
        """Leave the session. The calls that have no reply yet fail."""
        self.lost = True
        self._fail_calls()
        self.wire.close()

    def _check_server(self) -> None:
        """Find out whether the server has ended or hangs, and fail the open calls if so.

        Silence is judged by the age of a ping, and only after all replies have been read. So a
        client that was too busy to poll does not blame the server.
        """
        now = self.wire.now()
        since_last_check = now - self._checked_at
        if not self._calls and not self._ping_id and since_last_check < IDLE_WATCH_SECONDS:
            return
        self._checked_at = now
        if self.wire.broken():
            self.lost = True
        elif self._ping_id:
            # If this process was frozen, so was ZeroMQ's thread, which sends the ping and receives
            # its reply. That must not get a healthy server killed, which other ranks may use too.
            # Each ping gets the extra time only once.
            if since_last_check > THAW_SECONDS and self._thawed_at < self._pinged_at:
                self._thawed_at = now
            if now - self._thawed_at < THAW_SECONDS:
                return
            if now - self._pinged_at > KILL_SECONDS:
                self.wire.kill_server()
                self.lost = True
            else:
                self.silent = now - self._pinged_at > SILENT_SECONDS
        elif self._calls and now - self._quiet_since > PING_SECONDS:
            self._ping_id = next(self._ids)
            self._pinged_at = now
            self._send(messages.Ping(), self._ping_id)
        if self.silent or self.lost:
            self._fail_calls()

    def _complete(self, call: Call[Any], error: str | None, result: msgspec.Raw) -> None:
        """Record a call's reply, and whether the server now holds slots for that call."""
        request = call.request
        call.done = True
        call.error = error
        if error:
            call.held = False
            return
        answer = messages.read_result(request, result)
        call.result = answer
        if isinstance(request, messages.Find):
            call.held = any(answer.slots)
        else:
            call.held = isinstance(request, messages.Lease | messages.Reserve)

    def _send(self, message: Message, call_id: int = 0) -> None:
        # A message that cannot be queued may be a release, whose slots would then be held for good.
        # So the session is given up, which frees all that it holds.
        if not self.lost and not self.wire.send(messages.encode(call_id, message)):
            self.lost = True
            self._fail_calls()

    def _fail_calls(self) -> None:
        while self._calls:
            call = next(iter(self._calls.values()))
            call.done = True
            call.error = _NO_ANSWER
            self.release(call)
