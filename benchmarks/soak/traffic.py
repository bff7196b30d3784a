"""One client of the soak. It gets values, checks every byte, and puts those that are missing."""

import random
import time
from collections.abc import MutableSequence
from contextlib import suppress
from enum import IntEnum

from ucm.bench.limits import kv_like
from ucm.store import Client, StoreError

KEYS = 2000  # Their values take 1.2 GiB.
SIZES = (100, 4 << 10, 60 << 10, 300 << 10, 1 << 20, 2 << 20)
PATTERN_BYTES = 2 * 4093
PAUSE_SECONDS = 0.002  # After each value, which leaves a core to the server.


class Count(IntEnum):
    """What a client counts."""

    MEMORY = 0  # Values that it has read from there.
    DISK = 1
    MISSED = 2
    WRONG = 3
    PEER = 4


def value_of(key: int) -> bytes:
    """A pattern whose length is twice a prime, so that bytes from the wrong page do not match.

    Every other value is like KV, and so shrinks.
    """
    choose = random.Random(key)
    size = choose.choice(SIZES) + choose.randrange(4096)
    pattern = kv_like(PATTERN_BYTES, key) if key % 2 else choose.randbytes(PATTERN_BYTES)
    return (pattern * (size // PATTERN_BYTES + 1))[:size]


def run(server: str, seed: int, counts: MutableSequence[int]) -> None:
    choose = random.Random(seed)
    while True:
        with suppress(StoreError), Client(server=server) as store:
            while True:
                counts[_use(store, int(KEYS * choose.random() ** 3))] += 1
                time.sleep(PAUSE_SECONDS)
        time.sleep(0.1)


def _use(store: Client, key: int) -> Count:
    (tier,) = store.find([str(key)])
    if (value := store.get(str(key))) is None:
        store.put(str(key), value_of(key))
        return Count.MISSED
    if value != value_of(key):
        return Count.WRONG
    return Count[tier.upper()] if tier else Count.MEMORY
