"""A store is replaced by one that takes over its pool, while transfers are under way."""

from collections import Counter

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation, episode
from tests.sim.store.succession import replace_server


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


@pytest.mark.slow
def test_no_slot_is_reused_under_an_old_sessions_copy():
    traffic = {"faults": [replace_server], "fault_rate": 0.15}
    counts = sum((episode(seed, 150, **traffic) for seed in range(5)), Counter())
    assert counts["replace_server"] > 50 and counts["host"]


@pytest.mark.slow
def test_a_planted_bug_that_waits_for_no_old_session_is_caught(monkeypatch):
    monkeypatch.setattr("ucm.store.server.succession._closed", list)
    with pytest.raises(AssertionError, match="WrongBytes"):
        for seed in range(12):
            episode(seed, 150, faults=[replace_server], fault_rate=0.15)
