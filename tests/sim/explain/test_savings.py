"""The prefill that hits have saved, and the hits of each tenant."""

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import break_next_load, side
from tests.sim.run import Simulation
from ucm import metrics
from ucm.connector.features import traffic
from ucm.connector.scheduler import stats
from ucm.monitor import labelled
from ucm.store import kept_file, messages
from ucm.store.accounts import OTHERS, UNSALTED
from ucm.store.catalog import salt_label
from ucm.store.features.accounts.feature import Accounting

SHAPE = Shape(batch_tokens=400)  # Only a step with 255 tokens or more is timed as a prefill.


def saved(sim):
    return metrics.saved_prefill_seconds(side(sim).monitor.totals)


def seconds_of(sim, prompt):
    began = sim.world.time
    assert sim.engine.reset()
    sim.submit(prompt)
    while sim.replies:
        sim.step()
    took = sim.world.time - began
    sim.settle()
    return took


def tenants(sim):
    return sim.world.server.service.feature(Accounting)._tenants.by_name


def test_a_hit_saves_about_as_long_as_its_prefill_took_and_a_miss_nothing(sim):
    sim.start(SHAPE)
    sim.settle()
    sim.world.jitter = False
    cold = seconds_of(sim, prompt := sim.text(380))
    assert not saved(sim)
    assert sim.ask(prompt)[0] == {"host": 379}
    assert saved(sim) == pytest.approx(cold, rel=0.2)
    assert sim.engine.exported[("saved_prefill_seconds",)] == round(saved(sim) * 1e6)


def test_a_load_that_fails_saves_nothing(sim):
    sim.settings["sync_load_budget"] = 0  # After a synchronous one fails, the load is tried again.
    sim.start(Shape(batch_tokens=400, recomputes=True))
    sim.ask(prompt := sim.text(380))
    break_next_load(sim)
    assert sim.engine.reset()
    sim.submit(prompt)
    sim.settle()
    assert "unreadable" in labelled(side(sim).monitor.totals, "missed_tokens") and not saved(sim)
    assert tenants(sim)[UNSALTED].hit_tokens == 0


@pytest.mark.parametrize("damaged", [False, True])
def test_an_engine_that_only_hits_after_a_restart_uses_the_earlier_rate(sim, damaged):
    sim.start(SHAPE)
    sim.ask(prompt := sim.text(380))
    rate = side(sim).speeds.prefill_rate
    sim.world.run_for(kept_file.WRITE_SECONDS + 1)
    if damaged:
        (sim.disk / "v1/prefill-rates").write_bytes(b"\x81\xc4\x01a\xcb\x7f\xf8" + bytes(6))
    sim.start(SHAPE)
    assert sim.ask(prompt)[0] == {"disk": 379} and not side(sim).speeds.prefill_rate
    assert saved(sim) == (0 if damaged else pytest.approx(379 / rate, abs=1e-6))


def test_hits_before_the_first_timed_prefill_are_valued_after_it(sim):
    sim.start(SHAPE)
    sim.ask(prompt := sim.text(100))
    assert sim.ask(prompt)[0] == {"host": 99} and not saved(sim)
    assert "not known" in metrics.describe_gain(side(sim).monitor.totals)[0]
    sim.ask(sim.text(380))
    assert saved(sim) == pytest.approx(99 / side(sim).speeds.prefill_rate, abs=1e-6)


def test_an_engine_that_ends_logs_its_totals_once(sim, monkeypatch):
    lines = []
    monkeypatch.setattr(stats.log, "info", lambda text, *values: lines.append(text % values))
    sim.start(SHAPE)
    sim.ask(prompt := sim.text(321))
    sim.ask(prompt)
    sim.submit(prompt)  # vLLM's own cache has this one.
    sim.stop()
    (line,) = [line for line in lines if "in total" in line and "of 960 prompt" in line]
    assert "UCM has saved about" in line
    assert line.endswith("had 33.3% of 960 prompt tokens. UCM had 50.0% of the other 640.")


@pytest.mark.parametrize(
    "shape", [Shape(), Shape(connectors=("a", "b")), Shape(blocks=45)], ids=str
)
def test_the_tenants_traffic_adds_up_to_the_metrics(sim, shape):
    sim.start(shape)
    sim.traffic(120, faults=())
    sim.settle()
    sums = tenants(sim)
    assert sums.keys() == {UNSALTED, salt_label("a"), salt_label("b")}
    for name in ("device_tokens", "asked_tokens", "hit_tokens"):
        counted = sum(
            count
            for connector in sim.engine.connectors
            for series, count in connector.monitor.totals.items()
            if series[0] == name
        )
        assert sum(getattr(each, name) for each in sums.values()) == counted > 0
    assert not any(salt_label("a") in str(series) for series in sim.engine.exported)


def test_more_tenants_than_a_message_holds_are_all_counted(monkeypatch):
    monkeypatch.setattr(traffic, "MAX_REPORTED", 4)
    sizes = []
    monkeypatch.setattr(
        traffic,
        "Served",
        lambda model, sums: sizes.append(len(sums)) or messages.Served(model, sums),
    )
    with Simulation() as sim:
        sim.start(Shape())
        sim.settle()
        for number in range(10):
            sim.submit(sim.text(5), salt=str(number))
        sim.settle()
        assert len(tenants(sim)) == 10 and OTHERS not in tenants(sim) and max(sizes) <= 4
