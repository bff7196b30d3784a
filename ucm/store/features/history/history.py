"""Which chunks a store has had or was meant to get, and digests of the prompts that missed.

The engines make the digests and read their marks (`connector/scheduler/misses/`). The history only
explains: no hit depends on it, so it may forget anything.
"""

import os
from collections.abc import Iterable
from itertools import repeat

from xxhash import xxh3_64_digest

from ucm.store import messages
from ucm.store.catalog import Choice
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.features.history.table import DIGEST_BYTES, DigestTable
from ucm.store.kept_file import KeptFile
from ucm.store.protocol import ChunkHistory, Recalled

FILE = "v1/history"  # In the disk tier's first folder.
MAX_FILE_BYTES = 32 << 20

_WANTED, _STORED = 1, 2  # The marks of a chunk's key.


def is_erased_by(choice: Choice) -> bool:
    """Digests do not tell whose they are, so to erase anybody's, all must go. To drop old chunks
    is not to erase anybody's."""
    return bool(choice.salt) or (choice.generation is None and choice.before_ns is None)


class History:
    def __init__(self, tiers: Tiers, cache: Cache) -> None:
        self._table, self._cache = DigestTable(), cache
        self.file: KeptFile[DigestTable] | None = None
        # With `max_age`, nothing of a prompt may stay on the disk, and digests have no age.
        # With `key_file`, nothing of it may lie there unencrypted.
        if tiers.disk_path and not tiers.max_age and not tiers.key_file:
            path = os.path.join(tiers.disk_path[0], FILE)
            self.file = KeptFile(
                path, MAX_FILE_BYTES, lambda: self._table.pack(), DigestTable.unpack, self._adopt
            )

    def stored(self, keys: Iterable[bytes]) -> None:
        self._table.mark(map(xxh3_64_digest, keys), repeat(_STORED))

    def recall(self, call: messages.Recall) -> Recalled:
        if self.file:
            self.file.changed = True
        keys, text = call.lacking + call.wanted, call.digests
        marks = bytes(len(call.lacking)) + bytes([_WANTED]) * len(call.wanted)
        earlier = self._table.mark(map(xxh3_64_digest, keys), marks)
        histories = bytes(map(self._fate, keys, earlier) if any(earlier) else earlier)
        digests = (text[at : at + DIGEST_BYTES] for at in range(0, len(text), DIGEST_BYTES))
        return Recalled(histories, bytes(self._table.mark(digests, call.marks)))

    def erase(self) -> None:
        """`ucm clear` deletes the file."""
        self._table = DigestTable()
        if self.file:
            self.file.abandon()

    def _adopt(self, table: DigestTable) -> None:
        self._table = table

    def _fate(self, key: bytes, marks: int) -> ChunkHistory:
        """A chunk that is being filled is not there yet: the asking request may be saving it."""
        if not marks:
            return ChunkHistory.UNKNOWN
        chunk, lower = self._cache.memory.chunks.get(key), self._cache.lower.values()
        if (chunk and not chunk.filling) or any(tier.size_of(key) for tier in lower):
            return ChunkHistory.THERE
        return ChunkHistory.LOST if marks & _STORED else ChunkHistory.UNSAVED
