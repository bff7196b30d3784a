"""What clients and operators can ask of the cache, and what its metrics then say."""

from types import SimpleNamespace

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import after_a_flood, faults, misses, pinning
from tests.sim.run import SLOT, Simulation
from ucm.store.features.status import StoreReporter


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
@pytest.mark.parametrize("most, loaded", [(0, 0), (128, 128), ("129", 128), (128.0, 128)])
def test_max_load_tokens(sim, kind, most, loaded):
    sim.start(Shape(kind, batch_tokens=64))
    sim.ask(prompt := sim.text(300))
    assert misses(sim, prompt, wishes={"max_load_tokens": most}) == {"not_wanted": 299 - loaded}


def test_max_load_tokens_counts_from_the_end_of_vllms_own_hit(sim):
    sim.start(Shape())
    sim.ask(prompt := sim.text(300))
    sim.ask(prompt[:65])
    before = sim.counts["host"]
    sim.submit(prompt, wishes={"max_load_tokens": 64})
    sim.settle()
    assert sim.counts["host"] - before == 64


@pytest.mark.parametrize(
    "shape, kept",
    [(Shape(), 100), (Shape("window"), 96), (Shape(drafts="eagle", prefix_caching=False), 100)],
    ids=["full", "window", "eagle"],
)
def test_max_offload_tokens(sim, shape, kept):
    sim.start(shape)
    sim.ask(prompt := sim.text(200), 50, wishes={"max_offload_tokens": 0})
    assert not sim.world.server.service.cache.memory.chunks and not list(sim.disk.glob("*/*/*"))
    sim.ask(prompt, 50, wishes={"max_offload_tokens": 100})
    assert sim.ask(prompt, wishes={"max_offload_tokens": 0})[0] == {"host": kept}


@pytest.mark.parametrize("junk", [-1, True, "many", [1], {}, float("nan"), "9" * 5000], ids=type)
def test_a_wish_that_is_no_number_is_ignored_and_logged(sim, junk):
    sim.start(Shape())
    wishes = dict.fromkeys(["max_load_tokens", "pin_seconds"], junk)
    sim.ask(prompt := sim.text(100), wishes=wishes)
    assert sim.ask(prompt, wishes=wishes)[0] == {"host": 99} and faults(sim)["bad_params"] == 4


@pytest.mark.parametrize("junk", [False, True, -1, "none", [0], float("nan")], ids=str)
def test_a_limit_on_saves_that_cannot_be_read_stores_nothing(sim, junk):
    sim.start(Shape())
    sim.ask(prompt := sim.text(100), wishes={"max_offload_tokens": junk})
    assert not sim.world.server.service.cache.memory.chunks and faults(sim)["bad_params"] == 1
    assert sim.ask(prompt)[0] == {}


@pytest.mark.parametrize("asked, lasts", [(100, 100), (10**18, 600)])
def test_a_pin_outlasts_a_flood_until_it_expires(asked, lasts):
    with pinning(8, disk_slots=0) as sim:
        sim.ask(document := sim.text(200), wishes={"pin_seconds": asked})
        sim.world.run_for(lasts - 30)
        assert after_a_flood(sim, document + sim.text(9)) == {"host": 200}
        sim.world.run_for(31)
        assert after_a_flood(sim, document) == {} and not faults(sim)["refused_pins"]


@pytest.mark.parametrize("slots, kept", [(0, {}), (3, {"host": 96})], ids=["off", "full"])
def test_pins_keep_to_the_operators_limit(slots, kept):
    with pinning(slots, disk_slots=0) as sim:
        sim.ask(document := sim.text(200), wishes={"pin_seconds": 500})
        assert after_a_flood(sim, document) == kept and faults(sim)["refused_pins"] == 1


def test_a_pin_brings_what_is_on_disk_into_memory():
    with pinning(8) as sim:
        sim.ask(document := sim.text(200))
        sim.start(Shape())
        sim.settle()
        sim.ask(document, wishes={"pin_seconds": 500, "max_load_tokens": 0})
        assert after_a_flood(sim, document) == {"host": 199}


@pytest.mark.parametrize("tier", ["host", "disk", "remote"])
def test_use_does_not_keep_a_chunk_past_max_age(tier):
    with Simulation(disk_slots=400 * (tier == "disk"), remote=tier == "remote", max_age=100) as sim:

        def ask(**options):
            if tier != "host":
                sim.start(Shape())
            return sim.ask(prompt, **options)[0]

        sim.start(Shape())
        sim.ask(prompt := sim.text(97))
        sim.world.run_for(85)
        assert ask() == {tier: 96}
        sim.world.run_for(30)
        assert (
            not list(sim.disk.glob("*/*/*"))
            and not sim.world.server.service.feature(StoreReporter).stats()["memory_used"]
        )
        assert ask() == {} and ask() == {tier: 96}


def test_loads_and_saves_pause_apart(sim):
    sim.start(Shape())
    sim.ask(old := sim.text(100))
    cache = sim.world.server.service.cache
    cache.paused = {"loads"}
    assert misses(sim, old) == misses(sim, new := sim.text(100)) == {"paused": 99}
    cache.paused = {"saves"}
    assert sim.ask(new)[0] == {"host": 99} and sim.ask(unsaved := sim.text(100))[0] == {}
    cache.paused = set()
    assert misses(sim, unsaved) == {"absent": 99} and not faults(sim)["dropped_saves"]


def test_an_engine_that_is_paused_with_its_requests_comes_to_rest(sim):
    sim.start(Shape())
    sim.submit(sim.text(100), 200)
    for _ in range(30):
        sim.step()
    sim.engine.core.pause_scheduler("keep", clear_cache=False)
    sim.drain()
    assert sim.replies
    sim.engine.core.resume_scheduler()
    sim.settle()


@pytest.mark.parametrize("steps", range(6))
def test_a_reset_right_after_a_request_holds_none_of_its_metrics_back(sim, steps):
    sim.start(Shape())
    sim.submit(sim.text(97))
    while sim.replies:
        sim.step()
    for _ in range(steps):
        sim.step()
    assert sim.engine.reset()
    sim.settle()
    exported = sim.engine.exported
    assert (
        exported["tier_bytes", "disk", "write"] == 4 * SLOT
        and exported["tier_bytes", "memory", "write"] > 0
    )


def test_a_report_in_the_step_of_a_save_is_not_the_last(sim, monkeypatch):
    def now():  # As a real clock does, it moves within a step.
        sim.world.time += 1e-7
        return sim.world.time

    monkeypatch.setattr("ucm.connector.scheduler.stats.REPORT_SECONDS", 0)
    monkeypatch.setattr("ucm.connector.scheduler.stats.runtime", SimpleNamespace(now=now))
    sim.start(Shape())
    for number in range(1, 6):
        sim.ask(sim.text(97))
        assert sim.engine.exported["tier_bytes", "disk", "write"] == number * 4 * SLOT


def test_a_miss_names_its_reason(sim):
    sim.start(Shape())
    assert misses(sim, prompt := sim.text(100)) == {"absent": 99} and not misses(sim, prompt)
    assert misses(sim, prompt, prompt_logprobs=0) == {"not_wanted": 99}
    sim.start(Shape())
    for file in sim.disk.glob("*/*/*.ucm"):
        file.write_bytes(bytes(SLOT))
    assert misses(sim, prompt) == {"unreadable": 99}
    assert sim.world.server.service.monitor.totals["tier_errors", "disk", "damaged"] == 4
    sim.world.server.stopped_until = sim.world.time + 5
    assert misses(sim, prompt) == {"unavailable": 99}
