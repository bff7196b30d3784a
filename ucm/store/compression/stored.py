"""Turns a slot into the bytes of a compressed chunk, and stored bytes of any kind into a slot.

A compressed chunk has the usual header and a *body*, which is its packed pieces and then zeros.
There is one pass over it: each piece is packed, encrypted and added to the checksum while it is in
the processor's cache. docs/internals/formats.md has the format.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import xxhash

from ucm.store import buffers, chunk
from ucm.store.chunk import HEADER_BYTES, Codec, Damaged, Fetch, Header
from ucm.store.compression import pieces
from ucm.store.compression.pieces import MAX_PACKED_BYTES, PIECE_BYTES


@contextmanager
def encode(codec: Codec, slot: memoryview, compress: bool) -> Iterator[memoryview]:
    """Give the bytes to store for a slot. A chunk that does not shrink is left uncompressed."""
    if compress:
        # The extra room is for the piece that shows that a chunk has grown.
        with buffers.borrow(len(slot) + MAX_PACKED_BYTES) as buffer:
            size = _compress(codec, slot, buffer)
            if size:
                yield buffer[:size]
                return
    with codec.encode(slot) as data:
        yield data


def room_to_read(codec: Codec, size: int, slot: memoryview) -> AbstractContextManager[memoryview]:
    """Lend as many bytes as `slot` has, into which to read a stored chunk of `size` for `decode`.

    That is the slot itself for a plain chunk. Any other is decoded on its way into the slot.
    """
    is_plain = size == len(slot) and not codec.is_encrypted
    return nullcontext(slot) if is_plain else buffers.borrow(len(slot))


def decode(
    codec: Codec, data: memoryview, slot: memoryview, key: bytes, fetch: Fetch = chunk.is_fetched
) -> Header:
    """Fill a slot from stored bytes of either version, and verify them.

    `data` lies outside the slot, or is the slot itself if `room_to_read` has given that.
    Raises Damaged or UnknownKey, after which the slot's bytes mean nothing.
    """
    if chunk.expanded_size(len(data)) != len(slot):
        raise Damaged("its size has changed")
    if len(data) == len(slot):
        return codec.decode(data, slot, key, fetch)
    fetch(HEADER_BYTES)
    header = chunk.verify_header(data, key, codec.magic)
    reader = _BodyReader(data, codec.decryptor(data, key, fetch), fetch)
    for start in range(HEADER_BYTES, len(slot), PIECE_BYTES):
        pieces.unpack(reader.take, slot[start : start + PIECE_BYTES])
    reader.finish()
    slot[:HEADER_BYTES] = data[:HEADER_BYTES]
    chunk.set_version(slot, chunk.VERSION)
    return header


def decode_copy(codec: Codec, data: memoryview, slot: memoryview, key: bytes) -> Header:
    """Like `decode`, for bytes in a library's buffer, which a late transfer may still overwrite.

    Each piece is copied before it is checked, so the slot gets the very bytes that were checked.
    """
    if chunk.expanded_size(len(data)) != len(slot):
        raise Damaged("its size has changed")
    if len(data) == len(slot) and not codec.is_encrypted:
        return decode(codec, data, slot, key)  # The slot itself is the copy.
    with buffers.borrow(len(data)) as copy:
        return decode(codec, copy, slot, key, chunk.copying(data, copy))


def check(codec: Codec, data: memoryview, key: bytes) -> Header:
    """Verify stored bytes of either version, and leave them as they are. Raises as `decode`."""
    chunk.verify_header(data, key, codec.magic)
    return decode(codec, data, memoryview(bytearray(chunk.expanded_size(len(data)))), key)


def _compress(codec: Codec, slot: memoryview, buffer: memoryview) -> int:
    """Write the compressed chunk into `buffer`. Returns its size, or 0 if it does not shrink."""
    buffer[:HEADER_BYTES] = slot[:HEADER_BYTES]
    chunk.set_version(buffer, chunk.COMPRESSED_VERSION)
    writer = _BodyWriter(buffer, codec.encryptor(buffer))
    for start in range(HEADER_BYTES, len(slot), PIECE_BYTES):
        writer.add(pieces.pack(slot[start : start + PIECE_BYTES], writer.room()))
        if writer.end >= len(slot):
            return 0
    size = chunk.compressed_size(writer.end, len(slot))
    if size >= len(slot):
        return 0
    writer.finish(size)
    return size


class _BodyWriter:
    """Appends to the body in `buffer`, which has its header already."""

    def __init__(self, buffer: memoryview, cipher: chunk.PieceCipher | None) -> None:
        self.end = HEADER_BYTES
        self._buffer = buffer
        self._cipher = cipher
        self._hasher = xxhash.xxh3_128()

    def room(self) -> memoryview:
        """Return where to put the next bytes, before they are passed to `add`."""
        if self._cipher:
            return buffers.for_thread(MAX_PACKED_BYTES)
        return self._buffer[self.end :]

    def add(self, count: int) -> None:
        rest = self._buffer[self.end :]
        if self._cipher:
            self._cipher.apply(self.room()[:count], rest)
        self._hasher.update(rest[:count])
        self.end += count

    def finish(self, size: int) -> None:
        """Fill the chunk up to `size` bytes with zeros, and complete its header."""
        body_end = chunk.body_end(size)
        while self.end < body_end:
            count = min(body_end - self.end, PIECE_BYTES)
            self.room()[:count] = bytes(count)
            self.add(count)
        self._buffer[body_end:size] = bytes(size - body_end)
        if self._cipher:
            self._cipher.finish()
        self._hasher.update(self._buffer[chunk.CHECKSUM.stop : HEADER_BYTES])
        self._buffer[chunk.CHECKSUM] = self._hasher.digest()


class _BodyReader:
    """Goes through the body of a compressed chunk. Only `finish` tells whether it was sound."""

    def __init__(self, data: memoryview, cipher: chunk.PieceCipher | None, fetch: Fetch) -> None:
        self._data = data
        self._cipher = cipher
        self._fetch = fetch
        self._hasher = xxhash.xxh3_128()
        self._position = HEADER_BYTES
        self._end = chunk.body_end(len(data))

    def take(self, count: int) -> memoryview:
        """Return the next bytes, of which there are at most `MAX_PACKED_BYTES`."""
        stop = self._position + count
        if stop > self._end:
            raise Damaged("it is cut short")
        self._fetch(stop)
        taken = self._data[self._position : stop]
        self._position = stop
        if not self._cipher:
            self._hasher.update(taken)
            return taken
        plain = buffers.for_thread(MAX_PACKED_BYTES)
        self._cipher.apply(taken, plain)
        return plain[:count]

    def finish(self) -> None:
        """Raise Damaged unless the checksum is right, or with a cipher, the tag."""
        while self._position < self._end:
            self.take(min(self._end - self._position, PIECE_BYTES))
        if self._cipher:
            self._cipher.finish()
            return
        self._hasher.update(self._data[chunk.CHECKSUM.stop : HEADER_BYTES])
        if self._data[chunk.CHECKSUM] != self._hasher.digest():
            raise Damaged("its checksum does not match")
