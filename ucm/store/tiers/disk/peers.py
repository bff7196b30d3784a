"""The other servers on a folder. Each keeps a note there of how much it has added in all, so that
they keep to one quota between their scans."""

import fcntl
import os
import re
import secrets
import time
import zlib
from contextlib import suppress
from typing import BinaryIO, NamedTuple

BEAT_SECONDS = 5.0  # A note is written at least this often.
ALIVE_SECONDS = 20.0  # A server whose note is older counts as gone.
EXPIRY_SECONDS = 600.0  # A note that is older is removed.
FIRST_LINE_BYTES = 100  # Older servers read only so much of a note, and know no second line.

_NOTE = re.compile(r"[0-9a-f]{16}\.server")


class News(NamedTuple):
    added: int  # Bytes, by the others, since the last news. Negative if they removed more.
    present: bool  # Whether any other server is alive.
    uncounted: bool  # A note is new, and nobody knows how much of its total a scan has seen.
    skew_ns: int  # From this host's clock to the file system's, which all hosts can agree on.
    quotas: frozenset[int]  # Those of the other servers that are alive, in bytes.


class Peers:
    """Every method blocks. For one thread at a time."""

    def __init__(self, folder: str, quota: int) -> None:
        self.quota = quota
        self._folder, self._name = folder, f"{secrets.token_hex(8)}.server"
        self._seen: dict[str, int] = {}
        self._written = (0, 0)  # The total, and when.
        self._skew_ns = 0
        self._note: BinaryIO | None = None  # Open and locked for as long as this server lives.
        self._host = secrets.randbits(32)
        with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
            self._host = zlib.crc32(file.read())

    def exchange(self, total: int) -> News:
        if total != self._written[0] or abs(time.time_ns() - self._written[1]) > BEAT_SECONDS * 1e9:
            with suppress(OSError):  # A read-only folder still serves.
                self._write(total, alive=True)
        now, seen = time.time_ns() + self._skew_ns, {}
        present, quotas = False, set[int]()
        for name in self._names():
            path = os.path.join(self._folder, name)
            with suppress(OSError, ValueError):
                with open(path, "rb") as file:  # NFS asks its server again on every open.
                    seen[name], beat, host, alive = map(int, file.read(FIRST_LINE_BYTES).split())
                    quota = file.read(100).split()
                    # Another host's lock may not show here.
                    killed = alive and host == self._host and not _is_locked(file)
                if alive and not killed and now - beat < ALIVE_SECONDS * 1e9:
                    present = True
                    quotas.update(map(int, quota))
                if killed or now - beat > EXPIRY_SECONDS * 1e9:
                    os.unlink(path)
        before, self._seen = self._seen, seen
        added = sum(total - before.get(name, total) for name, total in seen.items())
        uncounted = any(total for name, total in seen.items() if name not in before)
        return News(added, present, uncounted, self._skew_ns, frozenset(quotas))

    def leave(self, total: int) -> None:
        with suppress(OSError):
            if self._names():
                self._write(total, alive=False)
            else:
                os.unlink(os.path.join(self._folder, self._name))

    def _names(self) -> list[str]:
        try:
            return [n for n in os.listdir(self._folder) if _NOTE.fullmatch(n) and n != self._name]
        except OSError:
            return []

    def _write(self, total: int, alive: bool) -> None:
        """In place and at one length, so that no reader gets a stale handle or half a note."""
        os.makedirs(os.path.dirname(self._folder), 0o700, exist_ok=True)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        fd = os.open(os.path.join(self._folder, self._name), os.O_RDWR | os.O_CREAT, 0o600)
        note = os.fdopen(fd, "r+b", buffering=0)
        with suppress(OSError):  # Some mounts have no locks.
            fcntl.flock(note, fcntl.LOCK_SH)
        before, self._note = self._note, note
        if before:
            before.close()
        os.utime(fd)  # With no time given, the file system's clock sets it.
        skew = _file_time_ns(fd) - time.time_ns()
        self._skew_ns = skew if abs(skew) > 1e9 else 0
        beat = time.time_ns() + self._skew_ns
        first_line = f"{total:21} {beat:21} {self._host:10} {alive:d}".ljust(FIRST_LINE_BYTES - 1)
        note.write(f"{first_line}\n{self.quota:21}\n".encode())
        os.close(os.dup(fd))  # NFS sends the bytes on any close.
        self._written = (total, time.time_ns())


def _file_time_ns(fd: int) -> int:
    return os.fstat(fd).st_mtime_ns


def _is_locked(file: BinaryIO) -> bool:
    """True also where the mount cannot tell."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
