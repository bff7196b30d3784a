"""Each token is counted once: with several connectors, and when requests are preempted."""

import pytest

from tests.sim.engine import Shape
from ucm.monitor import labelled


def counted(sim):
    """Sum the counts over the engine's connectors, as its /metrics does."""
    totals = sum((each.monitor.totals for each in sim.engine.connectors[1:]), start=first(sim))
    return {series: n for series, n in totals.items() if series[0].endswith("_tokens")}


def first(sim):
    return sim.engine.connectors[0].monitor.totals


@pytest.mark.parametrize("holders", [("a", "b"), ("b",)])
def test_two_connectors_count_a_prompt_once(sim, holders):
    sim.start(Shape(connectors=holders))
    sim.ask(prompt := sim.text(100))
    sim.start(Shape(connectors=("a", "b")))
    name = sim.submit(prompt, wishes={"explain": True})
    sim.settle()
    assert counted(sim) == {("asked_tokens",): 99, ("hit_tokens", "disk"): 99}
    assert sim.promises[name]["ucm"]["hit_tokens"] == {"disk": 99}
    for _ in range(2):
        sim.ask(prompt[::-1])
    assert counted(sim) == {
        ("asked_tokens",): 297,
        ("hit_tokens", "disk"): 99,
        ("hit_tokens", "memory"): 99,
        ("missed_tokens", "absent"): 99,
        ("absent_tokens", "new"): 99,
    }


def test_a_connector_whose_chunks_are_damaged_counts_before_one_that_never_had_them(sim):
    sim.start(Shape(connectors=("b",)))
    sim.ask(prompt := sim.text(100))
    sim.start(Shape(connectors=("a", "b")))
    for file in sim.disk.glob("*/*/*.ucm"):
        file.write_bytes(bytes(file.stat().st_size))
    sim.ask(prompt)
    assert counted(sim) == {("asked_tokens",): 99, ("missed_tokens", "unreadable"): 99}


def test_a_hit_that_vllm_passes_over_is_not_absent(sim, monkeypatch):
    sim.start(Shape())
    sim.ask(prompt := sim.text(100))
    (connector,), before = sim.engine.connectors, first(sim).copy()

    def pass_over(*args, match=connector.get_num_new_matched_tokens):
        return (None, False) if match(*args)[0] is None else (0, False)

    monkeypatch.setattr(connector, "get_num_new_matched_tokens", pass_over)
    assert not sim.ask(prompt + sim.text(50))[0]
    assert labelled(first(sim) - before, "missed_tokens") == {"absent": 49, "not_wanted": 100}


@pytest.mark.parametrize("connectors", [("a",), ("a", "b")])
def test_preempted_requests_are_counted_apart(sim, connectors):
    sim.start(Shape(blocks=30, connectors=connectors))
    for _ in range(4):
        sim.submit(sim.text(65), 120)
    sim.settle()
    totals = counted(sim)
    resumed = {each: totals.pop(("resumed_tokens", each), 0) for each in ("hit", "missed")}
    assert sim.counts["preemptions"] and 0 < resumed["hit"] <= sim.counts["skipped"]
    assert totals == dict.fromkeys(
        [("asked_tokens",), ("missed_tokens", "absent"), ("absent_tokens", "new")], 256
    )
