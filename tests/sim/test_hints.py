"""Named pins, vLLM's hints and sessions, and the tiers that a request allows."""

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.sim.engine import Shape
from tests.sim.helpers import after_a_flood, faults, misses, pinning
from tests.sim.run import Simulation
from ucm.store.features import pins
from ucm.store.features.pins import PinnedChunks

KEPT = {"host": 99}


def hints(*actions, protocol="0.1", version="1.0"):
    listed = [
        KvHintAction(str(number), f"cpu.{kind}", version, payload)
        for number, (kind, payload) in enumerate(actions)
    ]
    return {"kv_hints": KvHintsEnvelope(protocol, "message", listed)}


WAYS = {
    "params": (
        {"wishes": {"pin_seconds": 100, "pin_name": "doc"}},
        {"wishes": {"unpin": ["other", "doc"]}},
    ),
    "hints": (
        {"told": hints(("retain", {"lease_id": "doc", "ttl_s": 100}))},
        {"told": hints(("release", {"lease_id": "doc"}))},
    ),
    "session": (
        {"told": hints(("retain", {})) | {"session_id": "doc"}},
        {"wishes": {"unpin": "doc"}},
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_named_pin_holds_until_its_own_tenant_releases_it(way):
    pin, release = WAYS[way]
    with pinning(8, disk_slots=0) as sim:
        sim.ask(document := sim.text(100), salt="a", **pin)
        for salt in ("b", None):
            sim.ask(sim.text(3), salt=salt, **release)
        assert after_a_flood(sim, document, salt="a") == KEPT
        sim.ask(sim.text(3), salt="a", **release)
        assert after_a_flood(sim, document, salt="a") == {} and not faults(sim)["bad_params"]


def test_a_chunk_stays_while_any_name_holds_it_and_no_refresh_shortens_a_pin():
    with pinning(8, disk_slots=0) as sim:
        document = sim.text(100)
        for name, seconds in (("a", 500), ("b", 200), ("b", 1)):
            sim.ask(document, told=hints(("retain", {"lease_id": name, "ttl_s": seconds})))
        sim.ask(sim.text(3), wishes={"unpin": "a"})
        sim.world.run_for(100)
        assert after_a_flood(sim, document) == KEPT
        sim.world.run_for(110)
        assert after_a_flood(sim, document) == {}


def test_a_release_also_takes_back_the_pin_of_a_request_that_still_runs():
    pin, release = WAYS["hints"]
    with pinning(8, disk_slots=0) as sim:
        sim.submit(document := sim.text(100), 50, **pin)
        sim.step()
        sim.submit(sim.text(3), **release)
        sim.settle()
        assert after_a_flood(sim, document) == {}
        both = hints(("release", {"lease_id": "doc"}), ("retain", {"lease_id": "doc"}))
        sim.ask(document, told=both)
        assert after_a_flood(sim, document) == KEPT


@pytest.mark.parametrize(
    "told, logged",
    [
        (hints(("retain", {"lease_id": "a"}), protocol="0.2"), 0),
        (hints(("retain", {"lease_id": "a"}), version="2"), 0),
        (hints(("invalidate", {"lease_id": "a"})), 0),
        (hints(*[("release", {"lease_id": "a"})] * 16, ("retain", {"lease_id": "a"})), 0),
        *[(hints(("retain", {"lease_id": name})), 1) for name in (None, "", 7, "x" * 257)],
        *[(hints(("retain", {"lease_id": "a", "ttl_s": s})), 1) for s in (0, True, "9", 1e999)],
    ],
)
def test_a_hint_that_vllm_would_skip_pins_nothing(told, logged):
    with pinning(8, disk_slots=0) as sim:
        sim.ask(sim.text(100), told=told)
        assert (
            not sim.world.server.service.feature(PinnedChunks).size
            and faults(sim)["bad_params"] == logged
        )


def test_names_are_bounded(monkeypatch):
    monkeypatch.setattr(pins, "MAX_NAMES", 3)
    with pinning(8, disk_slots=0) as sim:
        for name in "\ud800bcde":
            sim.ask([1] * 100, wishes={"pin_seconds": 100, "pin_name": name})
        service = sim.world.server.service
        assert (
            len(service.feature(PinnedChunks)._names) == 3
            and service.monitor.faults["refused_pins"] == 2
        )


def test_a_session_reaches_the_policy_within_its_tenant_and_the_events(sim):
    sim.start(Shape(events=True))
    for salt in ("a", "a", "b"):
        sim.ask(sim.text(100), salt=salt, told={"session_id": "chat"})
    sim.ask(sim.text(100))
    assert list(sim.world.server.service.cache.memory.history._turns.values()) == [2, 1]
    ours = [e for e in sim.engine.events if hasattr(e, "session_id") and e.medium == "CPU"]
    assert {event.session_id for event in ours} == {"chat", None}


@pytest.mark.parametrize("tier", ["disk", "remote"])
@pytest.mark.parametrize(
    "matchers, allowed",
    [
        ([], ""),
        ([{"medium": "cpu"}], ""),
        ([{"medium": "STORAGE"}], "disk remote"),
        ([{"medium": "storage", "locality": "local"}, "junk"], "disk"),
        ([{"locality": "REMOTE"}], "remote"),
        ([{"medium": "tape"}], "disk remote"),
        ("disk", "disk remote"),
    ],
)
def test_kv_load_tiers_bars_lower_tiers_and_never_memory(tier, matchers, allowed):
    with Simulation(disk_slots=400 * (tier == "disk"), remote=tier == "remote") as sim:
        sim.start(Shape())
        sim.ask(prompt := sim.text(97))
        wishes = {"kv_load_tiers": matchers}
        assert sim.ask(prompt, wishes=wishes)[0] == {"host": 96}
        sim.start(Shape())
        if tier in allowed:
            assert sim.ask(prompt, wishes=wishes)[0] == {tier: 96}
        else:
            assert sum(misses(sim, prompt, wishes=wishes).values()) == 96
            assert not sim.world.server.service.monitor.totals["tier_bytes", tier, "read"]


@pytest.mark.parametrize("shape", [Shape(), Shape("window"), Shape(tp=2, hosts=2)], ids=str)
def test_an_engines_quiet_tenant_outlasts_a_flood_and_hits_from_an_encrypted_disk(shape):
    with Simulation(pool_slots=40, disk_slots=80) as sim:
        sim.protect(tenant_share=0.5)
        sim.start(shape)
        sim.ask(prompt := sim.text(97), salt="quiet")
        assert after_a_flood(sim, prompt, salt="quiet") == {"host": 96}
        sim.start(shape)
        assert sim.ask(prompt, salt="quiet")[0] == {"disk": 96}
        assert list(sim.disk.glob("v1-encrypted/*/*.ucm")) and not (sim.disk / "v1").exists()


@pytest.mark.parametrize(
    "connectors, loaded", [(("ucm",), {"host": 96}), (("first", "second"), {})]
)
def test_a_prompt_that_another_connector_is_to_pull_is_not_looked_up(sim, connectors, loaded):
    sim.start(Shape(connectors=connectors))
    sim.ask(prompt := sim.text(97))
    assert sim.ask(prompt, wishes={"do_remote_prefill": True})[0] == loaded
    assert sim.ask(prompt, wishes={"do_remote_prefill": False})[0] == {"host": 96}
