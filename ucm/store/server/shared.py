"""A server that the engines of one host share. It outlives them, and they find it by a file."""

import fcntl
import grp
import logging
import os
import select
import signal
import socket
import stat
from contextlib import suppress
from functools import partial

from ucm import runtime
from ucm.settings import SettingError, Settings, format_size
from ucm.store import host
from ucm.store.chunk import ALIGNMENT
from ucm.store.config import MEMORY_SHARE, Tiers, size_tiers
from ucm.store.features import handoff
from ucm.store.features.handoff import Descriptors, HandoffState, Inheritance
from ucm.store.server.loop import Server
from ucm.store.server.probes import Probes

log = logging.getLogger("vllm.ucm")

EXIT_SECONDS = 5.0  # For the old server to end, which frees its port.
REMIND_SECONDS = 60.0


def serve(
    settings: Settings,
    group: str | None,
    metrics: tuple[str, int] | None = None,
    take_over: bool = False,
) -> bool:
    """Runs until SIGTERM or SIGINT, or else until another server has taken over, and returns
    whether one has. Only the owner and `group` can reach the sockets."""
    path, group_id, tiers = settings.server, _group_id(group), size_tiers(settings)
    sockets = [path, f"{path}.calls", handoff.address_of(path)]
    os.makedirs(os.path.dirname(path), 0o700 if group is None else 0o755, exist_ok=True)
    os.umask(0o077)
    # Until it serves. As a container's first process, it would ignore a signal without a handler.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    probes = Probes(*metrics) if metrics else None
    if handoff_state := take_over and handoff.inherit(path):
        listener, lock = (
            socket.socket(fileno=handoff_state.descriptors.listener),
            handoff_state.descriptors.lock,
        )
        select.select([handoff_state.predecessor], [], [], EXIT_SECONDS)
        if probes:
            runtime.spawn(probes.listen_when_free)
    else:
        lock = _lock(path, take_over)
        listener = _bind(path)
        if probes:
            probes.listen()
    _remove_socket(sockets[1])
    server = _open(path, listener, tiers, handoff_state or None)
    pool = server.service.cache.memory.pool
    assert server.pool_lock
    own = Descriptors(listener.fileno(), lock, pool.fd, server.pool_lock)
    server.await_heir(_bind(sockets[2]), partial(_bequeath, server, own, tiers))
    for each in sockets[:2]:
        os.chown(each, -1, group_id)
        os.chmod(each, 0o600 if group is None else 0o660)
    # A page is charged to the container that touches it first, and that should be this one.
    if not server.inheritance:
        server.service.populate().result()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.stop)
    listener.listen(128)
    log.info("UCM serves at %s: %s", path, tiers)
    if probes:
        server.service.status.exporter, probes.server = probes.exporter, server
    server.run()
    for each in () if server.heir else sockets:
        _remove_socket(each)
    return bool(server.heir) and not server.stopping


def _open(
    path: str, listener: socket.socket, tiers: Tiers, handoff_state: HandoffState | None
) -> Server:
    if handoff_state and not (cause := _why_not_kept(handoff_state, tiers)):
        server = Server(listener, tiers, handoff_state.descriptors.pool)
        server.pool_lock = handoff_state.descriptors.pool_lock
        server.inheritance = Inheritance(server.service.cache, handoff_state)
        server.service.populate()
        log.info("UCM has taken over %d chunks", len(server.service.cache.memory.chunks))
        return server
    if handoff_state:
        log.warning("UCM begins with an empty pool: %s", cause)
        os.close(handoff_state.descriptors.pool)
        os.close(handoff_state.descriptors.pool_lock)
        for each in (*handoff_state.sockets, handoff_state.predecessor):
            each.close()
    pool_lock = _await_room(f"{path}.pool", tiers.cpu_size)
    server = Server(listener, tiers)
    server.pool_lock = pool_lock
    return server


def _why_not_kept(handoff_state: HandoffState, tiers: Tiers) -> str:
    if not handoff_state.snapshot:
        return "it cannot read the old store's index"
    if (
        size := os.fstat(handoff_state.descriptors.pool).st_size
    ) != tiers.cpu_size // ALIGNMENT * ALIGNMENT:
        return f"the old store's cpu_size was {format_size(size)}"
    if handoff_state.snapshot.is_encrypted != bool(tiers.key_file):
        return "only one of the two stores has a key_file"
    return ""


def _bequeath(server: Server, own: Descriptors, tiers: Tiers, heir: socket.socket) -> None:
    handoff.bequeath(heir, own, server.service.cache, server.holders(), bool(tiers.key_file))


def _await_room(path: str, size: int) -> int:
    """A dead server's pool lasts, and is charged to its container, while any engine maps it. Each
    holds a lock on this file meanwhile. Returns the descriptor that this server's will hold."""
    fd, remind_at = _open_lock(path), runtime.now() + 1
    earlier = int.from_bytes(os.pread(fd, 8, 0), "little")  # The bytes of those pools, at most.
    while (is_mapped := not _try_lock(fd)) and earlier + size > host.memory_limit() * MEMORY_SHARE:
        if runtime.now() >= remind_at:
            remind_at += REMIND_SECONDS
            log.warning(
                "UCM has no room for its pool until every client has let go of the last one"
            )
        runtime.sleep(0.05)
    os.pwrite(fd, (size + earlier * is_mapped).to_bytes(8, "little"), 0)
    fcntl.flock(fd, fcntl.LOCK_SH)
    return fd


def _lock(path: str, take_over: bool) -> int:
    if not _try_lock(lock := _open_lock(f"{path}.lock")):
        hint = ", and does not hand over" * take_over
        raise SettingError(f"UCM setting server: another store is running at {path}{hint}")
    return lock


def _open_lock(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _bind(path: str) -> socket.socket:
    _remove_socket(path)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    return listener


def _group_id(group: str | None) -> int:
    try:
        return -1 if group is None else int(group) if group.isdecimal() else grp.getgrnam(group)[2]
    except KeyError:
        raise SettingError(f"there is no group named {group!r}") from None


def _remove_socket(path: str) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise SettingError(f"UCM setting server: {path} is there already, and is no socket")
        os.unlink(path)
