"""A table of fixed size that keeps a byte of marks for each of the digests it has met last."""

import mmap
import zlib
from collections.abc import Iterable

DIGEST_BYTES = 8
BUCKETS = 1 << 19
WAYS = 8  # Entries in a bucket, the latest first.

_TAG = 4  # A digest's last bytes name its entry, and its first ones choose the bucket.
_ENTRY = _TAG + 1
_BUCKET = WAYS * _ENTRY


class DigestTable:
    def __init__(self) -> None:
        self._bytes = mmap.mmap(-1, BUCKETS * _BUCKET, mmap.MAP_PRIVATE)  # Zeros, until written.

    def mark(self, digests: Iterable[bytes], marks: Iterable[int]) -> bytearray:
        """Add to each digest's marks, and return those that it had. No marks make no entry."""
        table, earlier = self._bytes, bytearray()
        for digest, mark in zip(digests, marks, strict=False):
            first = int.from_bytes(digest[:-_TAG], "little") % BUCKETS * _BUCKET
            at = table.find(tag := digest[-_TAG:], first, first + _BUCKET)
            found = at >= 0 and at % _ENTRY == 0
            earlier.append(had := table[at + _TAG] if found else 0)
            if mark:
                end = at if found else first + _BUCKET - _ENTRY  # Of the entries that move back.
                table[first : end + _ENTRY] = b"%b%c%b" % (tag, had | mark, table[first:end])
        return earlier

    def pack(self) -> bytes:
        """Another thread may call this. An entry that changes meanwhile may be lost."""
        packer = zlib.compressobj(strategy=zlib.Z_RLE)
        pieces = (self._bytes[at : at + BUCKETS] for at in range(0, len(self._bytes), BUCKETS))
        return b"".join([*map(packer.compress, pieces), packer.flush()])

    @classmethod
    def unpack(cls, packed: bytes) -> "DigestTable":
        """Raises zlib.error for anything but the result of `pack`."""
        table, unpacker = cls(), zlib.decompressobj()
        for _ in range(_BUCKET):
            table._bytes.write(unpacker.decompress(packed, BUCKETS))
            packed = unpacker.unconsumed_tail
        if unpacker.decompress(packed, 1) or not unpacker.eof or table._bytes.read(1):
            raise zlib.error("it is no whole table")
        return table
