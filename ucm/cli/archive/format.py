"""The archive: a tar file, perhaps gzipped, that can be written and read through a pipe.

It has these members, in this order:

- `ucm-archive.json`, the `Manifest`.
- `generations/NAME.json`, the record of each generation that has chunks in the archive.
- `v1/XX/KEY.ucm` or `v1-encrypted/XX/KEY.ucm`, each chunk's file, the most recently used first.
- `end.json`, the `Trailer`. An archive without it was cut short.

An archive may come from anybody. So `tarfile` parses only single headers here: its reader would
take a long name or an extended header of any size into memory. No member's name becomes a path.
"""

import gzip
import mmap
import re
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from typing import NamedTuple, TypeVar

import msgspec

from ucm.settings import format_size
from ucm.store import chunk
from ucm.store.features.generations import files as generations
from ucm.store.generation import Generation
from ucm.store.protocol import Count

T = TypeVar("T")

VERSION = 1
MANIFEST_NAME = "ucm-archive.json"
TRAILER_NAME = "end.json"
MAX_CHUNK_BYTES = 4 << 30  # This limits a chunk's size once it is expanded.
GZIP_MAGIC = b"\x1f\x8b"
READ_BYTES = 4 << 20  # A chunk is read in pieces of this size.

_CHUNK_NAME = re.compile(
    r"(?P<folder>[^/]+)/(?P<shard>[0-9a-f]{2})/(?P<key>(?P=shard)[0-9a-f]{62})\.ucm"
)
_MAGIC_BY_FOLDER = {folder: magic for magic, folder in chunk.FOLDERS.items()}


class ArchiveError(OSError):
    """An archive cannot be read any further."""


class Manifest(msgspec.Struct):
    """What the export has set out to copy. A chunk that is evicted meanwhile still counts."""

    version: int
    chunks: Count = 0
    bytes: Count = 0


class Trailer(msgspec.Struct):
    chunks: Count  # The number of chunks that the archive does hold.


class StoredChunk(NamedTuple):
    """A chunk's file. When it comes from an archive, nothing about it has been verified."""

    magic: bytes  # This tells whether it is encrypted.
    key: bytes
    data: memoryview

    @property
    def name(self) -> str:
        return f"{chunk.FOLDERS[self.magic]}/{self.key[:1].hex()}/{self.key.hex()}.ucm"


class ArchiveWriter:
    """Writes an archive to `stream`. It is complete only after `finish`."""

    def __init__(self, stream: BufferedIOBase, chunks: int, size: int, records: list[Generation]):
        """`chunks` and `size` are for the manifest, and `records` are the chunks' generations."""
        self._stream = stream
        self._chunks = 0
        self._add(MANIFEST_NAME, msgspec.json.encode(Manifest(VERSION, chunks, size)))
        for record in records[-generations.MAX_RECORDS :]:
            self._add(_record_name(record), msgspec.json.encode(record))

    def add_chunk(self, stored: StoredChunk) -> None:
        self._add(stored.name, stored.data)
        self._chunks += 1

    def finish(self) -> None:
        self._add(TRAILER_NAME, msgspec.json.encode(Trailer(self._chunks)))
        self._stream.write(bytes(2 * tarfile.BLOCKSIZE))  # Two empty blocks end a tar file.

    def _add(self, name: str, data: bytes | memoryview) -> None:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        member.mode = 0o600
        member.mtime = int(time.time())
        self._stream.write(member.tobuf(tarfile.USTAR_FORMAT))
        self._stream.write(data)
        self._stream.write(bytes(-len(data) % tarfile.BLOCKSIZE))


