"""Keeps the directory up to date on which chunks this store has, in memory or on disk."""

import random
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import partial
from itertools import islice

from ucm import runtime
from ucm.store.chunk import Header
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.disk.index import Index
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.features.peers.membership import PeerMembership
from ucm.store.protocol import Tier

MAX_ANNOUNCED = 1 << 17  # A store announces this many chunks: those that it has had most lately.
BATCH = 512  # One call to the directory updates this many entries.
# Each chunk is announced again after this long, which is well before its entry expires.
RENEW_SECONDS = 3600.0
# The disk evicts without telling. So this many chunks are looked at again, ten times a second.
REVIEW_CHUNKS = 50
REVIEW_SECONDS = 0.1
ROWS_PER_TICK = 512  # One tick looks through this many rows of the disk's index.
SAMPLED_ROWS = 1024


class Inventory(ChunkCheck):
    """Notes each key that may have come or gone, and tells the directory what has become of it."""

    def __init__(self, store: Dispatcher, membership: PeerMembership, max_size: int) -> None:
        """A chunk of more than `max_size` bytes cannot be sent, and so is not announced."""
        # This has when each chunk was last announced. The one that came longest ago is first.
        self.announced: OrderedDict[bytes, float] = OrderedDict()
        self._store = store
        self._membership = membership
        self._max_size = max_size
        self._changed: dict[bytes, None] = {}  # These go ahead of the backlog.
        self._backlog: deque[bytes] = deque()  # These are announced while nothing else waits.
        self._disk_keys: Iterator[bytes | None] | None = None  # The rest of the disk's listing.
        self._to_review: list[bytes] = []
        self._review_at = 0.0
        self._was_disk_down = False
        store.cache.checks.append(self)
        store.cache.memory.on_drop.append(self._note_drop)
        membership.on_forgotten.add(self._announce_all)

    @property
    def is_announced(self) -> bool:
        """Whether the directory has heard of all recent changes."""
        return not self._changed and not self._membership.jobs.count("announce")

    @property
    def is_complete(self) -> bool:
        """Whether it has also heard of all that this store had before."""
        return self.is_announced and not self._backlog and not self._disk_keys

    def size_of(self, key: bytes) -> int:
        """Return the size of the slot if this store can send the chunk, and otherwise 0."""
        cache = self._store.cache
        chunk = cache.memory.chunks.get(key)
        disk = self._store.disk
        is_ready = chunk and chunk.length is not None
        if not is_ready and not (disk and disk.keeps(key)):
            return 0
        size = cache.size_of(key) if cache.tier_of(key) <= Tier.DISK else 0
        return size if size <= self._max_size else 0

    def announce_again(self, key: bytes) -> None:
        """Tell the directory soon whether this store has the chunk."""
        if self._membership.is_joined or len(self._changed) < MAX_ANNOUNCED:
            self._changed[key] = None

    def accepts_read(self, chunk: Chunk, header: Header, source: LowerTier) -> bool:
        if chunk.key in self.announced:
            self.announced.move_to_end(chunk.key)
        else:
            self.announce_again(chunk.key)
        return True

    def accepts_commit(self, chunk: Chunk) -> bool:
        self.announce_again(chunk.key)
        return True

    def tick(self) -> None:
        if not self._membership.is_joined or self._membership.jobs.count("announce"):
            return
        is_disk_down = bool(self._store.disk and self._store.disk.down)
        if self._was_disk_down and not is_disk_down:
            self._announce_all()
        self._was_disk_down = is_disk_down
        if self._disk_keys and len(self._backlog) < BATCH:
            self._list_disk(self._disk_keys)
        if runtime.now() >= self._review_at:
            self._review_at = runtime.now() + REVIEW_SECONDS
            self._review()
        if self._changed or self._backlog:
            self._send()

    def _note_drop(self, chunk: Chunk) -> None:
        disk = self._store.disk
        if chunk.key in self.announced and not (disk and disk.keeps(chunk.key)):
            self.announce_again(chunk.key)

    def _announce_all(self) -> None:
        self._backlog = deque(islice(reversed(self._store.cache.memory.chunks), MAX_ANNOUNCED))
        if self._store.disk:
            room = MAX_ANNOUNCED - len(self._backlog)
            self._disk_keys = _latest_keys(self._store.disk.index, room)

    def _list_disk(self, keys: Iterator[bytes | None]) -> None:
        assert self._store.disk
        if not self._store.disk.indexed:
            return
        rows = list(islice(keys, ROWS_PER_TICK))
        self._backlog.extend(filter(None, rows))
        if len(rows) < ROWS_PER_TICK:
            self._disk_keys = None
        self._store.wake()

    def _review(self) -> None:
        """Look at the next few announced chunks, for those that are gone or due for renewal."""
        if not self._to_review:
            self._to_review = list(self.announced)
        renew_before = runtime.now() - RENEW_SECONDS
        for key in self._to_review[-REVIEW_CHUNKS:]:
            announced_at = self.announced.get(key)
            if announced_at is not None and (announced_at < renew_before or not self._has(key)):
                self._backlog.append(key)
        del self._to_review[-REVIEW_CHUNKS:]

    def _has(self, key: bytes) -> bool:
        disk = self._store.disk
        return key in self._store.cache.memory.chunks or bool(disk and disk.keeps(key))

    def _send(self) -> None:
        keys = list(islice(self._changed, BATCH))
        for key in keys:
            del self._changed[key]
            if key in self.announced:
                self.announced.move_to_end(key)
        is_backlog = not keys
        if is_backlog:
            keys = [self._backlog.popleft() for _ in range(min(BATCH, len(self._backlog)))]
        sizes = {key: self.size_of(key) for key in keys}
        for key, size in sizes.items():
            if size:
                is_new = key not in self.announced
                self.announced[key] = runtime.now()
                if is_new and is_backlog:  # The backlog begins with the latest chunks.
                    self.announced.move_to_end(key, last=False)
            else:
                self.announced.pop(key, None)
        while len(self.announced) > MAX_ANNOUNCED:
            oldest, _ = self.announced.popitem(last=False)
            sizes[oldest] = 0
        self._membership.call("announce", partial(self._update, sizes), partial(self._sent, sizes))

    def _update(self, sizes: dict[bytes, int]) -> bool:
        self._membership.directory.update(sizes)
        return True

    def _sent(self, sizes: dict[bytes, int], succeeded: bool | None) -> None:
        if not succeeded:
            self._backlog.extend(sizes)


def _latest_keys(index: Index, count: int) -> Iterator[bytes | None]:
    """Go through the index's rows, and yield the keys of about the `count` that were used last.

    It yields None for any other row, so that the caller can stop after a few.
    """
    rows = range(1, index.table.last_row + 1)
    since_ns = 0
    if len(index) > count:
        sample = random.Random(0).sample(rows, min(SAMPLED_ROWS, len(rows)))
        uses = sorted((index.last_use(row) for row in sample if index.values[row]), reverse=True)
        since_ns = uses[len(uses) * count // len(index)] if uses else 0
    for row in rows:
        is_wanted = index.values[row] and index.last_use(row) >= since_ns
        yield index.table.key(row) if is_wanted else None
