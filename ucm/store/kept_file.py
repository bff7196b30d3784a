"""A file that lets something outlast a restart, and whose loss does no harm."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from ucm import runtime

WRITE_SECONDS = 300.0  # Between two writes.

Content = TypeVar("Content")


class KeptFile(Generic[Content]):
    """It is read once and written now and then, both beside the server's loop."""

    def __init__(
        self,
        path: str,
        max_bytes: int,
        pack: Callable[[], bytes],
        unpack: Callable[[bytes], Content],
        adopt: Callable[[Content], None],
    ) -> None:
        """`unpack` raises if the file is torn. Only `adopt` runs in the loop."""
        self.changed = False  # Since the file was written.
        self._path, self._max_bytes = path, max_bytes
        self._pack, self._unpack, self._adopt = pack, unpack, adopt
        self._erasures = 0
        self._reading: Future[Content] | None = runtime.spawn(self._read)
        self._writing: Future[None] | None = None
        self._write_at = runtime.now() + WRITE_SECONDS

    def tick(self) -> None:
        if self._reading and self._reading.done():
            if not self._reading.exception():
                self._adopt(self._reading.result())
            self._reading = None
        due = self.changed and runtime.now() >= self._write_at
        if due and (not self._writing or self._writing.done()):
            self._write_at = runtime.now() + WRITE_SECONDS
            self._writing = runtime.spawn(self.write)

    def write(self) -> None:
        """Blocks. In place, so that a crash leaves no other file."""
        if self.changed and not self._reading:
            erasures, self.changed = self._erasures, False
            data = self._pack()
            if erasures == self._erasures:
                with suppress(OSError), open(self._path, "wb", opener=_open_private) as file:
                    file.write(data)

    def abandon(self) -> None:
        """Drop what is being read or packed, because its owner has erased it."""
        self._reading, self.changed = None, False
        self._erasures += 1

    def _read(self) -> Content:
        with open(self._path, "rb", opener=_open_private) as file:
            return self._unpack(file.read(self._max_bytes))


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
