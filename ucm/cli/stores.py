"""Finds the stores that run on this host."""

import argparse
import os

from ucm.settings import read_settings
from ucm.store import StoreError, handshake, messages
from ucm.store.protocol import StoreStatus
from ucm.store.running import Store, StoreEnded


def statuses(name: str | None) -> dict[Store, StoreStatus | StoreError]:
    """Ask each store of `find_stores(name)` for its status.

    A store that does not answer has its error instead, and one that has just ended is left out.
    """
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
    """Add the flag --store, whose value is for `find_stores`."""
    about = "only this store: a name from `ucm status`, or the socket of a `ucm serve`"
    parser.add_argument("--store", "--server", dest="store", metavar="NAME", help=about)


def find_stores(name: str | None) -> list[Store]:
    """The store that `name` gives, as a name from `ucm status` or as a socket's path.

    Without a name, it is every store that this user can reach, and the one in the setting `server`.
    """
    addresses = handshake.find_servers()
    if name and name.startswith("private-") and not os.path.exists(name):
        found = [Store(address) for address in addresses if handshake.name_of(address) == name]
        if not found:
            raise StoreError(f"no store named {name} is running")
        return found
    if name:
        return [Store(read_settings({"server": name}).server)]

    # The list may include a shared store that belongs to another user, or to another container.
    addresses = [a for a in addresses if handshake.is_private(a) or os.access(a, os.W_OK)]
    sockets = [os.path.realpath(a) for a in addresses if not handshake.is_private(a)]
    configured = read_settings({}).server
    if configured and os.path.realpath(configured) not in sockets:
        addresses.append(configured)
    return list(map(Store, addresses))
