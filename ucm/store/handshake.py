"""How a client finds, starts and joins a server.

A server listens on a Unix socket. A private server's socket is in the abstract namespace, which
leaves no file behind. A shared server's socket is a file, whose mode says who may join.

A process joins by sending a *session's* token. It gets the pool's file descriptor and the ZeroMQ
address for calls, and then keeps the socket open. An engine's scheduler and workers join the same
session. The session and its leases last until the last of these processes has closed its socket.
"""

import errno
import json
import os
import secrets
import socket
import struct
import subprocess
import weakref
from contextlib import suppress
from dataclasses import asdict, dataclass

import msgspec

from ucm import paging, runtime
from ucm.store import host, protocol
from ucm.store.config import Tiers
from ucm.store.protocol import StoreError

TOKEN_BYTES = 32
TIMEOUT = 20.0  # How many seconds a process waits for the server's greeting.
# A private server gets its configuration in this variable. That may hold a password, and other
# users can read a process's arguments, but not its environment.
TIERS_VARIABLE = "_UCM_TIERS"
HANDED_OFF = b"handed off"  # A server says this to each process, once a new one has its pool.
_LISTENING = "00010000"  # The flags of a listening socket in /proc/net/unix.


@dataclass(frozen=True)
class Ticket:
    """All that another process needs to join a session."""

    address: str
    token: bytes
    endpoint: str  # This name is random, so it also tells a restarted server from the one before.


@dataclass
class Membership:
    """One process's place in a session."""

    ticket: Ticket
    server_pid: int
    pool: memoryview
    link: socket.socket  # The session lasts while this socket, or another member's, is open.

    def was_handed_off(self) -> bool:
        """Return whether the server has ended the session in order to make way for a new one."""
        with suppress(OSError):
            self.link.setblocking(False)
            return self.link.recv(len(HANDED_OFF), socket.MSG_PEEK) == HANDED_OFF
        return False

    def close(self) -> None:
        """Leave the session, and let go of the pool."""
        with suppress(OSError):
            # `close` alone is not enough: a thread that polls the socket would keep it open.
            self.link.shutdown(socket.SHUT_RDWR)
        self.link.close()
        # The pool is unmapped with its last view, and only then is a dead server's memory freed.
        self.pool = memoryview(b"")


def address_of(name: str) -> str:
    """Return the address of this user's private server of that name."""
    return f"\0ucm-{os.geteuid()}-{name}"


def name_of(address: str) -> str:
    """Return the name of a server in logs and commands. A shared server is named by its path."""
    return f"private-{address.split('-', 2)[2][:8]}" if is_private(address) else address


def find_servers() -> list[str]:
    """Return the addresses of this user's private servers, and of all shared servers.

    Linux lists every bound socket of this network namespace. A private server is recognised by its
    name's prefix, and a shared one by the `.calls` socket beside its own.
    """
    listening: dict[str, int] = {}  # The type of each listening socket, by its name.
    with open("/proc/net/unix", errors="surrogateescape") as file:
        for line in file:
            columns = line.rstrip("\n").split(None, 7)
            if len(columns) == 8 and columns[3] == _LISTENING:
                listening[columns[7]] = int(columns[4], 16)
    private_prefix = "@" + address_of("")[1:]  # Linux shows an abstract name's zero byte as "@".
    addresses = []
    for name, kind in listening.items():
        if kind != socket.SOCK_SEQPACKET:
            continue
        if name.startswith(private_prefix):
            addresses.append("\0" + name[1:])
        elif f"{name}.calls" in listening:
            addresses.append(name)
    return sorted(addresses)


def is_private(address: str) -> bool:
    return address.startswith("\0")


def calls_address(address: str, endpoint: str) -> str:
    """Return the ZeroMQ address to which calls go.

    For a shared server, each client derives it from its own `address`, because the socket's folder
    may be mounted at a different path in each container.
    """
    return f"ipc://@ucm-{endpoint}" if is_private(address) else f"ipc://{address}.calls"


def same_user(connection: socket.socket) -> bool:
    """Return whether the process at the other end of a Unix socket runs as this user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _pid, uid, _gid = struct.unpack("iII", credentials)
    return bool(uid == os.geteuid())


def start_server(address: str, tiers: Tiers) -> None:
    """Start a private server at `address`, unless one is there.

    If several processes try at once, the one that binds the address starts the server.
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        try:
            listener.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return
            raise
        listener.listen(128)
        # vLLM preloads an allocator and OpenMP, which the server has no use for.
        environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
        environment[TIERS_VARIABLE] = json.dumps(asdict(tiers))
        launcher = subprocess.Popen(
            [*host.python_command("ucm.store.server"), str(listener.fileno()), str(os.getpid())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            # A signal to the engine's process group must not end the server before it has flushed.
            start_new_session=True,
        )
    runtime.spawn(launcher.wait)  # The launcher ends as soon as it has forked the server.


def new_token() -> bytes:
    """Return the token for a new session. Whoever knows it can join that session."""
    return secrets.token_hex(TOKEN_BYTES // 2).encode()


def join(address: str, token: bytes, timeout: float = TIMEOUT) -> Membership:
    """Join the session `token` of the server at `address`, and map that server's pool.

    Raises StoreError if the server cannot be reached within `timeout` seconds, refuses this
    process, or speaks another version of the protocol.
    """
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    fds: list[int] = []
    try:
        link.settimeout(timeout)
        link.connect(address)
        if is_private(address) and not same_user(link):
            raise StoreError("another user holds the store's address")
        link.send(token)
        greeting, fds, _, _ = socket.recv_fds(link, 4096, 2, socket.MSG_CMSG_CLOEXEC)
        if not greeting:
            raise StoreError("the store ended before it answered")
        version, *rest = protocol.decode(greeting)
        if version != protocol.VERSION:
            raise StoreError(
                f"it speaks protocol {version}, and this UCM {protocol.VERSION}; "
                "install the same release of UCM for both"
            )
        if len(rest) == 1:
            raise StoreError(str(rest[0]))  # The server has refused this process, and says why.
        if not fds:
            raise StoreError("this process has reached its limit of open files; see ulimit -n")
        endpoint, pid = msgspec.convert(rest, tuple[str, int])
        pool = paging.map_shared(fds[0])
        if len(fds) > 1:
            # A shared server also sends a lock. This process holds it for as long as it maps the
            # pool, so that the next server knows when the pool's memory has been freed.
            os.set_inheritable(fds[-1], False)
            weakref.finalize(pool.obj, os.close, fds.pop())
        return Membership(Ticket(address, token, endpoint), pid, pool, link)
    except (OSError, StoreError) as error:
        link.close()
        where = "" if is_private(address) else f" at {address}"
        raise StoreError(f"cannot reach the store{where}: {error}") from None
    finally:
        for fd in fds:
            os.close(fd)
