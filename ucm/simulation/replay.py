"""Replays a trace through the device's cache, memory, and a disk behind that.

As in the store, every save goes to both memory and the disk, unless the disk has a budget for
writes. A hit may take each block from any of the three.
"""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from ucm.simulation.policies import (
    BOUND,
    UCM,
    UCM_WITH_COPIES,
    Learner,
    Lru,
    Policy,
    UcmPolicy,
    make_policy,
)
from ucm.simulation.requests import Trace, TraceRequest
from ucm.store.features.write_budget.budget import DAY, Budget

Watch = Callable[[Sequence[TraceRequest]], Iterable[TraceRequest]]


class ReplayResult(NamedTuple):
    """What one policy has hit at one set of sizes. Rates are fractions of the tokens asked for."""

    blocks: int  # The size of memory.
    policy: str
    hit_rate: float  # This counts the hits of the device, of memory and of the disk.
    disk_blocks: int
    memory_hit_rate: float  # This counts the hits of the device and of memory.
    disk_writes: float  # The blocks that were written to the disk.
    device_blocks: int
    device_hit_rate: float


class SimulatedTier:
    """A tier that holds keys, up to `capacity` blocks. A tail takes only the room of its tokens."""

    def __init__(self, policy: Policy, capacity: int, block_tokens: int) -> None:
        self.policy = policy
        self.kept: dict[int, int] = {}  # This has the tokens of each key.
        self.written_tokens = 0
        self.expendable: OrderedDict[int, None] = OrderedDict()  # These keys are evicted first.
        self._free_tokens = capacity * block_tokens
        self._block_tokens = block_tokens

    def lacks(self, request: TraceRequest) -> dict[int, int]:
        """The request's keys that the tier does not hold, each with its tokens."""
        kept = self.kept
        size = self._block_tokens
        new = {key: size for key in request.blocks if key not in kept}
        return new | {key: stop % size for stop, key in request.tails if key not in kept}

    def save(self, request: TraceRequest) -> None:
        """Take in a request's keys. The tier may then be over its size, until `evict`."""
        self.add(self.lacks(request))
        self.policy.use(request)

    def add(self, new: dict[int, int]) -> None:
        self.kept |= new
        self.written_tokens += sum(new.values())
        self._free_tokens -= sum(new.values())

    def could_spare(self, tokens: int) -> bool:
        """Whether so many more tokens would fit, once all expendable keys have gone."""
        return self._free_tokens + len(self.expendable) * self._block_tokens >= tokens

    def evict(self) -> list[int]:
        """Evict down to the tier's size, and return the keys that have gone."""
        gone = []
        while self._free_tokens < 0:
            key = self.expendable.popitem(last=False)[0] if self.expendable else self.policy.evict()
            if key is not None and key in self.kept:
                self._free_tokens += self.kept.pop(key)
                gone.append(key)
        return gone


