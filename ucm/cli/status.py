"""`ucm status`, `pause` and `resume`: the stores that are running."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

from ucm.cli.common import PROBLEM, add_command, format_time, show
from ucm.cli.stores import add_store_flag, find_stores, statuses
from ucm.metrics import summarize
from ucm.monitor import labelled
from ucm.settings import format_size
from ucm.store import StoreError
from ucm.store.protocol import PAUSABLE

WATCH_SECONDS = 2.0
NO_STORE = "No store is running for this user. In a container, run this inside it."


def add_to(commands: Any) -> None:
    about = "show each running store's hit rate, tiers and health; exits with 1 if one is unwell"
    parser = add_command(commands, "status", about, _status)
    parser.add_argument("--watch", action="store_true", help=f"again every {WATCH_SECONDS:g} s")
    add_store_flag(parser)
    for name, about in [
        ("pause", "stop loads or saves, until `ucm resume` or the store's restart"),
        ("resume", "undo `ucm pause`"),
    ]:
        parser = add_command(commands, name, about, _pause)
        parser.add_argument("what", nargs="?", choices=PAUSABLE, help="both, if left out")
        parser.set_defaults(paused=name == "pause")
        add_store_flag(parser)


def _status(arguments: argparse.Namespace) -> int:
    while True:
        found = statuses(arguments.store).values()
        stores = [_with_verdicts(status) for status in found]
        if arguments.watch and sys.stdout.isatty() and not arguments.json:
            print("\x1b[H\x1b[2J", end="")
        lines = [
            line
            for store, status in zip(stores, found, strict=True)
            for line in (*_describe(store, status.get("awaited", [])), "")
        ]
        show(arguments, stores, lines[:-1] or [NO_STORE])
        if not arguments.watch:
            return 0 if stores and all(store["healthy"] for store in stores) else PROBLEM
        time.sleep(WATCH_SECONDS)


def _with_verdicts(store: dict[str, Any]) -> dict[str, Any]:
    if "error" in store:
        return store | {"healthy": False}
    totals = store.pop("totals")
    asked, hits = totals.get("asked_tokens", 0), labelled(totals, "hit_tokens")
    return store | {
        "healthy": all(tier["writable"] for tier in store["tiers"].values()),
        "hit_rate": sum(hits.values()) / asked if asked else None,
        "asked_tokens": asked,
        "hit_tokens": hits,
        "missed_tokens": labelled(totals, "missed_tokens"),
        "faults": labelled(totals, "faults"),
        "summary": summarize(totals),
        "awaited": [text for texts in store.get("awaited", ()) for text in texts],
    }


def _describe(store: dict[str, Any], engines: list[list[str]]) -> Iterator[str]:
    if "error" in store:
        yield f"{store['store']}: {store['error']}"
        return
    uptime = format_time(store["uptime_seconds"])
    yield f"{store['store']}: pid {store['pid']}, up {uptime}, engines: {store['engines']}"
    yield f"  {store['summary']}"
    for awaited in engines:
        yield f"  an engine is not ready: it waits for {', and '.join(awaited)}"
    for name, tier in store["tiers"].items():
        health = "ok" if tier["writable"] else "takes no writes" if tier["readable"] else "is down"
        about = tier.get("url") or f"{format_size(tier['used'])} of {format_size(tier['capacity'])}"
        if name == "disk":
            about += f" in {', '.join(store['disk_path'])}"
        elif name == "memory" and store["pinned_bytes"]:
            about += f", {format_size(store['pinned_bytes'])} pinned"
        yield f"  {name:7} {health}, {about}"
    if store["paused"]:
        yield f"  paused  {' and '.join(store['paused'])}"
    if store["faults"]:
        yield f"  faults  {', '.join(f'{kind} {n:,}' for kind, n in store['faults'].items())}"


def _pause(arguments: argparse.Namespace) -> int:
    if not (stores := find_stores(arguments.store)):
        raise StoreError(NO_STORE)
    results = []
    for store in stores:
        try:
            for what in [arguments.what] if arguments.what else PAUSABLE:
                store.ask("pause", what, arguments.paused)
            results.append({"store": store.name, "paused": store.ask("status")["paused"]})
        except StoreError as error:
            if not store.has_ended():
                results.append({"store": store.name, "error": str(error)})
    show(arguments, results, map(_describe_pause, results))
    return PROBLEM if any("error" in result for result in results) else 0


def _describe_pause(result: dict[str, Any]) -> str:
    state = result.get("error") or f"paused: {' and '.join(result['paused']) or 'nothing'}"
    return f"{result['store']}: {state}"
