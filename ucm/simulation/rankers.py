"""UCM's eviction policy, and the yardsticks beside it, as a replay drives them.

All take a request's blocks from its last to its first, so that a chain leaves from its end. That is
kinder to the yardsticks than their textbook forms, which know nothing of chains.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from itertools import takewhile
from typing import Protocol

from xxhash import xxh32_intdigest

from ucm.simulation.trace import Request, Trace
from ucm.store.core.eviction.levels import LevelledLru, Worths, levels_of
from ucm.store.core.eviction.policy import Origin, Policy, Run

Queue = OrderedDict[int, int]  # Keys, oldest first.


class Ranker(Protocol):
    def use(self, request: Request, kept: int) -> None:
        """The tier has taken in the request's blocks and tails, and will hold `kept` keys."""

    def evict(self) -> int | None:
        """The next key to go. It may be gone already."""


def _backwards(request: Request) -> Iterator[int]:
    yield from (tail.key for tail in request.tails)
    yield from reversed(request.blocks)


class Learned:
    def __init__(self) -> None:
        self.policy: Policy[int] = Policy()
        self.runs: list[Run[int]] = []  # Of the last request.
        self.on_disk: Container[int] = ()

    def use(self, request: Request, kept: int) -> None:
        returned = len(list(takewhile(self.on_disk.__contains__, request.blocks)))
        tails, origin = [t.key for t in request.tails], Origin(0, request.session, returned)
        self.runs = self.policy.use(request.blocks, request.reply, kept, tails, origin)

    def evict(self) -> int | None:
        return self.policy.evict()


class LearnedDisk:
    """Behind `Learned`, whose grades it takes. Its time is counted in requests."""

    def __init__(self, memory: Learned) -> None:
        self._worths: Worths[int] = Worths(lambda key: xxh32_intdigest(b"%d" % key) / 2**32)
        self._memory, self._order, self._now = memory, LevelledLru(self._worths), 0
        memory.on_disk = self._order.levels

    def use(self, request: Request, kept: int) -> None:
        levels, self._now = levels_of(self._memory.runs), self._now + 1
        self._worths.use(levels, self._now, kept)
        self._order.use({key: levels[key] for key in [*_backwards(request)][::-1]}, self._now)

    def evict(self) -> int:
        return self._order.evict(self._now)


class Lru:
    def __init__(self) -> None:
        self._queue: Queue = OrderedDict()

    def use(self, request: Request, kept: int) -> None:
        for key in _backwards(request):
            self._queue[key] = 0
            self._queue.move_to_end(key)

    def evict(self) -> int:
        return self._queue.popitem(last=False)[0]


class S3Fifo:
    """Yang et al., SOSP 2023. A new key gets a tenth of the room, in which to be used again."""

    def __init__(self, capacity: int) -> None:
        self._small_room, self._ghost_room = capacity / 10, capacity * 9 // 10
        self._small: Queue = OrderedDict()  # With their uses, as the next.
        self._main: Queue = OrderedDict()
        self._ghosts: Queue = OrderedDict()

    def use(self, request: Request, kept: int) -> None:
        for key in _backwards(request):
            queue = self._main if key in self._main else self._small
            if key in queue:
                queue[key] = min(queue[key] + 1, 3)
            else:
                (self._small if self._ghosts.pop(key, None) is None else self._main)[key] = 0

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
        self._capacity, self._target = capacity, 0.0  # The length that `_once` should have.
        self._once: Queue = OrderedDict()
        self._again: Queue = OrderedDict()
        self._once_gone: Queue = OrderedDict()
        self._again_gone: Queue = OrderedDict()

    def use(self, request: Request, kept: int) -> None:
        lists = (self._once, self._again, self._once_gone, self._again_gone)
        for key in _backwards(request):
            once, again = len(self._once_gone), len(self._again_gone)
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
        if (held := len(self._once) + len(self._again)) <= self._capacity:
            while self._once_gone and len(self._once) + len(self._once_gone) > self._capacity:
                self._once_gone.popitem(last=False)
        while len(self._once_gone) + len(self._again_gone) > max(self._capacity, held):
            (self._again_gone or self._once_gone).popitem(last=False)
        return key


class Belady:
    """It knows the future, and evicts what is needed last."""

    def __init__(self, trace: Trace) -> None:
        soonest: dict[int, int] = {}
        self._next_uses: list[list[int]] = []  # Of each request's keys, the last request first.
        never = len(trace.requests)
        for number, request in reversed(list(enumerate(trace.requests))):
            self._next_uses.append([soonest.get(key, never) for key in _backwards(request)])
            needed = request.blocks[: request.tokens // trace.block_tokens]
            soonest.update(dict.fromkeys([*needed, *(t.key for t in request.passed)], number))
        self._uses: dict[int, int] = {}
        self._heap: list[tuple[int, int, int]] = []

    def use(self, request: Request, kept: int) -> None:
        uses = list(zip(_backwards(request), self._next_uses.pop(), strict=True))
        for place, (key, use) in enumerate(uses, -len(uses)):
            self._uses[key] = use
            heapq.heappush(self._heap, (-use, place, key))

    def evict(self) -> int | None:
        use, _, key = heapq.heappop(self._heap)
        return key if self._uses.get(key) == -use else None


# Each is made for a trace, and a capacity in blocks.
RANKERS: dict[str, Callable[[Trace, int], Ranker]] = {
    "ucm": lambda trace, capacity: Learned(),
    "lru": lambda trace, capacity: Lru(),
    "s3fifo": lambda trace, capacity: S3Fifo(capacity),
    "arc": lambda trace, capacity: Arc(capacity),
    "belady": lambda trace, capacity: Belady(trace),
}
