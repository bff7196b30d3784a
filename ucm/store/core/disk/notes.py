"""The *note* that each running server keeps in its disk folders, for other servers and commands.

A note says that its server is alive, how many bytes it has added, and what its quota is.
docs/internals/formats.md has the format. Everything here that touches a note blocks.
"""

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

from ucm.files import lock

ALIVE_SECONDS = 20.0  # A server whose note is older than this counts as gone.
EXPIRY_SECONDS = 600.0  # A note that is older than this is removed.
MAX_OWNER_BYTES = 400
MAX_NOTE_BYTES = 1024

# These are the suffixes of a note's name. Only the note in a server's first folder counts towards
# the quota. The notes in its further folders just show that the server uses them.
PRIMARY_SUFFIX = ".server"
SECONDARY_SUFFIX = ".further"


class Note(NamedTuple):
    """What a note says about its server. The times are by the file system's clock."""

    total: int  # The bytes that the server has added, less those that it has removed.
    heartbeat_ns: int  # When the note was last written.
    is_here: bool  # The server is on this host.
    has_left: bool  # The server has ended, and has said so in its note.
    was_killed: bool  # The server was on this host, and has ended without saying so.
    quota: int | None  # The server's `disk_size`, if the note has one.
    owner: str  # A description of the server for people, which may be empty.

    def is_alive(self, now_ns: int) -> bool:
        has_ended = self.has_left or self.was_killed
        return not has_ended and now_ns - self.heartbeat_ns < ALIVE_SECONDS * 1e9

    def is_obsolete(self, now_ns: int) -> bool:
        """Return whether any server may remove the note."""
        return self.was_killed or now_ns - self.heartbeat_ns > EXPIRY_SECONDS * 1e9


class OwnNote:
    """This server's note in one folder.

    The file stays open and locked for as long as the server lives. So other servers on this host
    can tell at once when it has been killed.
    """

    def __init__(self, folder: str, name: str, store_name: str) -> None:
        """`name` is the note's file name, and `store_name` is what people call this store."""
        self.path = os.path.join(folder, name)
        self.skew_ns = 0  # How far the file system's clock is ahead of this host's.
        self._file: BinaryIO | None = None
        host = socket.gethostname()
        owner = f"{store_name} (pid {os.getpid()}, user {os.geteuid()}, host {host})"
        self._owner = os.fsencode(owner)[:MAX_OWNER_BYTES]

    def now_ns(self) -> int:
        """Return the time by the file system's clock, on which all hosts agree."""
        return time.time_ns() + self.skew_ns

    def write(self, total: int, quota: int, alive: bool) -> None:
        """Write the note, and measure the clock's skew. `alive` is False when the server ends.

        The note is overwritten in place, because replacing the file would drop its lock and give
        readers on NFS a stale handle. Its numbers have fixed widths, so its length never changes.
        """
        folder = os.path.dirname(self.path)
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        os.makedirs(folder, 0o700, exist_ok=True)
        # The file is opened anew each time, because somebody may have deleted it.
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        file = os.fdopen(fd, "r+b", buffering=0)
        with suppress(OSError):  # Some mounts have no locks.
            lock(fd, shared=True, wait=True)
        self.close()  # The old lock goes only now, so that the note is never unlocked.
        self._file = file
        os.utime(fd)  # With no time given, the file system sets it by its own clock.
        skew = _file_time_ns(fd) - time.time_ns()
        self.skew_ns = skew if abs(skew) > 1e9 else 0  # Less than a second may just be latency.
        numbers = f"{total:21} {self.now_ns():21} {_this_host():10} {alive:d}\n{quota:21}\n"
        file.write(numbers.encode() + self._owner + b"\n")
        os.close(os.dup(fd))  # Any close makes NFS send the bytes.

    def close(self) -> None:
        """Release the note's lock, and leave the file."""
        if self._file:
            self._file.close()


def names_in(folder: str, suffix: str) -> list[str]:
    """Return the file names of a folder's notes that have this suffix."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [name for name in names if re.fullmatch(r"[0-9a-f]{16}" + re.escape(suffix), name)]


def read(path: str) -> Note:
    """Read a note. Raises OSError, or ValueError if the file is no note.

    Only the first line is required, so the shorter notes that earlier releases have left in a
    folder are removed like any other.
    """
    with open(path, "rb") as file:  # Each open makes NFS ask its server for the current bytes.
        first_line, _, rest = file.read(MAX_NOTE_BYTES).partition(b"\n")
        quota, _, owner = rest.partition(b"\n")
        total, heartbeat_ns, host, alive = map(int, first_line.split())
        is_here = host == _this_host()
        # A lock that is held on another host may not show here, so it proves nothing there.
        was_killed = bool(alive) and is_here and not _is_locked(file)
    return Note(
        total=total,
        heartbeat_ns=heartbeat_ns,
        is_here=is_here,
        has_left=not alive,
        was_killed=was_killed,
        quota=int(quota) if quota else None,
        owner=owner.decode(errors="replace").strip(),
    )


def live_servers(folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the id and the description of each server that may be running on these folders.

    A server is yielded once for each note that it has.
    """
    for folder in folders:
        for name in [*names_in(folder, PRIMARY_SUFFIX), *names_in(folder, SECONDARY_SUFFIX)]:
            owner = _owner_if_live(os.path.join(folder, name))
            if owner:
                yield name.partition(".")[0], owner


def _owner_if_live(path: str) -> str | None:
    """Describe the server that keeps a note, or return None if it is not running."""
    unnamed = f"the store that keeps {path}"
    try:
        note = read(path)
    except FileNotFoundError:
        return None
    except ValueError:  # A full disk leaves a note empty, so only its lock can tell.
        with suppress(FileNotFoundError), open(path, "rb") as file:
            return unnamed if _is_locked(file) else None
        return None
    except OSError:  # The note is another user's, so only its age can tell.
        with suppress(FileNotFoundError):
            age_ns = _now_ns(os.path.dirname(path)) - os.stat(path).st_mtime_ns
            return unnamed if age_ns < ALIVE_SECONDS * 1e9 else None
        return None
    if note.has_left or note.was_killed:
        return None
    now = _now_ns(os.path.dirname(path))
    # A frozen store no longer writes its note, but on this host its lock shows that it lives,
    # until the note expires.
    is_locked_here = note.is_here and not note.is_obsolete(now)
    if note.is_alive(now) or is_locked_here:
        return note.owner or unnamed
    return None


def _now_ns(folder: str) -> int:
    """Return the time by the file system's clock, or by this host's if the folder is read-only."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
        return _file_time_ns(file.fileno())
    return time.time_ns()


@cache
def _this_host() -> int:
    """Return a number that all containers on this host have in common until it reboots."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return zlib.crc32(file.read())
    return secrets.randbits(32)


def _file_time_ns(fd: int) -> int:
    return os.fstat(fd).st_mtime_ns


def _is_locked(file: BinaryIO) -> bool:
    """Return whether another process holds a lock on the file. Without locks, assume so."""
    try:
        return not lock(file.fileno())
    except OSError:
        return True
