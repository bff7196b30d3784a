"""Requests and engines that do not simply run to their end."""

import errno

import numpy as np
import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from tests.sim.engine import Shape
from tests.sim.helpers import faults, seconds_to_answer, side
from tests.sim.model import Sequence
from tests.sim.run import Simulation
from ucm.connector.scheduler.load import manager as loader
from ucm.store.core import throughput


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_a_request_may_be_aborted_at_any_step(sim, kind):
    sim.start(Shape(kind, asynchronous=True, tp=2, batch_tokens=64))
    sim.ask(known := sim.text(130))
    for steps in range(14):
        assert sim.engine.core.reset_prefix_cache()
        name = sim.submit(prompt := known + sim.text(130), 30)
        for _ in range(steps):
            sim.step()
        sim.abort(name)
        sim.submit(sim.text(200))  # This takes the blocks that have just come free.
        sim.settle()
        assert sim.ask(prompt)[0]["host"] >= 128


def test_a_request_cancelled_in_the_queue_stores_nothing_and_keeps_no_lease(sim):
    sim.start(Shape(blocks=30))
    sim.ask(known := sim.text(300))
    sim.ask(other := sim.text(300))
    stored = set(sim.world.server.service.cache.memory.chunks)
    hog = sim.submit(other, 20)
    looked_up, unseen = sim.submit(known + sim.text(50)), sim.submit(sim.text(300))
    for _ in range(8):
        sim.step()
    side = sim.engine.connectors[0]._scheduler
    assert side.loads.search_of(side.states[looked_up]).hit.end == 300
    for name in (looked_up, unseen, hog):
        sim.abort(name)
    sim.settle()
    assert len(set(sim.world.server.service.cache.memory.chunks) - stored) <= 1  # The hog's reply.


def test_many_long_hits_on_a_small_device_all_complete(sim):
    sim.start(Shape(blocks=40, asynchronous=True))
    prompts = [sim.text(200) for _ in range(10)]
    for prompt in prompts:
        sim.ask(prompt)
    assert sim.engine.core.reset_prefix_cache()
    for prompt in prompts:
        sim.submit(prompt + sim.text(150), 3)
    sim.settle()
    assert sim.counts["host"] >= 10 * 200


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_saves_cause_about_as_many_preemptions_as_no_cache(kind):
    def preemptions(connectors):
        with Simulation() as sim:
            blocks = 42 if kind == "full" else 60
            sim.start(Shape(kind, blocks=blocks, asynchronous=True, connectors=connectors))
            for _ in range(8):
                sim.submit(sim.text(20), 300)
            sim.settle()
            return sim.counts["preemptions"]

    assert 0 < preemptions(("ucm",)) <= 1.5 * preemptions(())


def test_a_preempted_request_resumes_from_the_cache(sim):
    sim.start(Shape())
    sim.submit(sim.text(100), 100)
    saves = side(sim).states["r0"].saves
    while saves.saved < 160:  # Decoded tokens wait for a round of saves, which may be 31 steps off.
        sim.step()
    assert sim.engine.core.reset_prefix_cache(reset_running_requests=True)
    sim.settle()
    assert sim.engine.connectors[0].monitor.totals["resumed_tokens", "hit"] == 160


def test_a_streaming_session_stores_nothing_under_the_token_that_it_drops(sim):
    sim.start(Shape(prefix_caching=False))
    sim.settle()
    core, first, reply, second = sim.engine.core, sim.text(60), sim.text(4), sim.text(40)

    def feed(part, whole, resumable=True):
        before = sim.engine.sequences.get("session")
        sim.engine.sequences["session"] = Sequence(np.array(whole + sim.text(20)), None)
        sim.engine.sequences["session"].computed = before.computed if before else 0
        sampling = SamplingParams(max_tokens=4, ignore_eos=True)
        core.add_request(Request("session", part, sampling, None, resumable=resumable))
        for _ in range(20):
            sim.engine.step()

    feed(first, first + reply)
    feed(second, first + reply[:3] + second)
    assert sim.engine.sequences["session"].computed > 100
    core.abort_requests(["session"])
    sim.settle()
    assert sim.ask(first + reply + second)[0] == {"host": 60}


def test_a_request_for_prompt_log_probabilities_loads_nothing(sim):
    sim.start(Shape())
    sim.ask(prompt := sim.text(100), prompt_logprobs=1)
    assert sim.ask(prompt, prompt_logprobs=1)[0] == {}
    assert sim.ask(prompt)[0] == {"host": 99}


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_waits_for_transfers_and_hits_go_on_after_it(sim, level):
    sim.start(Shape(asynchronous=True, tp=2))
    core = sim.engine.core
    core.wake_up()
    sim.settle()
    sim.submit(prompt := sim.text(100))
    while sim.replies:
        sim.step()
    assert sim.engine.connectors[0].has_pending_push_work()
    if sleeping := core.sleep(level):
        sim.drain()
        sleeping.result(0)
    assert sim.engine.device.asleep
    sim.world.run_for(1)
    core.wake_up()
    core.wake_up()
    if level == 2:
        core.collective_rpc("reload_weights", args=(0,))
    assert sim.ask(prompt)[0] == {"host": 99}


