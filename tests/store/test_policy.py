"""The eviction policy on seeded traces, and `ucm simulate`."""

import json
import random

import pytest

from ucm import cli
from ucm.bench import trace
from ucm.store.eviction import policy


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
    requests = [trace.Request(blocks, 512 * len(blocks), 100) for blocks in work(random.Random(0))]
    return {row.policy: row.hit_rate for row in trace.simulate(requests, [capacity])}


@pytest.mark.parametrize("capacity", [300, 1000])
@pytest.mark.parametrize("work, gain", [(chats, 1.2), (recent, 0.98), (popular, 1.02), (loop, 1.0)])
def test_it_is_between_lru_and_the_bound(work, gain, capacity):
    found = rates(work, capacity)
    assert 0 < found["ucm"] <= found["belady"] and found["ucm"] >= gain * found["lru"]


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


LINES = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 1, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 2, "input_length": 1896, "hash_ids": [0, 3, 4, 5]},
]


@pytest.mark.parametrize(
    "encoding, end", [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")]
)
def test_the_command_counts_leading_whole_blocks(tmp_path, encoding, end):
    (file := tmp_path / "trace.jsonl").write_bytes(
        end.join(map(json.dumps, LINES)).encode(encoding)
    )
    outputs = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.svg")]
    assert cli.main(["simulate", str(file), "--blocks", "9, 1", *outputs]) == 0
    assert json.loads((tmp_path / "a.json").read_text()) == [
        {"blocks": blocks, "policy": name, "hit_rate": rate}
        for blocks, rate in ((1, 2 / 8), (9, 3 / 8))
        for name in ("ucm", "lru", "belady")
    ]
    assert "belady" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"input_length": 600', "line 2: each line must be one request"),
        ("[1]", "line 2: each line must be one request"),
        ('{"input_length": -1, "hash_ids": []}', "input_length must be a whole number"),
        ('{"input_length": 32, "hash_ids": [1, 2, 3]}', "one id for each 512"),
        ("[" * 100_000, "line 2"),
    ],
    ids=range(5),
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, capsys, line, cause):
    (file := tmp_path / "trace.jsonl").write_text(f"{json.dumps(LINES[0])}\n{line}")
    assert cli.main(["simulate", str(file)]) == 2
    assert cause in capsys.readouterr().err
