"""The way in to a server: a Unix socket. A private server's is in the abstract namespace, which
leaves no file behind. A shared server's is a file, whose mode says who may enter.

A process sends a session's token and gets the pool's descriptor and the ZeroMQ address. It then
keeps the socket open: a session, with its leases, lasts as long as any process that joined it.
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
TIMEOUT = 20.0
TIERS_VARIABLE = "_UCM_TIERS"  # Unlike its arguments, a process's environment is not public.


@dataclass(frozen=True)
class Ticket:
    """All that another process needs to join a session."""

    address: str
    token: bytes
    endpoint: str  # Random, so it also tells a restarted server from the one before.


@dataclass
class Membership:
    ticket: Ticket
    server_pid: int
    pool: memoryview
    link: socket.socket  # The session lasts while this, or another member's, is open.

    def close(self) -> None:
        """The pool is unmapped with its last view, and only then is a dead server's memory free."""
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_RDWR)  # A thread that watches it would keep it open.
        self.link.close()
        self.pool = memoryview(b"")


def address_of(name: str) -> str:
    return f"\0ucm-{os.geteuid()}-{name}"


def name_of(address: str) -> str:
    """For people. A shared server's is its path."""
    return f"private-{address.split('-', 2)[2][:8]}" if is_private(address) else address


def find_servers() -> list[str]:
    """The addresses of this user's private servers, and of the shared ones, in this network
    namespace. Linux lists every bound socket, and a shared server has a pair of them."""
    with open("/proc/net/unix", errors="surrogateescape") as file:
        rows = [line.rstrip("\n").split(None, 7) for line in file]
    listening = {row[7]: row[4] for row in rows if len(row) == 8 and row[3] == "00010000"}
    servers = [name for name, kind in listening.items() if kind == f"{socket.SOCK_SEQPACKET:04X}"]
    private = [f"\0{name[1:]}" for name in servers if name.startswith(f"@{address_of('')[1:]}")]
    return sorted([*private, *(name for name in servers if f"{name}.calls" in listening)])


def is_private(address: str) -> bool:
    return address.startswith("\0")


def calls_address(address: str, endpoint: str) -> str:
    """For ZeroMQ. A shared server's folder may have another name in each container."""
    return f"ipc://@ucm-{endpoint}" if is_private(address) else f"ipc://{address}.calls"


def same_user(connection: socket.socket) -> bool:
    _, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return bool(uid == os.geteuid())


def start_server(address: str, tiers: Tiers) -> None:
    """Start a server, unless one is there. Binding the address is the lock."""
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
            start_new_session=True,  # A signal to the engine's group still leaves time to flush.
        )
    runtime.spawn(launcher.wait)  # It ends as soon as it has forked the server.


def new_token() -> bytes:
    return secrets.token_hex(TOKEN_BYTES // 2).encode()


def join(address: str, token: bytes, timeout: float = TIMEOUT) -> Membership:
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
            raise StoreError(str(rest[0]))  # It has refused, and says why.
        if not fds:
            raise StoreError("this process has reached its limit of open files; see ulimit -n")
        endpoint, pid = msgspec.convert(rest, tuple[str, int])
        pool = paging.map_shared(fds[0])
        if len(fds) > 1:  # A lock, by which the next server knows that this pool is still mapped.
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
