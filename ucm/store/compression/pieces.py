"""Compresses one *piece* of a payload, which is small enough to stay in the processor's cache.

A packed piece has the stored size of each of its planes, and then the planes. A size of 0 stands
for a plane of zeros, and the plane's own size for its bytes as they are. Any size in between is
that of a Zstandard frame.
"""

import struct
import threading
from collections.abc import Callable

import zstandard

from ucm.store.chunk import Damaged
from ucm.store.compression import planes

try:
    from ucm.store.compression._planes import merge, split
except ImportError:  # UCM was installed without a compiler.
    from ucm.store.compression.planes import merge, split

PIECE_BYTES = 512 << 10  # This is part of the format. Only a payload's last piece is shorter.
_SIZES = struct.Struct("<4I")
MAX_PACKED_BYTES = _SIZES.size + sum(planes.sizes_for(PIECE_BYTES))

# A plane is compressed only if a sample of this many bytes shrinks to this fraction.
_SAMPLE_BYTES = 4096
_WORTHWHILE = 0.97
_ZEROS = bytes(PIECE_BYTES // 2)
# KV has few repeats, and looking for them is slow. With these parameters Zstandard hardly looks,
# and does little but Huffman coding.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


class _Workspace(threading.local):
    """Each thread has its own coders and its own room for planes."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=PIECE_BYTES)
        self.planes = [bytearray(size) for size in planes.sizes_for(PIECE_BYTES)[1:]]


_workspace = _Workspace()


def pack(piece: memoryview, room: memoryview) -> int:
    """Compress a piece into `room`, which has `MAX_PACKED_BYTES`. Returns the bytes that it took.

    The piece's length is a multiple of 16.
    """
    low_size, *other_sizes = planes.sizes_for(len(piece))
    # The largest plane seldom shrinks, so it is put straight where it will be stored.
    low = room[_SIZES.size : _SIZES.size + low_size]
    others = [
        memoryview(plane)[:size] for plane, size in zip(_workspace.planes, other_sizes, strict=True)
    ]
    split(piece, low, *others)
    end = _SIZES.size
    sizes = []
    for plane in (low, *others):
        stored = _shrink(plane)
        if stored is not low:
            room[end : end + len(stored)] = stored
        end += len(stored)
        sizes.append(len(stored))
    _SIZES.pack_into(room, 0, *sizes)
    return end


def unpack(take: Callable[[int], memoryview], piece: memoryview) -> None:
    """Fill a piece from its packed bytes. Raises Damaged if those make no sense.

    `take(count)` returns the next packed bytes, which are valid until its next call.
    """
    stored_sizes = _SIZES.unpack(take(_SIZES.size))
    sizes = list(zip(stored_sizes, planes.sizes_for(len(piece)), strict=True))
    if any(stored_size > size for stored_size, size in sizes):
        raise Damaged("a compressed plane is too large")
    packed = take(sum(stored_sizes))
    expanded = []
    for stored_size, size in sizes:
        expanded.append(_expand(packed[:stored_size], size))
        packed = packed[stored_size:]
    merge(piece, *expanded)


def _shrink(plane: memoryview) -> bytes | memoryview:
    """Return what to store for a plane."""
    if _ZEROS.startswith(plane):
        return b""
    compress = _workspace.compressor.compress
    sample = plane[:_SAMPLE_BYTES]
    if len(compress(sample)) > len(sample) * _WORTHWHILE:
        return plane
    frame = compress(plane)
    return frame if len(frame) < len(plane) else plane


def _expand(stored: memoryview, size: int) -> memoryview:
    """Return the plane of `size` bytes for which `stored` stands."""
    if not stored:
        return memoryview(_ZEROS)[:size]
    if len(stored) == size:
        return stored
    try:
        # The library allocates as much as a frame asks for, so the frame's claim is checked first.
        if zstandard.frame_content_size(stored) == size:
            plane = _workspace.decompressor.decompress(stored)
            if len(plane) == size:
                return memoryview(plane)
    except zstandard.ZstdError:
        pass
    raise Damaged("a compressed plane cannot be read")