def replay(
    trace: Trace,
    policy: str,
    blocks: int,
    disk_blocks: int = 0,
    disk_writes: float | None = None,
    device_blocks: int = 0,
    watch: Watch = iter,
) -> ReplayResult:
    """Replay a trace with so many blocks of memory, of disk and of the device's own cache.

    `disk_writes` is the disk's budget in blocks, as if the trace lasted a day. `watch` gets the
    requests and yields them, so that it can show progress.
    """
    size = trace.block_tokens
    learner = Learner(max(blocks, disk_blocks)) if policy in (UCM, UCM_WITH_COPIES) else None

    def tier(capacity: int, above: int) -> SimulatedTier:
        if policy == BOUND:  # A bound must allow for tiers that hold nothing twice.
            capacity += above
        return SimulatedTier(make_policy(policy, trace, capacity, learner), capacity, size)

    device = SimulatedTier(Lru(), device_blocks, size)
    memory = tier(blocks, above=device_blocks)
    disk = tier(disk_blocks, above=device_blocks + blocks) if disk_blocks else None
    budget = Budget(disk_writes * size) if disk_writes and policy != BOUND else None
    # The store relies on its disk for what the device holds, if that is as large as memory.
    spares_copies = policy == UCM and (not disk or disk_blocks >= blocks)
    holders = [device.kept, memory.kept, disk.kept if disk else {}]
    asked = 0
    hit = 0
    on_device = 0
    in_memory = 0
    for number, request in enumerate(watch(trace.requests)):
        if device_blocks and request.asked is not None:  # Forget the device that was recorded.
            request = request._replace(asked=range(request.asked.stop))
        asked += len(request.wanted)
        for key, tokens in _hit(request, holders, size).items():
            hit += tokens
            if key in device.kept:
                on_device += tokens
            elif key in memory.kept:
                in_memory += tokens

        if learner:
            learner.use(request, number if request.time is None else request.time)
        memory.save(request)
        if disk:
            if budget:
                budget.left = budget.refilled(budget.left, DAY / len(trace.requests))
            disk.save(_admitted(request, learner, disk, budget) if budget else request)
            disk.evict()
        if device_blocks:
            device.save(request._replace(tails=()))  # vLLM caches only whole blocks.
            evicted = device.evict()
            if spares_copies:
                _spare_copies(memory, request, evicted, disk.kept if disk else None, size)
        memory.evict()
    return ReplayResult(
        blocks=blocks,
        policy=policy,
        hit_rate=hit / asked,
        disk_blocks=disk_blocks,
        memory_hit_rate=(on_device + in_memory) / asked,
        disk_writes=disk.written_tokens / size if disk else 0.0,
        device_blocks=device_blocks,
        device_hit_rate=on_device / asked,
    )


def _spare_copies(
    memory: SimulatedTier,
    request: TraceRequest,
    evicted: list[int],
    on_disk: Container[int] | None,
    size: int,
) -> None:
    """Let memory give up first what the device holds, and read back what the device has `evicted`.

    Where no disk is replayed, `on_disk` is None, and stands for a disk that has everything.
    """
    assert isinstance(memory.policy, UcmPolicy)
    for key in reversed(request.blocks):
        if on_disk is None or key in on_disk:
            memory.expendable[key] = None
    for key in evicted:
        memory.expendable.pop(key, None)
        is_readable = on_disk is None or key in on_disk
        if key in memory.kept or not is_readable:
            continue
        if memory.policy.take_back(key, is_free=memory.could_spare(size)):
            memory.add({key: size})


def _admitted(
    request: TraceRequest, learner: Learner | None, disk: SimulatedTier, budget: Budget
) -> TraceRequest:
    """The part of a request that the disk has or gets. Other policies take what comes first."""
    lacking = disk.lacks(request)
    graded = [(0, list(lacking))]
    if learner:
        graded = [
            (learner.history.grade(run), [key for key in run.keys if key in lacking])
            for run in learner.runs
        ]
    admitting = True
    for grade, keys in graded:
        if admitting and keys:
            admitting = budget.wants(grade, sum(lacking[key] for key in keys))
        for key in keys:
            admitting = admitting and budget.affords(lacking[key])
            if admitting:
                budget.left -= lacking.pop(key)
    return request._replace(
        blocks=[key for key in request.blocks if key not in lacking],
        tails=[tail for tail in request.tails if tail.key not in lacking],
    )


def _hit(request: TraceRequest, holders: Sequence[Container[int]], size: int) -> dict[int, int]:
    """The tokens that each key gives: a run of whole blocks, and perhaps a tail after them."""
    device, memory, disk = holders
    start = request.wanted.start
    stop = request.wanted.stop
    pieces: dict[int, int] = {}
    at = start // size * size
    for key in request.blocks[start // size : request.tokens // size]:
        if key not in memory and key not in disk and key not in device:
            break
        is_inside = start <= at and at + size <= stop
        pieces[key] = size if is_inside else max(min(at + size, stop) - max(at, start), 0)
        at += size
    tails = [t for t in request.passed if at < t.stop < at + size]
    tail = max((t for t in tails if t.key in memory or t.key in disk), default=None)
    if tail:
        pieces[tail.key] = max(min(tail.stop, stop) - max(at, start), 0)
    return pieces
