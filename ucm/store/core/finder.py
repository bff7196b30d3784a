"""Tells clients which tier has each of their keys."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store.core.cache import Cache
from ucm.store.core.lower_tier import LowerTier
from ucm.store.guard import attempt
from ucm.store.protocol import Found, Tier

FIND_SECONDS = 3.0  # The longest that a find waits for a tier that has no index yet.


@dataclass(eq=False)
class _Search:
    """A find that may have to wait for the lower tiers."""

    keys: list[bytes]
    answer: Callable[[Found], None]
    deadline: float
    jobs_left: int = 0

    def count_down(self) -> None:
        self.jobs_left -= 1


class Finder:
    """Looks keys up. Each `answer` is called once, either at once or from a later `tick`."""

    def __init__(self, cache: Cache, monitor: Monitor) -> None:
        self._cache = cache
        self._monitor = monitor
        self._waiting: list[_Search] = []

    def find(self, keys: list[bytes], answer: Callable[[Found], None]) -> None:
        """Answer from what this server knows. It waits only for a tier that has no index yet."""
        starting = [lower for lower in self._cache.lower.values() if not lower.indexed]
        self._start(_Search(keys, answer, runtime.now() + FIND_SECONDS), starting)

    def probe(self, keys: list[bytes], timeout: float, answer: Callable[[Found], None]) -> None:
        """Ask all lower tiers for chunks that other servers have written, and then answer."""
        self._start(_Search(keys, answer, runtime.now() + timeout), self._cache.lower.values())

    def locate(self, keys: list[bytes]) -> bytes | None:
        """Return a byte for each key, with the bit `1 << tier` set for each tier that keeps it.

        Returns None while a tier has no index yet.
        """
        lower_tiers = self._cache.lower
        if not all(lower.indexed for lower in lower_tiers.values()):
            return None
        located = bytearray(len(keys))
        for position, key in enumerate(keys):
            if key in self._cache.memory.chunks:
                located[position] |= 1 << Tier.MEMORY
            for tier, lower in lower_tiers.items():
                if lower.keeps(key):
                    located[position] |= 1 << tier
        return bytes(located)

    def tick(self) -> None:
        """Answer the searches whose jobs have ended, or whose time is up."""
        for search in list(self._waiting):
            if not search.jobs_left or runtime.now() > search.deadline:
                self._waiting.remove(search)
                attempt(self._monitor, self._answer, search)

    def _start(self, search: _Search, tiers: Iterable[LowerTier]) -> None:
        for tier in tiers:
            unknown = [key for key in search.keys if not self._cache.tier_of(key)]
            search.jobs_left += tier.discover(unknown, search.deadline, search.count_down)
        if search.jobs_left:
            self._waiting.append(search)
        else:
            self._answer(search)

    def _answer(self, search: _Search) -> None:
        lower = self._cache.lower
        rates = [lower[tier].speed.rate if tier in lower else 0.0 for tier in Tier]
        readable = True
        writable = "saves" not in self._cache.paused
        if lower:
            # Engines pass chunks on through the slowest tier, which the most hosts share.
            slowest = lower[max(lower)]
            readable = not slowest.down
            writable = writable and readable and slowest.indexed and not slowest.last_write_failed
        if "loads" in self._cache.paused:
            search.answer(Found(bytes(len(search.keys)), rates, 0, False, writable, paused=True))
            return
        limits = [each.probes for each in lower.values() if each.may_have_more and not each.down]
        tiers = self._tiers_of(search.keys)
        search.answer(Found(tiers, rates, min(limits, default=0), readable, writable))

    def _tiers_of(self, keys: list[bytes]) -> bytes:
        """Return `Cache.tier_of` for each key.

        Every hit and miss waits for this, so it asks each tier only once.
        """
        # True has the value of Tier.MEMORY, and False that of Tier.ABSENT.
        tiers = bytearray(map(self._cache.memory.chunks.__contains__, keys))
        for tier, lower in self._cache.lower.items():
            if Tier.ABSENT not in tiers:
                break
            readable = lower.readable(keys)
            if not readable:
                continue
            for position, key in enumerate(keys):
                if key in readable and not tiers[position]:
                    tiers[position] = tier
        return bytes(tiers)
