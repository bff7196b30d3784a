"""The traffic and the figures of `benchmarks.load`. No speed is judged here."""

import json
from collections import Counter

import pytest

from benchmarks.load.agents import AgentTraffic
from benchmarks.load.curves import COMPUTED, LOADED, OWN, Curves, Point
from benchmarks.load.traffic import PIECE_TOKENS, ChatsAndDocuments
from ucm.bench.results import BenchmarkError


def test_the_traffic_returns_to_documents_and_chats_and_never_repeats_a_prompt():
    traffic = ChatsAndDocuments(documents=4, chats=4, tokens=1024)
    warm_up, trace = traffic.warm_up(), traffic.take(400, rate=2)
    seen = {name for request in warm_up for name in request["hash_ids"]}
    assert len(seen) * PIECE_TOKENS == traffic.working_set + 4 * PIECE_TOKENS
    new = 0
    for request in trace:
        assert request["hash_ids"][-1] not in seen
        assert request["input_length"] + request["output_length"] <= traffic.longest
        new += len(set(request["hash_ids"]) - seen)
        seen.update(request["hash_ids"])
    assert new < 0.2 * sum(len(request["hash_ids"]) for request in trace)
    documents = Counter(request["hash_ids"][0] for request in trace).most_common(4)
    assert sum(requests for _, requests in documents) == 200
    times = [request["timestamp"] for request in trace]
    assert times == sorted(times) and 195 < times[-1] <= 200


def test_every_run_has_the_same_traffic():
    assert ChatsAndDocuments(2, 2, 512).take(20, 1) == ChatsAndDocuments(2, 2, 512).take(20, 1)


def test_the_figures_cover_all_rounds_in_the_table_the_json_and_the_plot(tmp_path):
    point = Point([n / 1000 for n in range(101)], [0.02] * 10, within_goal=30, duration=20)
    point.count_tokens(Counter({OWN: 100, LOADED: 200}))
    point.count_tokens(Counter({LOADED: 500, COMPUTED: 200}))
    curves = Curves("A title", points={1: {"UCM": point}, 2.5: {"UCM": point}})
    name, *cells = curves.table().splitlines()[3].split()
    assert name == "UCM" and list(map(float, cells)) == [50, 99, 1.5, 20, 20, 70, 20]
    curves.write_json(tmp_path / "load.json")
    _, row = json.loads((tmp_path / "load.json").read_text())["results"]
    assert (row["rate"], row["first_token_p99_ms"]) == (2.5, pytest.approx(99))
    curves.write_plot(tmp_path / "load.svg")
    assert "First token, p99, ms" in (tmp_path / "load.svg").read_text()


def test_a_scaled_down_trace_of_agents_keeps_its_prefixes_and_its_rhythm(tmp_path):
    lines = [
        {"timestamp": 1000 * n**2, "input_length": 512 * blocks, "hash_ids": ids}
        for n in range(40)
        for blocks in [24 + 4 * (n // 2)]
        for ids in [[1000 * (n % 2) + k for k in range(blocks)]]
    ]
    (tmp_path / "trace").write_text("".join(json.dumps(line) + "\n" for line in lines))
    traffic = AgentTraffic(tmp_path / "trace", tokens=25 * PIECE_TOKENS)
    warm_up, trace = traffic.warm_up(), traffic.take(30, rate=3)
    assert [request["input_length"] for request in warm_up] == [10 * PIECE_TOKENS] * 2
    assert traffic.working_set == 20 * PIECE_TOKENS
    for earlier, later in zip([*warm_up, *trace], trace, strict=False):
        assert later["hash_ids"][:-1] == earlier["hash_ids"]
    assert trace[-1]["input_length"] == 25 * PIECE_TOKENS
    assert [trace[n]["timestamp"] for n in (0, 1, -1)] == pytest.approx([0, 210 / 1421, 10])
    with pytest.raises(BenchmarkError, match="too few requests"):
        traffic.take(1, rate=1)
