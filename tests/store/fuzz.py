"""Feeds forged compressed chunks to the reader. Run it with: python -m tests.store.fuzz [CASES]

Most forgeries get a checksum or a tag that fits, so that only the decoder can refuse them. Every
buffer is a `bytearray` of its exact size, so AddressSanitizer sees any access beyond it.
"""

import random
import struct
import sys
from collections import Counter

import zstandard

from tests.store.samples import KEY
from ucm.bench.limits import kv_like
from ucm.store import chunk
from ucm.store.chunk import HEADER_BYTES
from ucm.store.compression import pieces, planes, stored
from ucm.store.encryption import Encrypted

ENCRYPTED = Encrypted([bytes(32)])
SIZES = struct.Struct("<4I")


def slot_with(payload, key=KEY):
    slot = memoryview(bytearray(chunk.slot_size(len(payload))))
    chunk.write_header(slot, key, len(payload), 0, b"\x80")
    slot[HEADER_BYTES:][: len(payload)] = payload
    return slot


def encoded(payload, codec=chunk.PLAIN):
    with stored.encode(codec, slot_with(payload), compress=True) as data:
        return bytes(data)


def decoded(data, codec=chunk.PLAIN):
    slot = memoryview(bytearray(chunk.expanded_size(len(data))))
    header = stored.decode(codec, memoryview(bytearray(data)), slot, KEY)
    assert chunk.slot_size(header.length) == len(slot)
    return bytes(slot[HEADER_BYTES:][: header.length])


def flip_bits(choose, data):
    for _ in range(choose.choice([1, 1, 3, 50])):
        data[choose.randrange(HEADER_BYTES, len(data))] ^= 1 << choose.randrange(8)


def spoil_a_frames_start(choose, data):
    """A frame's header and its Huffman table come first."""
    sizes = SIZES.unpack_from(data, HEADER_BYTES)
    start = HEADER_BYTES + SIZES.size + sum(sizes[: choose.randrange(4)])
    data[min(start + choose.randrange(80), len(data) - 1)] = choose.randrange(256)


def change_a_planes_size(choose, data):
    at = HEADER_BYTES + 4 * choose.randrange(4)
    (size,) = struct.unpack_from("<I", data, at)
    sizes = [0, 1, size + 1, max(size - 1, 0), 2 * size, len(data), 2**32 - 1]
    struct.pack_into("<I", data, at, choose.choice([*sizes, *planes.sizes_for(pieces.PIECE_BYTES)]))


def plant_another_frame(choose, data):
    """The frame is sound, but holds another number of bytes, or does not say how many."""
    compressor = zstandard.ZstdCompressor(write_content_size=choose.random() < 0.7)
    frame = compressor.compress(bytes(choose.choice([0, 100, 1 << 18, 1 << 22])))
    SIZES.pack_into(data, HEADER_BYTES, len(frame), 0, 0, 0)
    data[HEADER_BYTES + SIZES.size : HEADER_BYTES + SIZES.size + len(frame)] = frame


def spoil_the_header(choose, data):
    data[choose.randrange(24, 84)] = choose.choice([0, 1, 2, 255, choose.randrange(256)])


def claim_another_size(choose, data):
    """The header and the size agree, but the pieces are those of another length."""
    used = choose.randrange(HEADER_BYTES, 2 * len(data))
    length = choose.randrange(used + 3 * HEADER_BYTES, 5 * used)
    size = chunk.compressed_size(used, chunk.slot_size(length))
    struct.pack_into("<Q", data, 32, length)
    data[:] = data[:size].ljust(size, choose.randbytes(1))


FORGERIES = [
    flip_bits,
    spoil_a_frames_start,
    change_a_planes_size,
    plant_another_frame,
    spoil_the_header,
    claim_another_size,
]


def encrypt(data):
    """Encrypt a forged body, as somebody who has the key could."""
    view = memoryview(data)
    body = bytes(view[HEADER_BYTES : chunk.body_end(len(data))])
    output = memoryview(bytearray(len(body)))
    cipher = ENCRYPTED.encryptor(view)
    cipher.apply(body, output)
    cipher.finish()
    view[HEADER_BYTES:][: len(body)] = output[: len(body)]


def fuzz(cases, seed=0):
    """Return how often the reader has given each answer. Any error but Damaged gets out."""
    choose = random.Random(seed)
    few_values = bytes(choose.choices(range(0, 256, 9), k=50_000))  # Every plane is a frame.
    payloads = [kv_like(60_000, 1), few_values, b"a short text. " * 3000, bytes(40_000)]
    payloads.append(kv_like(pieces.PIECE_BYTES + 5000, 2))
    originals = [encoded(payload) for payload in payloads]
    assert all(map(chunk.is_compressed, originals))
    answers = Counter()
    for _ in range(cases):
        data = bytearray(choose.choice(originals))
        forgery = choose.choice(FORGERIES)
        forgery(choose, data)
        codec = chunk.PLAIN
        if forgery is not spoil_the_header and choose.random() < 0.2:
            codec = ENCRYPTED
            encrypt(data)
        chunk.seal(memoryview(data))
        try:
            decoded(data, codec)
            answers["decoded"] += 1
        except chunk.Damaged as error:
            answers[str(error)] += 1
    return answers


if __name__ == "__main__":
    print(f"The planes are merged by {sys.modules[pieces.merge.__module__].__file__}")
    print(dict(fuzz(int(sys.argv[1]) if sys.argv[1:] else 100_000)))
