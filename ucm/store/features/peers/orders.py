"""Carries `ucm clear` and an audit's invalidations to all stores.

An *order* is left in the directory, where each store gets it with its next heartbeat. So a store
that is cut off or stopped carries it out when it is back. Its card says how far it has come.
"""

from collections import deque
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from ucm import runtime
from ucm.store import catalog, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.chunk import Header
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.session import IncomingCall
from ucm.store.features.erase import Eraser
from ucm.store.features.invalidation import MAX_INVALIDATIONS, Invalidator
from ucm.store.features.peers.directory import LIVE_SECONDS, Beat, Listed, OrderId
from ucm.store.features.peers.membership import Membership
from ucm.store.features.peers.wire import MAX_BATCH, EraseOrder, InvalidateOrder
from ucm.store.protocol import PeerStatus, StoreError

MAX_STANDING = 256  # The chunks of this many erasures are refused, wherever they are read from.
CONFIRM_SECONDS = 10.0  # The log names the peers that have not confirmed an invalidation by then.
RETRY_SECONDS = 60.0  # A disk from which not all could be deleted is tried again after this long.
NO_DIRECTORY = "the directory of peers does not answer"


class OrderPublisher:
    """Gives orders, and tells which stores have carried them out."""

    def __init__(self, store: Dispatcher, membership: Membership) -> None:
        self._monitor = store.monitor
        self._membership = membership
        self._unsent: deque[tuple[bytes, int]] = deque(maxlen=MAX_INVALIDATIONS)
        self._unconfirmed: OrderId | None = None  # The last invalidation that has been published.
        self._confirm_at = 0.0
        store.hooks.invalidate.add(self._invalidate)
        store.register(messages.ErasePeers, self._handle_erase)
        store.register(messages.ListPeers, self._handle_list)

    def tick(self) -> None:
        membership = self._membership
        if not membership.is_joined:
            return
        if self._unsent and not membership.jobs.count("order"):
            times = [self._unsent.popleft() for _ in range(min(len(self._unsent), MAX_BATCH))]
            publish = partial(membership.directory.publish, InvalidateOrder(times))
            membership.call("order", publish, partial(self._published, times))
        if self._unconfirmed and runtime.now() >= self._confirm_at:
            name_unreached = partial(self._name_unreached, self._unconfirmed)
            self._unconfirmed = None
            membership.call("list", membership.directory.list_stores, name_unreached)

    def _invalidate(self, times: list[tuple[bytes, int]]) -> None:
        self._unsent.extend(times)
        if not self._membership.is_joined:
            message = f"has told no peer of wrong chunks yet, because {NO_DIRECTORY}"
            self._monitor.note("unreached_peers", message)

    def _published(self, times: list[tuple[bytes, int]], order: OrderId | None) -> None:
        if order:
            self._unconfirmed = order
            self._confirm_at = runtime.now() + CONFIRM_SECONDS
        else:
            self._unsent.extend(times)

    def _name_unreached(self, order: OrderId, stores: dict[bytes, Listed] | None) -> None:
        if stores is None:
            self._unconfirmed = self._unconfirmed or order
            return
        unreached = [str(each.card) for each in stores.values() if each.card.applied < order]
        if unreached:
            message = f"has not reached these peers with wrong chunks' keys: {', '.join(unreached)}"
            self._monitor.note("unreached_peers", f"{message:.2000}")

    def _handle_erase(self, call: IncomingCall, message: messages.ErasePeers) -> None:
        publish = partial(self._membership.directory.publish, EraseOrder(message.choice))
        self._check_joined()
        self._membership.call("order", publish, partial(_reply, call))

    def _handle_list(self, call: IncomingCall, message: messages.ListPeers) -> None:
        def listed(stores: dict[bytes, Listed] | None) -> None:
            _reply(call, None if stores is None else list(map(_describe, stores.values())))

        self._check_joined()
        self._membership.call("list", self._membership.directory.list_stores, listed)

    def _check_joined(self) -> None:
        if not self._membership.is_joined:
            raise StoreError(NO_DIRECTORY)


