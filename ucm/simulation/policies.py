"""UCM's eviction policy, and the policies that it is compared with, as a replay drives them.

All take a request's blocks from its last to its first, so that a chain leaves from its end. That is
kinder to LRU, S3-FIFO and ARC than their textbook forms, which know nothing of chains.
"""

import heapq
from collections import OrderedDict
from typing import Protocol

from ucm.simulation.requests import Trace, TraceRequest
from ucm.store.core.eviction.history import Run, UseHistory
from ucm.store.core.eviction.order import EvictionOrder

Queue = OrderedDict[int, int]  # Keys with the oldest first. Only S3-FIFO uses the values.


class Policy(Protocol):
    """Decides what one tier evicts."""

    def use(self, request: TraceRequest) -> None:
        """Note that the tier has taken in the request's blocks and tails."""

    def evict(self) -> int | None:
        """Name the next key to go. It may be gone already."""


def keys_from_the_end(request: TraceRequest) -> list[int]:
    """The request's tails, and then its blocks from the last to the first."""
    return [tail.key for tail in request.tails] + request.blocks[::-1]


class Lru:
    """Evicts the key that was used longest ago."""

    def __init__(self) -> None:
        self.queue: Queue = OrderedDict()

    def use(self, request: TraceRequest) -> None:
        queue = self.queue
        for key in keys_from_the_end(request):
            queue[key] = 0
            queue.move_to_end(key)

    def evict(self) -> int:
        return self.queue.popitem(last=False)[0]


class Learner:
    """The history that UCM's tiers share, with the runs of the latest request."""

    def __init__(self, kept: int) -> None:
        """`kept` is the number of blocks that the largest tier holds."""
        self.history: UseHistory[int] = UseHistory()
        self.runs: list[Run[int]] = []
        self._kept = kept

    def use(self, request: TraceRequest, now: float) -> None:
        """Call this before any tier takes the request in."""
        tails = [tail.key for tail in request.tails]
        self.runs = self.history.use(
            request.blocks, tails, request.reply, now, self._kept, request.session
        )


class UcmPolicy:
    """Evicts as the store's tiers do: first what the policy has forgotten, and then by score."""

    def __init__(self, learner: Learner) -> None:
        self.order = EvictionOrder(learner.history)
        self._learner = learner
        self._by_use = Lru()

    def use(self, request: TraceRequest) -> None:
        self.order.add(self._learner.runs)
        self._by_use.use(request)

    def take_back(self, key: int, is_free: bool) -> bool:
        """Whether the tier should hold again a key that it has given up. If so, it is noted.

        With `is_free`, the room for it would cost no hit.
        """
        history = self._learner.history
        run = history.run_of(key)
        if not run or not (is_free or self.order.outranks_victim(key, history.now)):
            return False
        self.order.add([run])
        self._by_use.queue.setdefault(key, 0)
        return True

    def evict(self) -> int | None:
        by_use = self._by_use.queue
        key: int | None = next(iter(by_use))
        if key is not None and self.order.ranks(key):
            key = self.order.pop(self._learner.history.now)
        if key is not None:
            by_use.pop(key, None)
        return key


class S3Fifo:
    """Yang et al., SOSP 2023. A new key gets a tenth of the room, in which to be used again."""

    def __init__(self, capacity: int) -> None:
        self._small_room = capacity / 10
        self._ghost_room = capacity * 9 // 10
        # The first two queues count each key's uses. The ghosts are keys that have been evicted.
        self._small: Queue = OrderedDict()
        self._main: Queue = OrderedDict()
        self._ghosts: Queue = OrderedDict()

    def use(self, request: TraceRequest) -> None:
        for key in keys_from_the_end(request):
            queue = self._main if key in self._main else self._small
            if key in queue:
                queue[key] = min(queue[key] + 1, 3)
            elif self._ghosts.pop(key, None) is None:
                self._small[key] = 0
            else:
                self._main[key] = 0

    def evict(self) -> int:
        while True:
            is_small = len(self._small) >= self._small_room or not self._main
            key, uses = (self._small if is_small else self._main).popitem(last=False)
            if not uses:
                break
            self._main[key] = 0 if is_small else uses - 1
        if is_small:
            self._ghosts[key] = 0
            if len(self._ghosts) > self._ghost_room:
                self._ghosts.popitem(last=False)
        return key


