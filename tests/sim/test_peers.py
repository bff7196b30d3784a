"""Engines whose stores are each other's peers: hits, hand-overs, hints and faults."""

from collections import Counter
from dataclasses import replace

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from tests.sim.engine import Shape
from tests.sim.helpers import faults, misses
from tests.sim.run import Simulation
from tests.sim.store.invalidation import invalidate_chunks
from tests.sim.store.peers import Neighbour, break_peers, sharing
from tests.sim.test_fleet import Pair
from tests.sim.versions import KINDS


@pytest.fixture
def sim():
    with Simulation(disk_slots=0) as simulation:
        simulation.world.jitter = False
        simulation.join_peers()
        yield simulation


def start_another(sim, shape, address="10.0.0.9"):
    """Start an engine with a store of its own. The earlier stores run on. Returns the new one."""
    sim.engine = sim.world.server = None
    sim.tiers = replace(sim.tiers, peer_address=address)
    sim.start(shape)
    sim.settle()
    return sim.world.server


def sent(server):
    return server.service.monitor.totals["tier_bytes", "peer", "write"]


@pytest.mark.parametrize("kind", KINDS)
def test_another_hosts_engine_hits_as_far_as_the_first(sim, kind):
    start_another(sim, Shape(kind))
    sim.ask(prompt := sim.text(200))
    own = sim.ask(prompt)[0]["host"]
    start_another(sim, Shape(kind))
    assert sim.ask(prompt)[0] == {"p2p": own} and sim.ask(prompt)[0] == {"host": own}
    totals = sim.engine.connectors[0].monitor.totals
    assert totals["hit_tokens", "peer"] == own and not faults(sim)


def test_a_miss_asks_the_directory_once_and_a_hit_in_memory_never(sim):
    start_another(sim, Shape())
    sim.ask(sim.text(300))
    before = sim.network.calls
    assert sim.ask(prompt := sim.text(300))[0] == {} and sim.network.calls == before + 1
    assert sim.ask(prompt)[0] == {"host": 299} and sim.network.calls == before + 1


def test_an_explanation_names_the_peer_tier_and_a_request_can_bar_it(sim):
    start_another(sim, Shape())
    sim.ask(prompt := sim.text(97))
    start_another(sim, Shape())
    local = {"kv_load_tiers": [{"locality": "LOCAL"}], "max_offload_tokens": 0}
    assert misses(sim, prompt, wishes=local) == {"not_wanted": 96}
    assert sim.ask(prompt, wishes={"explain": True})[0] == {"p2p": 96}
    assert "'peer': 96" in repr(list(sim.promises.values())[-1])


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_a_prefiller_hands_over_without_any_storage(sim, kind):
    pair = Pair(sim, Shape(kind, batch_tokens=64, blocks=300))
    assert pair.run(sim.text(337)) == 336
    assert sim.counts["p2p"] == 336 and not faults(sim)


def fetch(address):
    return {"source_control_endpoint": f"tcp://{address}:5557", "block_hashes": [1, 2]}


def envelope(address):
    action = {"action_type": "kv.fetch", "action_version": "1.0", "payload": fetch(address)}
    return {"protocol_version": "0.1", "actions": [action]}


HINTS = {
    "vLLM's": lambda at: {"wishes": {"remote_kv_source": {"remote_host": at, "remote_port": 1}}},
    "vLLM's prefiller": lambda at: {"wishes": {"remote_prefiller": {"remote_host": at}}},
    "Dynamo's first": lambda at: {"wishes": {"router_hint": fetch(at)}},
    "Dynamo's second": lambda at: {"wishes": {"kv_hint": envelope(at)}},
    "Dynamo's in kv_hints": lambda at: {
        "told": {
            "kv_hints": KvHintsEnvelope(
                "0.1", "m", [KvHintAction("a", "kv.fetch", "1.0", fetch(at))]
            )
        }
    },
}


