"""Remembers which chunks a store has had or was meant to get, and digests of prompts that missed.

Each digest has a byte of flags, called its *marks*. The engines make the digests of prompts and
interpret their marks; see `ucm/connector/features/explain/`. The history only explains misses. No
hit depends on it, so it may forget anything.
"""

import os
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, repeat

from xxhash import xxh3_64_digest

from ucm.store import kept_file, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.core.session import Session
from ucm.store.features.history.table import DIGEST_BYTES, DigestTable
from ucm.store.kept_file import KeptFile
from ucm.store.protocol import ChunkHistory, Recalled

FILE = "v1/history"  # This path is relative to the disk tier's first folder.
MAX_FILE_BYTES = 32 << 20
MAX_PENDING = 8192  # Only the chunks that an engine has wanted last can count as pending.

# These are the marks that the digest of a chunk's key can have.
_WANTED = 1  # A request has computed the chunk, and a repeat of its prompt would need it.
_STORED = 2  # The store has had the chunk.


def is_erased_by(choice: ChunkFilter) -> bool:
    """Return whether clearing these chunks must erase the history too.

    A digest does not tell whose it is, so erasing one user's data takes the whole history. Clearing
    by age or by generation only drops old chunks, unless it also names a salt or a label.
    """
    if choice.salt or choice.request_label:
        return True
    return choice.generation is None and choice.before_ns is None


def delete_file(folder: str) -> None:
    """Delete the history's file from one of the folders of `disk_path`. Blocks."""
    kept_file.delete(os.path.join(folder, FILE))


class History:
    """A store's table of digests, and the file in which that outlasts a restart."""

    def __init__(self, tiers: Tiers, cache: Cache) -> None:
        self._table = DigestTable()
        self._cache = cache
        # Each engine is expected to save these chunks. Many of them may be saved already.
        self._pending: dict[Session, deque[bytes]] = {}
        self.file: KeptFile[DigestTable] | None = None
        # With `max_age`, no trace of a prompt may stay on the disk, but digests have no age. With
        # `key_file`, no trace may lie there unencrypted. In both cases the history has no file.
        if tiers.disk_path and not tiers.max_age and not tiers.key_file:
            self.file = KeptFile(
                os.path.join(tiers.disk_path[0], FILE),
                MAX_FILE_BYTES,
                pack=lambda: self._table.pack(),  # `_table` may be replaced before this is called.
                unpack=DigestTable.unpack,
                adopt=self._adopt,
            )

    def stored(self, keys: Iterable[bytes]) -> None:
        """Remember that the store has had these chunks."""
        self._table.mark(map(xxh3_64_digest, keys), repeat(_STORED))

    def recall(self, call: messages.Recall, session: Session) -> Recalled:
        """Tell what is known of a prompt's chunks and digests, and then remember this prompt."""
        if self.file:
            self.file.changed = True
        keys = call.lacking + call.wanted
        new_marks = bytes(len(call.lacking)) + bytes([_WANTED]) * len(call.wanted)
        old_marks = self._table.mark(map(xxh3_64_digest, keys), new_marks)
        if any(old_marks):
            histories = self._histories_of(keys, old_marks)
        else:  # Fast path: none of the chunks has been seen before.
            histories = bytes([ChunkHistory.UNKNOWN]) * len(keys)
        self._pending.setdefault(session, deque(maxlen=MAX_PENDING)).extend(call.wanted)
        starts = range(0, len(call.digests), DIGEST_BYTES)
        digests = (call.digests[start : start + DIGEST_BYTES] for start in starts)
        return Recalled(histories, bytes(self._table.mark(digests, call.marks)))

    def give_up(self, session: Session) -> None:
        """Expect no more saves of the chunks that this engine has wanted so far."""
        self._pending.pop(session, None)

    def give_up_all_but(self, sessions: Collection[Session]) -> None:
        """Expect no more saves from engines that have left."""
        for session in [each for each in self._pending if each not in sessions]:
            self.give_up(session)

    def erase(self) -> None:
        """Forget everything. The file is left to `ucm clear`, which deletes it next."""
        self._table = DigestTable()
        if self.file:
            self.file.abandon()

    def _adopt(self, table: DigestTable) -> None:
        self._table = table

    def _histories_of(self, keys: Sequence[bytes], marks: Iterable[int]) -> bytes:
        histories = list(map(self._history_of, keys, marks))
        unsaved = {
            key for key, each in zip(keys, histories, strict=True) if each is ChunkHistory.UNSAVED
        }
        if unsaved:
            pending = unsaved.intersection(chain.from_iterable(self._pending.values()))
            for index, key in enumerate(keys):
                if key in pending:
                    histories[index] = ChunkHistory.PENDING
        return bytes(histories)

    def _history_of(self, key: bytes, marks: int) -> ChunkHistory:
        if not marks:
            return ChunkHistory.UNKNOWN
        chunk = self._cache.memory.chunks.get(key)
        # A chunk that is being filled does not count: the request that asks may be saving it.
        if chunk and not chunk.filling:
            return ChunkHistory.THERE
        if any(tier.size_of(key) for tier in self._cache.lower.values()):
            return ChunkHistory.THERE
        return ChunkHistory.LOST if marks & _STORED else ChunkHistory.UNSAVED
