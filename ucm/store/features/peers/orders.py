"""Carries `ucm clear` and an audit's invalidations to all stores.

An *order* is left in the directory, where each store gets it with its next heartbeat. So a store
that is cut off or stopped carries it out when it is back. Its card says how far it has come.
This module gives orders, and `follower.py` carries them out.
"""

from collections import deque
from functools import partial

from ucm import runtime
from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.session import IncomingCall
from ucm.store.features.invalidation import MAX_INVALIDATIONS, Invalidator
from ucm.store.features.peers.directory import (
    LIVE_SECONDS,
    ORDER_SECONDS,
    ORDERS_PER_BEAT,
    Beat,
    Listed,
    OrderId,
)
from ucm.store.features.peers.membership import PeerMembership
from ucm.store.features.peers.wire import MAX_BATCH, EraseOrder, InvalidateOrder
from ucm.store.protocol import PeerStatus, StoreError

CONFIRM_SECONDS = 10.0  # The log names the peers that have not confirmed an invalidation by then.
NO_DIRECTORY = "the directory of peers does not answer"


class OrderPublisher:
    """Gives orders, and tells which stores have carried them out."""

    def __init__(self, store: Dispatcher, membership: PeerMembership) -> None:
        self._monitor = store.monitor
        self._membership = membership
        self._unsent: deque[tuple[bytes, int]] = deque(maxlen=MAX_INVALIDATIONS)
        self._unconfirmed: OrderId | None = None  # The last invalidation that has been published.
        self._confirm_at = 0.0
        invalidator = next(each for each in store.cache.checks if isinstance(each, Invalidator))
        # The store before this one may have ended before it could publish some of these.
        self._inherited = invalidator.invalidations.as_dict()
        membership.on_beat.add(self._publish_inherited)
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

    def _publish_inherited(self, beat: Beat) -> None:
        """Once all old orders have come, publish the recent invalidations that none of them has."""
        if not self._inherited:
            return
        for _, order in beat.orders:
            for key, time_ns in order.times if isinstance(order, InvalidateOrder) else ():
                if self._inherited.get(key, 0) <= time_ns:
                    self._inherited.pop(key, None)
        if len(beat.orders) < ORDERS_PER_BEAT:
            oldest_ns = beat.now_us * 1000 - ORDER_SECONDS * 10**9
            self._unsent.extend(each for each in self._inherited.items() if each[1] > oldest_ns)
            self._inherited = {}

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


def _describe(listed: Listed) -> PeerStatus:
    card = listed.card
    return PeerStatus(str(card), listed.silent_seconds <= LIVE_SECONDS, card.applied)


def _reply(call: IncomingCall, result: object) -> None:
    call.session.reply(call.id, result, NO_DIRECTORY if result is None else None)
