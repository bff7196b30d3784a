"""The release of vllm-ascend for the installed vLLM, on CPU tensors with its device faked."""

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation
from tests.sim.versions import MINOR
from tests.vendors import fakes
from tests.vendors.ascend import RELEASE, Ascend
from ucm.connector import register

CACHES = [("full", False), ("wide mla", False)]
CACHES += {9: [], 11: [("wide mla", True)], 35: [("window", False)]}[MINOR]


@pytest.fixture(scope="module", autouse=True)
def _plugin():
    fakes.fetch("vllm-ascend", RELEASE)
    fakes.fake_npu()


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("kind, sparse", CACHES)
def test_a_prompt_hits_from_memory_and_after_a_restart(sim, kind, sparse, tp):
    sim.start(shape := Shape(kind, tp=tp, plugin=Ascend(sparse=sparse)))
    assert sim.ask(prompt := sim.text(97), 5)[0] == {}
    assert sim.ask(prompt)[0] == {"host": 96}
    sim.start(shape)
    assert sim.ask(prompt)[0] == {"disk": 96}


@pytest.mark.parametrize("own_scheduler", [False, True] if MINOR < 35 else [False])
def test_traffic_and_faults(own_scheduler):
    with Simulation(pool_slots=40) as sim:
        for _ in range(3):
            sim.start(Shape(tp=2, blocks=30, batch_tokens=400, plugin=Ascend(own_scheduler)))
            sim.traffic(300, fault_rate=0.03)
        sim.stop()
    assert [
        name for name in ("host", "disk", "aborts", "preemptions") if not sim.counts[name]
    ] == []


def test_the_name_that_it_registers_for_another_project_is_left_to_it(monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    monkeypatch.setattr(KVConnectorFactory, "_registry", {})
    register()
    assert not KVConnectorFactory._registry
