"""`ucm export`: copies chunks from the disk into an archive, from a live cache or a stopped one."""

import argparse
import gzip
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple, cast

from ucm import output, paging
from ucm.cli.archive.format import MAX_CHUNK_BYTES, ArchiveWriter, StoredChunk
from ucm.cli.choice import add_choice_flags, choice_from, describe_no_match
from ucm.cli.common import PROBLEM, Commands, add_command, format_chunks, show
from ucm.cli.help import add_examples
from ucm.cli.target import Target, add_target_flags
from ucm.output import BAD, GOOD, WARNING, Part, Styled
from ucm.settings import SettingError, format_size
from ucm.store import StoreError, chunk, config, handshake, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.features import invalidation
from ucm.store.features.generations import files as generations
from ucm.store.running import StoreEnded

GZIP_SUFFIXES = (".gz", ".tgz")
OTHER_COMPRESSIONS = (".bz2", ".lz4", ".xz", ".zip", ".zst")


class ChosenFile(NamedTuple):
    """What is remembered of a chunk's file until it is copied. There may be millions."""

    used_ns: int
    path: str
    magic: bytes
    key: bytes
    size: int
    generation: str


@dataclass
class Exported:
    """What an export has done. This is also its JSON output."""

    chunks: int = 0
    bytes: int = 0
    invalidated: int = 0  # An audit has found these chunks wrong, so they were left out.
    damaged: list[dict[str, str]] = field(default_factory=list)  # Each has a path and a cause.
    warnings: list[str] = field(default_factory=list)


def add_to(commands: Commands) -> None:
    about = "copy chunks from the disk into an archive; exits with 1 if none or not all are copied"
    parser = add_command(commands, "export", about, _run)
    examples = {
        "Save one model's chunks.": "ucm export llama.tar --disk-path /mnt/ucm --model llama",
        "Copy a tenant to another host.": "ucm export - --salt team-a | ssh other ucm import -",
    }
    add_examples(parser, examples)
    about = "the tar file to write, gzipped if its name ends in .gz; - writes to a pipe"
    parser.add_argument("archive", metavar="ARCHIVE", help=about)
    parser.add_argument("--force", action="store_true", help="replace the archive if it exists")
    add_target_flags(parser)
    add_choice_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    paging.keep_process_out_of_dumps()  # This process's buffers will hold KV.
    choice = choice_from(arguments)
    _check_archive(arguments.archive, arguments.force)
    target = Target(arguments)
    done = Exported(warnings=list(target.warnings))
    for store in target.stores:
        try:
            store.ask(messages.Flush())
        except StoreEnded:
            done.warnings.append(f"{store.name} has just ended, so its last chunks may be missing.")
        except StoreError:
            done.warnings.append(f"{store.name} is still writing, so some chunks are missing.")
    chosen = _choose(target, choice, done)
    if chosen:
        with _create(arguments.archive) as stream:
            _write(stream, chosen, target, done)
    with redirect_stdout(sys.stderr if arguments.archive == "-" else sys.stdout):
        result = asdict(done) | {"matched": bool(chosen)}
        show(arguments, result, _describe(done, bool(chosen), arguments, target))
    return 0 if done.chunks and not done.damaged and not done.warnings else PROBLEM


def _check_archive(name: str, may_replace: bool) -> None:
    """Refuse what cannot work before the long listing of the chunks."""
    if name == "-":
        if sys.stdout.isatty():
            raise SettingError("- writes the archive to a pipe, but this is a terminal")
        return
    path = Path(name)
    if path.suffix.lower() in OTHER_COMPRESSIONS:
        raise SettingError(f"{name}: write a .tar or a .tar.gz, or pipe - into a compressor")
    if not path.parent.is_dir():
        raise SettingError(f"there is no folder {path.parent}")
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise SettingError(f"{name} is not a plain file; name one, or - for a pipe")
    if path.exists() and not may_replace:
        raise SettingError(f"{name} exists; --force replaces it")


