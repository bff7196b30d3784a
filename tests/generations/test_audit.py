"""Audits: chunks with a valid checksum and wrong content are caught, and right ones pass."""

import pytest

from tests.generations.forgery import audited, forge_all
from tests.sim.engine import Shape
from tests.sim.helpers import faults, side
from tests.sim.run import Simulation
from tests.sim.versions import KINDS
from ucm.connector.features.audit.audit import WARY_AUDITS, Auditor


def stop_auditing(sim):
    (auditor,) = side(sim).observers.of_kind(Auditor)
    auditor._rate = 0


@pytest.mark.parametrize("kind", KINDS)
def test_right_chunks_match_and_go_on_hitting(kind):
    with Simulation(audit_rate=1) as sim:
        sim.start(Shape(kind, tp=2))
        sim.ask(prompt := sim.text(200))
        assert sim.ask(prompt)[0] == {} and list(audited(sim)) == ["match"]
        assert sim.engine.exported["missed_tokens", "audited"] == 199
        stop_auditing(sim)
        assert sim.ask(prompt)[0]["host"] >= 192


@pytest.mark.parametrize(
    "shape, tier",
    [(Shape(kind), "disk") for kind in KINDS]
    + [(Shape(), "remote"), (Shape(tp=2, hosts=2), "disk"), (Shape(pp=2), "disk")],
)
def test_a_wrong_chunk_with_a_valid_checksum_is_caught_and_replaced(shape, tier):
    with Simulation(disk_slots=4000 * (tier == "disk"), remote=tier == "remote") as sim:
        sim.start(shape)
        sim.ask(prompt := sim.text(200))
        sim.stop()
        forge_all(sim)
        sim.settings["audit_rate"] = 1
        sim.start(shape)
        assert sim.ask(prompt)[0] == {}
        assert list(audited(sim)) == ["mismatch"] and faults(sim)["wrong_chunks"]
        stop_auditing(sim)
        # It is saved anew, and that copy is compared before it is served. The stand-in model
        # would raise if a wrong byte reached it.
        hits = [bool(sim.ask(prompt)[0]) for _ in range(WARY_AUDITS + 3)]
        assert not any(hits[:WARY_AUDITS]) and hits[-1]
        sim.settings["audit_rate"] = 0
        sim.start(shape)
        assert sim.ask(prompt)[0][tier] >= 192


@pytest.mark.parametrize("hosts", [1, 4], ids=["written by one host", "written by four hosts"])
def test_a_wrong_chunk_in_another_engines_sharding_is_never_served_again(hosts):
    writer, reader = Shape(kv_heads=4, tp=hosts, hosts=hosts), Shape(kv_heads=4, tp=2, hosts=2)
    with Simulation() as sim:
        sim.shares_disk = True
        sim.start(writer)
        sim.ask(prompt := sim.text(200))
        sim.stop()
        forge_all(sim)
        sim.settings["audit_rate"] = 1
        sim.start(reader)
        sim.ask(prompt)
        assert list(audited(sim)) == ["mismatch"]
        sim.settings["audit_rate"] = 0
        sim.start(writer)
        sim.ask(prompt)  # The stand-in model would raise if a wrong byte reached it.
        assert sim.ask(prompt)[0] == {"host": 199}


def test_about_that_fraction_of_hits_is_audited():
    with Simulation(audit_rate="25%") as sim:
        sim.start(Shape())
        sim.ask(prompt := sim.text(40))
        assert 10 <= sum(not sim.ask(prompt)[0] for _ in range(80)) <= 30
