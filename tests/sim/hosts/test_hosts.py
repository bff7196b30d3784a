"""One engine on several hosts, each with a store, a pool and a disk of its own."""

import shutil
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.sim.busy import beside_decoding, engine_for
from tests.sim.engine import Shape
from tests.sim.helpers import faults, side
from tests.sim.model import WrongBytes
from tests.sim.run import Simulation, episode
from ucm.connector.features.multihost.joint import JointConnection
from ucm.connector.keys import weights
from ucm.connector.worker import relay
from ucm.store import messages
from ucm.store.protocol import Slot, StoreError

FOUR = Shape(kv_heads=4, tp=2, pp=2, hosts=4)
LAST = "host3/"
SHAPES = {
    "tensor": Shape(kv_heads=4, tp=4, hosts=4),
    "pipeline": Shape(pp=4, hosts=4),
    "both": FOUR,
    "two ranks a host": Shape(kv_heads=4, tp=4, hosts=2, asynchronous=True),
    "replicated heads": Shape(kv_heads=2, tp=4, hosts=4),
    "mla": Shape("mla", tp=4, hosts=2),
    "no rank beside the scheduler": Shape(tp=2, hosts=2, first_host=1),
}


def stored(sim, shape=FOUR):
    """Starts the engine, and returns a prompt of which it has stored 200 tokens."""
    sim.start(shape)
    sim.ask(prompt := sim.text(200))
    return [*prompt, 1]


def unsaved(sim, prompt):
    return sim.ask(prompt, wishes={"max_offload_tokens": 0})[0]


def recover(sim):
    """Lets a store that has ended be started again."""
    for _ in range(3):
        sim.world.run_for(3)
        sim.ask(sim.text(5))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_prompt_hits_in_memory_and_after_a_restart(sim, shape):
    prompt = stored(sim, shape)
    assert unsaved(sim, prompt) == {"host": 200}
    sim.start(shape)
    assert sim.ask(prompt, 3)[0] == {"disk": 200}


@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_windows_and_states_hit_too(sim, kind):
    shape = Shape(kind, tp=2, pp=2, hosts=4)
    prompt = stored(sim, shape)
    sim.start(shape)
    assert sim.ask(prompt, 3)[0] == {"disk": 192}


