"""The records of generations, as `generations/NAME.json` in the disk tier. All here blocks."""

import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ucm.store.features.generations.record import NAME_CHARS, Generation

MAX_RECORDS = 256  # In one folder. Those that were started longest ago go first.
MAX_BYTES = 1 << 20


def read(folders: Iterable[str]) -> dict[str, Generation]:
    """By name, the latest last. A record that cannot be read is left out."""
    found = []
    for folder in folders:
        for path in _path(folder, "").parent.glob("[0-9a-f]" * NAME_CHARS + ".json"):
            with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
                found.append(msgspec.json.decode(file.read(MAX_BYTES), type=Generation))
    return {each.name: each for each in sorted(found, key=lambda each: each.started)}


def exchange(folders: Sequence[str], generation: Generation) -> dict[str, Generation]:
    """Writes this record, and returns those from before."""
    stored = read(folders)
    with suppress(OSError):  # A folder that is full or read-only still tells what it has.
        _write(folders[0], generation)
        others = [name for name in stored if name != generation.name]
        for name in others[: 1 - MAX_RECORDS]:
            _path(folders[0], name).unlink(missing_ok=True)
    return stored


def _write(folder: str, generation: Generation) -> None:
    path = _path(folder, generation.name)
    for each in (folder, path.parent):
        os.makedirs(each, 0o700, exist_ok=True)
    temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(generation)))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _path(folder: str, name: str) -> Path:
    return Path(folder, "generations", f"{name}.json")
