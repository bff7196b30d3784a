"""How much of `disk_size` is in use, counting what other servers have put into the same folder."""

import logging
from concurrent.futures import Future
from functools import partial

from ucm import runtime
from ucm.settings import format_size
from ucm.store.core.disk.index import Index
from ucm.store.core.disk.peers import News, Peers
from ucm.store.core.disk.volume import Volume
from ucm.store.core.io_threads import REWRITE_GRACE_SECONDS, IoThreads, Job

log = logging.getLogger("vllm.ucm")

NEWS_SECONDS = 1.0  # The pause between looks at the other servers' notes.
NEWS_SHARE = 0.01  # Having written this part of the quota, a server looks at the notes at once.


class Quota:
    """All sizes are in bytes."""

    def __init__(self, peers: Peers, index: Index, jobs: IoThreads) -> None:
        self.size = peers.quota  # The largest among the live servers on the folder.
        self.shared = False
        self.news: News | None = None
        self.peers = peers
        self.volume = Volume()
        self._index, self._jobs = index, jobs
        self._logged = frozenset([peers.quota])
        self._news_at = 0.0
        self._uncounted = False  # Since the last scan began, a server has turned up with files.
        self._total = 0  # What this server has added, less what it has removed.
        self._untold = 0  # What this server has written since its last note.
        self._unindexed = 0  # What other servers have added that the index lacks.
        self._added_in_scan = 0  # What other servers have added since the last scan began.

    @property
    def used(self) -> int:
        return self._index.total + self._unindexed

    @property
    def room(self) -> int:
        """The quota, or less while the volume is known to hold no more."""
        return int(min(self.size, self.volume.capacity))

    @property
    def needs_scan(self) -> bool:
        """Only what is in the index can be evicted."""
        return self._uncounted or self._unindexed > self.size / 4

    def resize(self, size: int) -> None:
        self.peers.quota = size
        self.size = max({size, *(self.news.quotas if self.news else ())})

    def note_own(self, change: int) -> None:
        """This server has begun to write so much, or to delete it if negative."""
        self._total += change
        self._untold += max(change, 0)

    def note_found(self, change: int) -> None:
        """The index has caught up with what another server has written, or deleted."""
        self._unindexed -= change * self.shared

    def note_gone(self, size: int) -> None:
        """A server that deleted a file before this one could reports the bytes itself."""
        self._unindexed += size * self.shared
        self._total += size * self.shared

    def begin_scan(self) -> None:
        self._added_in_scan, self._uncounted = 0, False

    def end_scan(self) -> None:
        self._unindexed = self._added_in_scan
        self.shared = bool(self._added_in_scan or (self.news and self.news.present))

    def tick(self) -> None:
        told_little = self.shared and self._untold > self.size * NEWS_SHARE
        if (runtime.now() >= self._news_at or told_little) and not self._jobs.count("news"):
            self._news_at, self._untold = runtime.now() + NEWS_SECONDS, 0
            work = partial(self.peers.exchange, self._total)
            self._jobs.submit(Job("news", work, self._heard, grace=REWRITE_GRACE_SECONDS))

    def close(self) -> None:
        """Blocks."""
        self.peers.leave(self._total)

    def _heard(self, result: Future[News]) -> None:
        if result.exception():
            return
        self.news = news = result.result()
        self.shared |= news.present or bool(news.added)
        self._unindexed += news.added
        self._added_in_scan += news.added
        self._uncounted |= news.uncounted
        # A server with a small quota would otherwise delete what the others mean to keep.
        self.size = max(quotas := news.quotas | {self.peers.quota})
        if len(quotas) > 1 and quotas != self._logged:
            self._logged = quotas
            listed = ", ".join(map(format_size, sorted(quotas)))
            log.warning(
                "UCM's stores on one folder differ in disk_size, %s: the largest holds", listed
            )
