"""`ucm verify`: reads every chunk on disk and checks it, in a live cache or a stopped one."""

import argparse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from ucm import paging
from ucm.cli.common import PROBLEM, Commands, add_command, add_settings, show
from ucm.cli.help import add_examples
from ucm.cli.target import Target, add_target_flags
from ucm.output import BAD, GOOD, WARNING, Part, Styled, Table
from ucm.settings import format_size
from ucm.store import catalog
from ucm.store.catalog import Entry
from ucm.store.chunk import Codec, UnknownKey
from ucm.store.key_file import open_codec

THREADS = 4
BATCH_CHUNKS = 16 * THREADS  # The threads get this many at a time, which bounds the memory in use.


@dataclass
class _Verification:
    """What the check of all chunks has found."""

    chunks: int = 0
    size: int = 0
    damaged: list[tuple[Entry, str]] = field(default_factory=list)  # Each comes with its cause.
    # These chunks are encrypted under an unknown key, so only their checksums could be checked.
    without_key: list[bytes] = field(default_factory=list)


def add_to(commands: Commands) -> None:
    about = "check every chunk on disk; exits with 1 if damage remains"
    parser = add_command(commands, "verify", about, _run)
    examples = {
        "Check a folder.": "ucm verify --disk-path /mnt/ucm",
        "Delete what is damaged in an encrypted cache.": "ucm verify --repair --key-file ucm.keys",
    }
    add_examples(parser, examples)
    add_target_flags(parser)
    add_settings(parser, "key_file")
    parser.add_argument("--repair", action="store_true", help="delete the damaged chunks")


def _run(arguments: argparse.Namespace) -> int:
    paging.keep_process_out_of_dumps()  # This process's buffers will hold KV.
    target = Target(arguments)
    codec = open_codec(target.settings.key_file)
    found = _verify(target.entries(tidy=arguments.repair), codec)
    if arguments.repair:
        target.delete(entry for entry, _ in found.damaged)
    result = {
        "chunks": found.chunks,
        "bytes": found.size,
        "damaged": [{"path": entry.path, "cause": cause} for entry, cause in found.damaged],
        "repaired": arguments.repair,
        "without_key": len(found.without_key),
    }
    show(arguments, result, _describe(found, arguments.repair))
    return PROBLEM if found.damaged and not arguments.repair else 0


def _verify(entries: Iterator[Entry], codec: Codec) -> _Verification:
    found = _Verification()

    def damage(entry: Entry) -> str | None:
        try:
            return catalog.damage(entry, codec)
        except UnknownKey:
            found.without_key.append(entry.key)
            return None

    with ThreadPoolExecutor(THREADS) as threads:
        while batch := list(islice(entries, BATCH_CHUNKS)):
            for entry, cause in zip(batch, threads.map(damage, batch), strict=True):
                found.chunks += 1
                found.size += entry.size
                if cause:
                    found.damaged.append((entry, cause))
    return found


def _describe(found: _Verification, repaired: bool) -> Iterator[Part]:
    if found.damaged:
        yield Table([[entry.path, cause] for entry, cause in found.damaged], ["FILE", "DAMAGE"])
    summary = f"Checked {found.chunks:,} chunks, {format_size(found.size)}: "
    summary += f"{len(found.damaged):,} damaged."
    if found.damaged:
        summary += " They are deleted." if repaired else " `ucm verify --repair` deletes them."
    yield Styled(summary, BAD if found.damaged and not repaired else GOOD)
    if found.without_key:
        yield Styled(
            f"{len(found.without_key):,} are under keys that --key-file has not given. "
            "Their checksums are right, but they could be forged.",
            WARNING,
        )
