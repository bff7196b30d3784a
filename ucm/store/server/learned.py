"""Keeps what the eviction policy has learned, so that a restart does not set it back to LRU."""

import os
from concurrent.futures import Future
from contextlib import suppress

import msgspec

from ucm import runtime
from ucm.store.eviction.levels import Worths
from ucm.store.eviction.policy import Policy
from ucm.store.eviction.reuse_model import Knowledge
from ucm.store.history.history import open_private

FILE = "policy"
WRITE_SECONDS = 300.0
MAX_FILE_BYTES = 16 << 20

_DECODER = msgspec.msgpack.Decoder(tuple[Knowledge, Knowledge])


class Learned:
    def __init__(self, folder: str, policy: Policy[bytes], worths: Worths[bytes]) -> None:
        self.changed = False  # Since the file was written.
        self._path, self._policy, self._worths = os.path.join(folder, FILE), policy, worths
        self._reading: Future[tuple[Knowledge, Knowledge]] | None = runtime.spawn(self._read)
        self._writing: Future[None] | None = None
        self._write_at = runtime.now() + WRITE_SECONDS

    def tick(self) -> None:
        if self._reading and self._reading.done():
            if not self._reading.exception():  # Else it is missing or torn, and learning begins.
                of_memory, of_disk = self._reading.result()
                self._policy.adopt(of_memory)
                self._worths.adopt(of_disk)
            self._reading = None
        due = self.changed and runtime.now() >= self._write_at
        if due and (not self._writing or self._writing.done()):
            self._write_at = runtime.now() + WRITE_SECONDS
            self._writing = runtime.spawn(self.write)

    def write(self) -> None:
        """Blocks. In place, so that a crash leaves no other file."""
        if self.changed and not self._reading:
            self.changed = False
            data = msgspec.msgpack.encode((self._policy.knowledge(), self._worths.knowledge()))
            with suppress(OSError), open(self._path, "wb", opener=open_private) as file:
                file.write(data)

    def _read(self) -> tuple[Knowledge, Knowledge]:
        with open(self._path, "rb", opener=open_private) as file:
            return _DECODER.decode(file.read(MAX_FILE_BYTES))
