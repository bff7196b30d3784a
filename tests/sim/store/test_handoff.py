"""A store is replaced by one that takes over its pool, while transfers are under way."""

from collections import Counter

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults
from tests.sim.model import WrongBytes
from tests.sim.run import Simulation, episode
from tests.sim.store.handoff import replace_server


@pytest.mark.parametrize("shape", [Shape(), Shape("mamba"), Shape(tp=2, hosts=2)], ids=str)
def test_the_next_store_hits_from_memory(shape):
    with Simulation(disk_slots=0) as sim:
        sim.start(shape)
        sim.ask(prompt := sim.text(97))
        before = sim.ask(prompt)[0]
        replace_server(sim, crowds=False)
        sim.settle()
        assert sim.ask(prompt)[0] == before and before["host"]
        assert len(sim.world.servers) == shape.hosts + 1


@pytest.mark.parametrize("shape", [Shape(), Shape(tp=2, hosts=2)], ids=str)
@pytest.mark.parametrize("end, is_fault", [(replace_server, False), (Simulation.kill_server, True)])
def test_a_take_over_under_traffic_is_no_fault_and_a_crash_is_one(sim, shape, end, is_fault):
    sim.start(shape)
    sim.world.jitter = False
    for _ in range(4):
        sim.settle()
        for _ in range(6):
            sim.submit(sim.text(200), 3)
        for _ in range(sim.random.randrange(1, 6)):
            sim.step()
        end(sim)
        sim.drain()
        sim.world.run_for(3)
        sim.ask(sim.text(20))
    assert "store_outages" in faults(sim) if is_fault else not faults(sim)


@pytest.mark.slow
def test_no_slot_is_reused_under_an_old_sessions_copy():
    traffic = {"faults": [replace_server], "fault_rate": 0.15}
    counts = sum((episode(seed, 150, **traffic) for seed in range(4)), Counter())
    assert counts["replace_server"] > 40 and counts["host"]


def replace_in_the_midst_of_a_load():
    with Simulation(disk_slots=0, sync_load_budget=0) as sim:
        sim.start(Shape())
        sim.ask(prompt := sim.text(200))
        assert sim.engine.reset()
        sim.world.engine_frozen_until = sim.world.time + 0.8  # Its copies wait for so long.
        sim.submit(prompt)
        while not sim._schedulers()[0].loads.loading:
            sim.step()
        replace_server(sim, crowds=True)
        sim.settle()
        return sim.counts["host"]


def test_a_load_that_is_under_way_ends_rightly_and_only_because_its_slots_are_kept(monkeypatch):
    assert replace_in_the_midst_of_a_load() == 199
    monkeypatch.setattr("ucm.store.features.handoff._closed", list)
    with pytest.raises(WrongBytes):
        replace_in_the_midst_of_a_load()
