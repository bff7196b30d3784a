"""The eviction policy on seeded traces."""

import random

import pytest

from ucm.simulation.rankers import RANKERS
from ucm.simulation.replay import replay
from ucm.simulation.trace import Request, Trace
from ucm.store.core.eviction import policy


def chats(choose):
    """Users think for a while between turns, and most leave early."""
    due, ids = [], iter(range(1, 10**9))
    for now in range(4000):
        if due and min(due)[0] <= now:
            due.remove(chat := min(due))
            blocks, turn = [*chat[1], next(ids)], chat[2] + 1
        else:
            blocks, turn = [0, *(next(ids) for _ in range(choose.randint(2, 20)))], 0
        if choose.random() < (0.8 if turn else 0.25):
            due.append((now + 50 * choose.lognormvariate(1, 0.7), blocks, turn))
        yield blocks


def recent(choose):
    """What was used last is always the likeliest, so that LRU is the best there is."""
    stack = []
    for number in range(4000):
        depth = int(choose.expovariate(1 / 40))
        is_new = depth >= len(stack) or choose.random() < 0.3
        stack.insert(0, list(range(8 * number, 8 * number + 8)) if is_new else stack.pop(depth))
        yield stack[0]


def popular(choose):
    for document in choose.choices(range(2000), [1 / n for n in range(1, 2001)], k=4000):
        yield list(range(8 * document, 8 * document + 8))


def loop(choose):
    for number in range(4000):
        yield list(range(number % 300 * 8, number % 300 * 8 + 8))


def rates(work, capacity):
    requests = [Request(blocks, 512 * len(blocks), 100) for blocks in work(random.Random(0))]
    return {name: replay(Trace(requests, 512), name, capacity).hit_rate for name in RANKERS}


@pytest.mark.parametrize("capacity", [300, 1000])
@pytest.mark.parametrize("work, gain", [(chats, 1.2), (recent, 0.98), (popular, 1.02), (loop, 1.0)])
def test_it_is_between_the_best_yardstick_and_the_bound(work, gain, capacity):
    found = rates(work, capacity)
    assert 0 < found["ucm"] <= found["belady"] and found["ucm"] >= gain * found["lru"]
    assert found["ucm"] >= 0.98 * max(found["s3fifo"], found["arc"])


def test_a_budget_for_writes_goes_to_the_chats_that_come_back():
    trace = Trace(
        [Request(blocks, 512 * len(blocks), 100) for blocks in chats(random.Random(0))], 512
    )
    free = replay(trace, "ucm", 30, 10_000)
    ours, blind = (replay(trace, n, 30, 10_000, 0.4 * free.disk_writes) for n in ("ucm", "lru"))
    assert max(ours.disk_writes, blind.disk_writes) <= 0.4 * free.disk_writes
    assert ours.hit_rate > 1.1 * blind.hit_rate


def test_its_history_is_bounded_and_no_chunk_is_lost_from_sight(monkeypatch):
    monkeypatch.setattr(policy, "HISTORY", 100)
    chooser, kept = policy.Policy(), set()
    for number in range(2000):
        kept.update(chain := [0, *range(5 * number + 1, 5 * number + 6)])
        chooser.use(chain, 1, 20)
        while len(kept) > 20:
            key = chooser.evict()
            assert key is not None
            kept.discard(key)
        assert len(chooser._runs) <= 100 and 0 in kept
