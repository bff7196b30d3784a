"""Encrypts chunks on their way out of the pool, with AES-256-GCM; see docs/formats.md.

Only a store with a `key_file` imports this module. A *secret* is one of that file's keys, since
*key* already means a chunk's name.
"""

import hmac
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ucm import paging
from ucm.store import chunk
from ucm.store.chunk import HEADER_BYTES

PIECE_BYTES = 512 << 10  # In one call. A copy of so many finds them in the CPU's cache.
MAX_SPARE = 24  # Buffers that are kept for reuse: one for each write that may be under way.
_ROOM = 16  # Older versions of the library ask for an output that is a block longer than the input.

# The header's last 64 bytes.
_SECRET_ID = slice(HEADER_BYTES - 64, HEADER_BYTES - 48)
_NONCE = slice(HEADER_BYTES - 48, HEADER_BYTES - 16)
_TAG = slice(HEADER_BYTES - 16, HEADER_BYTES)
# Authenticated, and left readable: all of the header between the checksum and the tag.
_BOUND = slice(chunk.CHECKSUM.stop, _TAG.start)


class Encrypted(chunk.Codec):
    """The first secret encrypts, and all decrypt. Threads share one of these."""

    magic = chunk.ENCRYPTED_MAGIC

    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._secrets = {hmac.digest(each, b"ucm key id", "sha256")[:16]: each for each in secrets}
        self._first = next(iter(self._secrets))
        self._spare: deque[memoryview] = deque(maxlen=MAX_SPARE)
        self._own = threading.local()

    @contextmanager
    def encode(self, slot: memoryview) -> Iterator[memoryview]:
        if chunk.description_end(slot) > _SECRET_ID.start:
            raise ValueError("a chunk's description leaves no room to encrypt it")
        with self._buffer(len(slot) + _ROOM) as buffer:
            data = buffer[: len(slot)]
            data[:HEADER_BYTES] = slot[:HEADER_BYTES]
            data[: len(self.magic)] = self.magic
            data[_SECRET_ID], data[_NONCE] = self._first, os.urandom(32)
            encryptor = _cipher(self._secrets[self._first], bytes(data[_NONCE])).encryptor()
            encryptor.authenticate_additional_data(data[_BOUND])
            for start in range(HEADER_BYTES, len(slot), PIECE_BYTES):
                encryptor.update_into(slot[start : start + PIECE_BYTES], buffer[start:])
            encryptor.finalize()
            data[_TAG] = encryptor.tag
            chunk.seal(data)  # With it, `ucm verify` finds damage without a secret.
            yield data

    def decode(self, slot: memoryview, key: bytes) -> chunk.Header:
        """The tag covers all that the checksum does, which saves a pass over the bytes."""
        header = chunk.verify_header(slot, key, self.magic)
        if not (secret := self._secrets.get(bytes(slot[_SECRET_ID]))):
            chunk.verify(slot, key, self.magic)
            raise chunk.UnknownKey("it is encrypted under a key that key_file lacks")
        decryptor = _cipher(secret, bytes(slot[_NONCE])).decryptor()
        decryptor.authenticate_additional_data(slot[_BOUND])
        if not hasattr(self._own, "plain"):  # The library does not work in place.
            self._own.plain = memoryview(bytearray(PIECE_BYTES + _ROOM))
        plain = self._own.plain
        for start in range(HEADER_BYTES, len(slot), PIECE_BYTES):
            piece = slot[start : start + PIECE_BYTES]
            piece[:] = plain[: decryptor.update_into(piece, plain)]
        try:
            decryptor.finalize_with_tag(bytes(slot[_TAG]))
        except InvalidTag:
            raise chunk.Damaged("it is damaged or forged: its tag does not match") from None
        return header

    @contextmanager
    def _buffer(self, size: int) -> Iterator[memoryview]:
        """In huge pages, as `O_DIRECT` likes them. A new one costs more than to fill it."""
        buffer = memoryview(b"")
        with suppress(IndexError):
            buffer = self._spare.pop()
        if len(buffer) < size:
            buffer = paging.allocate(size + -size % paging.HUGE_PAGE)
        try:
            yield buffer
        finally:
            self._spare.append(buffer)


def _cipher(secret: bytes, nonce: bytes) -> Cipher[modes.GCM]:
    """GCM's own 96 bits, drawn at random, are safe for 2**32 chunks, which a fleet writes in days.
    So each write has an AES key of its own, from 256 random bits."""
    own_key = hmac.digest(secret, b"ucm chunk " + nonce, "sha256")
    return Cipher(algorithms.AES(own_key), modes.GCM(nonce[:12]))
