"""`ucm ls`: the chunks on disk, added up by model, namespace and generation."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ucm.cli.choice import add_choice_flags, choice_from, describe_no_match
from ucm.cli.common import Commands, add_command, format_time, show
from ucm.cli.help import add_examples
from ucm.cli.target import Target, add_target_flags
from ucm.output import Part, Table
from ucm.settings import format_size
from ucm.store.catalog import Entry
from ucm.store.features.generations import files as generations
from ucm.store.generation import Generation

Row = dict[str, Any]  # One object of the JSON output.

HEADINGS = ("MODEL", "NAMESPACE", "GENERATION", "CHUNKS", "SIZE", "OLDEST", "LAST USED")
NUMERIC_COLUMNS = range(HEADINGS.index("CHUNKS"), len(HEADINGS))


def add_to(commands: Commands) -> None:
    about = "list what the disk holds, by model, namespace and generation"
    parser = add_command(commands, "ls", about, _run)
    examples = {
        "List all that is on disk.": "ucm ls",
        "See how much one tenant has in a folder.": "ucm ls --disk-path /mnt/ucm --salt team-a",
    }
    add_examples(parser, examples)
    add_target_flags(parser)
    add_choice_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    choice = choice_from(arguments)
    target = Target(arguments)
    entries = (entry for entry in target.entries() if choice.matches(entry.header))
    rows = _add_up(entries, generations.read(target.folders))
    show(arguments, rows, _describe(rows) if rows else [describe_no_match(arguments, target)])
    return 0


def _add_up(entries: Iterable[Entry], records: Mapping[str, Generation]) -> list[Row]:
    """Return a row for each model and namespace, with its `generations` from oldest to newest.

    `records` says, by a generation's name, what that generation stands for.
    """
    sums: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for entry in entries:
        labels = entry.header.description if entry.header else {"model": "(unreadable)"}
        by_generation = sums[str(labels.get("model", "")), str(labels.get("namespace", ""))]
        generation = str(labels.get("generation", ""))
        row: Row = {
            "chunks": 1,
            "bytes": entry.size,
            "oldest": entry.saved_ns / 1e9,
            "last_used": entry.used_ns / 1e9,
        }
        if generation in by_generation:
            row = _total([row, by_generation[generation]])
        by_generation[generation] = row
    return [
        {
            "model": model,
            "namespace": namespace,
            **_total(list(by_generation.values())),
            "generations": list(_generations(by_generation, records)),
        }
        for (model, namespace), by_generation in sorted(sums.items())
    ]


def _generations(sums: Mapping[str, Row], records: Mapping[str, Generation]) -> Iterator[Row]:
    """Yield a row for each generation, which says how it differs from the one before."""
    before = None  # The latest generation so far that has a record.
    for name in sorted(sums, key=lambda name: sums[name]["oldest"]):
        row: Row = {"name": name, **sums[name], "fields": None, "follows": None, "changes": None}
        record = records.get(name)
        if record:
            row["fields"] = record.fields
            if before:
                row["follows"] = before.name
                row["changes"] = record.changes(before)
            before = record
        yield row


def _total(rows: list[Row]) -> Row:
    return {
        "chunks": sum(row["chunks"] for row in rows),
        "bytes": sum(row["bytes"] for row in rows),
        "oldest": min(row["oldest"] for row in rows),
        "last_used": max(row["last_used"] for row in rows),
    }


def _describe(rows: list[Row]) -> list[Part]:
    """A table with a line for each generation, and below it what has changed between them."""
    cells = []
    changes = []
    for row in rows:
        for generation in row["generations"]:
            names = [row["model"] or "-", row["namespace"] or "-", generation["name"] or "-"]
            sizes = [f"{generation['chunks']:,}", format_size(generation["bytes"])]
            ages = [_ago(generation["oldest"]), _ago(generation["last_used"])]
            cells.append([*names, *sizes, *ages])
            if generation["follows"]:
                changes.append("{name} differs from {follows} in {changes}".format_map(generation))
    parts: list[Part] = [Table(cells, HEADINGS, right=NUMERIC_COLUMNS)]
    if changes:
        parts += ["", *changes]
    return parts


def _ago(timestamp: float) -> str:
    return f"{format_time(time.time() - timestamp)} ago"