class ArchiveReader:
    """Reads an archive from `file`. Raises ArchiveError at the first thing that is out of place."""

    def __init__(self, file: BufferedReader) -> None:
        is_gzipped = file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)
        self._stream: BufferedIOBase = gzip.GzipFile(fileobj=file) if is_gzipped else file
        self.records: dict[str, Generation] = {}  # These are complete by the first chunk.
        self.manifest = self._read_manifest()

    def chunks(self) -> Iterator[StoredChunk]:
        """Yield each chunk, in memory that is aligned for O_DIRECT."""
        count = 0
        member = self._read_header()
        while member.name.startswith(f"{generations.FOLDER}/"):
            self._read_record(member)
            member = self._read_header()
        while member.name != TRAILER_NAME:
            yield self._read_chunk(member)
            count += 1
            member = self._read_header()
        expected = self._read_json(member, Trailer).chunks
        if count != expected:
            raise ArchiveError(f"it has {count:,} chunks, but was written with {expected:,}")
        with _unpacking():
            rest = self._stream.read(2 * tarfile.RECORDSIZE)
        if any(rest):
            raise ArchiveError("more follows its end; import each archive by itself")

    def _read_manifest(self) -> Manifest:
        try:
            member = self._read_header()
            if member.name != MANIFEST_NAME:
                raise ArchiveError(f"it does not begin with {MANIFEST_NAME}")
            manifest = self._read_json(member, Manifest)
        except ArchiveError as error:
            raise ArchiveError(f"it is no archive from `ucm export`: {error}") from None
        if manifest.version != VERSION:
            raise ArchiveError("another release of UCM has written it, in a format that is unknown")
        return manifest

    def _read_header(self) -> tarfile.TarInfo:
        block = bytes(self._read(tarfile.BLOCKSIZE))
        try:
            member = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except tarfile.HeaderError as error:
            raise ArchiveError(f"a tar header is missing or damaged ({error})") from None
        if member.type != tarfile.REGTYPE:
            raise ArchiveError(f"{member.name!r} is not a plain file")
        return member

    def _read_record(self, member: tarfile.TarInfo) -> None:
        record = self._read_json(member, Generation)
        if member.name != _record_name(record) or record.name in self.records:
            raise ArchiveError(f"{member.name!r} is not the one record of its generation")
        if len(self.records) == generations.MAX_RECORDS:
            raise ArchiveError(f"it has more than {generations.MAX_RECORDS} generations' records")
        self.records[record.name] = record

    def _read_chunk(self, member: tarfile.TarInfo) -> StoredChunk:
        match = _CHUNK_NAME.fullmatch(member.name)
        if not match or match["folder"] not in _MAGIC_BY_FOLDER:
            raise ArchiveError(f"{member.name!r} is not one of UCM's names")
        if member.size < chunk.HEADER_BYTES or chunk.expanded_size(member.size) > MAX_CHUNK_BYTES:
            most = format_size(MAX_CHUNK_BYTES)
            raise ArchiveError(f"{member.name} is smaller than a header, or larger than {most}")
        key = bytes.fromhex(match["key"])
        return StoredChunk(_MAGIC_BY_FOLDER[match["folder"]], key, self._read(member.size))

    def _read_json(self, member: tarfile.TarInfo, kind: type[T]) -> T:
        if not 0 < member.size <= generations.MAX_BYTES:
            most = format_size(generations.MAX_BYTES)
            raise ArchiveError(f"{member.name!r} is empty, or larger than {most}")
        try:
            return msgspec.json.decode(self._read(member.size), type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise ArchiveError(f"{member.name!r} cannot be read: {error}") from None

    def _read(self, size: int) -> memoryview:
        """Read `size` bytes and their padding. Memory is taken only as the bytes really come."""
        padded = size + -size % tarfile.BLOCKSIZE
        buffer = memoryview(mmap.mmap(-1, padded, mmap.MAP_PRIVATE))
        done = 0
        while done < padded:
            with _unpacking():
                count = self._stream.readinto(buffer[done : done + READ_BYTES])
            if not count:
                raise ArchiveError("it is cut short")
            done += count
        return buffer[:size]


@contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise ArchiveError("it is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ArchiveError(f"it cannot be unpacked: {error}") from None


def _record_name(record: Generation) -> str:
    return f"{generations.FOLDER}/{record.name}.json"
