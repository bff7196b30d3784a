"""What `ucm ls` shows: stored chunks added up by model, namespace and generation."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ucm.cli.common import format_time, table
from ucm.settings import format_size
from ucm.store.catalog import Entry
from ucm.store.features.generations.record import Generation

Row = dict[str, Any]


def add_up(entries: Iterable[Entry], records: Mapping[str, Generation]) -> list[Row]:
    """A row for each model and namespace, with its `generations` from the first to the latest."""
    sums: dict[tuple[str, str], dict[str, Row]] = {}
    for entry in entries:
        labels = entry.header.description if entry.header else {"model": "(unreadable)"}
        model, namespace, name = (
            str(labels.get(k, "")) for k in ("model", "namespace", "generation")
        )
        own = {"chunks": 1, "bytes": entry.size}
        times = {"oldest": entry.saved_ns / 1e9, "last_used": entry.used_ns / 1e9}
        by_name = sums.setdefault((model, namespace), {})
        by_name[name] = _total([own | times, by_name[name]]) if name in by_name else own | times
    return [
        {"model": model, "namespace": namespace}
        | _total(list(by_name.values()))
        | {"generations": list(_generations(by_name, records))}
        for (model, namespace), by_name in sorted(sums.items())
    ]


def describe(rows: list[Row]) -> list[str]:
    lines = [["MODEL", "NAMESPACE", "GENERATION", "CHUNKS", "SIZE", "OLDEST", "LAST USED"]]
    changes = []
    for row in rows:
        for each in row["generations"]:
            names = [row["model"] or "-", row["namespace"] or "-", each["name"] or "-"]
            sizes = [f"{each['chunks']:,}", format_size(each["bytes"])]
            ages = [f"{format_time(time.time() - each[at])} ago" for at in ("oldest", "last_used")]
            lines.append([*names, *sizes, *ages])
            if each["follows"]:
                changes.append("{name} differs from {follows} in {changes}".format_map(each))
    return [*table(lines), *[""] * bool(changes), *changes]


def _generations(by_name: Mapping[str, Row], records: Mapping[str, Generation]) -> Iterator[Row]:
    before = None
    for name in sorted(by_name, key=lambda name: by_name[name]["oldest"]):
        record = records.get(name)
        row: Row = {"name": name, **by_name[name], "fields": record and record.fields}
        if record and before:
            yield row | {"follows": before.name, "changes": record.changes(before)}
        else:
            yield row | {"follows": None, "changes": None}
        before = record or before


def _total(rows: list[Row]) -> Row:
    return {
        "chunks": sum(row["chunks"] for row in rows),
        "bytes": sum(row["bytes"] for row in rows),
        "oldest": min(row["oldest"] for row in rows),
        "last_used": max(row["last_used"] for row in rows),
    }
