"""Remembers which copies of chunks an audit has found wrong.

Deleting such a copy is not enough. Its disk may be read-only, a write that hung may land later, and
another store may write it back from its own memory. So the store keeps a *verdict*: a key and a
time. No copy of that key that was saved by then is served, wherever it is read from.

A verdict is also an empty file, `KEY.TIME`, in each of a few folders. These files outlast a
restart, and reach the other stores that share the storage.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from ucm import runtime
from ucm.store.core import io_threads

FOLDER = "condemned"  # In the disk tier's first folder.
MAX_VERDICTS = 16_384  # In memory, and in each folder. The oldest are forgotten.
EXCHANGE_SECONDS = 1.0  # Between two looks at a folder, and two tries to write to it.

_NAME = re.compile(r"[0-9a-f]{64}\.[0-9]{1,19}")


class Invalidations:
    def __init__(self, disk_path: Sequence[str] = (), spare_folders: Sequence[str] = ()) -> None:
        """The `spare_folders` lie on this host, for the case that the disk takes no writes. They
        are read here, before the store serves anything."""
        self._times: dict[bytes, int] = {}  # In ns, by key. The oldest verdict comes first.
        self._folders = [_Folder(path, must_own=True) for path in spare_folders]
        for folder in self._folders:
            self._learn(folder.list_new())
        if disk_path:
            self._folders.append(_Folder(os.path.join(disk_path[0], FOLDER), must_own=False))

    def __contains__(self, key: bytes) -> bool:
        return key in self._times

    def covers(self, key: bytes, created_ns: int) -> bool:
        """Whether the copy that was saved at that time must not be served."""
        return created_ns <= self._times.get(key, -1)

    def date_new_copy(self, key: bytes, now_ns: int) -> int:
        """A time of creation that no verdict covers, even if a clock has been wrong."""
        return max(now_ns, self._times.get(key, -1) + 1)

    def add(self, key: bytes, time_ns: int) -> None:
        self._note(key, time_ns)
        for folder in self._folders:
            folder.unwritten.append(f"{key.hex()}.{time_ns}")

    def tick(self, listens: bool) -> list[bytes]:
        """Writes new verdicts. If it `listens`, it returns the keys of other stores' new ones."""
        return [key for folder in self._folders for key in self._learn(folder.tick(listens))]

    def closers(self) -> list[Callable[[], None]]:
        """Each blocks, and writes what a folder still lacks."""
        return [folder.write for folder in self._folders if folder.unwritten]

    def _learn(self, names: Iterable[str]) -> list[bytes]:
        learned = []
        for name in names:
            key = bytes.fromhex(name.partition(".")[0])
            if not self.covers(key, _time_of(name)):
                self._note(key, _time_of(name))
                learned.append(key)
        return learned

    def _note(self, key: bytes, time_ns: int) -> None:
        self._times[key] = max(time_ns, self._times.pop(key, 0))
        if len(self._times) > MAX_VERDICTS:
            del self._times[next(iter(self._times))]


class _Folder:
    """Only `tick` may be called on the server's loop. The other methods block."""

    def __init__(self, path: str, must_own: bool) -> None:
        """`must_own` is for a place such as /tmp, where another user could have made the folder."""
        self.unwritten: deque[str] = deque(maxlen=MAX_VERDICTS)  # Names of files.
        self._path = path
        self._must_own = must_own
        self._listed: set[str] = set()
        self._exchange: Future[list[str]] | None = None
        self._due_at = 0.0

    def tick(self, listens: bool) -> list[str]:
        """Returns the names that have turned up in the folder, the oldest first."""
        if self._exchange and self._exchange.done():
            exchange = self._exchange
            self._exchange = None
            return exchange.result()
        if (listens or self.unwritten) and not self._exchange and runtime.now() >= self._due_at:
            self._due_at = runtime.now() + EXCHANGE_SECONDS
            self._exchange = io_threads.start(self._write_and_list)
        return []

    def write(self) -> None:
        with suppress(OSError):  # What is left is tried again.
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            os.makedirs(self._path, 0o700, exist_ok=True)
            self._check_owner()
            for name in self.unwritten.copy():
                path = os.path.join(self._path, name)
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
                with suppress(ValueError):  # Another thread has written it too.
                    self.unwritten.remove(name)

    def list_new(self) -> list[str]:
        """Also deletes the verdicts that are past the limit."""
        try:
            self._check_owner()
            names = set(os.listdir(self._path))
        except OSError:
            return []
        new = sorted(filter(_NAME.fullmatch, names - self._listed), key=_time_of)
        self._listed = names
        if new and len(names) > MAX_VERDICTS:
            for name in sorted(filter(_NAME.fullmatch, names), key=_time_of)[:-MAX_VERDICTS]:
                with suppress(OSError):
                    os.unlink(os.path.join(self._path, name))
        return new[-MAX_VERDICTS:]

    def _write_and_list(self) -> list[str]:
        if self.unwritten:
            self.write()
        return self.list_new()

    def _check_owner(self) -> None:
        status = os.lstat(self._path)
        if self._must_own and not (stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()):
            raise PermissionError(f"{self._path} is not a folder of this user")


def _time_of(name: str) -> int:
    return int(name.partition(".")[2])
