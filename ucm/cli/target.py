"""What `ucm ls`, `verify` and `clear` work on: folders, and the running stores that use them."""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from ucm.cli.common import progress
from ucm.cli.stores import find_stores, statuses
from ucm.settings import NoDefaultFolder, SettingError, cache_home, read_settings
from ucm.store import catalog, chunk, messages
from ucm.store.catalog import Entry
from ucm.store.core.disk import client_folders, notes
from ucm.store.core.remote import backends
from ucm.store.protocol import MAX_KEYS, StoreStatus
from ucm.store.running import StoreEnded

T = TypeVar("T")

ENDING_SECONDS = 2.0  # A store that is ending cannot be reached, and gets this long to be gone.


class Target:
    """The folders that the flags name, and the running stores that use them. Without such flags,
    the default folder, and every running store with its own."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        given = ("disk_path", "config_file", "remote_url", "key_file")
        self.settings = read_settings({name: getattr(arguments, name, None) for name in given})
        folders = list(self.settings.disk_path or ())
        for folder in folders:
            if not os.path.isdir(folder):
                raise SettingError(f"there is no folder {folder}")
        found = statuses(None)
        running = {s: status for s, status in found.items() if isinstance(status, StoreStatus)}
        self.warnings = [f"{s.name}: {error}" for s, error in found.items() if s not in running]
        self.stores = {} if folders else dict(running)
        if arguments.store:
            (store,) = find_stores(arguments.store)
            self.stores = {store: store.ask(messages.Status())}
        stores_folders = []
        if not folders or (arguments.store and not arguments.disk_path):
            folders = [] if arguments.store else _default_folders()
            stores_folders = [each for status in self.stores.values() for each in status.folders]
        folders += [each for folder in folders for each in client_folders.within(folder)]
        self.folders = list(dict.fromkeys(map(os.path.realpath, folders + stores_folders)))

        noted = [server_id for server_id, _ in self._live_servers()]
        for store, status in running.items():
            if store in self.stores:
                continue
            apart = [f for f in status.folders if os.path.realpath(f) not in self.folders]
            # In another container, the same folders may have other names.
            if noted.count(status.server_id) == len(status.folders):
                apart = []
            shares_folder = status.server_id in noted or len(apart) < len(status.folders)
            if shares_folder or self._shares_remote(status):
                self.stores[store] = status
                self.warnings += [f"{store.name} also keeps chunks in {folder}" for folder in apart]

    def __str__(self) -> str:
        return ", ".join(self.folders) or "a store without a disk tier"

    def ask(self, request: messages.Request[T]) -> list[T]:
        """The answer of each store that has not ended meanwhile."""
        answers = []
        for store in self.stores:
            with suppress(StoreEnded):
                answers.append(store.ask(request))
        return answers

    def entries(self, tidy: bool = False) -> Iterator[Entry]:
        return progress(catalog.entries(self.folders, tidy), "chunks")

    def forget(self, keys: list[bytes]) -> None:
        """So that a store does not take the missing files for a fault."""
        for start in range(0, len(keys), MAX_KEYS):
            self.ask(messages.Forget(keys[start : start + MAX_KEYS]))

    def out_of_reach(self) -> list[str]:
        """The stores that use the folders from another host, container or user, by name."""
        reached = {status.server_id for status in self.stores.values()}
        deadline = time.monotonic() + ENDING_SECONDS
        while True:
            others = {key: owner for key, owner in self._live_servers() if key not in reached}
            if not others or time.monotonic() > deadline:
                return sorted(others.values())
            time.sleep(0.1)

    def _live_servers(self) -> Iterator[tuple[str, str]]:
        kinds = chunk.FOLDERS.values()
        return notes.live_servers(os.path.join(f, kind) for f in self.folders for kind in kinds)

    def _shares_remote(self, status: StoreStatus) -> bool:
        url = self.settings.remote_url
        remote = status.tiers.get("remote")
        return bool(url and remote and remote.url == backends.public(url))


def _default_folders() -> list[str]:
    try:
        return [str(cache_home())]
    except NoDefaultFolder:  # Then no store has used one.
        return []
