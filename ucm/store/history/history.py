"""Which chunks a store has had or was meant to get, and digests of the prompts that missed.

The engines make the digests and read their marks (`connector/scheduler/misses/`). The history only
explains: no hit depends on it, so it may forget anything.
"""

import os
import zlib
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from itertools import repeat
from pathlib import Path

from xxhash import xxh3_64_digest

from ucm import runtime
from ucm.store import messages
from ucm.store.cache.manager import Cache
from ucm.store.catalog import Choice
from ucm.store.config import Tiers
from ucm.store.history.table import DIGEST_BYTES, DigestTable
from ucm.store.protocol import Fate, Recalled

FILE = "v1/history"  # In the disk tier's first folder.
WRITE_SECONDS = 300.0  # Between two writes of the file, while requests miss.
MAX_FILE_BYTES = 32 << 20

_WANTED, _STORED = 1, 2  # The marks of a chunk's key.


def is_erased_by(choice: Choice) -> bool:
    """Digests do not tell whose they are, so to erase anybody's, all must go. To drop old chunks
    is not to erase anybody's."""
    return bool(choice.salt) or (choice.generation is None and choice.before_ns is None)


class History:
    def __init__(self, tiers: Tiers, cache: Cache) -> None:
        self._table, self._cache = DigestTable(), cache
        # With `max_age`, nothing of a prompt may stay on the disk, and digests have no age.
        # With `key_file`, nothing of it may lie there unencrypted.
        keeps_file = tiers.disk_path and not tiers.max_age and not tiers.key_file
        self._path = Path(tiers.disk_path[0], FILE) if keeps_file else None
        self._reading = runtime.spawn(self._read) if self._path else None
        self._writing: Future[None] | None = None
        self._changed = False  # Since the file was written.
        self._write_at = runtime.now() + WRITE_SECONDS

    def stored(self, keys: Iterable[bytes]) -> None:
        self._table.mark(map(xxh3_64_digest, keys), repeat(_STORED))

    def recall(self, call: messages.Recall) -> Recalled:
        self._changed = True
        keys, text = call.lacking + call.wanted, call.digests
        marks = bytes(len(call.lacking)) + bytes([_WANTED]) * len(call.wanted)
        earlier = self._table.mark(map(xxh3_64_digest, keys), marks)
        fates = bytes(map(self._fate, keys, earlier) if any(earlier) else earlier)
        digests = (text[at : at + DIGEST_BYTES] for at in range(0, len(text), DIGEST_BYTES))
        return Recalled(fates, bytes(self._table.mark(digests, call.marks)))

    def erase(self) -> None:
        """`ucm clear` deletes the file."""
        self._table, self._reading, self._changed = DigestTable(), None, False

    def tick(self) -> None:
        if self._reading and self._reading.done():
            self._table, self._reading = self._reading.result() or self._table, None
        due = self._changed and runtime.now() >= self._write_at
        if due and (not self._writing or self._writing.done()):
            self._write_at = runtime.now() + WRITE_SECONDS
            self._writing = runtime.spawn(self.write)

    def write(self) -> None:
        """Blocks. In place, so that a crash leaves no other file: a torn one fails its checksum."""
        if self._path and self._changed and not self._reading:
            table, self._changed = self._table, False
            packed = table.pack()
            if table is self._table:  # Unless it was erased meanwhile.
                with suppress(OSError), open(self._path, "wb", opener=open_private) as file:
                    file.write(packed)

    def _read(self) -> DigestTable | None:
        assert self._path
        with suppress(OSError, zlib.error), open(self._path, "rb", opener=open_private) as file:
            return DigestTable.unpack(file.read(MAX_FILE_BYTES))
        return None

    def _fate(self, key: bytes, marks: int) -> Fate:
        """A chunk that is being filled is not there yet: the asking request may be saving it."""
        if not marks:
            return Fate.UNKNOWN
        chunk, lower = self._cache.memory.chunks.get(key), self._cache.lower.values()
        if (chunk and not chunk.filling) or any(tier.size_of(key) for tier in lower):
            return Fate.THERE
        return Fate.LOST if marks & _STORED else Fate.UNSAVED


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
