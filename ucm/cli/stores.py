"""Finds the stores that run on this host, and talks to them."""

import argparse
import os
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ucm.settings import read_settings
from ucm.store import StoreError, handshake
from ucm.store.connection import Connection, Wire

JOIN_SECONDS = 2.0
CALL_SECONDS = 30.0


@dataclass(frozen=True)
class Store:
    address: str

    @property
    def name(self) -> str:
        return handshake.name_of(self.address)

    def ask(self, name: str, *arguments: object) -> Any:
        """In a session of its own, because a private store lives as long as any session."""
        with closing(Connection(Wire(self.address, None, JOIN_SECONDS))) as connection:
            return connection.wait(connection.call(name, *arguments), CALL_SECONDS)

    def has_ended(self) -> bool:
        """As a private store does with its engine. A shared one is expected back."""
        return handshake.is_private(self.address) and self.address not in handshake.find_servers()

    def ask_unless_ended(self, name: str, *arguments: object) -> Any:
        try:
            return self.ask(name, *arguments)
        except StoreError:
            if not self.has_ended():
                raise
        return None

    def status(self) -> dict[str, Any]:
        """With an `error` in place of the rest, if it does not answer."""
        try:
            status = self.ask("status")
        except StoreError as error:
            return {"store": self.name, "error": str(error)}
        return {"store": self.name, **status, "disk_path": [*map(os.fsdecode, status["disk_path"])]}


def statuses(name: str | None) -> dict[Store, dict[str, Any]]:
    """Of `find_stores`, less those that have ended since."""
    found = {store: store.status() for store in find_stores(name)}
    return {s: status for s, status in found.items() if "error" not in status or not s.has_ended()}


def add_store_flag(parser: argparse.ArgumentParser) -> None:
    about = "only this store: a name from `ucm status`, or the socket of a `ucm serve`"
    parser.add_argument("--store", "--server", dest="store", metavar="NAME", help=about)


def find_stores(name: str | None) -> list[Store]:
    """That one, or all that can be seen and the one that the settings name."""
    addresses = handshake.find_servers()
    if name:
        if name.startswith("private-") and not os.path.exists(name):
            if not (found := [Store(a) for a in addresses if handshake.name_of(a) == name]):
                raise StoreError(f"no store named {name} is running")
            return found
        return [Store(read_settings({"server": name}).server)]
    # Another user's, or another container's.
    addresses = [a for a in addresses if handshake.is_private(a) or os.access(a, os.W_OK)]
    if (named := read_settings({}).server) and os.path.realpath(named) not in [
        os.path.realpath(address) for address in addresses if not handshake.is_private(address)
    ]:
        addresses.append(named)
    return list(map(Store, addresses))