def _choose(target: Target, choice: ChunkFilter, done: Exported) -> list[ChosenFile]:
    """List the files to copy, the most recently used first.

    A prompt's first chunk counts as used after its last. So wherever an import has to stop, it has
    the beginnings of prompts, which can hit.
    """
    invalidations = _read_invalidations(target)
    chosen = {}  # Two folders may have the same chunk.
    for entry in target.entries():
        if isinstance(entry.failure, PermissionError):
            raise entry.failure
        if isinstance(entry.failure, FileNotFoundError) or not choice.matches(entry.header):
            continue
        if not entry.header:
            done.damaged.append({"path": entry.path, "cause": "its header cannot be read"})
        elif invalidations.covers(entry.key, entry.header.created_ns):
            done.invalidated += 1
        elif chunk.expanded_size(entry.size) > MAX_CHUNK_BYTES:
            done.warnings.append(f"{entry.path} is larger than {format_size(MAX_CHUNK_BYTES)}")
        else:
            magic = chunk.ENCRYPTED_MAGIC if entry.is_encrypted else chunk.MAGIC
            generation = sys.intern(str(entry.header.description.get("generation", "")))
            file = ChosenFile(entry.used_ns, entry.path, magic, entry.key, entry.size, generation)
            chosen[magic, entry.key] = file
    return sorted(chosen.values(), reverse=True)


def _read_invalidations(target: Target) -> invalidation.Invalidations:
    """A wrong chunk may still have its file. Elsewhere, nobody would know not to serve it."""
    folders = [os.path.join(folder, invalidation.FOLDER) for folder in target.folders]
    sockets = [store.address for store in target.stores if not handshake.is_private(store.address)]
    for server in dict.fromkeys(["", target.settings.server, *sockets]):
        folders += config.find_invalidation_folders(replace(target.settings, server=server))
    return invalidation.Invalidations.read(folders)


@contextmanager
def _create(name: str) -> Iterator[BufferedIOBase]:
    """Open the archive. Only its owner can read it, and it gets its name only when complete."""
    if name == "-":
        yield cast(BufferedIOBase, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    path = Path(name)
    descriptor, temporary = tempfile.mkstemp(".tmp", "ucm-export-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            with ExitStack() as stack:
                stream: BufferedIOBase = file
                if path.suffix.lower() in GZIP_SUFFIXES:
                    # KV hardly shrinks, so a higher level would only cost time.
                    stream = stack.enter_context(gzip.GzipFile("", "wb", 1, file))
                yield stream
            file.flush()
            os.fsync(descriptor)  # The user may delete the cache next.
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _write(
    stream: BufferedIOBase, chosen: list[ChosenFile], target: Target, done: Exported
) -> None:
    names = {file.generation for file in chosen}
    records = [each for each in generations.read(target.folders).values() if each.name in names]
    total = sum(file.size for file in chosen)
    archive = ArchiveWriter(stream, len(chosen), total, records)
    for file in output.progress(chosen, "Exporting", total, size_of=lambda file: file.size):
        try:
            data = memoryview(Path(file.path).read_bytes())
            chunk.verify(data, file.key, file.magic)
        except FileNotFoundError:  # A store has evicted the chunk since it was listed.
            continue
        except (OSError, chunk.Damaged) as error:
            done.damaged.append({"path": file.path, "cause": str(error)})
            continue
        archive.add_chunk(StoredChunk(file.magic, file.key, data))
        done.chunks += 1
        done.bytes += len(data)
    archive.finish()


def _describe(
    done: Exported, has_matched: bool, arguments: argparse.Namespace, target: Target
) -> Iterator[Part]:
    if has_matched:
        place = "the pipe" if arguments.archive == "-" else arguments.archive
        yield Styled(f"Exported {format_chunks(done.chunks, done.bytes)} to {place}.", GOOD)
    else:
        yield Styled(f"{describe_no_match(arguments, target)} No archive was written.", WARNING)
    if done.invalidated:
        yield f"Left out, because an audit has found them wrong: {done.invalidated:,}."
    if done.damaged:
        yield Styled(f"Left out as damaged: {len(done.damaged):,}. `ucm verify` names them.", BAD)
    for warning in done.warnings:
        yield Styled(f"Not all is covered: {warning}", WARNING)