def test_each_host_stores_only_its_own_part(sim):
    def payload(host):
        chunks = sim.world.hosts[host].service.cache.memory.chunks.values()
        return sum(chunk.length for chunk in chunks if chunk.length >= 32 * 32)

    stored(sim, Shape(kv_heads=4))
    whole = sum(chunk.length for chunk in sim.world.server.service.cache.memory.chunks.values())
    stored(sim)
    assert [payload(f"host{n}/") for n in range(4)] == [whole * 192 // 200 // 4] * 4


@pytest.mark.parametrize("host", ["host0/", LAST])
def test_a_lost_disk_is_a_miss_and_the_holes_heal(sim, host):
    prompt = stored(sim)
    sim.stop()
    shutil.rmtree(sim.disk_of(host))
    sim.start(FOUR)
    assert sim.ask(prompt[:-1])[0] == {}
    sim.start(FOUR)
    assert sim.ask(prompt)[0] == {"disk": 200}


def test_one_lost_part_shortens_the_hit(sim):
    sim.start(FOUR)
    sim.ask((prompt := sim.text(200))[:96])
    early = set(sim.disk_of(LAST).glob("*/*/*.ucm"))
    sim.ask(prompt)
    sim.stop()
    for file in set(sim.disk_of(LAST).glob("*/*/*.ucm")) - early:
        file.unlink()
    sim.start(FOUR)
    assert sum(sim.ask(prompt)[0].values()) == 96


def test_a_late_store_is_waited_for_and_a_silent_one_only_until_a_deadline(sim):
    prompt = stored(sim)
    server = sim.world.hosts[LAST]
    server.lag = 0.2
    assert unsaved(sim, prompt) == {"host": 200}
    server.lag, server.stopped_until = 0.0, (began := sim.world.time) + 7
    assert sim.engine.reset()
    name, before = sim.submit(prompt), sim.counts["skipped"]
    while name in sim.replies:
        sim.step()
    assert sim.counts["skipped"] == before and sim.world.time < began + 6
    sim.settle()  # Its late answer has leased chunks, and those must be released.
    recover(sim)
    assert sum(unsaved(sim, prompt).values()) == 200


@pytest.mark.parametrize("host", ["host0/", LAST])
def test_a_dead_store_is_a_miss_until_it_has_been_started_again(sim, host, monkeypatch):
    def refuse(address, tiers):
        raise StoreError("no memory")

    prompt = stored(sim)
    with monkeypatch.context() as patch:
        patch.setattr("ucm.connector.local_store.Wire", refuse)
        sim.world.hosts[host].kill()
        assert unsaved(sim, prompt) == {} and faults(sim)["store_outages"]
    recover(sim)
    assert unsaved(sim, prompt) == {"disk": 200}


def test_the_metrics_and_the_status_show_each_host(sim):
    def hosts_up():
        sim.submit(sim.text(40), 100)
        sim.drain()
        return [sim.engine.gauges["host_up", f"{n}:host{n}"] for n in range(4)]

    stored(sim)
    assert hosts_up() == [1, 1, 1, 1]
    store = side(sim).link.local_store
    hosts = store.wait(store.ask(messages.Status()), 10).hosts
    assert list(hosts) == [f"{n}:host{n}" for n in range(4)]
    assert all(tiers["disk"].used for tiers in hosts.values())
    sim.world.hosts["host2/"].stopped_until = sim.world.time + 9
    assert [hosts_up(), hosts_up()][-1] == [1, 1, 0, 1] and sim.engine.gauges[("ready",)] == 0


def test_hosts_with_other_weight_files_never_hit(sim, declined, monkeypatch):
    def name_loaded(config, settings):
        return "others" if sim.world.host == LAST else weights.name_loaded(config, settings)

    prompt = stored(sim)
    monkeypatch.setattr(relay, "name_loaded", name_loaded)
    sim.start(FOUR)
    assert sim.ask(prompt)[0] == {}
    assert declined == ["host3 has other weight files than the first host"]


ONE = Shape(kv_heads=4)
OTHER = Shape(kv_heads=4, tp=4, hosts=2)


@pytest.mark.parametrize("tier", ["disk", "remote"])
@pytest.mark.parametrize(
    "writer, reader",
    [(FOUR, ONE), (ONE, FOUR), (FOUR, OTHER), (replace(ONE, pp=2, hosts=2), FOUR)],
    ids=["four to one", "one to four", "four to two", "two to four"],
)
def test_engines_of_other_shapes_read_each_other_through_a_shared_tier(tier, writer, reader):
    with Simulation(disk_slots=4000 * (tier == "disk"), remote=tier == "remote") as sim:
        sim.shares_disk = True
        prompt = stored(sim, writer)
        sim.start(reader)
        assert sim.ask(prompt[:-1], 3)[0] == {tier: 199}


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("tokens", [1000, 8000])
def test_a_hit_takes_at_most_two_steps_more_than_on_one_host_and_a_miss_none(tokens, asynchronous):
    steps = []
    for hosts in (1, 4):
        shape = Shape(kv_heads=4, tp=4, hosts=hosts, asynchronous=asynchronous)
        with engine_for(tokens, shape) as (sim, prompt):
            hit = beside_decoding(sim, prompt)
            assert hit.loaded == tokens and beside_decoding(sim, sim.text(2000)).steps == 1
            steps.append(hit.steps)
    assert steps[1] <= steps[0] + 2


STORES = [Simulation.kill_server, Simulation.stop_server, Simulation.remove_folder]
STORES += [Simulation.damage_files, Simulation.erase_memory, Simulation.delay_server]


@pytest.mark.slow
def test_four_hosts_with_late_lost_and_dead_stores():
    counts = Counter()
    happened = ["host", "disk", "store_outages", *(fault.__name__ for fault in STORES)]
    for seed in range(20):  # Run four, and more until the rarest event has happened too.
        if seed >= 4 and all(map(counts.get, happened)):
            break
        counts += episode(seed, 120, hosts=4, faults=STORES, fault_rate=0.06)
    assert [name for name in happened if not counts[name]] == []


def test_a_planted_bug_that_promises_before_every_host_has_leased_is_caught(monkeypatch):
    join = JointConnection._join_slots

    def trusting_the_first_host(self, key, slots):
        if first := slots[0][2]:
            slots = [(host, part, slot or Slot(0, *first[1:])) for host, part, slot in slots]
        return join(self, key, slots)

    monkeypatch.setattr(JointConnection, "_join_slots", trusting_the_first_host)
    with pytest.raises(AssertionError, match=WrongBytes.__name__):
        for seed in range(20):
            episode(seed, 120, Shape(kv_heads=4), hosts=4, faults=STORES, fault_rate=0.1)


def test_a_scheduler_without_a_store_of_its_own_waits_for_its_saves_without_spinning(sim):
    def exchange_now_and_then(*args, **kwargs):
        assert calls.call_count < 50, "it spins"
        return exchange(*args, **kwargs)

    sim.world.jitter = False
    stored(sim, SHAPES["no rank beside the scheduler"])
    for server in sim.world.hosts.values():
        server.lag = 0.05
    name = sim.submit(prompt := sim.text(100))
    while name in sim.replies:
        sim.step()
    exchange = side(sim).jobs.exchange
    with patch.object(side(sim).jobs, "exchange", side_effect=exchange_now_and_then) as calls:
        assert side(sim).saves.busy() and sim.engine.reset()
    sim.settle()
    assert unsaved(sim, prompt) == {"host": 99}
