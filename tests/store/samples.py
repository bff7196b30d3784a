"""The chunk that `tests/golden/` has, as a slot in memory."""

import mmap

import msgspec

from ucm.store import chunk

KEY = bytes(range(32))
PAYLOAD = bytes(range(256)) * 3
CREATED_NS = 1_798_000_000_000_000_000
DESCRIPTION = {"group": 1, "tokens": 3, "rows": 3, "encoding": "plain", "row_bytes": 256}


def sample():
    slot = memoryview(mmap.mmap(-1, chunk.slot_size(len(PAYLOAD))))
    slot[:] = b"\xaa" * len(slot)  # These are another request's bytes, which must reach no file.
    chunk.write_header(slot, KEY, len(PAYLOAD), CREATED_NS, msgspec.msgpack.encode(DESCRIPTION))
    slot[chunk.HEADER_BYTES :][: len(PAYLOAD)] = PAYLOAD
    return slot
