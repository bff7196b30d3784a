"""The store's end of the transport, which runs in a process of its own: see `mover.py`.

That process never maps the pool. It sees only two buffers: the *outbox*, from which it writes to
peers, and the *inbox*, into which peers write. So it cannot reach a chunk that was not put there,
a late write cannot touch a slot, and if it crashes or hangs, the store starts another.
"""

import os
import socket
import subprocess
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import host
from ucm.store.core.memory.pool import Pool
from ucm.store.features.peers.wire import MAX_MESSAGE_BYTES, AnyPeerMessage, Contact

CHECK_SECONDS = 1.0  # The pause between two checks of the process.
MAX_MISSED_CHECKS = 5  # A process that has left this many unanswered is replaced.
MAX_STARTING_CHECKS = 60  # One that is still starting gets this many.
MAX_PAUSE_SECONDS = 30.0  # The pause before the next process doubles up to this.


class Write(msgspec.Struct, array_like=True):
    """Bytes to move from this store's outbox into a peer's inbox."""

    id: int
    source: int  # An offset in the outbox.
    size: int
    inbox: bytes  # This is the peer's `Started.inbox`.
    target: int  # An offset in that inbox.


# The store sends these to the process.


class Send(msgspec.Struct, array_like=True, tag=True):
    """Send a message. With `after`, that write goes first, and the message only if it succeeds."""

    to: Contact
    message: AnyPeerMessage
    after: Write | None = None


class Expect(msgspec.Struct, array_like=True, tag=True):
    """Say whether peers are about to write. Over TCP, their bytes arrive only while NIXL polls."""

    writes: bool


class Check(msgspec.Struct, array_like=True, tag=True):
    """Ask for a sign of life. The process sends this back."""


# The process sends these to the store, besides the messages of peers.


class Started(msgspec.Struct, array_like=True, tag=True):
    contact: Contact
    inbox: bytes


class Written(msgspec.Struct, array_like=True, tag=True):
    """A `Write` has ended."""

    id: int
    succeeded: bool


class Crashed(msgspec.Struct, array_like=True, tag=True):
    cause: str


Command = Send | Expect | Check
Event = Started | Written | Crashed | Check | AnyPeerMessage


class Transport:
    """Starts and watches the process. Its methods run on the server's loop, and never block."""

    def __init__(
        self, address: str, buffer_size: int, wake: Callable[[], object], monitor: Monitor
    ) -> None:
        self.inbox = Pool(buffer_size)
        self.outbox = Pool(buffer_size)
        self.started: Started | None = None  # This is None while no process works.
        self._address = address
        self._wake = wake
        self._monitor = monitor
        self._process: subprocess.Popen[bytes] | None = None
        self._link: socket.socket | None = None
        self._events: deque[Event] = deque()
        self._expects_writes = False
        self._missed_checks = 0
        self._due_at = 0.0  # The next check, or the next start, is due at this time.
        self._pause = CHECK_SECONDS

    def send(self, to: Contact, message: AnyPeerMessage, after: Write | None = None) -> None:
        if not self._command(Send(to, message, after)) and after:
            self._events.append(Written(after.id, succeeded=False))

    def expect_writes(self, expected: bool) -> None:
        if expected != self._expects_writes and self._command(Expect(expected)):
            self._expects_writes = expected

    def receive(self) -> list[Written | AnyPeerMessage]:
        """Return what has happened since the last call. Call this a few times a second."""
        received: list[Written | AnyPeerMessage] = []
        while self._events:
            event = self._events.popleft()
            if isinstance(event, Started):
                self.started = event
                self._missed_checks = 0
            elif isinstance(event, Crashed):
                self._replace(event.cause)
            elif isinstance(event, Check):
                self._missed_checks = 0
                self._pause = CHECK_SECONDS
            else:
                received.append(event)
        if runtime.now() >= self._due_at:
            self._due_at = runtime.now() + CHECK_SECONDS
            self._check()
        return received

    def _check(self) -> None:
        # Checks are counted, and not timed, so that a store that was frozen blames nobody else.
        if not self._process:
            self._start()
        elif self._missed_checks >= (MAX_MISSED_CHECKS if self.started else MAX_STARTING_CHECKS):
            self._replace("it hangs")
        else:
            self._missed_checks += 1
            self._command(Check())

    def _start(self) -> None:
        link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        fds = [theirs.fileno(), self.inbox.fd, self.outbox.fd]
        command = host.python_command("ucm.store.features.peers.mover")
        with theirs:
            self._process = subprocess.Popen(
                [*command, self._address, *map(str, fds)],
                env={name: text for name, text in os.environ.items() if not _is_ours(name)},
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                start_new_session=True,  # It ends when its link closes, and not on Ctrl-C.
            )
        self._link = link
        runtime.spawn(partial(self._listen, self._process, link, self._events))

    def _listen(
        self, process: "subprocess.Popen[bytes]", link: socket.socket, events: deque[Event]
    ) -> None:
        """Pass one process's events on to the loop. This runs on a thread."""
        decoder = msgspec.msgpack.Decoder(Event)
        with suppress(OSError, msgspec.DecodeError):
            while data := link.recv(MAX_MESSAGE_BYTES):
                events.append(decoder.decode(data))
                self._wake()
        process.kill()
        events.append(Crashed(f"it has ended with the status {process.wait()}"))
        self._wake()

    def _replace(self, cause: str) -> None:
        assert self._process
        self._process.kill()
        self.started = None
        self._process = None
        self._link = None  # The socket closes when its thread has ended too.
        self._events = deque()  # What the old process still says is of no use.
        self._expects_writes = False
        self._missed_checks = 0
        self._due_at = runtime.now() + self._pause
        self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)
        message = f"restarts its transport to peers: {cause:.400}"
        self._monitor.note("peer_transport_errors", message, error=("peer", "outage"))

    def _command(self, command: Command) -> bool:
        """Pass a command to the process. Returns False if that process takes none now."""
        if not self._link:
            return False
        try:
            self._link.send(msgspec.msgpack.encode(command), socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True


def _is_ours(variable: str) -> bool:
    """Whether a variable is a setting or a password, which the process has no need to know."""
    return variable.startswith(("UCM_", "AWS_")) or variable.endswith("CLI_AUTH")
