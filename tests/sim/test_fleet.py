"""Engines on different hosts, with a remote tier or a folder between them."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults, seconds_to_answer, side
from tests.sim.run import Simulation
from tests.sim.versions import KINDS
from ucm.connector.metadata import Save
from ucm.connector.scheduler.load.manager import IDLE_LEASE_SECONDS
from ucm.metrics import saved_prefill_seconds
from ucm.store.protocol import Tier


@pytest.fixture
def sim():
    with Simulation(disk_slots=0, remote=True) as simulation:
        yield simulation


class Pair:
    """A prefiller and a decoder, each with a store of its own."""

    def __init__(self, sim, shape, **decoder):
        self.sim = sim
        sim.start(replace(shape, role="kv_producer"))
        sim.settle()
        self.prefiller, self.its_store = sim.engine, sim.world.server
        sim.engine = sim.world.server = None
        sim.start(replace(shape, role="kv_consumer", **decoder))
        sim.settle()
        self.decoder = sim.engine

    def prefill(self, prompt):
        """Run the request until its reply is out, which is as far as a router waits."""
        sim = self.sim
        sim.engine = self.prefiller
        name = sim.submit(prompt)
        while sim.replies:
            sim.step()
        sim.engine = self.decoder
        return sim.promises[name]

    def decode(self, prompt, params):
        """Return the tokens that the decoder did not compute, and the seconds that it took."""
        sim, began, before = self.sim, self.sim.world.time, self.sim.counts["skipped"]
        sim.submit(prompt, extra_args={"kv_transfer_params": params})
        while sim.replies:
            if self.prefiller:
                self.prefiller.step()
            sim.step()
        return sim.counts["skipped"] - before, sim.world.time - began

    def run(self, prompt):
        return self.decode(prompt, self.prefill(prompt))[0]


@pytest.mark.parametrize("through", ["remote", "folder"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_decoder_computes_no_whole_block(kind, through):
    with Simulation(disk_slots=4000 * (through == "folder"), remote=through == "remote") as sim:
        sim.world.remote.latency = 0.1
        pair = Pair(sim, Shape(kind, asynchronous=True, tp=2, blocks=300))
        alignment = {"full": 1, "mla": 1, "two block sizes": 32}.get(kind, 16)
        for length in (41, 20, 333):
            prompt = sim.text(length)
            for _ in range(2):  # The second time, only vLLM's own cache in the prefiller has it.
                assert pair.run(prompt) == (length - 1) // alignment * alignment
                assert pair.decoder.reset()
        assert not faults(sim)["late_handovers"]


def test_the_two_may_differ_in_ranks_and_blocks(sim):
    assert Pair(sim, Shape(kv_heads=4, tp=4), tp=1, pp=2, block=32).run(sim.text(200)) == 199


def test_chunks_are_published_as_prefill_proceeds(sim):
    sim.world.jitter = False  # One rare long delay would outlast the whole prefill.
    pair = Pair(sim, Shape(batch_tokens=32))
    pair.prefill(sim.text(384))
    assert len(sim.world.remote.values) >= 8


@pytest.mark.parametrize("role, step", [("kv_producer", 2), ("kv_both", 3)])
def test_only_a_prefiller_waits_for_slots_and_so_copies_a_step_sooner(sim, role, step):
    sim.start(Shape(role=role, batch_tokens=64))
    sim.settle()
    sim.world.delay = lambda: 0.0005  # So the store's reply comes after the next step is planned.
    name, side = sim.submit(sim.text(390)), sim.engine.connectors[0]._scheduler
    with patch.object(side.jobs, "add", wraps=side.jobs.add) as add:
        while not any(isinstance(call.args[0], Save) for call in add.call_args_list):
            sim.step()
    assert side.states[name].request.num_computed_tokens == step * 64
    sim.settle()


@pytest.mark.parametrize("through", ["remote", "folder"])
def test_a_warm_prefiller_publishes_what_the_shared_tier_has_lost(through):
    disk = 4000 * (through == "folder")
    with Simulation(pool_slots=20, disk_slots=disk, remote=through == "remote") as sim:
        pair = Pair(sim, Shape())
        sim.world.run_for(2)
        pair.prefill(prompt := sim.text(200))
        for _ in range(2):  # These push it out of the pool, and not off the device.
            pair.run(sim.text(380))
        sim.world.run_for(1)
        sim.world.remote.values.clear()
        for file in sim.disk.glob("*/*/*.ucm") if through == "folder" else ():
            file.unlink()
        assert pair.run(prompt) == 199 and (
            through == "folder" or len(sim.world.remote.values) == 7
        )


def test_a_prefiller_that_dies_costs_one_deadline(sim):
    pair = Pair(sim, Shape(batch_tokens=64))
    sim.world.jitter, sim.world.remote.latency = False, 0.05
    params = pair.prefill(prompt := sim.text(390))
    pair.prefiller = pair.its_store.kill()
    skipped, seconds = pair.decode(prompt, params)
    assert 0 < skipped < 384 and seconds < sim.settings["load_timeout"] + 1
    assert faults(sim)["late_handovers"] == 1
    sim.settle()


def stall_every(sim, seconds):
    """Hold up a step of the engine this often, for so long that it drops its searches."""
    loads = side(sim).loads
    end_step = loads.end_step
    due = sim.world.time

    def stalling(computes):
        nonlocal due
        if sim.world.time >= due:
            sim.world.run_for(1.5 * IDLE_LEASE_SECONDS)
            due = sim.world.time + seconds
        end_step(computes)

    return patch.object(loads, "end_step", stalling)


def test_a_decoder_that_stalls_goes_on_waiting_for_the_prefiller(sim):
    pair = Pair(sim, Shape(batch_tokens=64))
    params = pair.prefill(prompt := sim.text(390))
    sim.world.run_for(1)
    prefiller, pair.prefiller = pair.prefiller, None  # Its last chunks still wait for its steps.
    sim.world.later(1, lambda: setattr(pair, "prefiller", prefiller))
    with stall_every(sim, 100):
        assert pair.decode(prompt, params)[0] == 389


def test_a_decoder_that_stalls_again_and_again_waits_for_one_deadline_in_all(sim):
    pair = Pair(sim, Shape(batch_tokens=64))
    sim.world.jitter, sim.world.remote.latency = False, 0.05
    params = pair.prefill(prompt := sim.text(390))
    pair.prefiller = pair.its_store.kill()
    timeout = sim.settings["load_timeout"]
    with stall_every(sim, timeout / 2):
        _, seconds = pair.decode(prompt, params)
    assert timeout <= seconds < timeout + 1 and faults(sim)["late_handovers"] == 1


@pytest.mark.parametrize("fault", ["down_until", "full_until"])
def test_nobody_waits_for_a_tier_that_is_known_to_be_out_of_order(sim, fault):
    pair = Pair(sim, Shape())
    setattr(sim.world.remote, fault, sim.world.time + 1000)
    prompts = [sim.text(100) for _ in range(6)]
    waits = [pair.decode(prompt, pair.prefill(prompt))[1] for prompt in prompts]
    assert max(waits[1:]) < 1 and pair.prefill(sim.text(100)) is None


@pytest.mark.parametrize("role", ["kv_both", "kv_consumer"])
def test_a_forged_promise_delays_only_its_own_request_and_only_on_a_decoder(sim, role):
    pair = Pair(sim, Shape())
    params = pair.prefill(sim.text(100))
    sim.start(Shape(role=role))
    forged = sim.submit(sim.text(100), extra_args={"kv_transfer_params": params})
    other = sim.submit(sim.text(100), 20)
    while other in sim.replies:
        sim.step()
    assert (forged in sim.replies) == (role == "kv_consumer")
    sim.settle()


@pytest.mark.parametrize(
    "junk", [5, [1], {1: 2}, {"ucm_00000000": 5}, {"ucm_00000000": "0" * 8 + ":9"}]
)
def test_junk_and_a_prefiller_with_other_keys_are_not_waited_for(sim, junk):
    sim.start(Shape(role="kv_consumer"))
    sim.settle()
    name = sim.submit(sim.text(100))
    sim.engine.scheduler.requests[name].kv_transfer_params = junk
    began = sim.world.time
    sim.drain()
    assert sim.world.time - began < 1
    assert faults(sim)["foreign_handovers"] == (":" in str(junk).partition(":")[2])


def test_what_a_prefiller_hands_over_is_no_saved_prefill(sim):
    pair = Pair(sim, Shape(batch_tokens=400))
    totals = pair.decoder.connectors[0]._scheduler.monitor.totals
    pair.decode(own := sim.text(380), None)  # The decoder measures its rate of prefill.
    assert pair.run(sim.text(380)) == 379
    sim.settle()
    assert not saved_prefill_seconds(totals)
    assert pair.decoder.reset() and pair.decode(own, None)[0] == 379
    sim.settle()
    assert saved_prefill_seconds(totals)


def test_two_prefillers_behind_one_multi_connector_both_promise(sim):
    pair = Pair(sim, Shape(connectors=("first", "second")), connectors=("second",))
    assert len(params := pair.prefill(prompt := sim.text(100))) == 2
    assert pair.decode(prompt, params)[0] == 99


def test_a_miss_costs_one_round_trip_and_holds_up_no_other_request(sim):
    def seconds(latency):
        sim.world.remote.latency, lookups = latency, sim.world.remote.lookups
        sim.submit(sim.text(300))
        side, began = sim.engine.connectors[0]._scheduler, sim.world.time
        (request,) = sim.engine.scheduler.requests.values()
        blocked = 0.0
        while (asked := sim.world.time) and side.match(request, 0) is None:
            blocked += sim.world.time - asked
            sim.world.run_for(0.001)
        assert sim.world.remote.lookups - lookups == 1 and blocked < 0.003
        elapsed = sim.world.time - began
        sim.settle()
        return elapsed

    sim.world.jitter = False
    sim.start(Shape())
    sim.ask(sim.text(50))
    assert 0.018 < seconds(0.02) - seconds(0) < 0.024


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_another_host_hits_on_a_prompt_and_on_its_next_turn(sim, kind):
    sim.start(shape := Shape(kind))
    _, whole = sim.ask(prompt := sim.text(161), 48)
    sim.start(shape)
    assert sim.ask(prompt)[0] == {"remote": 160}
    sim.start(shape)
    assert sim.ask(whole + sim.text(30))[0] == {"remote": 208}


@pytest.mark.parametrize("fault", ["hangs_until", "down_until", "latency"])
def test_a_remote_tier_out_of_order_is_left_out_and_catches_up(sim, fault):
    sim.start(Shape())
    sim.settle()
    setattr(sim.world.remote, fault, 1.5 if fault == "latency" else sim.world.time + 40)
    prompts = [sim.text(100) for _ in range(12)]
    waits = [seconds_to_answer(sim, prompt) for prompt in prompts]
    assert max(waits) < 1.5 and waits[-1] < 0.5 and faults(sim)["remote_outages"]
    sim.world.remote.latency = 0
    sim.world.run_for(70)
    sim.start(Shape())
    assert [sim.ask(prompt)[0] for prompt in prompts] == [{"remote": 99}] * 12


def test_a_burst_of_misses_asks_no_more_at_once_than_the_tier_can_take(sim, monkeypatch):
    remote, asked = sim.world.remote, []
    sizes, remote.latency = remote.sizes, 0.02
    monkeypatch.setattr(remote, "sizes", lambda names: asked.append(len(names)) or sizes(names))
    sim.start(Shape())
    for _ in range(200):
        sim.submit(sim.text(100))
    sim.settle()
    assert len(asked) > 200 and max(asked) <= remote.probes and not faults(sim)["remote_outages"]


def test_a_producers_chunks_overtake_others_on_their_way_out(sim):
    sim.world.jitter, sim.world.remote.latency = False, 0.3
    sim.start(Shape(blocks=400))
    for _ in range(14):
        sim.submit(sim.text(380))
    sim.drain()
    remote = sim.world.server.service.cache.lower[Tier.REMOTE]
    backlog, sim.engine = remote.dirty, None
    sim.start(Shape(role="kv_producer"))  # It uses the same store.
    sim.submit(sim.text(65))
    sim.drain()
    sim.world.run_until(lambda: not remote._urgent)
    assert len(backlog) > 40
