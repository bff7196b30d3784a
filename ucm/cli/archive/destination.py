"""Writes imported chunks into a disk tier, beside any stores that are running on it.

An import behaves like one more store on a shared folder: it keeps a note there, and reads the notes
of the others (see `ucm/store/core/disk/peers.py`). So those stores count its bytes against their
quota and look for its files, whichever host or container they run in.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import count

from ucm import output
from ucm.settings import SettingError
from ucm.store import chunk
from ucm.store.core.disk import notes
from ucm.store.core.disk.files import USE_STEP_NS, ChunkFiles
from ucm.store.core.disk.peers import Peers
from ucm.store.core.disk.quota import NEWS_FRACTION, NEWS_SECONDS

NAME = "ucm import"  # Other commands call the import this, when they find its note.
NOTICE_SECONDS = 1.5 * NEWS_SECONDS  # A running store has read a new note after this long.


class Destination:
    """The disk tier in `folders`. Use it as a context manager.

    Args:
        codec: Tells whether the tier is encrypted.
        quota: The tier's size in bytes. While stores are running on it, theirs holds instead.
        may_evict: Whether to delete the least recently used chunks once the tier is full.
    """

    def __init__(
        self, folders: Sequence[str], codec: chunk.Codec, quota: int, may_evict: bool
    ) -> None:
        self.folders = folders
        self.quota = quota
        self.evicted_chunks = 0
        self.evicted_bytes = 0
        self._codec = codec
        self._may_evict = may_evict
        self._files = ChunkFiles(folders, codec=codec)
        # The largest quota among the notes holds for all, so this note names none.
        self._peers = Peers(self._files.folders, 0, NAME)
        self._has_peers = False  # A store has been running here at some time during the import.
        self._has_changed_files = False
        self._used = 0
        self._total = 0  # The bytes that the import has added, less those that it has evicted.
        self._unpublished = 0  # The bytes that it has written since it last updated its note.
        self._news_at = 0.0
        # The size of each chunk that may be evicted, by its key. The last one goes first.
        self._evictable: dict[bytes, int] = {}
        self._use_times = count(time.time_ns(), -USE_STEP_NS)

    def __enter__(self) -> "Destination":
        self._check_owner()
        try:
            self._join()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._exchange_notes()  # A store may have started since the last time.
        self._peers.leave(self._total)
        self._peers.close()
        if self._has_peers and self._has_changed_files:
            # A store scans its folders when an unknown peer turns up with files. That puts every
            # imported chunk into its index, and takes out those that were evicted.
            with closing(Peers(self._files.folders, 0, NAME)) as newcomer:
                newcomer.leave(total=1)

    def keep_if_present(self, key: bytes) -> bool:
        """Return whether the tier has this chunk already, which then counts as imported now."""
        is_present = bool(self._files.sizes([key]))
        if is_present:
            self._mark_imported(key)
        return is_present

    def add(self, key: bytes, data: memoryview) -> bool:
        """Write a chunk's file. Returns False if the quota has no room for it."""
        if time.monotonic() >= self._news_at or self._unpublished > self.quota * NEWS_FRACTION:
            self._exchange_notes()
        if not self._make_room(len(data)):
            return False
        self._files.write_stored(key, data)
        self._mark_imported(key)
        self._note_change(len(data))
        self._unpublished += len(data)
        return True

    def _join(self) -> None:
        self._exchange_notes()
        if self._has_peers:
            # Until a store knows of the import, it takes an eviction for a fault. And until its
            # note has caught up with its files, those would count twice here.
            time.sleep(NOTICE_SECONDS)
            self._exchange_notes()
        else:
            self._check_no_other_stores()
        records = list(output.progress(self._files.scan(), "Chunks that are there already"))
        self._used = sum(record.size for record in records)
        if self._may_evict:
            records.sort(key=lambda record: record.used_ns, reverse=True)
            self._evictable = {record.key: record.size for record in records}

    def _exchange_notes(self) -> None:
        """Publish the import's bytes, and take in those of the stores."""
        news = self._peers.exchange(self._total)
        self._news_at = time.monotonic() + NEWS_SECONDS
        self._unpublished = 0
        self._used += news.added
        self.quota = max(news.quotas, default=self.quota)
        self._has_peers |= news.present

    def _make_room(self, size: int) -> bool:
        # A tier that is over its quota already is left for its store to trim.
        limit = max(self.quota, self._used)
        if size > self.quota:
            return False
        while self._used + size > limit:
            if not self._evictable:
                return False
            key, freed = self._evictable.popitem()
            if self._files.delete(key):
                self._note_change(-freed)
                self.evicted_chunks += 1
                self.evicted_bytes += freed
        return True

    def _mark_imported(self, key: bytes) -> None:
        """The chunk counts as used just before the one ahead of it, as it was in its old place."""
        self._files.stamp([(key, next(self._use_times))])
        self._evictable.pop(key, None)

    def _note_change(self, size: int) -> None:
        self._used += size
        self._total += size
        self._has_changed_files = True

    def _check_owner(self) -> None:
        """Only its owner can read a chunk's file, so root must not import for another user."""
        for folder in filter(os.path.isdir, self._files.folders):
            owner = os.stat(folder).st_uid
            with tempfile.TemporaryFile(dir=folder) as file:  # A mount may map users to others.
                if os.fstat(file.fileno()).st_uid != owner:
                    raise SettingError(f"{folder} belongs to user {owner}; import as that user")

    def _check_no_other_stores(self) -> None:
        """Refuse to go on beside stores that would never notice the import, or read its chunks."""
        for name in chunk.FOLDERS.values():
            servers = dict(notes.live_servers(os.path.join(each, name) for each in self.folders))
            servers.pop(self._peers.id, None)
            if not servers:
                continue
            if name == self._codec.folder:
                advice = "does not answer, or has another first folder; name its folders in order"
            elif self._codec is chunk.PLAIN:
                advice = "encrypts its chunks; add its --key-file"
            else:
                advice = "does not encrypt its chunks; leave --key-file out"
            raise SettingError(f"{min(servers.values())} {advice}")
