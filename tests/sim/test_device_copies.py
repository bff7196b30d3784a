"""With vLLM's real scheduler, the pool spends its room on what the device lacks."""

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults, scheduling
from tests.sim.run import Simulation
from ucm.connector.features.device_cache import DeviceCacheReporter

CHUNKS = 4  # Each prompt has so many chunks of one block, and no tails.


def take_turns(sim, prompts, rounds):
    """Send each prompt once in each round. Returns the tokens loaded from memory and from disk."""
    before = sim.counts.copy()
    for prompt in prompts * rounds:
        sim.submit(prompt)
        sim.settle()
        sim.world.run_for(1)
    return [sim.counts[tier] - before[tier] for tier in ("host", "disk")]


def run(asynchronous):
    """Twelve prompts take turns. The device holds six of them, and the pool nine."""
    with Simulation(0, 9 * CHUNKS, 400, chunk_tokens=16) as sim:
        shape = Shape(blocks=6 * CHUNKS + 2, backend="OTHER", asynchronous=asynchronous)
        sim.start(shape)
        prompts = [sim.text(16 * CHUNKS + 1) for _ in range(12)]
        take_turns(sim, prompts, 2)
        hits = take_turns(sim, prompts, 3)
        assert not faults(sim)
        sim.start(shape)
        return hits, sum(take_turns(sim, prompts, 1))


@scheduling
def test_more_hits_come_from_memory_and_a_restart_hits_as_far(asynchronous, monkeypatch):
    everything = 12 * 16 * CHUNKS
    assert run(asynchronous) == ([3 * everything, 0], everything)
    monkeypatch.setattr(DeviceCacheReporter, "suits", lambda *_: False)
    (memory, disk), after_restart = run(asynchronous)
    assert (memory + disk, after_restart) == (3 * everything, everything)
    assert disk >= 3 * everything / 4


@pytest.mark.parametrize("shape", [Shape(prefix_caching=False), Shape(role="kv_producer")])
def test_an_engine_whose_device_would_not_serve_the_next_hit_reports_nothing(sim, shape):
    sim.start(shape)
    assert not sim.engine.connectors[0]._scheduler.observers.of_kind(DeviceCacheReporter)
