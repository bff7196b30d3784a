"""The chunk format: a header of 4 KiB, and then the payload, padded to a multiple of 4 KiB.

A *slot* is the piece of the pool that holds one chunk. It has the same bytes as the chunk's file,
unless the file is encrypted or compressed. docs/internals/formats.md describes every field.
"""

import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple, Protocol

import msgspec
import xxhash

VERSION = 1  # This is the version of a slot, and of a stored chunk that is not compressed.
COMPRESSED_VERSION = 2
MAGIC = b"UCMCHUNK"
ENCRYPTED_MAGIC = b"UCMCRYPT"
# For each magic, the disk folder of such chunks. It is also their names' prefix in a remote tier.
# Both versions use these, so that a chunk has one name, by which any release can delete it.
FOLDERS = {MAGIC: f"v{VERSION}", ENCRYPTED_MAGIC: f"v{VERSION}-encrypted"}
KEY_BYTES = 32
ALIGNMENT = 4096  # O_DIRECT accepts addresses and lengths of this alignment on any device.
HEADER_BYTES = ALIGNMENT

# The header starts with the magic, the checksum, the version, the lengths of the description and of
# the payload, the key, and the time of creation. The description follows these fields.
_FIELDS = struct.Struct("<8s16sIIQ32sQ")
CHECKSUM = slice(8, 24)
_VERSION = slice(24, 28)
_DESCRIPTION = msgspec.msgpack.Decoder(dict[str, object])
MAX_DESCRIPTION_BYTES = HEADER_BYTES - _FIELDS.size
_COPY_BYTES = 512 << 10  # A copy of this size is still in the processor's cache for its check.

MAX_RATIO = 4  # A chunk is padded so that it shrinks by no more, which `expanded_size` relies on.
_SIZE_BITS = 9  # These leading bits of a compressed chunk's size do not name its slot's size.

# `fetch(end)` waits until a chunk's first `end` bytes have arrived, and returns how many have. With
# it, each part of a chunk is checked right after it was read, while the drive serves other reads.
Fetch = Callable[[int], int]


class Damaged(Exception):
    """The bytes are not the chunk that was asked for."""


class UnknownKey(Exception):
    """The chunk may be sound, but this store cannot decrypt it."""


class Header(NamedTuple):
    """The fields of a chunk's header that callers need."""

    key: bytes
    length: int  # The payload's size in bytes, without padding.
    created_ns: int
    description: dict[str, object]  # The payload's layout, and the labels that say whose it is.


class PieceCipher(Protocol):
    """Encrypts or decrypts what follows one chunk's header, from its start to its end."""

    def apply(self, piece: memoryview, output: memoryview) -> None:
        """Convert the next piece. `output` lies apart from it, and is at least as long."""

    def finish(self) -> None:
        """Put the tag into the header. When decrypting, raise Damaged unless it is there."""


def is_fetched(end: int) -> int:
    """The `Fetch` for bytes that are all there."""
    return sys.maxsize


def fetch_in_parts(size: int, part_bytes: int, bring: Callable[[int, int], None]) -> Fetch:
    """Return a `Fetch` for `size` bytes, which calls `bring(start, end)` for each part in turn."""
    arrived = 0

    def fetch(end: int) -> int:
        nonlocal arrived
        while arrived < min(end, size):
            stop = arrived + part_bytes
            if size - stop < part_bytes // 2:  # A short rest is not worth a request of its own.
                stop = size
            bring(arrived, stop)
            arrived = stop
        return arrived

    return fetch


def copying(source: memoryview, target: memoryview) -> Fetch:
    """Return a `Fetch` that copies in parts, so that other threads get the GIL in between."""

    def copy(start: int, end: int) -> None:
        target[start:end] = source[start:end]

    return fetch_in_parts(len(source), _COPY_BYTES, copy)


def arriving(data: memoryview, start: int, fetch: Fetch) -> Iterator[slice]:
    """Yield the parts of `data` from `start` on, each as soon as it has arrived."""
    while start < len(data):
        end = min(fetch(start + 1), len(data))
        yield slice(start, end)
        start = end


class Codec:
    """Turns a slot into an uncompressed stored chunk, and back. Both have the same size.

    This class only adds and checks the checksum. Its subclass in `encryption.py` also encrypts.
    The tiers use either through `compression/stored.py`, which handles compressed chunks too.
    """

    magic = MAGIC

    @property
    def folder(self) -> str:
        return FOLDERS[self.magic]

    @property
    def is_encrypted(self) -> bool:
        return self.magic == ENCRYPTED_MAGIC

    def encode(self, slot: memoryview) -> AbstractContextManager[memoryview]:
        """Return a context manager for the bytes to store, which are valid only within it."""
        seal(slot)
        return nullcontext(slot)

    def decode(
        self, data: memoryview, slot: memoryview, key: bytes, fetch: Fetch = is_fetched
    ) -> Header:
        """Fill a slot from as many stored bytes, and verify them. Raises Damaged or UnknownKey.

        `data` may be the slot itself, unless the codec encrypts.
        """
        if data is not slot:
            fetch(len(data))
            fetch = copying(data, slot)
        fetch(HEADER_BYTES)
        header = verify_slot_header(slot, key, self.magic)
        hasher = xxhash.xxh3_128()
        for part in arriving(slot, CHECKSUM.stop, fetch):
            hasher.update(slot[part])  # update() releases the GIL.
        if slot[CHECKSUM] != hasher.digest():
            raise Damaged("its checksum does not match")
        return header

    def encryptor(self, data: memoryview) -> PieceCipher | None:
        """Prepare the header in `data` for encryption, and return the cipher, if there is any."""
        return None

    def decryptor(self, data: memoryview, key: bytes, fetch: Fetch) -> PieceCipher | None:
        """Return the cipher for a stored chunk, if there is any. Raises Damaged or UnknownKey."""
        return None