def test_a_store_that_restarts_during_sleep_is_joined_after_it(sim):
    sim.start(Shape())
    sim.ask(prompt := sim.text(100))
    sim.engine.core.sleep(1)
    sim.kill_server()
    side = sim.engine.connectors[0]._scheduler
    for _ in range(20):
        sim.world.run_for(0.5)
        side.link.poll()
        side.link.renew()
        side.jobs.exchange(side.jobs.take())
    sim.engine.core.wake_up()
    assert sim.ask(prompt)[0] == {"disk": 99}


@pytest.mark.parametrize("told", [True, False], ids=["by a call", "behind vLLM's back"])
def test_no_hit_crosses_a_change_of_weights(sim, told):
    def update(version):
        if told:
            sim.engine.core.collective_rpc("reload_weights", args=(version,))
        else:
            sim.engine.workers[-1].reload_weights(version)

    sim.start(shape := Shape(pp=2))
    sim.ask(prompt := sim.text(100))
    update(1)
    assert sim.ask(prompt)[0] == {}
    assert sim.ask(prompt)[0] == {"host": 99}
    sim.ask(other := sim.text(100))
    update(0)
    assert sim.ask(prompt)[0] == {"host": 99}
    sim.start(shape)
    assert sim.ask(other)[0] == {}
    assert sim.ask(prompt)[0] == {"disk": 99}


def test_a_write_to_shared_weights_is_noticed_without_a_prefix_cache_to_reset(sim):
    sim.start(Shape(prefix_caching=False))
    sim.engine.core.collective_rpc("get_model")  # As when a trainer takes handles on the weights.
    prompt = sim.text(100)
    for version, loaded in [(0, 0), (1, 0), (1, 99), (0, 99)]:
        sim.engine.workers[0].reload_weights(version)
        before = sim.counts["host"]
        sim.submit(prompt)
        sim.settle()
        assert sim.counts["host"] - before == loaded


