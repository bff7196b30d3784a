"""Finds the stores that run on this host."""

import argparse
import os
import re
import socket

from ucm.settings import read_settings
from ucm.store import StoreError, handshake, messages
from ucm.store.protocol import StoreStatus
from ucm.store.running import Store, StoreEnded

NO_STORE = "No store is running for this user. In a container, run this inside it."
# The metrics name a store by its host, and then its own name or its socket's path.
METRICS_LABEL = re.compile(r"(?P<host>[^:/]+):(?P<store>private-.*|/(?!/).*)", re.DOTALL)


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
    about = (
        "only this store: its name in `ucm status`, its label `store` in the metrics, or the "
        "socket of a `ucm serve` (default: every store that is running)"
    )
    parser.add_argument("--store", "--server", dest="store", metavar="NAME", help=about)


def find_stores(name: str | None) -> list[Store]:
    """The store that `name` gives: as in `ucm status`, as in the metrics, or as a socket's path.

    Without a name, it is every store that this user can reach, and the one in the setting `server`.
    """
    addresses = handshake.find_servers()
    if name and not os.path.exists(name):
        label = METRICS_LABEL.fullmatch(name)
        if label:
            return [_store_with_label(name, label["host"], label["store"])]
        if name.startswith("private-"):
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


def _store_with_label(label: str, host: str, name: str) -> Store:
    """Find the store that the metrics call `label`, which consists of `host` and `name`."""
    if host == socket.gethostname():
        return find_stores(name)[0]
    # Another host may have a store at the same path, and a command must not mistake this one for
    # it. But a store in another container has a host name of its own, so each store is asked.
    found = statuses(None) | (statuses(name) if os.path.exists(name) else {})
    for store, status in found.items():
        if isinstance(status, StoreStatus) and status.metrics_label == label:
            return store
    raise StoreError(f"no store named {label} is running here; run this on {host}")
