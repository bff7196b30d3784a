"""A server that the engines of one host share. It outlives them, and they find it by a file."""

import fcntl
import grp
import logging
import os
import signal
import socket
import stat
from contextlib import suppress

from ucm.metrics import Exporter
from ucm.settings import SettingError, Settings
from ucm.store.config import size_tiers
from ucm.store.server.loop import Server

log = logging.getLogger("vllm.ucm")


def serve(settings: Settings, group: str | None, metrics: tuple[str, int] | None = None) -> None:
    """Runs until SIGTERM or SIGINT. Only the owner and `group` can reach the sockets."""
    path, group_id, tiers = settings.server, _group_id(group), size_tiers(settings)
    sockets = [path, f"{path}.calls"]
    os.makedirs(os.path.dirname(path), 0o700 if group is None else 0o755, exist_ok=True)
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SettingError(f"UCM setting server: another store is running at {path}") from None
    for each in sockets:
        _remove_socket(each)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.umask(0o077)
    listener.bind(path)
    server = Server(listener, tiers)
    if metrics:
        _export(server, *metrics)
    for each in sockets:
        os.chown(each, -1, group_id)
        os.chmod(each, 0o600 if group is None else 0o660)
    # A page is charged to the container that touches it first, and that should be this one.
    server.service.populate().result()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.stop)
    listener.listen(128)
    log.info("UCM serves at %s: %s", path, tiers)
    server.run()
    for each in sockets:
        _remove_socket(each)


def _export(server: Server, host: str, port: int) -> None:
    try:
        import prometheus_client
    except ImportError:
        raise SettingError(
            "--metrics needs: pip install 'unified-cache-manager[metrics]'"
        ) from None
    server.service.status.exporter = Exporter(vars(prometheus_client))
    try:
        prometheus_client.start_http_server(port, host)
    except OSError as error:
        raise SettingError(f"--metrics: cannot listen on {host}:{port}: {error}") from None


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
