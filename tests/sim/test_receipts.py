"""The receipts with which `ucm warm` learns what is stored."""

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults
from tests.sim.run import Simulation
from ucm.cli.warm.prefill import KEYS_PER_CHECK
from ucm.connector.features.receipts import MAX_CHECKED_KEYS


def reply_to(sim, prompt, reply=1, **wishes):
    name = sim.submit(prompt, reply, wishes=wishes)
    sim.settle()
    return sim.promises[name] or {}


def tiers_of(sim, keys):
    reply = reply_to(sim, sim.text(1), 4, check_receipt=keys, max_offload_tokens=0)
    return reply.get("ucm_tiers")


@pytest.mark.parametrize(
    "shape",
    [
        Shape(),
        Shape(kind="window"),
        Shape(kind="mamba"),
        Shape(drafts="eagle"),
        Shape(connectors=("first", "second")),
        Shape(tp=2, hosts=2),
    ],
    ids=["full", "window", "mamba", "eagle", "two connectors", "two hosts"],
)
def test_a_receipt_names_what_a_prompt_that_goes_on_differently_hits(shape):
    with Simulation() as sim:
        sim.start(shape)
        document = sim.text(119)
        wishes = {"receipt": True, "max_offload_tokens": 117}
        receipt = reply_to(sim, document + sim.text(20), **wishes)["ucm_receipt"]
        assert receipt["tokens"] >= 112
        assert set(tiers_of(sim, receipt["keys"])) == {"memory"}
        assert sim.ask(document + sim.text(20))[0] == {"host": receipt["tokens"]}


def test_a_check_tells_of_the_disk_of_evictions_and_of_a_pause():
    with Simulation(pool_slots=12, disk_slots=20) as sim:
        sim.start(Shape())
        keys = reply_to(sim, sim.text(100), receipt=True)["ucm_receipt"]["keys"]
        sim.start(Shape())
        sim.world.run_for(1)
        assert tiers_of(sim, keys) == ["disk"] * 4
        for _ in range(12):
            sim.ask(sim.text(200))
        assert "absent" in tiers_of(sim, keys)
        sim.world.servers[-1].service.cache.paused = {"loads"}
        assert tiers_of(sim, keys) is None


def test_a_bad_check_is_ignored():
    key = "0" * 64
    bad = [key, [], [7], ["xy"], ["00"], ["f" * 64], [key] * (MAX_CHECKED_KEYS + 1), {"a": 1}]
    with Simulation() as sim:
        sim.start(Shape())
        assert [tiers_of(sim, keys) for keys in bad] == [None] * len(bad)
        assert faults(sim)["bad_params"] == len(bad)
        assert tiers_of(sim, [key] * KEYS_PER_CHECK) == ["absent"] * KEYS_PER_CHECK
