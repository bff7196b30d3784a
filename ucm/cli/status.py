"""`ucm status`, `pause` and `resume`: the stores that are running."""

import argparse
import sys
import time
from collections.abc import Iterator

import msgspec

from ucm.cli import wear
from ucm.cli.common import PROBLEM, Commands, add_command, format_time, show
from ucm.cli.stores import add_store_flag, find_stores, statuses
from ucm.metrics import format_counts, summarize
from ucm.monitor import labelled
from ucm.settings import format_size
from ucm.store import StoreError, messages
from ucm.store.protocol import PAUSABLE, StoreStatus, TierStatus
from ucm.store.running import StoreEnded

WATCH_SECONDS = 2.0
CLEAR_SCREEN = "\x1b[H\x1b[2J"
NO_STORE = "No store is running for this user. In a container, run this inside it."


def add_to(commands: Commands) -> None:
    about = "show each running store's hit rate, tiers and health; exits with 1 if one is unwell"
    parser = add_command(commands, "status", about, _status)
    parser.add_argument("--watch", action="store_true", help=f"repeat every {WATCH_SECONDS:g} s")
    add_store_flag(parser)
    for name, about in [
        ("pause", "stop loads or saves, until `ucm resume` or the store's restart"),
        ("resume", "undo `ucm pause`"),
    ]:
        parser = add_command(commands, name, about, _pause)
        parser.add_argument("what", nargs="?", choices=PAUSABLE, help="both by default")
        parser.set_defaults(paused=name == "pause")
        add_store_flag(parser)


def _status(arguments: argparse.Namespace) -> int:
    while True:
        found = {store.name: status for store, status in statuses(arguments.store).items()}
        if arguments.watch and sys.stdout.isatty() and not arguments.json:
            print(CLEAR_SCREEN, end="")
        lines: list[str] = []
        for name, status in found.items():
            if lines:
                lines.append("")
            lines += _describe(name, status)
        data = [_as_json(name, status) for name, status in found.items()]
        show(arguments, data, lines or [NO_STORE])
        if not arguments.watch:
            return 0 if found and all(map(_is_healthy, found.values())) else PROBLEM
        time.sleep(WATCH_SECONDS)


def _is_healthy(status: StoreStatus | StoreError) -> bool:
    return isinstance(status, StoreStatus) and all(tier.writable for tier in status.tiers.values())


def _as_json(name: str, status: StoreStatus | StoreError) -> dict[str, object]:
    if isinstance(status, StoreError):
        return {"store": name, "error": str(status), "healthy": False}
    totals = status.totals
    asked = totals.get(("asked_tokens",), 0)
    hits = labelled(totals, "hit_tokens")
    return {
        "store": name,
        "pid": status.pid,
        "uptime_seconds": status.uptime_seconds,
        "engines": status.engines,
        "awaited": [text for texts in status.awaited for text in texts],
        "tiers": msgspec.to_builtins(status.tiers),
        "hosts": msgspec.to_builtins(status.hosts),
        "disk_path": status.folders,
        "pinned_bytes": status.pinned_bytes,
        "paused": status.paused,
        "healthy": _is_healthy(status),
        "hit_rate": sum(hits.values()) / asked if asked else None,
        "asked_tokens": asked,
        "hit_tokens": hits,
        "missed_tokens": labelled(totals, "missed_tokens"),
        "absent_tokens": labelled(totals, "absent_tokens"),
        "resumed_tokens": labelled(totals, "resumed_tokens"),
        "audited_chunks": labelled(totals, "audited_chunks"),
        "divergences": [each._asdict() for each in status.divergences],
        "estimated_hit_rates": status.estimated_hit_rates,
        "tenant_share": status.tenant_share,
        "tenants": status.tenants,
        "disk_writes": {name: each._asdict() for name, each in wear.wear_by(status).items()},
        "faults": labelled(totals, "faults"),
        "summary": summarize(totals),
    }


def _describe(name: str, status: StoreStatus | StoreError) -> Iterator[str]:
    if isinstance(status, StoreError):
        yield f"{name}: {status}"
        return
    uptime = format_time(status.uptime_seconds)
    yield f"{name}: pid {status.pid}, up {uptime}, engines: {status.engines}"
    yield f"  {summarize(status.totals, in_detail=True)}"
    for awaited in status.awaited:
        yield f"  an engine is not ready: it waits for {', and '.join(awaited)}"
    for label, tier in status.tiers.items():
        yield from _describe_own_tier(status, label, tier)
    for each in status.divergences:
        yield (
            f"  changed at token {each.position:,} of {each.model}: {each.requests:,} requests "
            f"missed {each.missed_tokens:,} tokens, about {each.repeated_tokens:,} sent before"
        )
    audited = labelled(status.totals, "audited_chunks")
    if audited:
        yield f"  audits  {format_counts(audited)}"
    for host, tiers in status.hosts.items():
        listed = "; ".join(f"{label} {_describe_tier(tier)}" for label, tier in tiers.items())
        yield f"  host    {host}: {listed}"
    if status.paused:
        yield f"  paused  {' and '.join(status.paused)}"
    faults = labelled(status.totals, "faults")
    if faults:
        yield f"  faults  {format_counts(faults)}"


def _describe_own_tier(status: StoreStatus, label: str, tier: TierStatus) -> Iterator[str]:
    """The lines about one of this store's tiers, which say more than those about another host's."""
    about = _describe_tier(tier)
    if label == "disk":
        about += f" in {', '.join(status.folders)}"
    elif label == "memory" and status.pinned_bytes:
        about += f", {format_size(status.pinned_bytes)} pinned"
    yield f"  {label:7} {about}"
    if label == "disk":
        yield f"          {wear.describe(wear.wear_by(status))}"
    for tenant, size in status.tenants.get(label, {}).items():
        used = f"{format_size(size)}, {size / (tier.capacity or 1):.0%}"
        yield f"          tenant {tenant}: {used}; its share is {status.tenant_share:.0%}"
    estimates = [
        f"{rate:.0%} with {format_size(round(float(times) * (tier.capacity or 0)))}"
        for times, rate in status.estimated_hit_rates.get(label, {}).items()
    ]
    if estimates:
        yield f"          the hit rate would be about {', '.join(estimates)}"


def _describe_tier(tier: TierStatus) -> str:
    if tier.writable:
        health = "ok"
    elif tier.readable:
        health = "takes no writes"
    else:
        health = "is down"
    sizes = f"{format_size(tier.used or 0)} of {format_size(tier.capacity or 0)}"
    return f"{health}, {tier.url or sizes}"


def _pause(arguments: argparse.Namespace) -> int:
    """Carry out `ucm pause` or `ucm resume`, which differ only in `arguments.paused`."""
    activities = [arguments.what] if arguments.what else PAUSABLE
    results: list[dict[str, object]] = []
    lines = []
    for store in find_stores(arguments.store):
        try:
            for what in activities:
                store.ask(messages.Pause(what, arguments.paused))
            paused = store.ask(messages.Status()).paused
            results.append({"store": store.name, "paused": paused})
            lines.append(f"{store.name}: paused: {' and '.join(paused) or 'nothing'}")
        except StoreEnded:
            continue
        except StoreError as error:
            results.append({"store": store.name, "error": str(error)})
            lines.append(f"{store.name}: {error}")
    if not results:
        raise StoreError(NO_STORE)
    show(arguments, results, lines)
    return PROBLEM if any("error" in result for result in results) else 0
