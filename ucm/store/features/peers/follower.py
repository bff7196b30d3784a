"""Carries out the orders of all stores, also those from before this one began. See `orders.py`."""

import re
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import xxhash

from ucm import runtime
from ucm.store import catalog
from ucm.store.catalog import ChunkFilter
from ucm.store.chunk import Header, header_or_none
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.remote import backends
from ucm.store.features.erase import Eraser
from ucm.store.features.invalidation import Invalidator
from ucm.store.features.peers.directory import Beat, OrderId
from ucm.store.features.peers.membership import PeerMembership
from ucm.store.features.peers.wire import InvalidateOrder

MAX_STANDING = 256  # The chunks of this many erasures are refused, wherever they are read from.
RETRY_SECONDS = 60.0  # A disk from which not all could be deleted is tried again after this long.

Erasure = tuple[OrderId, ChunkFilter]


@dataclass
class _SweepResult:
    """What one sweep of the disk has done."""

    orders: set[OrderId] = field(default_factory=set)  # No earlier sweep had finished these.
    deleted: list[bytes] = field(default_factory=list)
    undeletable: list[bytes] = field(default_factory=list)
    failure: OSError | None = None  # Some file could not be read, or could not be deleted.


class OrderFollower(ChunkCheck):
    """Erases and invalidates as the heartbeats tell it to, and sets `PeerMembership.applied`."""

    def __init__(self, store: Dispatcher, membership: PeerMembership) -> None:
        self._store = store
        self._membership = membership
        checks = store.cache.checks
        self._eraser = next(each for each in checks if isinstance(each, Eraser))
        self._invalidator = next(each for each in checks if isinstance(each, Invalidator))
        self._joined_ms: int | None = None  # The time of the first heartbeat, by the directory.
        self._received: OrderId = (0, 0)
        # A peer that was not reached may still have erased chunks, which these filters select.
        self._standing: deque[ChunkFilter] = deque(maxlen=MAX_STANDING)
        self._on_disk: list[Erasure] = []  # The disk may still have the chunks of these.
        # These orders are older than this store. A sweep tells whether they were carried out.
        self._missed: dict[OrderId, ChunkFilter] = {}
        self._sweep: Future[_SweepResult] | None = None
        self._num_swept = 0  # The sweep that runs deletes for this many of `_on_disk`.
        self._sweep_at = 0.0
        checks.append(self)
        membership.on_beat.add(self._follow)

    @property
    def is_ready(self) -> bool:
        return not self._membership.is_catching_up

    def accepts_read(self, chunk: Chunk, header: Header, source: LowerTier) -> bool:
        if not self.is_ready:
            return False
        choices = [*self._standing, *(choice for _, choice in self._on_disk)]
        if not any(choice.matches(header) for choice in choices):
            return True
        source.invalidate([chunk.key])
        return False

    def tick(self) -> None:
        if self._sweep and self._sweep.done():
            self._end_sweep(self._sweep)
        if self._on_disk and not self._sweep and runtime.now() >= self._sweep_at:
            tiers = self._store.tiers
            self._num_swept = len(self._on_disk)
            sweep = partial(_sweep, tiers.disk_path, tiers.peer_directory, list(self._on_disk))
            self._sweep = runtime.spawn(sweep)
        if not self._on_disk and self._membership.applied != self._received:
            self._membership.applied = self._received
            self._membership.beat_soon()

    def _follow(self, beat: Beat) -> None:
        if self._joined_ms is None:
            self._joined_ms = beat.now_us // 1000
        old_choices = []
        for order_id, order in beat.orders:
            self._received = order_id
            if isinstance(order, InvalidateOrder):
                self._invalidator.learn(order.times)
            elif order:
                # An old order must spare what has been saved since. A new one trusts no date.
                choice = _until(order.choice, order_id)
                self._standing.append(choice)
                if order_id[0] < self._joined_ms:
                    old_choices.append(choice)
                    self._missed[order_id] = order.choice
                else:
                    choice = order.choice
                    self._eraser.erase(choice, pretend=False)
                    self._store.hooks.erase.run(choice)
                if self._store.disk:
                    self._on_disk.append((order_id, choice))
        if old_choices:
            self._catch_up(old_choices)

    def _catch_up(self, choices: list[ChunkFilter]) -> None:
        """Erase from memory for old orders. Few of them match anything, so look only once."""
        memory = self._store.cache.memory
        latest_ns = max(choice.before_ns or 0 for choice in choices)
        old = [each for each in memory.chunks.values() if 0 < each.created_ns < latest_ns]
        headers = [header_or_none(memory.slot(chunk)) for chunk in old]
        for choice in choices:
            if any(map(choice.matches, headers)):
                self._eraser.erase(choice, pretend=False)

    def _end_sweep(self, sweep: Future[_SweepResult]) -> None:
        assert self._store.disk
        self._sweep = None
        error = sweep.exception()
        if not error:
            result = sweep.result()
            error = result.failure
            self._store.disk.forget(result.deleted)
            self._store.disk.invalidate(result.undeletable)
            for order_id in result.orders & self._missed.keys():
                self._store.hooks.erase.run(self._missed.pop(order_id))
        swept = self._on_disk[: self._num_swept]
        del self._on_disk[: self._num_swept]
        if error:
            # Later tries spare what has been saved since, or one bad file would stop all caching.
            self._on_disk[:0] = [(order_id, _until(choice, order_id)) for order_id, choice in swept]
            self._sweep_at = runtime.now() + RETRY_SECONDS
            self._store.monitor.note("erase_errors", f"cannot delete what a peer erased: {error}")


def _until(choice: ChunkFilter, order_id: OrderId) -> ChunkFilter:
    """Return a filter for those of the chunks that were saved before the order was given."""
    until_ns = (order_id[0] + 1) * 10**6
    if choice.before_ns is not None:
        until_ns = min(until_ns, choice.before_ns)
    return choice._replace(before_ns=until_ns)


def _sweep(folders: Sequence[str], url: str, erasures: list[Erasure]) -> _SweepResult:
    """Delete the files that the erasures select. This blocks.

    Each folder keeps the id of the last order for which it was swept, so that a restart does not
    read all headers again.
    """
    name = f"erased-{xxhash.xxh64_hexdigest(backends.public(url).encode())}"
    result = _SweepResult()
    for folder in folders:
        mark = Path(folder, name)
        swept = _read_mark(mark)
        due = {order_id: choice for order_id, choice in erasures if order_id > swept}
        if not due:
            continue
        result.orders.update(due)
        failure = _sweep_folder(folder, list(due.values()), result)
        if failure:
            result.failure = failure
            continue
        with suppress(OSError):  # Without the mark, the next start only sweeps again.
            mark.write_text("{}-{}\n".format(*erasures[-1][0]))
    return result


def _sweep_folder(folder: str, choices: list[ChunkFilter], result: _SweepResult) -> OSError | None:
    """Delete all that can be deleted, and return the last error, if there was any."""
    failure = None
    for entry in catalog.entries([folder]):
        if not any(choice.matches(entry.header) for choice in choices):
            failure = entry.failure or failure  # A file that cannot be read may be anyone's.
            continue
        try:
            Path(entry.path).unlink(missing_ok=True)
            result.deleted.append(entry.key)
        except OSError as error:
            result.undeletable.append(entry.key)
            failure = error
    return failure


def _read_mark(path: Path) -> OrderId:
    with suppress(OSError), path.open("rb") as file:
        match = re.fullmatch(rb"([0-9]+)-([0-9]+)\n", file.read(64))
        if match:
            return int(match[1]), int(match[2])
    return 0, 0
