"""The order in which one tier gives up its chunks: the run with the lowest score goes first.

A *run* is some consecutive chunks of a prompt, which are scored together. Scores change as runs age
and as the policy learns, so no sorted structure would stay right. The order keeps a few candidates
instead. Each time that it ranks them, it scores some further runs in turn.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic

from ucm.store.core.eviction.history import Key, Run, UseHistory

SWEEP = 32  # Each ranking scores so many further runs.
CANDIDATES = 24  # So many runs with the lowest scores stay for the next ranking.
RANKING_SECONDS = 1.0  # The candidates are ranked anew after this time, or when a run is added.
# A tier may have lost any number of keys, as to `ucm clear`. So that no eviction takes long, it
# passes over only so many, and then takes its least recently used chunk.
MAX_TRIES = 2048


class EvictionOrder(Generic[Key]):
    """It never learns what a tier has lost by other means, so a key that it names may be gone."""

    def __init__(self, history: UseHistory[Key]) -> None:
        self._history = history
        self._evicted: dict[Run[Key], int] = {}  # For each run, how many of its last keys are gone.
        self._sweep: deque[Run[Key]] = deque()
        self._candidates: list[Run[Key]] = []  # Once they are ranked, the lowest comes last.
        self._ranked_at: float | None = None

    def ranks(self, key: Key) -> bool:
        """Whether `pop` can still name this key. A tier evicts other keys first, by their age."""
        run = self._history.run_of(key)
        return run is not None and self._has_keys(run)

    def add(self, runs: Iterable[Run[Key]]) -> None:
        """The tier holds these runs, or holds them again."""
        for run in runs:
            is_new = run not in self._evicted
            self._evicted[run] = 0
            if is_new:
                self._sweep.extend(self._take_turn(2))  # This tidies a tier that never evicts.
                self._candidates.append(run)  # A run that is worth little should go at once.
        self._sweep.extend(self._candidates[: -2 * CANDIDATES])
        del self._candidates[: -2 * CANDIDATES]
        self._ranked_at = None

    def pop(self, now: float) -> Key | None:
        """The next key to evict, or None if the order has none left."""
        while self._evicted:
            self._rank_if_stale(now)
            if not self._candidates:
                self._ranked_at = None
                continue
            run = self._last_behind(self._candidates[-1])
            if self._has_keys(run):
                self._evicted[run] += 1
                return run.keys[-self._evicted[run]]
            del self._evicted[self._candidates.pop()]
            if len(self._candidates) < CANDIDATES // 2 and self._sweep:
                self._ranked_at = None
        return None

    def next_keys(self, now: float) -> Iterator[Key]:
        """Pop keys until the caller has found one to evict, or has tried `MAX_TRIES`."""
        for _ in range(MAX_TRIES):
            key = self.pop(now)
            if key is None:
                return
            yield key

    def outranks_victim(self, key: Key, now: float) -> bool:
        """Whether a key that the tier has given up is worth more than the tier's next victim."""
        run = self._history.run_of(key)
        if run is None:
            return False
        self._rank_if_stale(now)
        score = self._history.score
        return not self._candidates or score(run, now) > score(self._candidates[-1], now)

    def _has_keys(self, run: Run[Key]) -> bool:
        return self._evicted.get(run, len(run.keys)) < len(run.keys)

    def _last_behind(self, run: Run[Key]) -> Run[Key]:
        """A chunk is useless without those before it, so the runs that follow go first."""
        last = run
        following = run.next if self._has_keys(run) else None
        while following:
            if self._has_keys(following):
                last = following
            following = following.next
        return last

    def _rank_if_stale(self, now: float) -> None:
        if self._ranked_at is not None and now - self._ranked_at < RANKING_SECONDS:
            return
        runs = self._keep_live(self._candidates) + self._take_turn(SWEEP)
        score = self._history.score
        runs.sort(key=lambda run: (score(run, now), run.request), reverse=True)
        self._sweep.extend(runs[:-CANDIDATES])
        self._candidates = runs[-CANDIDATES:]
        self._ranked_at = now

    def _take_turn(self, count: int) -> list[Run[Key]]:
        """Take the next runs out of the sweep."""
        sweep = self._sweep
        return self._keep_live([sweep.popleft() for _ in range(min(count, len(sweep)))])

    def _keep_live(self, runs: list[Run[Key]]) -> list[Run[Key]]:
        """Forget those of the runs of which the tier has nothing left."""
        live = []
        for run in runs:
            if self._evicted[run] < len(run.keys):
                live.append(run)
            else:
                del self._evicted[run]
        return live