class Arc:
    """Megiddo and Modha, FAST 2003. Keys used once and keys used again each have an LRU list, and
    the list whose evicted keys come back grows."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._target = 0.0  # The length that `_once` should have.
        self._once: Queue = OrderedDict()
        self._again: Queue = OrderedDict()
        self._once_gone: Queue = OrderedDict()
        self._again_gone: Queue = OrderedDict()

    def use(self, request: TraceRequest) -> None:
        lists = (self._once, self._again, self._once_gone, self._again_gone)
        for key in keys_from_the_end(request):
            once = len(self._once_gone)
            again = len(self._again_gone)
            if key in self._once_gone:
                self._target = min(self._target + max(again / once, 1), self._capacity)
            elif key in self._again_gone:
                self._target = max(self._target - max(once / again, 1), 0)
            known = any(each.pop(key, None) is not None for each in lists)
            (self._again if known else self._once)[key] = 0

    def evict(self) -> int:
        from_once = len(self._once) > self._target or not self._again
        key, _ = (self._once if from_once else self._again).popitem(last=False)
        (self._once_gone if from_once else self._again_gone)[key] = 0
        held = len(self._once) + len(self._again)
        if held <= self._capacity:
            while self._once_gone and len(self._once) + len(self._once_gone) > self._capacity:
                self._once_gone.popitem(last=False)
        while len(self._once_gone) + len(self._again_gone) > max(self._capacity, held):
            (self._again_gone or self._once_gone).popitem(last=False)
        return key


class Belady:
    """Knows the future, and evicts what is needed last. No real policy can do better."""

    def __init__(self, trace: Trace) -> None:
        # For each request, from the last to the first, this has the next use of each of its keys.
        self._next_uses: list[list[int]] = []
        soonest: dict[int, int] = {}
        never = len(trace.requests)
        for number, request in reversed(list(enumerate(trace.requests))):
            self._next_uses.append([soonest.get(key, never) for key in keys_from_the_end(request)])
            needed = request.blocks[: request.tokens // trace.block_tokens]
            soonest.update(dict.fromkeys([*needed, *(t.key for t in request.passed)], number))
        self._uses: dict[int, int] = {}
        self._heap: list[tuple[int, int, int]] = []

    def use(self, request: TraceRequest) -> None:
        uses = list(zip(keys_from_the_end(request), self._next_uses.pop(), strict=True))
        for place, (key, use) in enumerate(uses, -len(uses)):
            self._uses[key] = use
            heapq.heappush(self._heap, (-use, place, key))
        if len(self._heap) > 4 * len(self._uses):  # Most entries are for uses that have passed.
            self._heap = [each for each in self._heap if self._uses.get(each[2]) == -each[0]]
            heapq.heapify(self._heap)

    def evict(self) -> int | None:
        use, _, key = heapq.heappop(self._heap)
        if self._uses.get(key) != -use:
            return None
        del self._uses[key]
        return key


UCM = "ucm"
UCM_WITH_COPIES = "ucm-copies"  # It keeps in memory also what the device holds.
BOUND = "belady"
POLICIES = (UCM, "lru", "s3fifo", "arc", BOUND)


def make_policy(name: str, trace: Trace, capacity: int, learner: Learner | None) -> Policy:
    """For a tier of so many blocks. Only UCM's policy has a `learner`."""
    if learner:
        return UcmPolicy(learner)
    if name == "s3fifo":
        return S3Fifo(capacity)
    if name == "arc":
        return Arc(capacity)
    return Belady(trace) if name == BOUND else Lru()
