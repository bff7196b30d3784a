"""A file that lets some state outlast a restart, and whose loss does no harm."""

import glob
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from ucm import runtime
from ucm.files import write_atomically

WRITE_SECONDS = 300.0  # The file is written at most this often.

Content = TypeVar("Content")


class KeptFile(Generic[Content]):
    """Reads a file once, and rewrites it now and then while its owner sets `changed`.

    Both happen on other threads, so that a slow disk does not hold up the server's loop.
    """

    def __init__(
        self,
        path: str,
        max_bytes: int,
        pack: Callable[[], bytes],
        unpack: Callable[[bytes], Content],
        adopt: Callable[[Content], None],
    ) -> None:
        """Start to read the file, of which at most `max_bytes` are taken.

        `pack` returns the bytes to write, and `unpack` parses them or raises if they are damaged.
        Both run on other threads. `adopt` runs on the server's loop, and gets what was parsed.
        """
        self.changed = False  # True if the state has changed since the file was written.
        self._path = path
        self._max_bytes = max_bytes
        self._pack = pack
        self._unpack = unpack
        self._adopt = adopt
        self._erasures = 0  # How often `abandon` has been called.
        self._reading: Future[Content] | None = runtime.spawn(self._read)
        self._writing: Future[None] | None = None
        self._write_at = runtime.now() + WRITE_SECONDS

    def tick(self) -> None:
        """Hand over the content once it has been read, and start a write when one is due."""
        if self._reading and self._reading.done():
            if not self._reading.exception():
                self._adopt(self._reading.result())
            self._reading = None
        is_due = self.changed and runtime.now() >= self._write_at
        if is_due and (not self._writing or self._writing.done()):
            self._write_at = runtime.now() + WRITE_SECONDS
            self._writing = runtime.spawn(self.write)

    def write(self) -> None:
        """Write the file now, if the state has changed and the old file has been read. Blocks."""
        if not self.changed or self._reading:
            return
        erasures = self._erasures
        self.changed = False
        data = self._pack()
        if erasures != self._erasures:
            return
        with suppress(OSError):
            write_atomically(self._path, data)
            # `ucm clear` may have deleted the file just before the write put it back.
            if erasures != self._erasures:
                os.unlink(self._path)

    def abandon(self) -> None:
        """Drop what is being read or written, because the owner has erased its state."""
        self._reading = None
        self.changed = False
        self._erasures += 1

    def _read(self) -> Content:
        with suppress(OSError):
            _delete_temporaries(self._path)
        with open(os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            return self._unpack(file.read(self._max_bytes))


def delete(path: str) -> None:
    """Delete a kept file, and every unfinished copy of it."""
    _delete_temporaries(path)
    Path(path).unlink(missing_ok=True)


def _delete_temporaries(path: str) -> None:
    """Delete the copies that a server leaves if it is killed while it writes.

    Another store on the folder may be writing one right now. That store then loses this one write.
    """
    for temporary in glob.glob(f"{glob.escape(path)}.{'[0-9a-f]' * 16}.tmp"):
        Path(temporary).unlink(missing_ok=True)
