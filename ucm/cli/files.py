"""`ucm ls`, `verify` and `clear`: the chunks that are stored, in a live cache or a stopped one."""

import argparse
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ucm import paging
from ucm.cli import listing
from ucm.cli.common import (
    PROBLEM,
    Commands,
    add_command,
    add_settings,
    progress,
    show,
)
from ucm.cli.stores import add_store_flag
from ucm.cli.target import Target
from ucm.settings import (
    SettingError,
    format_size,
    parse_generation,
    parse_time,
)
from ucm.store import StoreError, catalog, messages
from ucm.store.catalog import Choice, Entry
from ucm.store.chunk import UnknownKey
from ucm.store.features.generations import files as generations
from ucm.store.features.history import history
from ucm.store.key_file import open_codec
from ucm.terminal import printable

Amounts = dict[str, dict[str, int]]  # The "chunks" and "bytes" of each tier.

VERIFY_THREADS = 4


def add_to(commands: Commands) -> None:
    def add(
        name: str, about: str, run: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        parser = add_command(commands, name, about, run)
        add_settings(parser, "disk_path", "config_file")
        add_store_flag(parser)
        return parser

    ls = add("ls", "list what the disk holds, by model, namespace and generation", _ls)
    verify = add("verify", "check every chunk on disk; exits with 1 if damage remains", _verify)
    add_settings(verify, "key_file")
    verify.add_argument("--repair", action="store_true", help="delete the damaged chunks")
    about = "delete chunks from the disk and from running stores: all, or those that fit every flag"
    clear = add("clear", about, _clear)
    clear.add_argument("--remote-url", help="to delete from this tier too, or UCM_REMOTE_URL")
    clear.add_argument("--dry-run", action="store_true", help="only count")
    clear.add_argument("--yes", "-y", action="store_true", help="do not ask")
    for parser in (ls, clear):
        parser.add_argument("--model", type=catalog.label, help="as `ucm ls` names it")
        parser.add_argument("--namespace", type=catalog.label, help="'' for those without one")
        parser.add_argument("--salt", "--cache-salt", help="a tenant's cache_salt")
        parser.add_argument("--generation", help="as `ucm ls` names it; '' for those without one")
        parser.add_argument("--older-than", metavar="TIME", help="since it was saved, such as 7d")


def _choice(arguments: argparse.Namespace) -> Choice:
    before = None
    if arguments.older_than is not None:
        try:
            before = time.time_ns() - int(parse_time(arguments.older_than) * 1e9)
        except ValueError as error:
            raise SettingError(f"--older-than: {error}") from None
    if arguments.salt == "":  # As from a variable that is not set.
        raise SettingError("--salt is empty")
    salt = arguments.salt and catalog.salt_label(arguments.salt)
    try:
        generation = arguments.generation and parse_generation(arguments.generation)
    except ValueError as error:
        raise SettingError(f"--generation: {error}") from None
    return Choice(arguments.model, arguments.namespace, salt, before, generation)


def _ls(arguments: argparse.Namespace) -> int:
    choice, target = _choice(arguments), Target(arguments)
    entries = (entry for entry in target.entries() if choice.takes(entry.header))
    rows = listing.add_up(entries, generations.read(target.folders))
    show(arguments, rows, listing.describe(rows) if rows else [f"No chunks in {target}."])
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    def check(entry: Entry) -> str | None:
        try:
            return catalog.damage(entry, codec)
        except UnknownKey:
            without_key.append(entry.key)
            return None

    paging.keep_process_out_of_dumps()  # Its buffers hold KV.
    target, without_key = Target(arguments), list[bytes]()
    codec = open_codec(target.settings.key_file)
    entries, damaged, count, size = target.entries(tidy=arguments.repair), [], 0, 0
    with ThreadPoolExecutor(VERIFY_THREADS) as threads:
        while batch := list(islice(entries, 16 * VERIFY_THREADS)):
            count, size = count + len(batch), size + sum(entry.size for entry in batch)
            causes = zip(batch, threads.map(check, batch), strict=True)
            damaged += [(entry, cause) for entry, cause in causes if cause]
    if arguments.repair:
        for entry, _ in damaged:
            Path(entry.path).unlink(missing_ok=True)
        target.forget([entry.key for entry, _ in damaged])
    outcome = " They are deleted." if arguments.repair else " `ucm verify --repair` deletes them."
    lines = [f"{entry.path}: {cause}" for entry, cause in damaged]
    lines.append(f"Checked {count:,} chunks, {format_size(size)}: {len(damaged):,} damaged.")
    lines[-1] += outcome * bool(damaged)
    if without_key:
        lines.append(f"{len(without_key):,} are under keys that --key-file has not given.")
        lines[-1] += " Their checksums are right, but they could be forged."
    files = [{"path": entry.path, "cause": cause} for entry, cause in damaged]
    result = {"chunks": count, "bytes": size, "damaged": files, "repaired": arguments.repair}
    show(arguments, result | {"without_key": len(without_key)}, lines)
    return PROBLEM if damaged and not arguments.repair else 0


def _clear(arguments: argparse.Namespace) -> int:
    choice, target = _choice(arguments), Target(arguments)
    if not arguments.dry_run and not arguments.yes:
        if not sys.stdin.isatty():
            raise SettingError("this deletes chunks: add --yes, or --dry-run to count them")
        counted, _ = _erase(target, choice, pretend=True)
        where = printable(str(target))
        print(
            f"Delete {_amounts(counted)}, in {where}? [y/N] ", end="", file=sys.stderr, flush=True
        )
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise SettingError("nothing was deleted")
    tiers, warnings = _erase(target, choice, arguments.dry_run)
    lines = [f"{'Would delete' if arguments.dry_run else 'Deleted'} {_amounts(tiers)}."]
    lines += [f"Not all is covered: {warning}" for warning in warnings]
    show(arguments, tiers | {"dry_run": arguments.dry_run, "warnings": warnings}, lines)
    return PROBLEM if warnings else 0


def _erase(target: Target, choice: Choice, pretend: bool) -> tuple[Amounts, list[str]]:
    """Returns the amounts by tier, and what was left out. Memory goes first, which cancels its
    writes to the lower tiers. And it goes last, for what was read from them meanwhile."""
    tiers = {name: {"chunks": 0, "bytes": 0} for name in ("memory", "disk", "remote")}
    keys, unreadable, warnings = [], 0, list(target.warnings)
    for owner in target.out_of_reach():
        warnings.append(f"{owner} cannot be reached from here, and keeps its copies in memory")

    def count(tier: str, chunks: int, size: int) -> None:
        tiers[tier]["chunks"] += chunks
        tiers[tier]["bytes"] += size

    for erased in target.ask(messages.Erase(choice, pretend)):
        count("memory", *erased)
    for store, status in target.stores.items():
        if (remote := status.tiers.get("remote")) and not target.settings.remote_url:
            warnings.append(f"{remote.url} keeps its copies; name it with --remote-url")
        if not pretend:
            with suppress(StoreError):  # A busy store may never have written all.
                store.ask(messages.Flush())
    for entry in target.entries(tidy=not pretend):
        if choice.takes(entry.header):
            count("disk", 1, entry.size)
            keys.append(entry.key)
            if not pretend:
                Path(entry.path).unlink(missing_ok=True)
        elif not entry.header:
            unreadable += 1
    if unreadable:
        warnings.append(f"{unreadable} chunks have no readable header; use `ucm verify`")
    try:
        url = target.settings.remote_url
        for key, size in progress(
            catalog.erase_remote(url, choice, pretend) if url else (), "keys"
        ):
            count("remote", 1, size)
            keys.append(key)
    except StoreError as error:
        warnings.append(str(error))
    if not pretend:
        target.forget(keys)
        target.ask(messages.Erase(choice, pretend=False))
        for folder in target.folders if history.is_erased_by(choice) else ():
            Path(folder, history.FILE).unlink(missing_ok=True)
    return tiers, warnings


def _amounts(tiers: Amounts) -> str:
    found = {name: tier for name, tier in tiers.items() if tier["chunks"] or name == "disk"}
    return ", ".join(
        f"{t['chunks']:,} chunks ({format_size(t['bytes'])}) from {n}" for n, t in found.items()
    )
