"""`ucm import`: copies an archive's chunks into a disk tier, beside a live store or without one."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from io import BufferedReader
from typing import cast

from ucm import output, paging
from ucm.cli.archive.destination import Destination
from ucm.cli.archive.format import ArchiveError, ArchiveReader, StoredChunk
from ucm.cli.choice import add_choice_flags, choice_from, describe_no_match
from ucm.cli.common import (
    PROBLEM,
    Commands,
    add_command,
    add_settings,
    format_chunks,
    settings_from,
    show,
)
from ucm.cli.help import add_examples
from ucm.cli.stores import add_store_flag, statuses
from ucm.output import BAD, GOOD, WARNING, Part, Styled
from ucm.settings import MIB, SettingError, Settings, format_size
from ucm.store import StoreError, chunk, config
from ucm.store.catalog import ChunkFilter
from ucm.store.compression import stored
from ucm.store.features.generations import files as generations
from ucm.store.key_file import open_codec
from ucm.store.protocol import StoreStatus

MAX_LISTED_DAMAGE = 100  # The output names this many damaged chunks, and counts all.
# A chunk that is dated further ahead than this would outlast `max_age`, and an audit's verdict.
MAX_CLOCK_SKEW_NS = 86400 * 10**9


class Fate(Enum):
    """What becomes of a chunk in the archive. Each value is a field of the JSON output."""

    IMPORTED = "imported"
    PRESENT = "already_there"
    FILTERED = "filtered_out"
    DAMAGED = "damaged"
    WITHOUT_KEY = "without_key"
    UNENCRYPTED = "unencrypted"
    NO_ROOM = "no_room"


# The chunks with these fates were wanted, and were left out for this reason.
LEFT_OUT = {
    Fate.DAMAGED: "they are damaged",
    Fate.WITHOUT_KEY: "they are encrypted; give --key-file with their key",
    Fate.UNENCRYPTED: "they are not encrypted, so a store with a key_file would never read them",
}


def add_to(commands: Commands) -> None:
    about = "check an archive's chunks and copy them to the disk; exits with 1 if one is left out"
    parser = add_command(commands, "import", about, _run)
    examples = {
        "Fill a new folder.": "ucm import llama.tar --disk-path /mnt/ucm --disk-size 2TB",
        "Add to the full cache of the store that is running.": "ucm import llama.tar --evict",
    }
    add_examples(parser, examples)
    about = "a file from `ucm export`, of a source that you trust; - reads a pipe"
    parser.add_argument("archive", metavar="ARCHIVE", help=about)
    about = "once the quota is reached, delete the least recently used chunks instead of stopping"
    parser.add_argument("--evict", action="store_true", help=about)
    add_settings(parser, "disk_path", disk_path="the running store's folders, or ~/.cache/ucm")
    usual = "what a store would choose. A running store's quota always wins"
    add_settings(parser, "disk_size", disk_size=usual)
    add_settings(parser, "key_file", "config_file")
    add_store_flag(parser)
    add_choice_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    paging.keep_process_out_of_dumps()  # This process's buffers will hold KV.
    choice = choice_from(arguments)
    settings = settings_from(arguments)
    codec = open_codec(settings.key_file)
    name = "the standard input" if arguments.archive == "-" else arguments.archive
    with _open(arguments.archive) as file:
        try:
            archive = ArchiveReader(file)
        except ArchiveError as error:
            raise ArchiveError(f"{name}: {error}") from None
        with _find_destination(settings, codec, arguments) as destination:
            job = _Import(archive, destination, choice, codec)
            try:
                job.run()
            except OSError as error:
                kept = format_chunks(job.fates[Fate.IMPORTED], job.bytes)
                raise ArchiveError(f"{name}: {error}. Imported before that: {kept}") from None

    result = {fate.value: job.fates[fate] for fate in Fate} | {
        "bytes": job.bytes,
        "evicted": destination.evicted_chunks,
        "damage": job.damage,
        "folders": list(destination.folders),
        "quota": destination.quota,
        "matched": job.has_matched,
    }
    show(arguments, result, _describe(job, destination, describe_no_match(arguments, name)))
    is_complete = not any(job.fates[fate] for fate in (*LEFT_OUT, Fate.NO_ROOM))
    return 0 if job.has_matched and is_complete else PROBLEM


def _open(name: str) -> BufferedReader:
    if name != "-":
        return open(name, "rb")
    if sys.stdin.isatty():
        raise SettingError("- reads the archive from a pipe, but this is a terminal")
    return cast(BufferedReader, sys.stdin.buffer)


def _find_destination(
    settings: Settings, codec: chunk.Codec, arguments: argparse.Namespace
) -> Destination:
    """This creates the folders if they are missing."""
    folders = _folders_of_running_store(settings, arguments.store) or settings.disk_path
    only_disk = Settings(
        cpu_size=MIB, disk_path=folders, disk_size=settings.disk_size, key_file=settings.key_file
    )
    tiers = config.size_tiers(only_disk)
    if not tiers.disk_path:
        raise SettingError("there is no disk tier to import into; give --disk-path and --disk-size")
    return Destination(tiers.disk_path, codec, tiers.disk_size, arguments.evict)


def _folders_of_running_store(settings: Settings, name: str | None) -> tuple[str, ...] | None:
    """All folders of the store with this `name`, or of the one that uses `disk_path`, in order."""
    named = set(map(os.path.realpath, settings.disk_path or ()))
    found = set()
    for store, status in statuses(name).items():
        if name and not (isinstance(status, StoreStatus) and status.folders):
            raise StoreError(f"{store.name} does not answer, or has no disk tier")
        if not named and not isinstance(status, StoreStatus):
            raise StoreError(f"{store.name} does not answer; name its folders with --disk-path")
        if isinstance(status, StoreStatus) and status.folders:
            folders = tuple(map(os.path.realpath, status.folders))
            if name or not named or named.issubset(folders):
                found.add(folders)
    if len(found) > 1:
        raise SettingError("stores are running on different folders; name one with --store")
    return found.pop() if found else None


class _Import:
    """One pass over an archive."""

    def __init__(
        self,
        archive: ArchiveReader,
        destination: Destination,
        choice: ChunkFilter,
        codec: chunk.Codec,
    ) -> None:
        self.fates: Counter[Fate] = Counter()
        self.bytes = 0  # The size of the chunks that were imported.
        self.damage: list[dict[str, str]] = []  # Each has a damaged chunk's name and the cause.
        self._archive = archive
        self._destination = destination
        self._choice = choice
        self._codec = codec

    @property
    def has_matched(self) -> bool:
        return self.fates.total() > self.fates[Fate.FILTERED]

    def run(self) -> None:
        manifest = self._archive.manifest
        chunks = self._archive.chunks()
        for each in output.progress(chunks, "Importing", manifest.bytes, lambda c: len(c.data)):
            try:
                fate = self._take(each)
            except chunk.UnknownKey:
                fate = Fate.WITHOUT_KEY
            except chunk.Damaged as error:
                fate = Fate.DAMAGED
                if len(self.damage) < MAX_LISTED_DAMAGE:
                    self.damage.append({"name": each.name, "cause": str(error)})
            self.fates[fate] += 1
            if fate is Fate.NO_ROOM:
                # A smaller chunk might still fit, but it would be useless without this one.
                self.fates[fate] += max(manifest.chunks - self.fates.total(), 0)
                return

    def _take(self, each: StoredChunk) -> Fate:
        """Import one chunk if it is wanted. Raises Damaged or UnknownKey."""
        header = chunk.verify(each.data, each.key, each.magic)
        if not self._choice.matches(header):
            return Fate.FILTERED
        if each.magic != self._codec.magic:
            return Fate.UNENCRYPTED if each.magic == chunk.MAGIC else Fate.WITHOUT_KEY
        if header.created_ns > time.time_ns() + MAX_CLOCK_SKEW_NS:
            raise chunk.Damaged("it is dated more than a day ahead of this host's clock")
        stored.check(self._codec, each.data, each.key)
        if self._destination.keep_if_present(each.key):
            fate = Fate.PRESENT
        elif self._destination.add(each.key, each.data):
            fate = Fate.IMPORTED
            self.bytes += len(each.data)
        else:
            return Fate.NO_ROOM
        # An engine needs the record to read these chunks as its `earlier_generation`.
        record = self._archive.records.pop(str(header.description.get("generation")), None)
        if record:
            generations.adopt(self._destination.folders, record)
        return fate


def _describe(job: _Import, destination: Destination, no_match: str) -> Iterator[Part]:
    if not job.has_matched:
        yield Styled(f"{no_match} Nothing was imported.", WARNING)
        return
    imported = format_chunks(job.fates[Fate.IMPORTED], job.bytes)
    yield Styled(f"Imported {imported} into {', '.join(destination.folders)}.", GOOD)
    if job.fates[Fate.PRESENT]:
        yield f"Already there: {job.fates[Fate.PRESENT]:,}."
    if destination.evicted_chunks:
        evicted = format_chunks(destination.evicted_chunks, destination.evicted_bytes)
        yield f"Evicted to make room: {evicted}."
    for fate, reason in LEFT_OUT.items():
        if job.fates[fate]:
            yield Styled(f"Left out {job.fates[fate]:,}: {reason}.", BAD)
    if job.fates[Fate.NO_ROOM]:
        yield Styled(
            f"Left out the {job.fates[Fate.NO_ROOM]:,} that were used least recently: the quota "
            f"of {format_size(destination.quota)} is full. Raise disk_size, or add --evict.",
            WARNING,
        )
