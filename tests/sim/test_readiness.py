"""When UCM says that it is ready, what it does until then, and what an engine at rest keeps."""

from concurrent.futures import Future
from queue import Queue
from types import SimpleNamespace

import pytest
from vllm.v1.engine import EngineCoreRequestType

from tests.sim.device import FakeRegistration
from tests.sim.engine import Shape
from tests.sim.helpers import loads, side
from tests.sim.run import Simulation
from ucm import runtime
from ucm.connector.keys import weights
from ucm.connector.keys.file_digests import Unkeyable
from ucm.store import messages


@pytest.fixture
def lines(monkeypatch):
    lines = []
    monkeypatch.setattr(
        "ucm.connector.startup.log.info", lambda text, *args: lines.append(text % args)
    )
    return lines


def awaited(sim):
    connection = side(sim).link.ready
    return connection.wait(connection.ask(messages.Status()), 10).awaited


def test_an_engine_is_ready_before_its_first_step(sim, lines):
    sim.start(Shape(tp=2))
    assert lines[-1].endswith("; ready") and "synchronous loads: up to 5 ms a step" in lines[-1]
    sim.settle()
    assert sim.engine.gauges[("ready",)] == sim.engine.gauges[("up",)] == 1


@pytest.fixture
def digest(monkeypatch):
    """Give the test control over when the hash of the weights ends, and how."""
    digest, init = Future(), weights.Weights.__init__

    def hashing(self, *args):
        init(self, *args)
        self.loaded = digest

    monkeypatch.setattr(weights.Weights, "__init__", hashing)
    return digest


def test_it_is_not_ready_until_the_weights_are_hashed_and_then_wakes_to_say_so(sim, lines, digest):
    sim.start(Shape())
    assert lines[-1].endswith("; it still waits for the hash of the weights")
    sim.ask(prompt := sim.text(100))
    assert sim.ask(prompt)[0] == {} and awaited(sim) == [["the hash of the weights"]]
    assert (sim.engine.gauges[("up",)], sim.engine.gauges[("ready",)]) == (1, 0)
    sim.engine.core.input_queue = inputs = Queue()  # An engine in a process of its own has one.
    digest.set_result("weights")
    assert inputs.get(timeout=30) == (EngineCoreRequestType.WAKEUP, None)
    sim.settle()
    assert sim.engine.gauges[("ready",)] == 1 and awaited(sim) == []
    sim.ask(prompt)
    assert sim.ask(prompt)[0] == {"host": 99}


@pytest.mark.parametrize("fault", ["loads", "saves", "stopped"])
def test_it_is_not_ready_while_its_store_is_paused_or_silent(sim, fault):
    def ready_under_traffic():
        for _ in range(2):
            sim.submit(sim.text(40), 100)
            sim.drain()
        return sim.engine.gauges[("ready",)]

    sim.start(Shape())
    server = sim.world.server
    if fault == "stopped":
        server.stopped_until = sim.world.time + 8
    else:
        server.service.cache.paused = {fault}
    assert not ready_under_traffic()
    server.service.cache.paused, server.stopped_until = set(), 0
    assert ready_under_traffic()


def test_hits_are_served_while_the_rest_of_the_pool_is_being_registered(sim, monkeypatch):
    rest, spawn = Future(), runtime.spawn

    def slowly(work):
        registers = any(isinstance(arg, FakeRegistration) for arg in getattr(work, "args", ()))
        return rest if registers else spawn(work)

    sim.start(Shape())
    sim.engine.workers[0].connector._worker._device = SimpleNamespace(type="cuda")
    monkeypatch.setattr(runtime, "spawn", slowly)
    sim.kill_server()
    sim.world.run_for(3)
    sim.ask(sim.text(5))
    sim.ask(prompt := sim.text(100))
    # A copy from pageable memory would hold up the model's thread.
    assert sim.ask(prompt)[0] == {"host": 99} and loads(sim) == {"async": 1}
    rest.set_result(0.0)
    sim.ask(sim.text(5))
    assert sim.ask(prompt)[0] == {"host": 99} and loads(sim)["sync"] == 1


@pytest.mark.parametrize("how", ["pause", "sleep"])
def test_an_engine_at_rest_keeps_no_lease(how):
    with Simulation() as sim:
        sim.start(Shape(blocks=30))
        sim.ask(prompt := sim.text(300))
        assert sim.engine.reset()
        sim.submit(sim.text(300), 80)
        sim.submit(prompt)  # vLLM asks about it, and has no blocks for it.
        for _ in range(8):
            sim.step()
        memory, core = sim.world.server.service.cache.memory, sim.engine.core
        assert memory.leased_bytes
        core.pause_scheduler("keep", clear_cache=False) if how == "pause" else core.sleep(0, "keep")
        began = sim.world.time
        sim.drain()
        assert sim.world.time - began < 0.5
        sim.world.run_for(0.5)
        assert not memory.leased_bytes and not side(sim).busy()
        core.resume_scheduler()
        sim.settle()
        assert sim.counts["host"] == 299


@pytest.mark.parametrize("error", [Unkeyable("hidden"), KeyError("a bug")], ids=repr)
@pytest.mark.parametrize("late", [False, True], ids=["at start-up", "later"])
def test_weights_that_cannot_be_named_leave_no_pool_mapped(sim, digest, error, late):
    if not late:
        digest.set_exception(error)
    sim.start(Shape())
    worker = sim.engine.workers[0].connector._worker
    assert bool(worker._member) == late
    if late:
        digest.set_exception(error)
    sim.ask(sim.text(100))
    assert not worker._member and not sim.world.server.service.sessions
    assert sim.engine.connectors[0].monitor.totals["missed_tokens", "unkeyable"] == 99
