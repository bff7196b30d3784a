"""The chunk format. A chunk's slot in the pool is byte for byte its file, unless that is
encrypted; see docs/formats.md."""

import struct
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import msgspec
import xxhash

VERSION = 1
MAGIC = b"UCMCHUNK"
ENCRYPTED_MAGIC = b"UCMCRYPT"
# By magic: the folder of such chunks, and the start of their names in a remote tier.
FOLDERS = {MAGIC: f"v{VERSION}", ENCRYPTED_MAGIC: f"v{VERSION}-encrypted"}
KEY_BYTES = 32
ALIGNMENT = 4096  # What O_DIRECT asks of addresses and lengths, on any device.
HEADER_BYTES = ALIGNMENT

# Magic, checksum, version, bytes of description, bytes of payload, key, time of creation.
_FIELDS = struct.Struct("<8s16sIIQ32sQ")
CHECKSUM = slice(8, 24)
_DESCRIPTION = msgspec.msgpack.Decoder(dict[str, object])
MAX_DESCRIPTION_BYTES = HEADER_BYTES - _FIELDS.size


class Damaged(Exception):
    """The bytes are not the chunk that was asked for."""


class UnknownKey(Exception):
    """The chunk may be sound, but this store cannot decrypt it."""


class Header(NamedTuple):
    key: bytes
    length: int
    created_ns: int
    description: dict[str, object]


class Codec:
    """Turns a slot into the bytes that a lower tier keeps, and back. Both have the same size."""

    magic = MAGIC

    @property
    def folder(self) -> str:
        return FOLDERS[self.magic]

    def encode(self, slot: memoryview) -> AbstractContextManager[memoryview]:
        seal(slot)
        return nullcontext(slot)

    def decode(self, slot: memoryview, key: bytes) -> Header:
        """In place. Raises Damaged or UnknownKey."""
        return verify(slot, key, self.magic)


PLAIN = Codec()


def slot_size(length: int) -> int:
    return HEADER_BYTES + length + -length % ALIGNMENT


def write_header(
    slot: memoryview, key: bytes, length: int, created_ns: int, description: bytes
) -> None:
    """Fill in all but the payload and the checksum, and wipe what the slot held before."""
    fields = _FIELDS.pack(MAGIC, b"", VERSION, len(description), length, key, created_ns)
    slot[:HEADER_BYTES] = (fields + description).ljust(HEADER_BYTES, b"\0")
    slot[HEADER_BYTES + length :] = bytes(-length % ALIGNMENT)


def copy(slot: memoryview, value: memoryview) -> None:
    """In pieces, so that other threads get the interpreter lock in between."""
    for start in range(0, len(value), 1 << 20):
        slot[start : start + (1 << 20)] = value[start : start + (1 << 20)]


def seal(slot: memoryview) -> None:
    slot[CHECKSUM] = _checksum(slot)


def description_end(slot: memoryview) -> int:
    return _FIELDS.size + int(_FIELDS.unpack_from(slot)[3])


def verify(slot: memoryview, key: bytes, magic: bytes = MAGIC) -> Header:
    header = verify_header(slot, key, magic)
    if slot[CHECKSUM] != _checksum(slot):
        raise Damaged("its checksum does not match")
    return header


def verify_header(slot: memoryview, key: bytes, magic: bytes) -> Header:
    header = _read_header(slot)
    if slot[: len(magic)] != magic:
        raise Damaged("it is encrypted" if magic == MAGIC else "it is not encrypted")
    if len(slot) != slot_size(header.length):
        raise Damaged("its size differs from its header's")
    if header.key != key:
        raise Damaged("it holds another chunk")
    return header


def header_or_none(start: bytes | memoryview) -> Header | None:
    """From the start of a chunk, unverified."""
    try:
        return _read_header(start)
    except Damaged:
        return None


def _read_header(start: bytes | memoryview) -> Header:
    if len(start) < HEADER_BYTES:
        raise Damaged("it is cut short")
    magic, _, version, described, length, key, created_ns = _FIELDS.unpack_from(start)
    if magic not in FOLDERS or version != VERSION:
        raise Damaged(f"it is not in chunk format {VERSION}")
    description = read_description(start[_FIELDS.size : HEADER_BYTES][:described])
    return Header(key, length, created_ns, description)


def read_description(encoded: bytes | memoryview) -> dict[str, object]:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return _DESCRIPTION.decode(encoded)
    raise Damaged("its description cannot be read")


def _checksum(slot: memoryview) -> bytes:
    hasher = xxhash.xxh3_128()
    hasher.update(slot[CHECKSUM.stop :])  # update() releases the interpreter lock.
    return hasher.digest()
