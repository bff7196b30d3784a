"""`waited_seconds` is the time for which UCM has kept a request from running, and no other."""

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import side
from tests.sim.run import Simulation


def run_timed(sim, prompt):
    """Return how long the request took, and how long it says that it has waited for UCM."""
    began = sim.world.time
    name = sim.submit(prompt, wishes={"explain": True})
    while name in sim.replies:
        sim.step()
    took = sim.world.time - began
    sim.settle()
    return took, sim.promises[name]["ucm"]["waited_seconds"]


@pytest.mark.parametrize("hits", [False, True])
@pytest.mark.parametrize("limit", [{"blocks": 28}, {"max_num_seqs": 1}], ids=str)
def test_the_time_in_vllms_queue_is_left_out(sim, limit, hits):
    sim.start(Shape(prefix_caching=False, **limit))
    sim.world.jitter = False
    prompt = sim.text(250)
    if hits:
        sim.ask(prompt)
    sim.submit(sim.text(250), 140)
    for _ in range(5):
        sim.step()
    took, waited = run_timed(sim, prompt)
    assert waited < took / 20 and sim.counts["host"] == (249 if hits else 0)


def test_a_request_that_was_put_off_once_and_then_stood_in_the_queue_has_waited_one_step(sim):
    sim.start(Shape(prefix_caching=False, max_num_seqs=1))
    sim.ask(prompt := sim.text(200))
    sim.erase_memory()
    sim.world.jitter = False
    sim.world.mount_hangs_until = sim.world.time + 0.05
    name = sim.submit(prompt, wishes={"explain": True})
    sim.submit(sim.text(20), 300)  # This one overtakes, and takes the only place.
    began = sim.world.time
    sim.settle()
    told = sim.promises[name]["ucm"]
    assert told["hit_tokens"] == {"disk": 199}
    assert 0 < told["waited_seconds"] < (sim.world.time - began) / 20


def test_the_wait_for_a_slow_disk_is_counted(sim):
    sim.start(Shape(prefix_caching=False))
    sim.ask(prompt := sim.text(200))
    sim.erase_memory()
    sim.world.mount_hangs_until = sim.world.time + 1
    took, waited = run_timed(sim, prompt)
    assert 0.99 < waited <= took and sim.counts["disk"] == 199


def test_the_wait_for_an_asynchronous_load_is_counted():
    with Simulation(sync_load_budget=0) as sim:
        sim.start(Shape(prefix_caching=False))
        sim.ask(prompt := sim.text(200))
        side(sim).speeds.prefill_rate = 0
        sim.world.engine_frozen_until = sim.world.time + 0.5  # Its copies wait for so long.
        took, waited = run_timed(sim, prompt)
        assert 0.49 < waited <= took and sim.counts["host"] == 199
