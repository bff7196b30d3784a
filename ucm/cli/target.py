"""What `ucm ls`, `verify` and `clear` work on: folders, and the running stores that use them."""

import argparse
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ucm import output
from ucm.cli.common import add_settings
from ucm.cli.stores import add_store_flag, find_stores, statuses
from ucm.settings import NoDefaultFolder, SettingError, cache_home, read_settings
from ucm.store import catalog, chunk, messages
from ucm.store.catalog import Entry
from ucm.store.core.disk import client_folders, notes
from ucm.store.core.disk.files import walk
from ucm.store.core.remote import backends
from ucm.store.protocol import MAX_KEYS, StoreStatus
from ucm.store.running import Store, StoreEnded

T = TypeVar("T")

DELETE_FILES = 1024  # The stores are told of so many files at a time.

ENDING_SECONDS = 2.0  # A store that is ending cannot be reached, and gets this long to be gone.


def add_target_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags from which a `Target` is made."""
    add_settings(parser, "disk_path", disk_path="~/.cache/ucm and every running store's folders")
    add_settings(parser, "config_file")
    add_store_flag(parser)


class Target:
    """The folders that the flags name, and the running stores that use them.

    Without such flags, it is the default folder, and every running store with that store's folders.
    """

    def __init__(self, arguments: argparse.Namespace) -> None:
        names = ("disk_path", "config_file", "remote_url", "key_file")
        self.settings = read_settings({name: getattr(arguments, name, None) for name in names})
        for folder in self.settings.disk_path or ():
            if not os.path.isdir(folder):
                raise SettingError(f"there is no folder {folder}")

        self.warnings: list[str] = []  # Each names a place with chunks that the target leaves out.
        running: dict[Store, StoreStatus] = {}
        for store, status in statuses(None).items():
            if isinstance(status, StoreStatus):
                running[store] = status
            else:
                self.warnings.append(f"{store.name}: {status}")

        self.stores: dict[Store, StoreStatus] = {}
        if arguments.store:
            (store,) = find_stores(arguments.store)
            self.stores[store] = store.ask(messages.Status())
        elif not self.settings.disk_path:
            self.stores.update(running)
        self.folders = self._choose_folders(arguments)
        self._add_other_users(running)

    def __str__(self) -> str:
        return ", ".join(self.folders) or "a store without a disk tier"

    def ask(self, request: messages.Request[T]) -> list[T]:
        """Send `request` to each store, and return the answers of those that have not ended."""
        answers = []
        for store in self.stores:
            with suppress(StoreEnded):
                answers.append(store.ask(request))
        return answers

    def entries(self, tidy: bool = False) -> Iterator[Entry]:
        """Every chunk in the folders. With `tidy`, what dead writers have left is removed."""
        total = None
        if output.shows_progress():
            # To list the files is much quicker than to read their headers.
            files = walk(self._chunk_folders(), tidy=False)
            total = sum(1 for _ in output.progress(files, "Counting the chunks on disk"))
        return output.progress(catalog.entries(self.folders, tidy), "Chunks on disk", total)

    def delete(self, entries: Iterable[Entry]) -> None:
        """Delete chunks' files. The stores hear first, or they would count a fault for each."""
        entries = iter(entries)
        while batch := list(islice(entries, DELETE_FILES)):
            keys = [entry.key for entry in batch]
            self.forget(keys)
            for entry in batch:
                Path(entry.path).unlink(missing_ok=True)
            self.forget(keys)  # A scan may have found the files again in between.

    def forget(self, keys: list[bytes]) -> None:
        """Tell the stores of deleted chunks, so that none takes a missing file for a fault."""
        for start in range(0, len(keys), MAX_KEYS):
            self.ask(messages.Forget(keys[start : start + MAX_KEYS]))

    def out_of_reach(self) -> list[str]:
        """The names of the stores that use the folders from another host, container or user."""
        reached = {status.server_id for status in self.stores.values()}
        deadline = time.monotonic() + ENDING_SECONDS
        while True:
            others = {key: owner for key, owner in self._live_servers() if key not in reached}
            if not others or time.monotonic() > deadline:
                return sorted(others.values())
            time.sleep(0.1)

    def _choose_folders(self, arguments: argparse.Namespace) -> list[str]:
        named = list(self.settings.disk_path or ())
        of_stores = [folder for status in self.stores.values() for folder in status.folders]
        if arguments.store and not arguments.disk_path:
            named = []  # The flag --store wins over a disk_path from a variable or a file.
        elif named:
            of_stores = []
        else:
            named = _default_folders()
        of_clients = [inner for folder in named for inner in client_folders.within(folder)]
        return list(dict.fromkeys(map(os.path.realpath, named + of_clients + of_stores)))

    def _add_other_users(self, running: dict[Store, StoreStatus]) -> None:
        """Add each running store that uses one of the folders, or the same remote tier."""
        # A server leaves a note with its id in each folder that it uses.
        noted = [server_id for server_id, _ in self._live_servers()]
        for store, status in running.items():
            if store in self.stores:
                continue
            elsewhere = [f for f in status.folders if os.path.realpath(f) not in self.folders]
            # In another container, the same folders may have other names.
            if noted.count(status.server_id) == len(status.folders):
                elsewhere = []
            uses_a_folder = status.server_id in noted or len(elsewhere) < len(status.folders)
            if uses_a_folder or self._has_same_remote(status):
                self.stores[store] = status
                for folder in elsewhere:
                    self.warnings.append(f"{store.name} also keeps chunks in {folder}")

    def _chunk_folders(self) -> list[str]:
        """The subfolders that hold plain chunks and encrypted ones."""
        kinds = chunk.FOLDERS.values()
        return [os.path.join(folder, kind) for folder in self.folders for kind in kinds]

    def _live_servers(self) -> Iterator[tuple[str, str]]:
        """The id and the owner of each live server that has left a note in one of the folders."""
        return notes.live_servers(self._chunk_folders())

    def _has_same_remote(self, status: StoreStatus) -> bool:
        url = self.settings.remote_url
        remote = status.tiers.get("remote")
        return bool(url and remote and remote.url == backends.public(url))


def _default_folders() -> list[str]:
    try:
        return [str(cache_home())]
    except NoDefaultFolder:  # Then no store can have used a default folder either.
        return []
