"""The traffic and the figures of `benchmarks.load`. No speed is judged here."""

import json
from collections import Counter

import pytest

from benchmarks.load.curves import COMPUTED, LOADED, OWN, Curves, Point
from benchmarks.load.traffic import PIECE_TOKENS, Traffic


def test_the_traffic_returns_to_documents_and_chats_and_never_repeats_a_prompt():
    traffic = Traffic(documents=4, chats=4, tokens=1024)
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
    assert Traffic(2, 2, 512).take(20, 1) == Traffic(2, 2, 512).take(20, 1)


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
