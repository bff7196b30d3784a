"""A server that the engines of one host use together. It outlives them, and they find it by a file.

This is what `ucm serve` runs. With `--take-over`, it gets its pool from the server that runs now.
"""

import grp
import logging
import os
import select
import signal
import socket
import stat
from contextlib import ExitStack, suppress

from ucm import files, runtime
from ucm.settings import SettingError, Settings, format_size
from ucm.store import handshake, host
from ucm.store.chunk import ALIGNMENT
from ucm.store.config import MEMORY_FRACTION, Tiers, size_tiers
from ucm.store.features import handoff
from ucm.store.features.handoff import AdoptedPool, Descriptors, HandoffState, SlotHolder
from ucm.store.features.status import StoreReporter
from ucm.store.guard import attempt
from ucm.store.server.loop import Server
from ucm.store.server.probes import Probes

log = logging.getLogger("vllm.ucm")

EXIT_SECONDS = 5.0  # A new server waits this long for the old one to end, which frees its port.
REMIND_SECONDS = 60.0  # The pause between two warnings that there is no room for the pool.


def serve(
    settings: Settings,
    group: str | None,
    metrics: tuple[str, int] | None = None,
    take_over: bool = False,
) -> bool:
    """Serve until SIGTERM or SIGINT and return False, or until a handoff and return True.

    Only the owner and `group` can reach the sockets. `metrics` is the host and port for metrics
    and probes. With `take_over`, a server that runs already is asked to hand off to this one.
    """
    path = settings.server
    calls_path = f"{path}.calls"
    group_id = _group_id(group)
    tiers = size_tiers(settings)
    os.makedirs(os.path.dirname(path), 0o700 if group is None else 0o755, exist_ok=True)
    os.umask(0o077)
    # A container's first process ignores a signal that has no handler, so set one for start-up.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    probes = Probes(*metrics) if metrics else None

    state = handoff.request(path) if take_over else None
    if state:
        listener = socket.socket(fileno=state.descriptors.listener)
        lock = state.descriptors.lock
        select.select([state.old_server], [], [], EXIT_SECONDS)
        if probes:
            runtime.spawn(probes.listen_when_free)
    else:
        lock = _lock_path(path, take_over)
        listener = _bind(path)
        if probes:
            probes.listen()
    _remove_socket(calls_path)
    server, adopted = _open_server(path, listener, tiers, state)
    assert server.pool_lock is not None
    pool_fd = server.service.cache.memory.pool.fd
    descriptors = Descriptors(listener.fileno(), lock, pool_fd, server.pool_lock)
    handoffs = HandoffListener(path, server, descriptors, adopted)

    for each in (path, calls_path):
        os.chown(each, -1, group_id)
        os.chmod(each, 0o600 if group is None else 0o660)
    # A page is charged to the container that touches it first, and that should be this one.
    populating = server.service.populate()
    if not adopted:
        populating.result()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.stop)
    listener.listen(128)
    log.info("UCM serves at %s: %s", path, tiers)
    if probes:
        server.service.feature(StoreReporter).export_to(probes.exporter)
        probes.server = server

    while server.serve_until_readable(handoffs.socket):
        attempt(server.service.monitor, handoffs.accept)
        if handoffs.handed_off:
            return not server.stopping
    handoffs.socket.close()
    server.shut_down()
    for each in (path, calls_path, handoff.address_of(path)):
        _remove_socket(each)
    return False


