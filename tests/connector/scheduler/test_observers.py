"""A feature that raises costs its own work and a count, and nothing else."""

import pytest

from tests.connector.scheduler.fakes import make_monitor
from tests.sim.broken_features import HOOKS, BrokenObserver, break_features, break_hook
from tests.sim.engine import Shape
from tests.sim.helpers import faults, side
from tests.sim.run import Simulation, episode, quiet
from ucm.connector.features.audit.audit import Auditor
from ucm.connector.scheduler.observer import Observer, Observers


class Listener(Observer):
    def __init__(self):
        self.heard = []

    def arrived(self, state):
        self.heard.append(state)

    def busy(self):
        return True

    def recover(self):
        self.heard.append("recover")


def test_an_observer_that_raises_is_counted_and_recovered_and_the_others_are_still_called():
    monitor = make_monitor()
    observers = Observers(monitor)
    first = Listener()
    second = Listener()
    observers.add(first)
    observers.add(second)
    break_hook(first, "arrived", faults=1, after_its_work=False)
    for state in ("a", "b"):
        observers.notify(Observer.arrived, state)
    assert (first.heard, second.heard) == (["recover", "b"], ["a", "b"])
    assert monitor.faults == {"unexpected_errors": 1}


def test_a_question_gets_the_safe_answer_even_if_the_recovery_raises_too():
    monitor = make_monitor()
    observers = Observers(monitor)
    observers.add(BrokenObserver(faults=2))
    observers.add(Listener())
    assert observers.ask(Observer.busy, "safe") == ["safe", True]
    assert monitor.faults == {"unexpected_errors": 2}


def test_a_hook_that_an_observer_does_not_override_is_not_called():
    observers = Observers(make_monitor())
    observers.add(Listener())
    assert observers.ask(Observer.lingers, False) == []


@pytest.fixture
def sim():
    with quiet(), Simulation() as simulation:
        yield simulation


@pytest.mark.parametrize("hook", ["allows_load", "rejects_hit", "all others"])
def test_only_a_fault_in_a_hook_that_could_refuse_the_hit_costs_it(sim, hook):
    sim.start(Shape())
    broken = BrokenObserver(faults=0)
    side(sim).observers.add(broken)
    names = set(HOOKS) - {"allows_load", "rejects_hit"} if hook == "all others" else {hook}
    for name in names:
        break_hook(broken, name, faults=1 << 30, after_its_work=False)
    sim.ask(prompt := sim.text(200))
    assert sim.ask(prompt)[0] == ({"host": 199} if hook == "all others" else {})
    assert faults(sim)["injected_errors"]


def test_an_auditor_that_always_raises_holds_no_block_and_lets_the_engine_rest(sim):
    sim.settings["audit_rate"] = 1
    sim.start(Shape())
    sim.ask(prompt := sim.text(200))
    (auditor,) = side(sim).observers.of_kind(Auditor)
    break_hook(auditor, "step", faults=1 << 30, after_its_work=False)
    assert sim.ask(prompt)[0] == {}  # This also checks that no block or lease has leaked.


def test_an_audit_that_raises_on_a_workers_result_loses_no_other_result(sim):
    sim.settings["audit_rate"] = 1
    sim.start(Shape())
    sim.ask(prompt := sim.text(200))
    (auditor,) = side(sim).observers.of_kind(Auditor)
    break_hook(auditor, "_judge", faults=1 << 30, after_its_work=False)
    sim.ask(prompt + sim.text(100), reply=40)
    assert faults(sim)["injected_errors"]


def test_while_requests_only_decode_most_steps_do_not_reach_the_observers(sim):
    class StepCounter(Observer):
        steps = 0

        def step(self, ready, idle):
            self.steps += 1

    sim.start(Shape())
    sim.submit(sim.text(10), 300, wishes={"max_offload_tokens": 0})
    for _ in range(20):
        sim.step()
    counter = StepCounter()
    side(sim).observers.add(counter)
    for _ in range(100):
        sim.step()
    assert 0 < counter.steps <= 25  # A step takes 20 ms, and one in each 100 ms does the upkeep.


@pytest.mark.parametrize("seed", [1, 2, 10])  # These have audits, a trace, and both.
def test_traffic_ends_rightly_and_nothing_leaks_while_features_raise(seed):
    with quiet():
        counts = episode(seed, 100, faults=[break_features], fault_rate=0.1)
    assert counts["injected_errors"]