def test_a_variable_that_changes_the_model_keeps_engines_apart(sim, monkeypatch):
    def loaded(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            sim.start(Shape())
        return sim.ask(prompt)[0]

    prompt = sim.text(100)
    assert loaded(VLLM_MOE_ROUTING_SIMULATION_STRATEGY="uniform_random") == {}
    assert loaded() == {}
    assert loaded(VLLM_MOE_ROUTING_SIMULATION_STRATEGY="normal_routing") == {}
    assert loaded(VLLM_MOE_ROUTING_SIMULATION_STRATEGY="", VLLM_PORT="1") == {"disk": 99}


def test_shutdown_flushes_the_saves_that_are_under_way(sim):
    sim.start(Shape(asynchronous=True))
    sim.settle()
    sim.submit(prompt := sim.text(100))
    while sim.replies:
        sim.step()
    sim.engine.core.shutdown()
    sim.kill_server()
    sim.engine = None
    sim.start(Shape())
    assert sim.ask(prompt)[0] == {"disk": 99}


def test_shutdown_does_not_wait_long_for_a_store_that_hangs(sim):
    sim.start(Shape())
    sim.settle()
    sim.world.server.stopped_until = float("inf")
    sim.submit(sim.text(100), skip_reading_prefix_cache=True)
    while sim.replies:
        sim.step()
    began = sim.world.time
    sim.engine.core.shutdown()
    assert 1 < sim.world.time - began < 11


@pytest.mark.parametrize("first", ["first", "second"])
def test_of_two_connectors_one_loads_and_both_save(sim, first):
    sim.start(Shape(connectors=("first", "second")))
    sim.ask(prompt := sim.text(100))
    assert sim.ask(prompt)[0] == {"host": 99}
    sim.start(Shape(connectors=(first,)))
    assert sim.ask(prompt)[0] == {"disk": 99}


def test_a_load_that_fails_after_all_is_recomputed_once(sim, monkeypatch):
    sim.settings["sync_load_budget"] = 0
    sim.start(Shape(recomputes=True))
    sim.ask(prompt := sim.text(100))
    broken = sim.engine.workers[0].connector
    monkeypatch.setattr(broken._worker._transfers, "load", lambda *_: 1 / 0)
    assert sim.engine.core.reset_prefix_cache()
    sim.submit(prompt)
    sim.drain()
    assert broken.monitor.totals.pop(("faults", "failed_loads")) == 1
    sim.settle()


def test_a_lease_is_taken_again_when_the_device_hit_shrinks(sim):
    sim.start(Shape(blocks=30))
    sim.ask(prompt := sim.text(300))
    sim.ask(prompt[:100])
    side = sim.engine.connectors[0]._scheduler
    request = sim.engine.scheduler.requests[sim.submit(prompt)]
    while (more := side.match(request, 96)) is None:
        sim.world.run_for(0.01)
    assert more.tokens == 299 - 96
    assert sim.engine.core.reset_prefix_cache()
    before = sim.counts["host"]
    sim.settle()
    assert sim.counts["host"] - before == 299


def test_a_lease_expires_when_vllm_stops_asking(sim):
    sim.start(Shape(blocks=400))
    sim.ask(prompt := sim.text(100))
    assert sim.engine.core.reset_prefix_cache()
    for _ in range(12):  # vLLM runs no more than this many at once.
        sim.submit(sim.text(10), 350)
    sim.step()
    sim.step()
    request = sim.engine.scheduler.requests[sim.submit(prompt)]
    while sim.engine.connectors[0]._scheduler.match(request, 0) is None:
        sim.world.run_for(0.01)
    memory, began = sim.world.server.service.cache.memory, sim.world.time
    assert memory.leased_bytes
    while memory.leased_bytes:
        sim.step()
    assert sim.world.time - began < loader.LEASE_SECONDS + 1 and len(sim.replies) == 13
    sim.settle()
    assert sim.counts["host"] == 99


# Storage faults.


def test_a_mount_that_hangs_delays_one_request_and_comes_back(sim):
    sim.start(Shape())
    sim.ask(prompt := sim.text(100))
    sim.start(Shape())
    sim.settle()
    sim.world.mount_hangs_until = sim.world.time + 60
    assert seconds_to_answer(sim, prompt) < sim.settings["load_timeout"] + 0.5
    assert seconds_to_answer(sim, during := sim.text(100)) < 0.5
    assert faults(sim)["disk_hangs"] == 1 and not sim.counts["disk"]
    sim.world.run_for(70)
    sim.start(Shape())
    assert sim.ask(prompt)[0] == sim.ask(during)[0] == {"disk": 99}


@pytest.mark.parametrize(
    "error", [errno.ENOSPC, errno.EROFS, errno.EDQUOT], ids=errno.errorcode.get
)
def test_what_a_full_or_read_only_disk_refused_is_written_later(sim, error):
    sim.start(Shape())
    sim.world.write_error, sim.world.writes_fail_until = error, sim.world.time + 30
    sim.ask(prompt := sim.text(100))
    assert sim.ask(prompt)[0] == {"host": 99}
    assert faults(sim)["write_errors"] and not list(sim.disk.glob("*/*/*"))
    sim.world.run_for(40)
    sim.start(Shape())
    assert sim.ask(prompt)[0] == {"disk": 99}


@pytest.mark.parametrize("stopped", [False, True], ids=["killed", "stopped"])
def test_a_store_that_is_gone_is_replaced(sim, stopped):
    sim.start(Shape())
    sim.ask(prompt := sim.text(100))
    if stopped:
        sim.world.server.stopped_until = float("inf")
    else:
        sim.kill_server()
    waits = []
    for _ in range(15):
        waits.append(seconds_to_answer(sim, sim.text(50)))
        sim.world.run_for(1)
    assert max(waits) < 3 and sorted(waits)[-3] < 1
    assert faults(sim)["store_outages"] == 1
    assert sim.ask(prompt)[0] == {"disk": 99}


def test_storage_slower_than_prefill_drops_saves_and_holds_nothing_up():
    with Simulation(pool_slots=12) as sim:
        sim.start(Shape(blocks=60))
        sim.settle()
        sim.world.mount_hangs_until = sim.world.time + 2.9  # This is too short to count as a hang.
        began = sim.world.time
        for _ in range(20):
            sim.submit(sim.text(200))
        while sim.replies:
            sim.step()
        assert sim.world.time - began < 1.5
        sim.settle()
        assert faults(sim)["dropped_saves"] and not faults(sim)["disk_hangs"]


def test_a_load_slower_than_recomputing_is_recomputed(sim, monkeypatch):
    sim.start(shape := Shape(batch_tokens=400, asynchronous=True))
    prompts = [sim.text(300) for _ in range(3)]
    for prompt in prompts:
        sim.ask(prompt)
    sim.start(shape)
    sim.ask(sim.text(300))  # This shows UCM how fast prefill is.
    sim.world.mount_hangs_until = sim.world.time + 2
    assert sim.ask(prompts[0])[0] == {"disk": 299}  # This shows UCM how slow the disk is.
    assert sim.ask(prompts[1])[0] == {}
    assert faults(sim)["slow_loads"] == 1
    sim.world.run_for(throughput.TTL_SECONDS)
    assert sim.ask(prompts[2])[0] == {"disk": 299}