class HandoffListener:
    """Listens for a new server, and hands the pool off to it.

    `adopted` is the pool that this server has itself taken over, if any.
    """

    def __init__(
        self, path: str, server: Server, descriptors: Descriptors, adopted: AdoptedPool | None
    ) -> None:
        self.socket = _bind(handoff.address_of(path))
        self.socket.listen(1)
        self._server = server
        self._descriptors = descriptors
        self._adopted = adopted
        # The new server keeps the slots that this one's threads use until this socket closes.
        self._new_server: socket.socket | None = None

    @property
    def handed_off(self) -> bool:
        return self._new_server is not None

    def accept(self) -> None:
        """Hand off to the server that has connected. If that fails, this one can serve on."""
        service = self._server.service
        try:
            link, _ = self.socket.accept()
            with ExitStack() as unless_handed_off:
                unless_handed_off.enter_context(link)
                if not handshake.same_user(link):
                    return
                self._server.flush()
                is_encrypted = bool(service.tiers.key_file)
                handoff.send(link, self._descriptors, service.cache, self._holders(), is_encrypted)
                unless_handed_off.pop_all()
        except OSError as error:
            service.monitor.note("failed_successions", f"serves on itself: {error}")
            return
        self._new_server = link
        log.info("UCM has handed its pool over")
        # The new server has copies of these sockets, so the clients would not notice a close.
        for member in self._server.member_sockets():
            with suppress(OSError):
                member.send(handshake.HANDED_OFF)
                member.shutdown(socket.SHUT_WR)

    def _holders(self) -> list[SlotHolder]:
        """Return all that may be using slots of the pool, including an earlier server's clients."""
        holders = [
            SlotHolder(self._server.member_sockets(token), list(session.held_chunks()))
            for token, session in self._server.service.sessions.items()
        ]
        if self._adopted:
            holders += self._adopted.holders
        return holders


def _open_server(
    path: str, listener: socket.socket, tiers: Tiers, state: HandoffState | None
) -> tuple[Server, AdoptedPool | None]:
    """Make a server on the old server's pool if that can be done, and otherwise on a new pool."""
    if state:
        reason = _why_pool_is_unusable(state, tiers)
        if not reason:
            server = Server(listener, tiers, state.descriptors.pool)
            server.pool_lock = state.descriptors.pool_lock
            adopted = AdoptedPool(server.service.cache, state)
            server.service.hooks.tick.add(adopted.tick)
            log.info("UCM has taken over %d chunks", len(server.service.cache.memory.chunks))
            return server, adopted
        log.warning("UCM begins with an empty pool: %s", reason)
        state.abandon_pool()
    pool_lock = _await_room(f"{path}.pool", tiers.cpu_size)
    server = Server(listener, tiers)
    server.pool_lock = pool_lock
    return server, None


def _why_pool_is_unusable(state: HandoffState, tiers: Tiers) -> str:
    if not state.snapshot:
        return "it cannot read the old store's index, which may be that of another release"
    old_size = os.fstat(state.descriptors.pool).st_size
    if old_size != tiers.cpu_size // ALIGNMENT * ALIGNMENT:
        return f"the old store's cpu_size was {format_size(old_size)}"
    if state.snapshot.is_encrypted != bool(tiers.key_file):
        return "only one of the two stores has a key_file"
    return ""


def _await_room(lock_path: str, size: int) -> int:
    """Wait until a new pool of `size` bytes fits into memory. Returns the new pool's lock.

    A dead server's pool lasts, and is charged to its container, while any engine maps it. Each such
    engine holds a lock on the file, which has an upper bound of those pools' bytes.
    """
    fd = _open_lock(lock_path)
    old_pools = int.from_bytes(os.pread(fd, 8, 0), "little")
    remind_at = runtime.now() + 1
    while True:
        if files.lock(fd):  # No engine maps an old pool any more.
            old_pools = 0
            break
        if old_pools + size <= host.memory_limit() * MEMORY_FRACTION:
            break
        if runtime.now() >= remind_at:
            remind_at += REMIND_SECONDS
            log.warning(
                "UCM has no room for its pool until every client has let go of the last one"
            )
        runtime.sleep(0.05)
    os.pwrite(fd, (old_pools + size).to_bytes(8, "little"), 0)
    files.lock(fd, shared=True, wait=True)
    return fd


def _lock_path(path: str, take_over: bool) -> int:
    """Take the lock that keeps a second server from `path`, and return its descriptor."""
    lock = _open_lock(f"{path}.lock")
    if not files.lock(lock):
        hint = ", and does not hand over" if take_over else ""
        raise SettingError(f"UCM setting server: another store is running at {path}{hint}")
    return lock


def _open_lock(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _bind(path: str) -> socket.socket:
    _remove_socket(path)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    return listener


def _group_id(group: str | None) -> int:
    """Return the id of a group's name or number. -1 tells `os.chown` to leave the group alone."""
    if group is None:
        return -1
    if group.isdecimal():
        return int(group)
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        raise SettingError(f"there is no group named {group!r}") from None


def _remove_socket(path: str) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise SettingError(f"UCM setting server: {path} is there already, and is no socket")
        os.unlink(path)
