"""The eviction policy on seeded traces."""

import random

import pytest

from ucm.simulation.policies import POLICIES
from ucm.simulation.replay import replay
from ucm.simulation.requests import Trace, TraceRequest
from ucm.store.core.eviction import history
from ucm.store.core.eviction.history import UseHistory
from ucm.store.core.eviction.order import EvictionOrder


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


def shifting(choose):
    """The popular documents change every so often."""
    weights = [1 / n for n in range(1, 501)]
    for number in range(4000):
        document = choose.choices(range(500), weights)[0] + 500 * (number // 700)
        yield list(range(8 * document, 8 * document + 8))


def rates(work, capacity):
    prompts = work(random.Random(0))
    requests = [TraceRequest(blocks, 512 * len(blocks), 100) for blocks in prompts]
    return {name: replay(Trace(requests, 512), name, capacity).hit_rate for name in POLICIES}


@pytest.mark.parametrize("capacity", [300, 1000])
@pytest.mark.parametrize(
    "work, gain", [(chats, 1.2), (recent, 0.98), (popular, 1.02), (loop, 1.0), (shifting, 0.98)]
)
def test_it_is_between_the_best_other_policy_and_the_bound(work, gain, capacity):
    found = rates(work, capacity)
    assert 0 < found["ucm"] <= found["belady"] and found["ucm"] >= gain * found["lru"]
    assert found["ucm"] >= 0.98 * max(found["s3fifo"], found["arc"])


def test_long_conversations_that_have_ended_make_way():
    """Agents take a hundred turns each, three at a time. Memory holds a little more than three."""
    requests = []
    for agent in range(12):
        for turn in range(100):
            blocks = [1000 * agent + n for n in range(20 + turn // 5)]
            time = 500 * agent + 15 * turn + agent / 10
            requests.append(TraceRequest(blocks, 512 * len(blocks), 100, time=time))
    trace = Trace(sorted(requests, key=lambda request: request.time), 512)
    assert replay(trace, "ucm", 125).hit_rate >= replay(trace, "lru", 125).hit_rate - 0.005 > 0.95


def test_it_goes_by_the_clock_and_not_by_the_number_of_requests():
    """Every other prompt returns after 30 s. Requests come in bursts, and lulls follow those."""
    choose = random.Random(0)
    requests = []
    now = 0.0
    for number in range(1000):
        now += choose.expovariate(8 if number // 100 % 2 else 0.3)
        requests.append((now, number))
        if number % 2:
            requests.append((now + 30, number))
    past = UseHistory()
    for time, number in sorted(requests):
        past.use([number], [], 9, time, 100)
    (run,) = past.use(["new"], [], 9, past.now, 100)
    early, due, overdue = (past.score(run, past.now + age) for age in (1, 25, 100))
    assert due > early + 0.5 > overdue + 2


def test_the_disk_is_ordered_by_the_same_policy():
    trace = Trace([TraceRequest(b, 512 * len(b), 100) for b in chats(random.Random(0))], 512)
    assert replay(trace, "ucm", 1, 1000).hit_rate > 1.1 * replay(trace, "arc", 1, 1000).hit_rate


def test_a_prompt_is_evicted_from_its_end_whatever_its_runs_score():
    past = UseHistory()
    order = EvictionOrder(past)
    order.add(past.use([1, 2, 3], [], 1, 0.0, 9))
    head, tail = past.use([1, 4, 5], [6], 1, 0.1, 9)
    order.add([head, tail])
    head.scored_bin, head.scores = 0, (-99.0, -99.0)
    assert list(iter(lambda: order.pop(0.1), None)) == [6, 5, 4, 1, 3, 2]


def test_any_keys_in_any_order_leave_the_history_whole():
    choose = random.Random(0)
    past = UseHistory()
    order = EvictionOrder(past)
    now = 0.0
    for _ in range(1500):
        now += choose.choice([0, 0.01, 5, 1e6])
        chain, ends = (choose.choices(range(60), k=choose.randrange(9)) for _ in range(2))
        runs = past.use(chain, ends, choose.choice([-1, 0, 2**62]), now, 10, choose.random())
        assert sorted(key for run in runs for key in run.keys) == sorted({*chain, *ends})
        assert all(past.run_of(key) is run for run in past._runs for key in run.keys)
        assert all(-200 < past.grade(run) < 200 for run in runs)
        order.add(runs)
        assert order.pop(now) in (None, *range(60))


def test_a_budget_for_writes_goes_to_the_chats_that_come_back():
    trace = Trace(
        [TraceRequest(blocks, 512 * len(blocks), 100) for blocks in chats(random.Random(0))], 512
    )
    free = replay(trace, "ucm", 30, 10_000)
    ours, blind = (replay(trace, n, 30, 10_000, 0.4 * free.disk_writes) for n in ("ucm", "lru"))
    assert max(ours.disk_writes, blind.disk_writes) <= 0.4 * free.disk_writes
    assert ours.hit_rate > 1.1 * blind.hit_rate


def test_its_history_is_bounded_and_no_chunk_is_lost_from_sight(monkeypatch):
    monkeypatch.setattr(history, "MIN_CHUNKS", 100)
    past = UseHistory()
    order = EvictionOrder(past)
    idle_order = EvictionOrder(past)  # This is that of a tier that never has to evict.
    kept = {}
    for number in range(2000):
        chain = [0, *range(5 * number + 1, 5 * number + 6)]
        kept.update(dict.fromkeys(chain))
        runs = past.use(chain, [], 1, number, 20)
        order.add(runs)
        idle_order.add(runs)
        while len(kept) > 20:
            forgotten = next((key for key in kept if not order.ranks(key)), None)
            assert forgotten is None or not past.run_of(forgotten)
            kept.pop(forgotten or order.pop(number), None)
        assert len(past._run_of) <= 100 and 0 in kept
        assert len(idle_order._evicted) < 150
