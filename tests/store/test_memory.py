"""A pool that is always full: how much it evicts, how full it stays, and that chunks move whole."""

import os
import random
from statistics import mean

import pytest

from ucm.monitor import Monitor
from ucm.store.core.memory.pool import LARGE_ALIGNMENT, Pool
from ucm.store.core.memory.tier import Memory

PAGE = 4096
MIB = 1 << 20


@pytest.fixture
def memory():
    memory = Memory(Pool(64 * MIB), Monitor(None))
    os.close(memory.pool.fd)
    return memory


def put(memory, number, size):
    """Add a chunk, each of whose pages starts with the chunk's key."""
    chunk = memory.add(number.to_bytes(8, "little"), size, is_protected=lambda _: False)
    memory.slot(chunk).cast("Q")[:: PAGE // 8] = memoryview(chunk.key * (size // PAGE)).cast("Q")
    memory.release(chunk)
    return chunk


def assert_whole(memory):
    assert memory.pool.used == sum(chunk.size for chunk in memory.chunks.values())
    for key, chunk in memory.chunks.items():
        assert memory.slot(chunk).cast("Q")[:: PAGE // 8].tobytes() == key * (chunk.size // PAGE)


@pytest.mark.parametrize("small, large", [(16, 513), (16, 40), (2, 4097), (100, 2049)])
def test_a_large_chunk_evicts_only_the_least_used_and_at_most_twice_its_size(memory, small, large):
    chunks = [put(memory, n, small * PAGE) for n in range(memory.pool.size // (small * PAGE))]
    random.Random(0).shuffle(chunks)
    for chunk in chunks:
        memory.touch([chunk.key])
    leased = chunks[-3:]
    memory.lease(leased)
    offsets = [chunk.offset for chunk in leased]
    put(memory, 1 << 40, large * PAGE)
    evicted = [chunk for chunk in chunks if chunk.dropped]
    assert evicted == chunks[: len(evicted)] and len(evicted) * small <= 2 * large
    assert [chunk.offset for chunk in leased] == offsets
    assert_whole(memory)


MIXES = {  # Each function draws the pages of one chunk.
    "tails": lambda draw: 129 if draw.random() < 0.6 else draw.randint(2, 129),
    "a hybrid model": lambda draw: draw.choice([33] * 8 + [draw.randint(2, 33), 385]),
    "two models": lambda draw: draw.choice([47, 129]),
    "any size": lambda draw: round(2 ** draw.uniform(1, 9)),
}


@pytest.mark.parametrize("mix", MIXES)
def test_the_pool_stays_full_of_mixed_sizes(memory, mix):
    draw = random.Random(0)
    fills = []
    for number in range(3000):
        put(memory, number, MIXES[mix](draw) * PAGE)
        memory.touch(draw.choices(list(memory.chunks), k=3))
        fills.append(memory.pool.used / memory.pool.size)
    assert mean(fills[1000:]) >= 0.9 and min(fills[1000:]) >= 0.8
    assert_whole(memory)


LARGE = 4 * MIB + PAGE


def test_large_slots_are_aligned_also_when_they_are_reused(memory):
    offsets = [put(memory, number, LARGE).offset for number in range(60)]
    assert not any(offset % LARGE_ALIGNMENT for offset in offsets)
    assert len(memory.chunks) == memory.pool.size // LARGE
    assert_whole(memory)


@pytest.mark.parametrize("size", [LARGE, MIB // 2])
@pytest.mark.parametrize("spare_pages", [0, 14, 15, 44, 45, 70])
def test_slots_fill_the_sure_room_beside_large_ones(size, spare_pages):
    pool = Pool(4 * LARGE + spare_pages * PAGE)
    os.close(pool.fd)
    assert None not in [pool.allocate(LARGE) for _ in range(3)]
    while pool.used + size <= pool.sure_room:
        assert pool.allocate(size) is not None
    assert pool.used >= 3 * LARGE and pool.sure_room > 0.98 * pool.size
