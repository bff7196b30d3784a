"""Encrypts chunks on their way out of the pool, with AES-256-GCM; see docs/internals/formats.md.

Only a store with a `key_file` imports this module. A *secret* is one of that file's keys, since
*key* already means a chunk's name.
"""

import hmac
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from ucm.store import buffers, chunk
from ucm.store.chunk import HEADER_BYTES, Fetch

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

    @contextmanager
    def encode(self, slot: memoryview) -> Iterator[memoryview]:
        with buffers.borrow(len(slot)) as data:
            data[:HEADER_BYTES] = slot[:HEADER_BYTES]
            encryptor = self.encryptor(data)
            encryptor.apply(slot[HEADER_BYTES:], data[HEADER_BYTES:])
            encryptor.finish()
            # The checksum lets `ucm verify` find damage without a secret. In version 1 it begins
            # with the header and its tag, so it needs a second pass.
            chunk.seal(data)
            yield data

    def decode(
        self, data: memoryview, slot: memoryview, key: bytes, fetch: Fetch = chunk.is_fetched
    ) -> chunk.Header:
        """Decrypt into the slot. The checksum is skipped, since GCM's tag covers the same bytes."""
        fetch(HEADER_BYTES)
        header = chunk.verify_slot_header(data, key, self.magic)
        decryptor = self.decryptor(data, key, fetch)
        slot[:HEADER_BYTES] = data[:HEADER_BYTES]
        for part in chunk.arriving(data, HEADER_BYTES, fetch):
            decryptor.apply(data[part], slot[part])
        decryptor.finish()
        return header

    def encryptor(self, data: memoryview) -> chunk.PieceCipher:
        if chunk.description_end(data) > _SECRET_ID.start:
            raise ValueError("a chunk's description leaves no room to encrypt it")
        data[: len(self.magic)] = self.magic
        data[_SECRET_ID] = self._first_id
        data[_NONCE] = os.urandom(32)
        return _Encryptor(self._secrets[self._first_id], data)

    def decryptor(self, data: memoryview, key: bytes, fetch: Fetch) -> chunk.PieceCipher:
        secret = self._secrets.get(bytes(data[_SECRET_ID]))
        if not secret:
            # The id itself may be damaged, which only the checksum can tell.
            fetch(chunk.body_end(len(data)))
            chunk.verify(data, key, self.magic)
            raise chunk.UnknownKey("it is encrypted under a key that key_file lacks")
        return _Decryptor(secret, data)


class _Encryptor:
    """The `PieceCipher` that encrypts the chunk whose header is in `data`."""

    def __init__(self, secret: bytes, data: memoryview) -> None:
        self._data = data
        self._context = _cipher(secret, bytes(data[_NONCE])).encryptor()
        self._context.authenticate_additional_data(data[_AUTHENTICATED])

    def apply(self, piece: memoryview, output: memoryview) -> None:
        self._context.update_into(piece, output)

    def finish(self) -> None:
        self._context.finalize()
        self._data[_TAG] = self._context.tag


class _Decryptor:
    """The `PieceCipher` that decrypts the chunk whose header is in `data`."""

    def __init__(self, secret: bytes, data: memoryview) -> None:
        self._tag = bytes(data[_TAG])
        self._context = _cipher(secret, bytes(data[_NONCE])).decryptor()
        self._context.authenticate_additional_data(data[_AUTHENTICATED])

    def apply(self, piece: memoryview, output: memoryview) -> None:
        self._context.update_into(piece, output)

    def finish(self) -> None:
        try:
            self._context.finalize_with_tag(self._tag)
        except InvalidTag:
            raise chunk.Damaged("it is damaged or forged: its tag does not match") from None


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
