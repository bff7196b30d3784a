"""The note that each running server keeps in its folders; docs/formats.md has its format. Every
function and method blocks."""

import fcntl
import os
import re
import secrets
import socket
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import BinaryIO, NamedTuple

ALIVE_SECONDS = 20.0  # A server whose note is older counts as gone.
EXPIRY_SECONDS = 600.0  # A note that is older is removed.
LINE_BYTES = 100  # Of the first two lines, each. Older servers read only the lines that they know.
MAX_OWNER_BYTES = 400

# A server's note in its first folder counts towards the quota. In its other folders, the note only
# shows that the server is there.
FIRST, FURTHER = ".server", ".further"


class Note(NamedTuple):
    total: int  # Bytes that the server has added, less those that it has removed.
    beat_ns: int  # When the note was written, by the file system's clock.
    is_here: bool  # The server is on this host.
    has_left: bool  # It has ended, and said so.
    was_killed: bool
    quota: int | None
    owner: str  # Which server it is, for people.

    def is_alive(self, now_ns: int) -> bool:
        has_ended = self.has_left or self.was_killed
        return not has_ended and now_ns - self.beat_ns < ALIVE_SECONDS * 1e9

    def is_obsolete(self, now_ns: int) -> bool:
        return self.was_killed or now_ns - self.beat_ns > EXPIRY_SECONDS * 1e9


class OwnNote:
    """It stays open and locked for as long as this server lives."""

    def __init__(self, folder: str, name: str, store_name: str) -> None:
        self.path = os.path.join(folder, name)
        self._file: BinaryIO | None = None
        self.skew_ns = 0  # From this host's clock to the file system's.
        host = socket.gethostname()
        self._owner = f"{store_name} (pid {os.getpid()}, user {os.geteuid()}, host {host})"

    def now_ns(self) -> int:
        """By the file system's clock."""
        return time.time_ns() + self.skew_ns

    def write(self, total: int, quota: int, alive: bool) -> None:
        """In place and at one length, so that no reader gets a stale handle or half a note."""
        folder = os.path.dirname(self.path)
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        file = os.fdopen(fd, "r+b", buffering=0)
        with suppress(OSError):  # Some mounts have no locks.
            fcntl.flock(file, fcntl.LOCK_SH)
        self.close()
        self._file = file
        os.utime(fd)  # With no time given, the file system's clock sets it.
        skew = _file_time_ns(fd) - time.time_ns()
        self.skew_ns = skew if abs(skew) > 1e9 else 0
        lines = [f"{total:21} {self.now_ns():21} {_this_host():10} {alive:d}", f"{quota:21}"]
        text = "".join(line.ljust(LINE_BYTES - 1) + "\n" for line in lines)
        file.write(text.encode() + os.fsencode(self._owner)[: MAX_OWNER_BYTES - 1] + b"\n")
        os.close(os.dup(fd))  # NFS sends the bytes on any close.

    def close(self) -> None:
        if self._file:
            self._file.close()


def names_in(folder: str, suffix: str) -> list[str]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [name for name in names if re.fullmatch(r"[0-9a-f]{16}" + re.escape(suffix), name)]


def read(path: str) -> Note:
    """Raises OSError or ValueError."""
    with open(path, "rb") as file:  # NFS asks its server again on every open.
        total, beat, host, alive = map(int, file.read(LINE_BYTES).split())
        quota = file.read(LINE_BYTES).strip()
        owner = file.read(MAX_OWNER_BYTES).decode(errors="replace").strip()
        is_here = host == _this_host()
        # Another host's lock may not show here.
        was_killed = bool(alive) and is_here and not _is_locked(file)
    return Note(total, beat, is_here, not alive, was_killed, int(quota) if quota else None, owner)


def live_servers(folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """For each note of a server that may be running: the server's id, and who it is."""
    for folder in folders:
        for name in [*names_in(folder, FIRST), *names_in(folder, FURTHER)]:
            path = os.path.join(folder, name)
            if owner := _owner_if_live(path):
                yield name.partition(".")[0], owner


def _owner_if_live(path: str) -> str | None:
    unnamed = f"the store that keeps {path}"
    try:
        note = read(path)
    except FileNotFoundError:
        return None
    except ValueError:  # A full disk leaves a note empty.
        with suppress(FileNotFoundError), open(path, "rb") as file:
            return unnamed if _is_locked(file) else None
        return None
    except OSError:  # It is another user's.
        with suppress(FileNotFoundError):
            age_ns = _now_ns(os.path.dirname(path)) - os.stat(path).st_mtime_ns
            return unnamed if age_ns < ALIVE_SECONDS * 1e9 else None
        return None
    if note.has_left or note.was_killed:
        return None
    now = _now_ns(os.path.dirname(path))
    # A frozen store no longer writes its note, but on this host its lock shows that it lives.
    is_frozen = note.is_here and not note.is_obsolete(now)
    return note.owner or unnamed if note.is_alive(now) or is_frozen else None


def _now_ns(folder: str) -> int:
    """By the file system's clock, if the folder takes writes."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return _file_time_ns(file.fileno())
    return time.time_ns()


@cache
def _this_host() -> int:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return zlib.crc32(file.read())
    return secrets.randbits(32)


def _file_time_ns(fd: int) -> int:
    return os.fstat(fd).st_mtime_ns


def _is_locked(file: BinaryIO) -> bool:
    """True also where the mount cannot tell."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
