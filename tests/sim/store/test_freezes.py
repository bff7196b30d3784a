"""An engine that freezes on a shared store, and one whose disk is held."""

import pytest

from tests.sim.engine import Shape
from tests.sim.model import WrongBytes
from tests.sim.run import Simulation
from tests.sim.store.freezes import freeze, overwrite
from ucm.connector.scheduler.load.idle import IdleLeases
from ucm.store import messages


def wait_for_blocks(sim):
    """Have a hit of 300 tokens leased, while another request has the blocks that it needs."""
    sim.world.jitter = False
    sim.start(Shape(blocks=30))
    sim.ask(known := sim.text(300))
    assert sim.engine.reset()
    sim.submit(sim.text(300), 30, wishes={"max_offload_tokens": 0})
    sim.submit(known + sim.text(50))
    for _ in range(8):
        sim.step()
    memory = sim.world.server.service.cache.memory
    assert memory.leased_bytes and not sim.counts["host"]
    return memory


@pytest.mark.parametrize("reused", [False, True])
def test_the_lease_of_a_request_that_waits_expires_and_the_hit_survives(sim, reused):
    def meanwhile(neighbour):
        sim.world.run_for(1.1)
        neighbour.wait(neighbour.ask(messages.Ping()), 1)
        assert not memory.held_bytes
        if reused:
            overwrite(sim, neighbour)

    memory = wait_for_blocks(sim)
    freeze(sim, 20, meanwhile)
    sim.settle()
    assert (sim.counts["host"], sim.counts["disk"]) == ((0, 300) if reused else (300, 0))


def test_without_the_confirmation_it_would_load_the_neighbours_bytes(sim, monkeypatch):
    monkeypatch.setattr(IdleLeases, "confirm", lambda self, lookup: True)
    monkeypatch.setattr(IdleLeases, "__contains__", lambda self, lookup: False)
    wait_for_blocks(sim)
    freeze(sim, 2, lambda neighbour: sim.world.run_for(1.1) or overwrite(sim, neighbour))
    with pytest.raises(WrongBytes):
        sim.settle()


def test_the_confirmation_costs_no_step(monkeypatch):
    def steps():
        with Simulation() as sim:
            wait_for_blocks(sim)
            sim.settle()
            sim.erase_memory()
            sim.submit(sim.text(10), 40)
            sim.ask(known := sim.text(100))
            sim.erase_memory()
            assert sim.engine.reset()
            sim.submit(sim.text(10), 40)
            from_disk = sim.engine.sequences[sim.submit([*known, 1])]
            sim.settle()
            return sim.counts["host"], sim.counts["disk"], from_disk.first_step

    with_it = steps()
    monkeypatch.setattr(IdleLeases, "declare", lambda self, lookups: None)
    assert with_it == steps() and with_it[:2] == (300, 100)


def test_memory_hits_and_misses_start_at_once_while_the_disk_is_held():
    with Simulation(pool_slots=16) as sim:
        sim.world.jitter = False
        sim.start(Shape())
        for prompt in (on_disk := sim.text(384)), sim.text(384), (in_memory := sim.text(96)):
            sim.ask(prompt)
        assert sim.engine.reset()
        sim.world.mount_hangs_until = sim.world.time + 2.5
        slow = sim.submit([*on_disk, 1])
        sim.step()
        for prompt in [*in_memory, 1], sim.text(50):
            step, name = sim.engine.device.steps, sim.submit(prompt)
            sequence = sim.engine.sequences[name]
            while name in sim.replies:
                sim.step()
            assert sequence.first_step == step + 1 and sim.counts["host"] == 96
        assert slow in sim.replies and sim.world.time < sim.world.mount_hangs_until
        sim.settle()
        assert sim.counts["disk"]
