"""`ucm drain`: gives a store's most valuable chunks to its peers, before its host is removed."""

import argparse
import time

import msgspec

from ucm.cli.common import PROBLEM, Commands, add_command, show
from ucm.cli.help import add_examples
from ucm.cli.stores import NO_STORE, add_store_flag, find_stores
from ucm.settings import SettingError, format_size, parse_time
from ucm.store import StoreError, messages
from ucm.store.protocol import DrainStatus
from ucm.store.running import Store

POLL_SECONDS = 0.2


def add_to(commands: Commands) -> None:
    about = (
        "give this host's chunks to its peers, the most valuable first; "
        "exits with 1 if a peer fails or time runs out"
    )
    parser = add_command(commands, "drain", about, _run)
    about = "how long to wait, such as 25s; the store goes on afterwards (default: 10min)"
    parser.add_argument("--timeout", metavar="TIME", default="10min", help=about)
    add_store_flag(parser)
    add_examples(
        parser,
        {
            "Hand over the chunks of every store on this host.": "ucm drain",
            "Do what fits into a pod's grace period.": "ucm drain --timeout 25s",
        },
    )


def _run(arguments: argparse.Namespace) -> int:
    try:
        deadline = time.monotonic() + parse_time(arguments.timeout)
    except ValueError as error:
        raise SettingError(f"--timeout: {error}") from None
    stores = _stores_with_peers(arguments.store)
    # All begin before any is waited for, so that none is given the chunks of another.
    statuses = {store: store.ask(messages.Drain(start=True)) for store in stores}
    while not all(each.done for each in statuses.values()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        statuses = {store: store.ask(messages.Drain(start=False)) for store in stores}
    result = [
        {"store": store.name, **msgspec.to_builtins(each)} for store, each in statuses.items()
    ]
    lines = [line for store, each in statuses.items() for line in _describe(store.name, each)]
    show(arguments, {"stores": result}, lines)
    return 0 if all(map(_went_well, statuses.values())) else PROBLEM


def _stores_with_peers(name: str | None) -> list[Store]:
    stores = find_stores(name)
    if not stores:
        raise StoreError(NO_STORE)
    stores = [store for store in stores if "peer" in store.ask(messages.Status()).tiers]
    if not stores:
        raise StoreError("no store here has peers: see the setting peer_directory")
    return stores


def _went_well(status: DrainStatus) -> bool:
    return status.done and not status.failed_peers and bool(status.peers or not status.chunks)


def _describe(name: str, status: DrainStatus) -> list[str]:
    lines = [
        f"{name}: gave {status.given:,} of {status.chunks:,} chunks "
        f"({format_size(status.given_bytes)}) to {status.peers:,} peers, "
        f"which had {status.shared:,} more already."
    ]
    if status.left:
        cause = "the peers have no room for them" if status.peers else "it has no peer that stays"
        if status.failed_peers:
            cause = "no peer has taken them"
        lines.append(f"  {status.left:,} chunks are left behind: {cause}.")
    lines += [f"  {peer} took nothing more." for peer in status.failed_peers]
    if not status.done:
        lines.append("  Time has run out. The store goes on for as long as it runs.")
    return lines
