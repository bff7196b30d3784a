"""Encrypts chunks on their way out of the pool, with AES-256-GCM; see docs/internals/formats.md.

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

# The cipher gets this many bytes in one call, so that copying its output hits the CPU's cache.
PIECE_BYTES = 512 << 10
MAX_SPARE = 24  # This many buffers are kept for reuse: one for each write that may be under way.
# Older versions of `cryptography` need an output that is one AES block longer than the input.
_ROOM = 16

# The header's last 64 bytes say which secret was used, and hold the nonce and GCM's tag.
_SECRET_ID = slice(HEADER_BYTES - 64, HEADER_BYTES - 48)
_NONCE = slice(HEADER_BYTES - 48, HEADER_BYTES - 16)
_TAG = slice(HEADER_BYTES - 16, HEADER_BYTES)
# The header between the checksum and the tag is authenticated, but stays readable.
_AUTHENTICATED = slice(chunk.CHECKSUM.stop, _TAG.start)


class Encrypted(chunk.Codec):
    """The codec of a store that has a `key_file`. Several threads may use it at once.

    It encrypts with the first of the `secrets` and decrypts with any, so that they can be rotated.
    """

    magic = chunk.ENCRYPTED_MAGIC

    def __init__(self, secrets: Sequence[bytes]) -> None:
        self._secrets = {_id_of(secret): secret for secret in secrets}
        self._first_id = next(iter(self._secrets))
        self._spare: deque[memoryview] = deque(maxlen=MAX_SPARE)
        self._per_thread = threading.local()

    @contextmanager
    def encode(self, slot: memoryview) -> Iterator[memoryview]:
        if chunk.description_end(slot) > _SECRET_ID.start:
            raise ValueError("a chunk's description leaves no room to encrypt it")
        with self._buffer(len(slot) + _ROOM) as buffer:
            data = buffer[: len(slot)]
            data[:HEADER_BYTES] = slot[:HEADER_BYTES]
            data[: len(self.magic)] = self.magic
            data[_SECRET_ID] = self._first_id
            data[_NONCE] = os.urandom(32)
            encryptor = _cipher(self._secrets[self._first_id], bytes(data[_NONCE])).encryptor()
            encryptor.authenticate_additional_data(data[_AUTHENTICATED])
            for start in range(HEADER_BYTES, len(slot), PIECE_BYTES):
                encryptor.update_into(slot[start : start + PIECE_BYTES], buffer[start:])
            encryptor.finalize()
            data[_TAG] = encryptor.tag
            chunk.seal(data)  # The checksum lets `ucm verify` find damage without a secret.
            yield data

    def decode(self, slot: memoryview, key: bytes) -> chunk.Header:
        """Decrypt in place. The checksum is skipped, since GCM's tag covers the same bytes."""
        header = chunk.verify_header(slot, key, self.magic)
        secret = self._secrets.get(bytes(slot[_SECRET_ID]))
        if not secret:
            # The id itself may be damaged, which only the checksum can tell.
            chunk.verify(slot, key, self.magic)
            raise chunk.UnknownKey("it is encrypted under a key that key_file lacks")
        decryptor = _cipher(secret, bytes(slot[_NONCE])).decryptor()
        decryptor.authenticate_additional_data(slot[_AUTHENTICATED])
        # `cryptography` cannot decrypt in place, so each thread has a buffer for one piece.
        if not hasattr(self._per_thread, "plain"):
            self._per_thread.plain = memoryview(bytearray(PIECE_BYTES + _ROOM))
        plain = self._per_thread.plain
        for start in range(HEADER_BYTES, len(slot), PIECE_BYTES):
            piece = slot[start : start + PIECE_BYTES]
            size = decryptor.update_into(piece, plain)
            piece[:] = plain[:size]
        try:
            decryptor.finalize_with_tag(bytes(slot[_TAG]))
        except InvalidTag:
            raise chunk.Damaged("it is damaged or forged: its tag does not match") from None
        return header

    @contextmanager
    def _buffer(self, size: int) -> Iterator[memoryview]:
        """Lend a buffer of at least `size` bytes, in huge pages, which make `O_DIRECT` faster.

        Buffers are reused, because allocating one takes longer than filling it.
        """
        buffer = memoryview(b"")
        with suppress(IndexError):
            buffer = self._spare.pop()
        if len(buffer) < size:
            buffer = paging.allocate(size + -size % paging.HUGE_PAGE)
        try:
            yield buffer
        finally:
            self._spare.append(buffer)


def _id_of(secret: bytes) -> bytes:
    """Return the name by which a header refers to a secret without revealing it."""
    return hmac.digest(secret, b"ucm key id", "sha256")[:16]


def _cipher(secret: bytes, nonce: bytes) -> Cipher[modes.GCM]:
    """Return the cipher for one chunk, under an AES key derived from its 256-bit nonce.

    With a single key, GCM's random 96-bit nonces are safe for only 2**32 chunks, which a fleet
    writes in days.
    """
    own_key = hmac.digest(secret, b"ucm chunk " + nonce, "sha256")
    return Cipher(algorithms.AES(own_key), modes.GCM(nonce[:12]))
