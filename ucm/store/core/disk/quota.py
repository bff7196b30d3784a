"""How much of `disk_size` is in use, counting what other servers have put into the same folder."""

import logging
from concurrent.futures import Future
from functools import partial

from ucm import runtime
from ucm.settings import format_size
from ucm.store.core.disk.index import Index
from ucm.store.core.disk.peers import News, Peers
from ucm.store.core.disk.volume import Volume
from ucm.store.core.io_threads import REWRITE_GRACE_SECONDS, IoJob, IoThreads

log = logging.getLogger("vllm.ucm")

NEWS_SECONDS = 1.0  # The notes of the other servers are read this often.
# A server that has written this fraction of the quota exchanges notes with the others at once.
NEWS_FRACTION = 0.01


class Quota:
    """Tracks the folder's usage and its limit, both in bytes.

    The usage is what this server's index holds, plus what the notes of its peers say that they have
    added since. `peers` reads those notes, on a thread of `jobs`.
    """

    def __init__(self, peers: Peers, index: Index, jobs: IoThreads) -> None:
        self.size = peers.quota  # The limit is the largest quota among the folder's live servers.
        self.shared = False  # True while other servers are known to use the folder.
        self.news: News | None = None  # The result of the last exchange of notes.
        self.peers = peers
        self.volume = Volume()
        self._index = index
        self._jobs = jobs
        self._logged_quotas = frozenset([peers.quota])
        self._news_at = 0.0  # When the next exchange of notes is due.
        self._uncounted = False  # A peer has turned up with files since the last scan began.
        self._total = 0  # What this server has added, less what it has removed.
        self._unpublished = 0  # What this server has written since its last note.
        self._unindexed = 0  # What other servers have added that the index lacks.
        self._added_in_scan = 0  # What other servers have added since the last scan began.

    @property
    def used(self) -> int:
        return self._index.total + self._unindexed

    @property
    def room(self) -> int:
        """What the tier can hold: the quota, or less while the volume is known to be full."""
        return int(min(self.size, self.volume.capacity))

    @property
    def needs_scan(self) -> bool:
        """True if the index lacks many of the peers' files, which it therefore cannot evict."""
        return self._uncounted or self._unindexed > self.size / 4

    def resize(self, size: int) -> None:
        """Change this server's own quota. A peer's larger quota still holds."""
        self.peers.quota = size
        peer_quotas = self.news.quotas if self.news else frozenset()
        self.size = max(peer_quotas | {size})

    def note_own(self, change: int) -> None:
        """Count the bytes that this server has begun to write, or to delete if negative."""
        self._total += change
        self._unpublished += max(change, 0)

    def note_found(self, change: int) -> None:
        """Count the bytes by which the index has caught up with a peer's writes or deletions."""
        if self.shared:
            self._unindexed -= change

    def note_gone(self, size: int) -> None:
        """Take back the deletion of `size` bytes whose files turned out to be gone already.

        A peer has deleted them first, and its note reports that. They must not count twice.
        """
        if self.shared:
            self._unindexed += size
            self._total += size

    def begin_scan(self) -> None:
        self._added_in_scan = 0
        self._uncounted = False

    def end_scan(self) -> None:
        """The index now has every file, except perhaps those that peers added during the scan."""
        self._unindexed = self._added_in_scan
        self.shared = bool(self._added_in_scan or (self.news and self.news.present))

    def tick(self) -> None:
        """Start an exchange of notes, if one is due."""
        has_written_much = self.shared and self._unpublished > self.size * NEWS_FRACTION
        is_due = has_written_much or runtime.now() >= self._news_at
        if is_due and not self._jobs.count("news"):
            self._news_at = runtime.now() + NEWS_SECONDS
            self._unpublished = 0
            work = partial(self.peers.exchange, self._total)
            self._jobs.submit(IoJob("news", work, self._take_news, grace=REWRITE_GRACE_SECONDS))

    def close(self) -> None:
        """Tell the peers that this server ends. Blocks."""
        self.peers.leave(self._total)

    def _take_news(self, result: Future[News]) -> None:
        if result.exception():
            return
        news = result.result()
        self.news = news
        if news.present or news.added:
            self.shared = True
        if news.uncounted:
            self._uncounted = True
        self._unindexed += news.added
        self._added_in_scan += news.added
        # The largest quota holds. A server with a small one would delete what others mean to keep.
        quotas = news.quotas | {self.peers.quota}
        self.size = max(quotas)
        if len(quotas) > 1 and quotas != self._logged_quotas:
            self._logged_quotas = quotas
            listed = ", ".join(map(format_size, sorted(quotas)))
            log.warning(
                "UCM's stores on one folder differ in disk_size, %s: the largest holds", listed
            )
