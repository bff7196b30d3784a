"""The chunk format: a header of 4 KiB, and then the payload, padded to a multiple of 4 KiB.

A *slot* is the piece of the pool that holds one chunk. It has the same bytes as the chunk's file,
unless the file is encrypted. docs/internals/formats.md describes every field.
"""

import struct
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import msgspec
import xxhash

VERSION = 1
MAGIC = b"UCMCHUNK"
ENCRYPTED_MAGIC = b"UCMCRYPT"
# For each magic, the disk folder of such chunks. It is also their names' prefix in a remote tier.
FOLDERS = {MAGIC: f"v{VERSION}", ENCRYPTED_MAGIC: f"v{VERSION}-encrypted"}
KEY_BYTES = 32
ALIGNMENT = 4096  # O_DIRECT accepts addresses and lengths of this alignment on any device.
HEADER_BYTES = ALIGNMENT

# The header starts with the magic, the checksum, the version, the lengths of the description and of
# the payload, the key, and the time of creation. The description follows these fields.
_FIELDS = struct.Struct("<8s16sIIQ32sQ")
CHECKSUM = slice(8, 24)
_DESCRIPTION = msgspec.msgpack.Decoder(dict[str, object])
MAX_DESCRIPTION_BYTES = HEADER_BYTES - _FIELDS.size
_COPY_BYTES = 1 << 20  # `copy` moves this many bytes at a time.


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


class Codec:
    """Turns a slot into the bytes that a lower tier keeps, and back. Both have the same size.

    This class only adds and checks the checksum. Its subclass in `encryption.py` also encrypts.
    """

    magic = MAGIC

    @property
    def folder(self) -> str:
        return FOLDERS[self.magic]

    def encode(self, slot: memoryview) -> AbstractContextManager[memoryview]:
        """Return a context manager for the bytes to store, which are valid only within it."""
        seal(slot)
        return nullcontext(slot)

    def decode(self, slot: memoryview, key: bytes) -> Header:
        """Check and decode the stored bytes in place. Raises Damaged or UnknownKey."""
        return verify(slot, key, self.magic)


PLAIN = Codec()


def slot_size(length: int) -> int:
    """Return the size of the slot, and of the file, for a payload of `length` bytes."""
    return HEADER_BYTES + length + -length % ALIGNMENT


def write_header(
    slot: memoryview, key: bytes, length: int, created_ns: int, description: bytes
) -> None:
    """Fill in all but the payload and the checksum, and wipe what the slot held before."""
    fields = _FIELDS.pack(MAGIC, b"", VERSION, len(description), length, key, created_ns)
    slot[:HEADER_BYTES] = (fields + description).ljust(HEADER_BYTES, b"\0")
    slot[HEADER_BYTES + length :] = bytes(-length % ALIGNMENT)


def copy(slot: memoryview, value: memoryview) -> None:
    """Copy `value` into `slot` in pieces, so that other threads get the GIL in between."""
    for start in range(0, len(value), _COPY_BYTES):
        slot[start : start + _COPY_BYTES] = value[start : start + _COPY_BYTES]


def seal(slot: memoryview) -> None:
    """Compute the chunk's checksum, and write it into the header."""
    slot[CHECKSUM] = _checksum(slot)


def description_end(slot: memoryview) -> int:
    """Return the offset in the header at which the description ends."""
    _, _, _, description_length, *_ = _FIELDS.unpack_from(slot)
    return _FIELDS.size + int(description_length)


def verify(slot: memoryview, key: bytes, magic: bytes = MAGIC) -> Header:
    """Return the header if `slot` holds the intact chunk of `key`. Raises Damaged if not."""
    header = verify_header(slot, key, magic)
    if slot[CHECKSUM] != _checksum(slot):
        raise Damaged("its checksum does not match")
    return header


def verify_header(slot: memoryview, key: bytes, magic: bytes) -> Header:
    """Like `verify`, but without the checksum, so the payload is not read."""
    header = _read_header(slot)
    if slot[: len(magic)] != magic:
        raise Damaged("it is encrypted" if magic == MAGIC else "it is not encrypted")
    if len(slot) != slot_size(header.length):
        raise Damaged("its size differs from its header's")
    if header.key != key:
        raise Damaged("it holds another chunk")
    return header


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
    if magic not in FOLDERS or version != VERSION:
        raise Damaged(f"it is not in chunk format {VERSION}")
    description = read_description(start[_FIELDS.size : HEADER_BYTES][:description_length])
    return Header(key, length, created_ns, description)


def read_description(encoded: bytes | memoryview) -> dict[str, object]:
    """Decode a description, which is a msgpack map. Raises Damaged if it is anything else."""
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return _DESCRIPTION.decode(encoded)
    raise Damaged("its description cannot be read")


def _checksum(slot: memoryview) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(slot[CHECKSUM.stop :])  # update() releases the GIL.
    return hasher.digest()