class OrderFollower(ChunkCheck):
    """Carries out the orders of all stores, also those from before this one began."""

    def __init__(self, store: Dispatcher, membership: Membership) -> None:
        self._store = store
        self._membership = membership
        checks = store.cache.checks
        self._eraser = next(each for each in checks if isinstance(each, Eraser))
        self._invalidator = next(each for each in checks if isinstance(each, Invalidator))
        self._joined_ms: int | None = None  # The time of the first heartbeat, by the directory.
        self._received: OrderId = (0, 0)
        # A peer that was not reached may still have erased chunks, which these filters select.
        self._standing: deque[ChunkFilter] = deque(maxlen=MAX_STANDING)
        self._on_disk: list[ChunkFilter] = []  # The disk may still have the chunks of these.
        self._sweep: Future[list[bytes]] | None = None
        self._num_swept = 0  # The sweep that runs deletes for this many of `_on_disk`.
        self._sweep_at = 0.0
        checks.append(self)
        membership.on_beat.add(self._follow)

    def accepts_read(self, chunk: Chunk, header: Header, source: LowerTier) -> bool:
        if not any(choice.matches(header) for choice in (*self._standing, *self._on_disk)):
            return True
        source.invalidate([chunk.key])
        return False

    def tick(self) -> None:
        if self._sweep and self._sweep.done():
            self._end_sweep(self._sweep)
        if self._on_disk and not self._sweep and runtime.now() >= self._sweep_at:
            self._num_swept = len(self._on_disk)
            self._sweep = runtime.spawn(partial(self._delete_files, list(self._on_disk)))
        if not self._on_disk and self._membership.applied != self._received:
            self._membership.applied = self._received
            self._membership.beat_soon()

    def _follow(self, beat: Beat) -> None:
        if self._joined_ms is None:
            self._joined_ms = beat.now_us // 1000
        for order_id, order in beat.orders:
            if isinstance(order, InvalidateOrder):
                self._invalidator.learn(order.times)
            elif order:
                given_ms = order_id[0]
                self._erase(order.choice, given_ms, is_old=given_ms < self._joined_ms)
            self._received = order_id

    def _erase(self, choice: ChunkFilter, given_ms: int, is_old: bool) -> None:
        until_ns = (given_ms + 1) * 10**6
        if choice.before_ns is not None:
            until_ns = min(until_ns, choice.before_ns)
        earlier = choice._replace(before_ns=until_ns)
        self._standing.append(earlier)
        # An old order must spare what has been saved since. A new one trusts no chunk's date.
        if is_old:
            choice = earlier
        self._eraser.erase(choice, pretend=False)
        if not is_old:
            self._store.hooks.erase.run(choice)
        if self._store.disk:
            self._on_disk.append(choice)

    def _delete_files(self, choices: list[ChunkFilter]) -> list[bytes]:
        """Delete the files that any of the filters selects, and return their keys. This blocks."""
        deleted = []
        for entry in catalog.entries(self._store.tiers.disk_path):
            if any(choice.matches(entry.header) for choice in choices):
                Path(entry.path).unlink(missing_ok=True)
                deleted.append(entry.key)
        return deleted

    def _end_sweep(self, sweep: Future[list[bytes]]) -> None:
        assert self._store.disk
        self._sweep = None
        error = sweep.exception()
        if error:
            self._sweep_at = runtime.now() + RETRY_SECONDS
            self._store.monitor.note("erase_errors", f"cannot delete what a peer erased: {error}")
            return
        self._store.disk.forget(sweep.result())
        del self._on_disk[: self._num_swept]


def _describe(listed: Listed) -> PeerStatus:
    card = listed.card
    return PeerStatus(str(card), listed.silent_seconds <= LIVE_SECONDS, card.applied)


def _reply(call: IncomingCall, result: object) -> None:
    call.session.reply(call.id, result, NO_DIRECTORY if result is None else None)
