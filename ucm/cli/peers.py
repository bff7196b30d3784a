"""The part of `ucm clear` that reaches other hosts, through the directory of peers."""

import time
from collections.abc import Mapping

from ucm.store import StoreError, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.protocol import StoreStatus
from ucm.store.running import Store

POLL_SECONDS = 0.2
WAIT_SECONDS = 60.0  # A live peer gets this long to delete its chunks.


class PeerErasure:
    """Orders the peers of `stores` to delete the chunks of `choice`, and waits until they have."""

    def __init__(self, stores: Mapping[Store, StoreStatus], choice: ChunkFilter) -> None:
        self.confirmed = 0  # This counts the stores that have deleted them, on any host.
        self.warnings: list[str] = []
        self._choice = choice
        # One store for each directory passes the order on, and one that reaches it is preferred.
        self._messengers: dict[str, Store] = {}
        for store, status in stores.items():
            tier = status.tiers.get("peer")
            if tier and tier.url and (tier.readable or tier.url not in self._messengers):
                self._messengers[tier.url] = store
        self._orders: dict[str, tuple[int, int]] = {}  # Each order's id goes by its directory.

    @property
    def directories(self) -> list[str]:
        return list(self._messengers)

    def order(self) -> None:
        for url, store in self._messengers.items():
            try:
                self._orders[url] = store.ask(messages.ErasePeers(self._choice))
            except StoreError as error:
                self.warnings.append(f"the peers in {url} keep their copies: {error}")

    def wait(self) -> None:
        """Wait for the live peers, and add a warning for each peer that has not confirmed."""
        deadline = time.monotonic() + WAIT_SECONDS
        for url, order in self._orders.items():
            try:
                self._wait_for(self._messengers[url], order, deadline)
            except StoreError as error:
                self.warnings.append(f"the peers in {url} have the order, but {error}")

    def _wait_for(self, store: Store, order: tuple[int, int], deadline: float) -> None:
        while True:
            peers = store.ask(messages.ListPeers())
            behind = [peer for peer in peers if peer.applied < order]
            if not any(peer.is_live for peer in behind) or time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        self.confirmed += len(peers) - len(behind)
        for peer in behind:
            state = "has not finished deleting its copies"
            if not peer.is_live:
                state = "does not answer; it deletes its copies if it is back within a week"
            self.warnings.append(f"the peer {peer.name} {state}")
