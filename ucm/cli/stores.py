"""Finds the stores that run on this host."""

import argparse
import os

from ucm.settings import read_settings
from ucm.store import StoreError, handshake, messages
from ucm.store.protocol import StoreStatus
from ucm.store.running import Store, StoreEnded


def statuses(name: str | None) -> dict[Store, StoreStatus | StoreError]:
    """The status of each of `find_stores` that has not ended since, or why it gives none."""
    found: dict[Store, StoreStatus | StoreError] = {}
    for store in find_stores(name):
        try:
            found[store] = store.ask(messages.Status())
        except StoreEnded:
            continue
        except StoreError as error:
            found[store] = error
    return found


def add_store_flag(parser: argparse.ArgumentParser) -> None:
    about = "only this store: a name from `ucm status`, or the socket of a `ucm serve`"
    parser.add_argument("--store", "--server", dest="store", metavar="NAME", help=about)


def find_stores(name: str | None) -> list[Store]:
    """The store of that name. Without one, all that can be seen, and the settings' `server`."""
    addresses = handshake.find_servers()
    if name:
        if name.startswith("private-") and not os.path.exists(name):
            if not (found := [Store(a) for a in addresses if handshake.name_of(a) == name]):
                raise StoreError(f"no store named {name} is running")
            return found
        return [Store(read_settings({"server": name}).server)]
    # A shared store may be listed that belongs to another user, or to another container.
    addresses = [a for a in addresses if handshake.is_private(a) or os.access(a, os.W_OK)]
    if (named := read_settings({}).server) and os.path.realpath(named) not in [
        os.path.realpath(address) for address in addresses if not handshake.is_private(address)
    ]:
        addresses.append(named)
    return list(map(Store, addresses))
