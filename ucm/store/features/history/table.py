"""A table of fixed size that keeps a byte of flags, or *marks*, for the most recent digests.

It works like a CPU's set-associative cache. A digest's first bytes choose a bucket, and its last
bytes are the *tag* of its entry there. A full bucket drops the entry that was marked longest ago.
"""

import mmap
import zlib
from collections.abc import Iterable

DIGEST_BYTES = 8
BUCKETS = 1 << 19
WAYS = 8  # A bucket has this many entries, and the most recently marked one comes first.

_TAG_BYTES = 4
_ENTRY_BYTES = _TAG_BYTES + 1  # An entry is a tag, followed by the marks.
_BUCKET_BYTES = WAYS * _ENTRY_BYTES
_PIECE_BYTES = 1 << 19  # The table is packed and unpacked in pieces, to need no second copy of it.


class DigestTable:
    """The marks of about four million digests, in 20 MiB. A digest that it lacks has no marks."""

    def __init__(self) -> None:
        # These zeros take memory only where they are written to.
        self._bytes = mmap.mmap(-1, BUCKETS * _BUCKET_BYTES, mmap.MAP_PRIVATE)

    def mark(self, digests: Iterable[bytes], marks: Iterable[int]) -> bytearray:
        """Add to each digest's marks, and return the marks that each had before.

        A mark of 0 only asks: it neither makes an entry nor moves one to the front.
        """
        table = self._bytes
        earlier = bytearray()
        for digest, mark in zip(digests, marks, strict=False):
            bucket_start = int.from_bytes(digest[:-_TAG_BYTES], "little") % BUCKETS * _BUCKET_BYTES
            bucket_end = bucket_start + _BUCKET_BYTES
            tag = digest[-_TAG_BYTES:]
            entry = table.find(tag, bucket_start, bucket_end)
            if entry >= 0 and entry % _ENTRY_BYTES == 0:  # A match across two entries is chance.
                old_marks = table[entry + _TAG_BYTES]
            else:
                old_marks = 0
                entry = bucket_end - _ENTRY_BYTES  # A new entry replaces the bucket's oldest.
            earlier.append(old_marks)
            if mark:
                # Write the entry at the front, and move those that were ahead of it one place back.
                moved = b"%b%c%b" % (tag, old_marks | mark, table[bucket_start:entry])
                table[bucket_start : entry + _ENTRY_BYTES] = moved
        return earlier

    def pack(self) -> bytes:
        """Return the table, compressed.

        Another thread may call this while `mark` runs. An entry that changes meanwhile may be lost.
        """
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        packed = []
        for start in range(0, len(self._bytes), _PIECE_BYTES):
            packed.append(packer.compress(self._bytes[start : start + _PIECE_BYTES]))
        packed.append(packer.flush())
        return b"".join(packed)

    @classmethod
    def unpack(cls, packed: bytes) -> "DigestTable":
        """Return the table that `pack` has compressed. Raises zlib.error for any other bytes."""
        table = cls()
        unpacker = zlib.decompressobj()
        size = len(table._bytes)
        for start in range(0, size, _PIECE_BYTES):
            table._bytes.write(unpacker.decompress(packed, min(_PIECE_BYTES, size - start)))
            packed = unpacker.unconsumed_tail
        is_too_long = bool(unpacker.decompress(packed, 1))
        is_too_short = table._bytes.tell() < size
        if is_too_long or is_too_short or not unpacker.eof:
            raise zlib.error("it is no whole table")
        return table
