"""Remembers which request used each chunk last, and teaches the reuse model what came of that.

Consecutive chunks of a request that have so far been used alike form a *run*. The policy scores
runs, so its work depends little on the length of a prompt. The history also covers chunks that were
evicted, because their return is what shows that they should have stayed.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Generic, TypeVar

from cachetools import LRUCache

from ucm.store.core.eviction import features
from ucm.store.core.eviction.features import Branch, Past, RequestShape, RunKind
from ucm.store.core.eviction.reuse import (
    BIN_ENDS,
    BIN_SECONDS,
    BIN_STARTS,
    BINS,
    ReuseModel,
    Terms,
    age_in_bins,
)

Key = TypeVar("Key", bound=Hashable)

# The history covers four times the chunks that the tiers hold, within these limits.
MIN_CHUNKS = 100_000
MAX_CHUNKS = 400_000
MAX_RUNS = 30_000
MAX_SESSIONS = 20_000
MAX_OBSERVATIONS = 200  # One request has the model learn from so many waiting runs at most.
GAP_WEIGHT = 0.3  # The latest gap between two uses has at least this weight in their mean.
REQUESTS_AVERAGED = 1000  # The mean size of a request follows about so many of them.


@dataclass(eq=False, slots=True)
class Run(Generic[Key]):
    """Chunks with the same past that one request has used, and no later one."""

    keys: list[Key]  # In the order of the prompt. It is empty once all are reused or forgotten.
    num_ends: int  # So many of the last keys are tails, windows or states.
    used_at: float
    request: int  # The number of its request.
    kind: RunKind
    past: Past
    terms: Terms
    weight: float  # What each of its chunks counts for when the model learns.
    next: "Run[Key] | None" = None  # The run that follows it in its request.
    branch: Branch = Branch.NONE
    stamped_ns: int = 0  # This is `used_at` by the clock that dates the disk's files.
    waited_bins: int = 0  # The model has learned that the run went unused in so many bins.
    # Its score falls along a line within each bin. These are the bin and that line's two ends.
    scored_bin: int = -1
    scores: tuple[float, float] = (0.0, 0.0)


@dataclass(slots=True)
class _Stretch(Generic[Key]):
    """Keys of the current request that will form one run."""

    keys: list[Key]
    past: Past
    earlier_request: int = -1  # The request that had used them last, if there was one.
    continues: bool = False  # The current request is the next turn of that request, or nearly.


class UseHistory(Generic[Key]):
    """One history serves all tiers. Times are seconds on any clock that does not go back."""

    def __init__(self, fraction: float = 1.0) -> None:
        """A history that is told of only a `fraction` of all chunks remembers fewer of them."""
        self._min_chunks = MIN_CHUNKS * fraction
        self.model = ReuseModel()
        self.now = 0.0  # The time of the latest request.
        self.requests = 0
        self._run_of: dict[Key, Run[Key]] = {}
        self._runs: OrderedDict[Run[Key], None] = OrderedDict()  # The oldest comes first.
        self._waiting: list[deque[Run[Key]]] = [deque() for _ in range(BINS)]  # By `waited_bins`.
        self._turns: LRUCache[Hashable, int] = LRUCache(MAX_SESSIONS)
        self._mean_chunks = 0.0

    def run_of(self, key: Key) -> Run[Key] | None:
        """None unless a request that has ended, and is still remembered, has used the chunk."""
        return self._run_of.get(key)

    def use(
        self,
        chain: Sequence[Key],
        ends: Sequence[Key],
        reply_tokens: int,
        now: float,
        kept: int,
        session: Hashable = None,
    ) -> list[Run[Key]]:
        """Note a request that has ended, and return its runs in the order of its prompt.

        `chain` has its whole chunks. `ends` has those that its next turn's chain will not hold,
        such as a tail. `kept` is the number of chunks in the largest tier,
        and `session` names the request's chat or agent, if its client does.
        """
        self.now = now
        self.requests += 1
        self._learn_from_waiting()
        chain = list(dict.fromkeys(chain))
        ends = list(dict.fromkeys([*chain, *ends]))[len(chain) :] if ends else []
        count = len(chain) + len(ends)
        if not count:
            return []
        self._mean_chunks += (count - self._mean_chunks) / min(self.requests, REQUESTS_AVERAGED)
        stretches = list(self._split(chain))
        new = sum(len(each.keys) for each in stretches if each.earlier_request < 0)
        shape = RequestShape(len(chain), new, max(reply_tokens, 0), self._count_turn(session))
        if new and len(stretches) > 1 and stretches[-2].continues:
            # The new chunks of a further turn will return with the rest of their conversation.
            added = stretches.pop()
            stretches[-1].keys += added.keys
        for earlier, keys in groupby(ends, self._run_of.get):
            if earlier:
                self._take(earlier, list(keys))
        runs = self._add_runs(stretches or [_Stretch([], Past())], list(ends), shape)
        most_chunks = min(max(4 * kept, self._min_chunks), MAX_CHUNKS)
        while len(self._run_of) > most_chunks or len(self._runs) > MAX_RUNS:
            self._forget(next(iter(self._runs)))
        return runs

    def score(self, run: Run[Key], now: float) -> float:
        """The run with the lowest score is the first to evict."""
        age = age_in_bins(now - run.used_at)
        age_bin = int(age)
        if run.scored_bin != age_bin:
            run.scored_bin = age_bin
            run.scores = self.model.scores(run.terms, age_bin)
        start, end = run.scores
        return start + (age - age_bin) * (end - start)

    def grade(self, run: Run[Key]) -> int:
        """How likely a run is to be used again: 0 is usual for a new prompt, 2 is twice that."""
        if not self.model.has_seen_a_use:
            return 0
        usual = self.model.total_hazard(self.model.terms(features.describe_kind(RunKind.NEW)))
        return round(2 * math.log2(self.model.total_hazard(run.terms) / usual))

    def _split(self, chain: Sequence[Key]) -> Iterator[_Stretch[Key]]:
        """Group a chain's keys by their past, and take them out of their earlier runs."""
        groups = [(run, list(keys)) for run, keys in groupby(chain, self._run_of.get)]
        stretch: _Stretch[Key] | None = None
        for earlier, keys in groups:
            following = self._reuse(earlier, keys) if earlier else _Stretch(keys, Past())
            # Runs that return together again become one, or a long chat would have one a turn.
            is_settled = earlier and earlier.past.returns
            if stretch and is_settled and stretch.earlier_request == following.earlier_request:
                stretch.keys += keys
                stretch.continues = following.continues
                continue
            if stretch:
                yield stretch
            stretch = following
        if stretch:
            yield stretch

    def _reuse(self, earlier: Run[Key], keys: list[Key]) -> _Stretch[Key]:
        """The current request uses these keys of an earlier run."""
        fraction = len(keys) / max(len(earlier.keys) - earlier.num_ends, 1)
        continues = earlier.next is None and fraction > 0.75
        returns, mean_gap, _ = earlier.past
        gap = age_in_bins(self.now - earlier.used_at)
        mean_gap += max(GAP_WEIGHT, 1 / (returns + 1)) * (gap - mean_gap)
        self._take(earlier, keys)
        if earlier.keys and not earlier.branch:
            earlier.branch = _branch_after(fraction)
            branch = features.describe_branch(earlier.kind, earlier.branch)
            earlier.terms = earlier.terms + self.model.terms(branch)
            earlier.scored_bin = -1
        return _Stretch(keys, Past(returns + 1, mean_gap, gap), earlier.request, continues)

    def _take(self, run: Run[Key], keys: list[Key]) -> None:
        """Learn that these keys of a run have been used again, and remove them from it."""
        age = self.now - run.used_at
        age_bin = int(age_in_bins(age))
        weight = len(keys) * run.weight
        if weight:
            for skipped in range(run.waited_bins, age_bin):  # `_learn_from_waiting` is behind.
                self.model.learn(run.terms, skipped, 1.0, False, weight)
            waited = min(max(age - BIN_STARTS[age_bin], 0.0) / BIN_SECONDS[age_bin], 1.0)
            self.model.learn(run.terms, age_bin, waited, True, weight)
        if run.keys[: len(keys)] == keys:
            run.keys = run.keys[len(keys) :]
        else:
            taken = set(keys)
            run.keys = [key for key in run.keys if key not in taken]
        if not run.keys:
            self._drop(run)

    def _add_runs(
        self, stretches: list[_Stretch[Key]], ends: list[Key], shape: RequestShape
    ) -> list[Run[Key]]:
        runs: list[Run[Key]] = []
        following: Run[Key] | None = None
        for stretch in reversed(stretches):  # The start of a prompt counts as used last.
            own_ends = [] if following else ends
            keys = stretch.keys + own_ends
            if not stretch.past.returns:
                kind = RunKind.NEW
            else:
                kind = RunKind.SHARED_PREFIX if following else RunKind.CONVERSATION
            if shape.chunks:
                described = features.describe(kind, stretch.past, shape, len(stretch.keys))
                weight = 1 / self._mean_chunks
            else:
                # Without whole chunks, nothing shows that the next turn went on from these.
                described = features.COMMON
                weight = 0.0
            terms = self.model.terms(described)
            run = Run(
                keys, len(own_ends), self.now, self.requests, kind, stretch.past, terms, weight
            )
            run.next = following
            following = run
            self._run_of.update(dict.fromkeys(keys, run))
            self._runs[run] = None
            if weight:
                self._waiting[0].append(run)
            runs.append(run)
        return runs[::-1]

    def _learn_from_waiting(self) -> None:
        """Teach the model of the runs that have passed the end of a bin without a use."""
        left = MAX_OBSERVATIONS
        for age_bin, queue in enumerate(self._waiting):
            used_before = self.now - BIN_ENDS[age_bin]
            while queue and left:
                run = queue[0]
                if run.keys and run.used_at > used_before:
                    break
                queue.popleft()
                if not run.keys:
                    continue
                left -= 1
                self.model.learn(run.terms, age_bin, 1.0, False, len(run.keys) * run.weight)
                run.waited_bins = age_bin + 1
                if run.waited_bins < BINS:
                    self._waiting[run.waited_bins].append(run)
            if len(queue) > 2 * MAX_RUNS:  # Empty runs have piled up behind one that still waits.
                self._waiting[age_bin] = deque(run for run in queue if run.keys)

    def _count_turn(self, session: Hashable) -> int:
        if session is None:
            return 0
        self._turns[session] = self._turns.get(session, 0) + 1
        return self._turns[session]

    def _forget(self, run: Run[Key]) -> None:
        for key in run.keys:
            del self._run_of[key]
        self._drop(run)

    def _drop(self, run: Run[Key]) -> None:
        """The queues and the tiers' orders let go of an empty run when they next meet it."""
        run.keys = []
        run.terms = []
        del self._runs[run]


def _branch_after(fraction: float) -> Branch:
    """For a run of whose whole chunks a request has used this fraction."""
    if fraction >= 1:
        return Branch.ONLY_ENDS
    if fraction > 0.75:
        return Branch.LATE
    return Branch.MIDWAY if fraction > 0.25 else Branch.EARLY
