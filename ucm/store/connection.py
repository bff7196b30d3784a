"""Calls to a server that never block, and that fail at once while the server is silent."""

import os
import select
import signal
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import zmq

from ucm import runtime
from ucm.store import handshake, protocol
from ucm.store.config import Tiers
from ucm.store.protocol import StoreError

PING_SECONDS = 0.25  # Of silence while a call waits, before the server is asked for a sign of life.
IDLE_WATCH_SECONDS = 0.1  # Between looks for its end while no call waits. Each is a system call.
SILENT_SECONDS = 2.0  # Without that sign, before calls fail.
KILL_SECONDS = 10.0  # Without it, before the server is ended, to make way for a new one.

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class Wire:
    """The sockets of one session. With `tiers`, it starts a private server if none is there."""

    def __init__(
        self, address: str, tiers: Tiers | None, timeout: float = handshake.TIMEOUT
    ) -> None:
        if tiers:
            handshake.start_server(address, tiers)
        self._member = handshake.join(address, handshake.new_token(), timeout)
        self.ticket, self.pool = self._member.ticket, self._member.pool
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.setsockopt(zmq.ROUTING_ID, self.ticket.token)
        self._socket.setsockopt(zmq.SNDHWM, 4 * protocol.MAX_HOLDS)
        self._socket.setsockopt(zmq.RECONNECT_IVL, -1)
        self._socket.connect(handshake.calls_address(address, self.ticket.endpoint))
        self._departure = select.poll()
        self._departure.register(self._member.door, select.POLLIN)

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

    def broken(self) -> bool:
        return bool(self._departure.poll(0))

    def kill_server(self) -> None:
        # While the door is open, the pid is still the server's. A shared one is not ours to end.
        if handshake.is_private(self.ticket.address) and not self.broken():
            with suppress(OSError):
                os.kill(self._member.server_pid, signal.SIGKILL)

    def close(self) -> None:
        self._socket.close(linger=0)
        self._member.close()


@dataclass(eq=False, slots=True)
class Call:
    id: int
    done: bool = False
    result: Any = None
    error: str | None = None


class Connection:
    """For one thread."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.silent = False  # The server may yet come back, with all that it holds.
        self.lost = False
        self._ids = count(1)
        self._calls: dict[int, Call] = {}
        self._quiet_since = self._watched_at = 0.0
        self._ping: tuple[int, float] | None = None  # Its id, and when it went.

    def call(self, name: str, *arguments: object) -> Call:
        call = Call(next(self._ids))
        if self.silent or self.lost:
            call.done, call.error = True, "the store does not answer"
            return call
        if not self._calls:
            self._quiet_since = runtime.now()
        self._calls[call.id] = call
        self._send(call.id, name, *arguments)
        return call

    def commit(self, call: Call) -> None:
        self._send(0, "commit", call.id)

    def finish(self, chain: list[bytes], ends: list[bytes], reply: int) -> None:
        """Tell the eviction policy of a request whose saves have all been committed."""
        self._send(0, "finish", chain, ends, reply)

    def pin(self, chain: list[bytes], seconds: float) -> None:
        self._send(0, "pin", chain, seconds)

    def release(self, call: Call) -> None:
        """End a lease or a reservation, answered or not."""
        self._calls.pop(call.id, None)
        self._send(0, "release", call.id)

    def poll(self, timeout: float = 0.0) -> None:
        """Take in replies, waiting up to `timeout` for the first."""
        if self.lost:
            return
        while (timeout or self._calls or self._ping) and (message := self.wire.receive(timeout)):
            number, error, result = protocol.decode(message)
            self._quiet_since, timeout = runtime.now(), 0.0
            if self._ping and number == self._ping[0]:
                self._ping, self.silent = None, False
            elif call := self._calls.pop(number, None):
                call.done, call.error, call.result = True, error, result
        self._watch()

    def wait(self, call: Call, timeout: float) -> Any:
        deadline = runtime.now() + timeout
        while not call.done:
            if (left := deadline - runtime.now()) <= 0:
                self.release(call)
                raise StoreError(f"the store did not answer within {timeout:g} s")
            self.poll(min(left, 0.05))
        if call.error:
            raise StoreError(call.error)
        return call.result

    def close(self) -> None:
        self.lost = True
        self._fail_calls()
        self.wire.close()

    def _watch(self) -> None:
        # Judged by a ping's age after reading, so a caller that was itself busy blames nobody.
        now = runtime.now()
        if not self._calls and not self._ping and now < self._watched_at + IDLE_WATCH_SECONDS:
            return
        self._watched_at = now
        if self._ping and now - self._ping[1] > KILL_SECONDS:
            self.wire.kill_server()
            self.lost = True
        elif self.wire.broken():
            self.lost = True
        elif self._ping:
            self.silent = now - self._ping[1] > SILENT_SECONDS
        elif self._calls and now - self._quiet_since > PING_SECONDS:
            self._ping = (next(self._ids), now)
            self._send(self._ping[0], "ping")
        if self.silent or self.lost:
            self._fail_calls()

    def _send(self, *fields: object) -> None:
        # A message that cannot be queued may be a release. Only a new session makes up for it.
        if not self.lost and not self.wire.send(protocol.encode(*fields)):
            self.lost = True
            self._fail_calls()

    def _fail_calls(self) -> None:
        while self._calls:
            call = next(iter(self._calls.values()))
            call.done, call.error = True, "the store does not answer"
            self.release(call)
