"""Takes out of a CUDA library the GPU code that a bf16 model on an H100 does not run.

A library's section `.nv_fatbin` is a row of fat binaries. Each has a header and a row of entries,
with code for one kind of card. The library finds a fat binary by its address, so none may move:
the entries that stay close up, and zeros follow them, which compress to nothing.
"""

import io
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import zstandard
from elftools.elf.elffile import ELFFile

HOPPER = 90
MACHINE_CODE = 2

_MAGIC = struct.pack("<I", 0xBA55ED50)
# A header has the magic, a version, its own size, and the size of its entries.
_HEADER = struct.Struct("<4sHHQ")
# An entry's header has the entry's kind, the header's size, the code's size with and without
# padding, and the kind of card.
_ENTRY_HEADER = struct.Struct("<H2xIQI8xI")


class Entry(NamedTuple):
    """The code for one kind of card in a fat binary."""

    is_machine_code: bool
    card: int
    code: bytes  # The code is compressed.
    whole: bytes  # This is the entry with its header and padding.


def prune(library: bytes, unused_kernels: bytes) -> bytes:
    """Keep only Hopper's machine code, minus entries with a kernel matching `unused_kernels`."""
    binaries = list(_fat_binaries(library))
    # The driver may refuse an empty fat binary. An entry for another card does no harm.
    others = [entry for _, entries in binaries for entry in entries if entry.card != HOPPER]
    placeholder = min((entry.whole for entry in others), key=len, default=None)
    pruned = bytearray(library)
    for start, entries in binaries:
        kept = b"".join(entry.whole for entry in entries if _is_used(entry, unused_kernels))
        magic, version, header_size, size = _HEADER.unpack_from(library, start)
        kept = kept or placeholder or b""
        if kept and len(kept) < size:
            _HEADER.pack_into(pruned, start, magic, version, header_size, len(kept))
            body = start + header_size
            pruned[body : body + size] = kept.ljust(size, b"\0")
    return bytes(pruned)


def _is_used(entry: Entry, unused_kernels: bytes) -> bool:
    if not entry.is_machine_code or entry.card != HOPPER:
        return False
    return not re.search(rb"\.text\.\w*(%b)" % unused_kernels, zstandard.decompress(entry.code))


def _fat_binaries(library: bytes) -> Iterator[tuple[int, list[Entry]]]:
    section = ELFFile(io.BytesIO(library)).get_section_by_name(".nv_fatbin")
    position = section["sh_offset"]
    end = position + section["sh_size"]
    while (start := library.find(_MAGIC, position, end)) >= 0:
        _, _, header_size, size = _HEADER.unpack_from(library, start)
        position = start + header_size + size
        yield start, list(_entries(library, start + header_size, position))


def _entries(library: bytes, start: int, end: int) -> Iterator[Entry]:
    while start < end:
        kind, header_size, padded_size, size, card = _ENTRY_HEADER.unpack_from(library, start)
        whole = library[start : start + header_size + padded_size]
        yield Entry(kind == MACHINE_CODE, card, whole[header_size : header_size + size], whole)
        start += len(whole)
