"""What an audit has invalidated never reaches the model, through any fault."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.generations.forgery import forge_all
from tests.sim.engine import Shape
from tests.sim.run import Simulation, episode
from tests.sim.store.handoff import replace_server
from tests.sim.store.invalidation import invalidate_chunks, make_read_only
from ucm.connector.features.audit.audit import Auditor
from ucm.store.features.invalidation import Invalidations
from ucm.store.protocol import Tier

FAULTS = [*[invalidate_chunks] * 4, Simulation.kill_server, replace_server, Simulation.reset]
TRAFFIC = {"faults": FAULTS, "fault_rate": 0.15, "model": Shape()}


def test_no_invalidated_chunk_is_served():
    # The last two episodes have no max_age, so their chunks last until they are read from disk.
    counts = sum((episode(seed, 100, **TRAFFIC) for seed in (4, 9, 11)), Counter())
    assert counts["invalidate_chunks"] > 5 and counts["host"] and counts["disk"] + counts["remote"]


def test_the_fault_finds_a_store_that_keeps_no_invalidations(monkeypatch):
    monkeypatch.setattr(Invalidations, "covers", lambda *_: False)
    with pytest.raises(AssertionError, match="WrongBytes"):
        for seed in range(60):
            episode(seed, 100, **TRAFFIC)


def audit_forged_chunks(sim, before_judging=lambda: None):
    """Returns the keys that were on the disk, all of which the audit finds wrong."""
    sim.tiers = replace(sim.tiers, invalidation_folders=())  # So only the engine remembers.
    sim.start(Shape())
    sim.ask(prompt := sim.text(193))
    sim.stop()
    forge_all(sim)
    sim.settings["audit_rate"] = 1
    sim.start(Shape())
    (auditor,) = sim._schedulers()[0].observers.of_kind(Auditor)
    judge = auditor._judge
    keys = []

    def judge_after_fault(audit, differences):
        before_judging()
        keys.extend(audit.search.keys([span for span in differences if differences[span]]))
        judge(audit, differences)

    auditor._judge = judge_after_fault
    sim.ask(prompt)
    assert keys
    return keys


def test_an_engine_tells_a_new_store_what_the_last_one_could_not_delete():
    with Simulation() as sim:
        keys = audit_forged_chunks(sim, lambda: make_read_only(sim, 1000))
        sim.kill_server()
        sim.world.run_for(3)
        sim.ask(sim.text(10))
        sim.ask(sim.text(10))
        assert len(sim.world.servers) == 3
        assert not sim.world.server.service.cache.lower[Tier.DISK].readable(keys)


def test_a_store_that_was_silent_during_the_audit_hears_of_it_later():
    def fall_silent():
        sim.world.server.stopped_until = sim.world.time + 4
        connection = sim._schedulers()[0].link.connection
        connection.find([])
        while not connection.silent:
            connection.poll(0.1)

    with Simulation() as sim:
        keys = audit_forged_chunks(sim, fall_silent)
        sim.world.run_for(3)
        sim.ask(sim.text(10))
        assert not sim.world.server.service.cache.lower[Tier.DISK].readable(keys)
