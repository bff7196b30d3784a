"""`trace_path`, and the store's estimates, against what an engine really hit."""

import json

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults
from tests.sim.run import SLOT, Simulation
from ucm.monitor import labelled
from ucm.settings import SettingError
from ucm.simulation.replay import replay
from ucm.simulation.trace import read


def chat(sim, requests=120):
    """Twelve chats in turn, on a device that holds one of them. Returns the share that hit."""
    chats = [sim.text(40) for _ in range(12)]
    for turn in range(requests):
        sim.random.seed(turn)  # Every engine gets the same chats, whatever its world has drawn.
        number = sim.random.randrange(len(chats))
        prompt = (chats[number] if len(chats[number]) < 280 else []) + sim.text(45)
        name = sim.submit(prompt, 9)
        chats[number] = sim.engine.sequences[name].tokens[: len(prompt) + 9].tolist()
        sim.settle()
    totals = sim.engine.connectors[0].monitor.totals
    return sum(labelled(totals, "hit_tokens").values()) / totals[("asked_tokens",)]


# Here a tail takes a whole slot, and in the replay only its tokens' share. So where chunks are
# evicted, there are no tails: a chunk is one block, of packed pages.
@pytest.mark.parametrize(
    "pool, disk, chunk, backend, requests, error",
    [
        (400, 0, 32, "FLASH_ATTN", 120, 0.02),
        (20, 400, 32, "FLASH_ATTN", 120, 0.02),
        pytest.param(100, 0, 16, "OTHER", 600, 0.02, marks=pytest.mark.slow),
    ],
)
def test_a_replay_gives_the_hit_rate_that_the_engine_had(
    tmp_path, pool, disk, chunk, backend, requests, error
):
    file = tmp_path / "trace.jsonl"
    with Simulation(0, pool, disk, trace_path=str(file), chunk_tokens=chunk) as sim:
        sim.start(Shape(blocks=28, backend=backend))
        had = chat(sim, requests)
        sim.stop()
        trace = read(file)
        # As the manual says, less the room of the one request that runs.
        running = sum(len(request.blocks) for request in trace.requests) // requests
        replayed = replay(trace, "ucm", pool - running, disk)
    assert (len(trace.requests), trace.block_tokens, trace.block_bytes) == (requests, chunk, SLOT)
    # The engine passes over a hit of a few tokens, which the replay counts.
    assert had > 0.3 and replayed.hit_rate == pytest.approx(had, abs=error)


def test_ids_are_keyed_and_outlast_a_restart(sim, tmp_path):
    prompt = sim.text(100)
    for name in ("a", "a", "b"):
        sim.settings["trace_path"] = str(tmp_path / name)
        sim.start(Shape())
        sim.ask(prompt)
    sim.stop()
    lines = [line for name in "ab" for line in (tmp_path / name).read_text().splitlines()]
    first, again, other = (json.loads(line)["hash_ids"] for line in lines)
    assert len(first) == 3 and first == again and not {*first} & {*other}
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_a_trace_ends_at_its_size_and_requests_go_on(tmp_path):
    (file := tmp_path / "trace").write_text("\n" * ((1 << 20) - 700))
    with Simulation(trace_path=str(file), trace_size="1MiB") as sim:
        sim.start(Shape())
        prompt = sim.text(100)
        assert [bool(sim.ask(prompt)[0]) for _ in range(6)] == [False] + [True] * 5
        assert faults(sim)["ended_traces"] == 1
    assert file.stat().st_size <= 1 << 20 and 0 < len(read(file).requests) < 6


def test_a_path_that_cannot_be_written_stops_start_up(sim, tmp_path):
    sim.settings["trace_path"] = str(tmp_path / "absent/trace")
    with pytest.raises(SettingError, match=r"trace_path: .*No such file"):
        sim.start(Shape())


def test_the_store_estimates_what_an_engine_with_another_size_hits():
    def run(pool):
        # With a block for a chunk, and packed pages, there are no tails.
        with Simulation(0, pool, 0, chunk_tokens=16) as sim:
            sim.world.jitter = False
            sim.start(Shape(blocks=28, backend="OTHER"))
            rate = chat(sim, 240)
            gauges = {k[2]: v for k, v in sim.engine.gauges.items() if k[0] == "estimated_hit_rate"}
            return rate, gauges

    (had, estimates), (doubled, _) = run(60), run(120)
    assert doubled > had + 0.1
    assert (estimates["1"], estimates["2"]) == pytest.approx((had, doubled), abs=0.05)