@pytest.mark.parametrize("hint", HINTS)
def test_a_hint_chooses_among_the_holders_and_an_unknown_address_changes_nothing(sim, hint):
    prompts = [sim.text(97) for _ in range(3)]
    holders = []
    for address in ("10.0.0.1", "10.0.0.2"):
        holders.append(start_another(sim, Shape(), address))
        for prompt in prompts:
            sim.ask(prompt)
    start_another(sim, Shape())
    for prompt, named, source in zip(
        prompts, ["10.0.0.1", "10.9.9.9", "x"], [0, 1, 1], strict=True
    ):
        before = list(map(sent, holders))
        assert sim.ask(prompt, **HINTS[hint](named))[0] == {"p2p": 96}
        assert [sent(each) > was for each, was in zip(holders, before, strict=True)] == [
            source == 0,
            source == 1,
        ]


@pytest.mark.parametrize(
    "junk", [7, "x", [], {"remote_host": 7, "actions": 7}, {"remote_host": "["}]
)
def test_a_malformed_hint_is_ignored(sim, junk):
    start_another(sim, Shape())
    sim.ask(prompt := sim.text(97))
    start_another(sim, Shape())
    wishes = dict.fromkeys(["remote_kv_source", "remote_prefiller", "router_hint", "kv_hint"], junk)
    assert sim.ask(prompt, wishes=wishes)[0] == {"p2p": 96}


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_a_prompt_is_fetched_ahead_for_its_own_tenant_and_nothing_of_it_is_computed(sim, kind):
    holder = start_another(sim, Shape(kind))
    sim.ask(prompt := sim.text(193), salt="a")
    start_another(sim, Shape(kind))
    sim.ask([1], salt="b", wishes={"prefetch": prompt})
    sim.ask([1], salt="a", wishes={"prefetch": sim.text(193)})
    assert not sent(holder)
    sim.ask([1], salt="a", wishes={"prefetch": [float(token) for token in prompt]})
    sharing(holder).transport.cut_off_until = sim.world.time + 100
    assert sim.ask(prompt, salt="a")[0] == {"host": 192} and not faults(sim)


def test_a_prompt_is_fetched_ahead_from_the_disk_too():
    with Simulation() as sim:
        sim.start(Shape())
        sim.ask(prompt := sim.text(97))
        sim.start(Shape())
        sim.ask([1], wishes={"prefetch": prompt})
        assert sim.ask(prompt)[0] == {"host": 96}


@pytest.mark.parametrize(
    "junk", ["text", True, [], [1, "2"], [-1], [1.5], [1 << 32], [float("nan")]]
)
def test_a_prefetch_that_is_no_list_of_token_ids_is_ignored_and_counted(sim, junk):
    start_another(sim, Shape())
    sim.ask([1], wishes={"prefetch": junk})
    assert faults(sim) == {"bad_params": 1}


@pytest.mark.slow
def test_no_fault_of_a_peer_costs_more_than_hits():
    """The pool is small and there is no disk, so that many hits come from the neighbour."""
    troubles = [*[break_peers] * 5, Simulation.erase_memory, invalidate_chunks]
    wanted = ["peer_outages", "peer_write_errors", "directory_outages", "damaged_chunks"]
    counts = Counter()
    for seed in range(20):
        with Simulation(seed, pool_slots=40, disk_slots=0) as sim:
            sim.join_peers()
            sim.neighbour = Neighbour(sim)
            sim.start(Shape(["full", "window"][seed % 2], prefix_caching=False))
            for _ in range(6):
                sim.traffic(25, troubles, fault_rate=0.08)
                sim.world.run_for(3)
            sim.stop()
            counts += sim.counts + sum(
                (s.service.monitor.faults for s in sim.world.servers), Counter()
            )
        if counts["p2p"] > 1000 and all(map(counts.get, wanted)):
            break
    assert counts["p2p"] > 1000 and [name for name in wanted if not counts[name]] == []
