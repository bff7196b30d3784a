"""The parts of `ucm clear` and `ucm doctor` that concern peers."""

import time
from collections.abc import Iterator

from ucm.cli.target import Target
from ucm.settings import SettingError, Settings
from ucm.store import StoreError, chunk, messages, peer_settings
from ucm.store.catalog import ChunkFilter
from ucm.store.core.remote import backends
from ucm.store.features.peers.directory import LIVE_SECONDS, Directory
from ucm.store.running import Store

POLL_SECONDS = 0.2
WAIT_SECONDS = 60.0  # A live peer gets this long to delete its chunks.


class PeerErasure:
    """Has the peers of the target's stores delete the chunks of `choice`.

    A tenant or a document is always erased everywhere. Anything else could empty a whole fleet by
    surprise, and so reaches the peers only if that `is_asked_for`.
    """

    def __init__(self, target: Target, choice: ChunkFilter, is_asked_for: bool) -> None:
        self.confirmed = 0  # This counts the stores that have deleted them, on any host.
        self.warnings: list[str] = []
        self._choice = choice
        # One store for each directory passes the order on, and one that reaches it is preferred.
        self._messengers: dict[str, Store] = {}
        for store, status in target.stores.items():
            tier = status.tiers.get("peer")
            if tier and tier.url and (tier.readable or tier.url not in self._messengers):
                self._messengers[tier.url] = store
        if not self._messengers and (is_asked_for or target.settings.peer_directory):
            url = target.settings.peer_directory
            where = f" in {backends.public(url)}" if url else ""
            self.warnings.append(f"no running store here reaches the peers{where}")
        if not (is_asked_for or choice.salt or choice.request_label):
            for url in self._messengers:
                self.warnings.append(f"the peers in {url} keep their copies; add --peers")
            self._messengers = {}

    @property
    def directories(self) -> list[str]:
        """The URLs of the directories whose stores are to delete."""
        return list(self._messengers)

    def erase(self) -> None:
        """Give the order, wait for the live peers, and add a warning for each that is behind."""
        for url, store in self._messengers.items():
            try:
                order = store.ask(messages.ErasePeers(self._choice))
            except StoreError as error:
                self.warnings.append(f"the peers in {url} keep their copies: {error}")
                continue
            try:
                self._wait_for(store, order)
            except StoreError as error:
                self.warnings.append(f"the peers in {url} have the order, but {error}")

    def describe(self) -> list[str]:
        if self.confirmed:
            return [f"{self.confirmed:,} stores in the directory have deleted their copies too."]
        return [f"The peers in {url} are not counted here." for url in self._messengers]

    def _wait_for(self, store: Store, order: tuple[int, int]) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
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


def check_peers(settings: Settings) -> Iterator[tuple[str, str, str, str]]:
    """Yield what `ucm doctor` finds of the settings for peers: topic, verdict, finding and fix."""
    url = settings.peer_directory
    if not url and not settings.peer_address:
        return
    try:
        peer_settings.check(settings)
        with backends.failures_as(StoreError, url):
            directory = Directory(url, b"", chunk.PLAIN.folder)
            directory.look_up([bytes(chunk.KEY_BYTES)])
            stores = directory.list_stores().values()
    except SettingError as error:
        yield "peers", "problem", str(error), "Mend peer_directory and peer_address"
    except StoreError as error:
        fix = "Check its address and credentials, that it runs scripts, and that it is no cluster"
        yield "peers", "problem", str(error), fix
    else:
        live = sum(each.silent_seconds <= LIVE_SECONDS for each in stores)
        yield "peers", "ok", f"{backends.public(url)} lists {live:,} live stores", ""
