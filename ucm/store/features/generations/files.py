"""Reads and writes the records of generations: `generations/NAME.json` in the disk tier.

Every function here blocks.
"""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ucm.files import write_atomically
from ucm.store.generation import NAME_CHARS, Generation

FOLDER = "generations"
MAX_RECORDS = 256  # A folder keeps this many records. Those that were started longest ago go first.
MAX_BYTES = 1 << 20  # A longer file is no record.


def read(folders: Iterable[str]) -> dict[str, Generation]:
    """Return the records in these folders by name, oldest first, without any unreadable ones."""
    found = []
    for folder in folders:
        for path in Path(folder, FOLDER).glob("[0-9a-f]" * NAME_CHARS + ".json"):
            with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
                found.append(msgspec.json.decode(file.read(MAX_BYTES), type=Generation))
    return {each.name: each for each in sorted(found, key=lambda each: each.started)}


def exchange(folders: Sequence[str], generation: Generation) -> dict[str, Generation]:
    """Write a record into the first folder, and return the records that were there before."""
    stored = read(folders)
    with suppress(OSError):  # A folder that is full or read-only still tells what it has.
        _write(folders[0], generation)
        others = [name for name in stored if name != generation.name]
        others_to_keep = MAX_RECORDS - 1
        for name in others[:-others_to_keep]:
            _path(folders[0], name).unlink(missing_ok=True)
    return stored


def adopt(folders: Sequence[str], generation: Generation) -> None:
    """Write a record from another cache, unless it would replace or displace one that is here."""
    stored = read(folders)
    if generation.name not in stored and len(stored) < MAX_RECORDS:
        started = min(generation.started, time.time())
        _write(folders[0], msgspec.structs.replace(generation, started=started))


def _write(folder: str, generation: Generation) -> None:
    path = _path(folder, generation.name)
    os.makedirs(folder, 0o700, exist_ok=True)
    os.makedirs(path.parent, 0o700, exist_ok=True)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(generation)))


def _path(folder: str, name: str) -> Path:
    return Path(folder, FOLDER, f"{name}.json")