PLAIN = Codec()


def slot_size(length: int) -> int:
    """Return the size of the slot, and of the file, for a payload of `length` bytes."""
    return HEADER_BYTES + length + -length % ALIGNMENT


def compressed_size(used: int, slot_bytes: int) -> int:
    """Return the size to store for a compressed chunk whose header and pieces take `used` bytes.

    A tier learns only a chunk's size when it lists or looks for it, but must know its slot's size
    before it reads. So the stored size is rounded up, by under 0.4% and a page, to a number whose
    lower bits say that. It is odd, which the size of an uncompressed chunk never is.
    """
    size = max(used + -used % ALIGNMENT, slot_bytes // MAX_RATIO)
    mark = 2 * (slot_bytes // ALIGNMENT) + 1
    # The second round is for a size that the first has carried past a power of two.
    for _ in range(2):
        step = _size_step(size)
        marked = size + (mark - size) % step
        size = 1 << size.bit_length()
        if marked < size:
            break
    return marked


def expanded_size(size: int) -> int:
    """Return the slot's size if `size` is a compressed chunk's, and otherwise `size` itself."""
    if size % 2 == 0 or size < 2 * ALIGNMENT:
        return size
    slot_bytes = size % _size_step(size) // 2 * ALIGNMENT
    return slot_bytes if size < slot_bytes <= MAX_RATIO * size else size


def _size_step(size: int) -> int:
    return 1 << (size.bit_length() - _SIZE_BITS)


def body_end(size: int) -> int:
    """Return where the bytes end that count in a stored chunk. The rest only gives it its size."""
    return size - size % ALIGNMENT


def set_version(header: memoryview, version: int) -> None:
    header[_VERSION] = version.to_bytes(4, "little")


def write_header(
    slot: memoryview, key: bytes, length: int, created_ns: int, description: bytes
) -> None:
    """Fill in all but the payload and the checksum, and wipe what the slot held before."""
    fields = _FIELDS.pack(MAGIC, b"", VERSION, len(description), length, key, created_ns)
    slot[:HEADER_BYTES] = (fields + description).ljust(HEADER_BYTES, b"\0")
    slot[HEADER_BYTES + length :] = bytes(-length % ALIGNMENT)


def seal(slot: memoryview) -> None:
    """Compute the chunk's checksum, and write it into the header."""
    slot[CHECKSUM] = _checksum(slot)


def description_end(slot: memoryview) -> int:
    """Return the offset in the header at which the description ends."""
    _, _, _, description_length, *_ = _FIELDS.unpack_from(slot)
    return _FIELDS.size + int(description_length)


def verify(data: memoryview, key: bytes, magic: bytes = MAGIC) -> Header:
    """Return the header if `data` is the intact stored chunk of `key`. Raises Damaged if not.

    This neither decrypts nor expands the chunk.
    """
    header = verify_header(data, key, magic)
    if data[CHECKSUM] != _checksum(data):
        raise Damaged("its checksum does not match")
    return header


def verify_header(data: memoryview, key: bytes, magic: bytes) -> Header:
    """Like `verify`, but without the checksum, so the payload is not read."""
    header = _read_header(data)
    if data[: len(magic)] != magic:
        raise Damaged("it is encrypted" if magic == MAGIC else "it is not encrypted")
    size = expanded_size(len(data))
    if size != slot_size(header.length) or is_compressed(data) != (size > len(data)):
        raise Damaged("its size differs from its header's")
    if header.key != key:
        raise Damaged("it holds another chunk")
    return header


def verify_slot_header(slot: memoryview, key: bytes, magic: bytes) -> Header:
    """Like `verify_header`, for a chunk that has its slot's size, and so cannot be compressed."""
    header = verify_header(slot, key, magic)
    if is_compressed(slot):
        raise Damaged("it is compressed")
    return header


def is_compressed(start: bytes | memoryview) -> bool:
    """Whether the header in a chunk's first bytes is that of a compressed chunk."""
    return int.from_bytes(start[_VERSION], "little") == COMPRESSED_VERSION


def header_or_none(start: bytes | memoryview) -> Header | None:
    """Parse the header in a chunk's first bytes, without checking the key or the checksum."""
    try:
        return _read_header(start)
    except Damaged:
        return None


def _read_header(start: bytes | memoryview) -> Header:
    if len(start) < HEADER_BYTES:
        raise Damaged("it is cut short")
    magic, _, version, description_length, length, key, created_ns = _FIELDS.unpack_from(start)
    if magic not in FOLDERS or version not in (VERSION, COMPRESSED_VERSION):
        raise Damaged(f"it is not in chunk format {VERSION} or {COMPRESSED_VERSION}")
    description = read_description(start[_FIELDS.size : HEADER_BYTES][:description_length])
    return Header(key, length, created_ns, description)


def read_description(encoded: bytes | memoryview) -> dict[str, object]:
    """Decode a description, which is a msgpack map. Raises Damaged if it is anything else."""
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return _DESCRIPTION.decode(encoded)
    raise Damaged("its description cannot be read")


def _checksum(data: memoryview) -> bytes:
    hasher = xxhash.xxh3_128()
    if is_compressed(data):
        # The header comes last, because it is complete only once the body has been encrypted.
        hasher.update(data[HEADER_BYTES : body_end(len(data))])
        hasher.update(data[CHECKSUM.stop : HEADER_BYTES])
    else:
        hasher.update(data[CHECKSUM.stop :])  # update() releases the GIL.
    return hasher.digest()
