"""What a hit costs on a busy GPU, in steps of the simulated device, and how it is loaded."""

import math
from dataclasses import replace

import pytest

from tests.sim.busy import beside_decoding, engine_for, recomputed
from tests.sim.device import Speeds
from tests.sim.engine import Shape
from tests.sim.helpers import break_next_load, faults, loads, scheduling, side
from tests.sim.run import Simulation
from tests.sim.versions import MINOR, RUNNERS
from ucm.connector.features.multihost import shardings
from ucm.connector.keys import hashing
from ucm.connector.scheduler.load import finder

CARD = Speeds()
TOKEN_BYTES = 64


@scheduling
@pytest.mark.parametrize("runner", RUNNERS, ids="V{}".format)
def test_a_hit_within_the_budget_and_a_miss_take_one_step_as_vllms_own_hit(runner, asynchronous):
    with engine_for(1800, Shape(runner=runner, asynchronous=asynchronous)) as (sim, prompt):
        hit = beside_decoding(sim, prompt)
        assert (hit.steps, hit.loaded) == (1, 1800) and loads(sim) == {"sync": 1}
        own = beside_decoding(sim, prompt, own_hit=True)
        assert own.steps == 1 and not own.loaded and hit.seconds < own.seconds + 0.006
        assert beside_decoding(sim, sim.text(20_000)).steps == 1


@scheduling
@pytest.mark.parametrize(
    "shape",
    [Shape("window"), Shape("only window"), Shape("mamba"), Shape(recomputes=True)],
    ids=["window", "only window", "state", "recompute"],
)
def test_a_hit_takes_one_step_whatever_the_cache_and_the_failure_policy(shape, asynchronous):
    with engine_for(1792, replace(shape, asynchronous=asynchronous)) as (sim, prompt):
        hit = beside_decoding(sim, prompt)
        assert (hit.steps, hit.loaded) == (1, 1792) and loads(sim) == {"sync": 1}


@scheduling
@pytest.mark.parametrize("tokens", [4000, 20_000])
def test_a_larger_hit_stalls_nobody_and_takes_few_steps_beyond_its_copy(tokens, asynchronous):
    with engine_for(tokens, Shape(asynchronous=asynchronous)) as (sim, prompt):
        hit = beside_decoding(sim, prompt)
        assert hit.loaded == tokens and not sim.engine.device.stalls
        whole_steps = tokens * TOKEN_BYTES / CARD.link_rate // CARD.step_seconds
        # Before 0.35 vLLM does not poll, so a result waits for the launch of a later step.
        assert hit.steps == 1 + (1 + asynchronous) * (1 if MINOR >= 35 else 2) + whole_steps


@pytest.mark.parametrize("tokens, steps", [(32_768, 1), (131_072, 2)])
def test_a_lookup_in_memory_is_limited_by_time_and_not_by_length(tokens, steps, monkeypatch):
    with engine_for(tokens, sync_load_budget=1) as (sim, prompt):
        stream = hashing.Chain._stream

        def slowly(chain, start, stop):  # 20 ms for 128k tokens, which is twice a real CPU's time.
            sim.world.time += (stop - start) * 0.15e-6
            return stream(chain, start, stop)

        monkeypatch.setattr(hashing.Chain, "_stream", slowly)
        hit = beside_decoding(sim, prompt)
        assert (hit.steps, hit.loaded) == (steps, tokens)
        assert beside_decoding(sim, sim.text(tokens)).steps == 1


def test_a_hit_in_memory_is_found_and_leased_in_one_call(sim, monkeypatch):
    sim.start(Shape())
    sim.ask(prompt := sim.text(256))
    connection, asked = side(sim).link.ready, []
    ask = connection.ask
    monkeypatch.setattr(connection, "ask", lambda m: asked.append(type(m).__name__) or ask(m))
    assert sim.ask(prompt)[0] == {"host": 255}
    assert [name for name in asked if name in ("Find", "Lease")] == ["Find"]


def test_a_lookup_does_not_ask_a_remote_tier_again_what_the_prefetcher_has_learned(monkeypatch):
    monkeypatch.setattr(shardings, "REFRESH_SECONDS", math.inf)  # That look is no part of a lookup.

    def probes_at_admission(wait):
        with Simulation(disk_slots=0, remote=True) as sim:
            sim.start(Shape(max_num_seqs=1))
            first = sim.submit(sim.text(5), 300)
            for _ in range(3):
                sim.step()
            sim.submit(sim.text(300), wishes={"max_offload_tokens": 0})
            for _ in range(30):
                sim.step()
            sim.world.run_for(wait)
            before = sim.world.remote.lookups
            sim.abort(first)
            sim.settle()
            return sim.world.remote.lookups - before

    assert probes_at_admission(0) + 1 == probes_at_admission(finder.ABSENCE_SECONDS)


@scheduling
@pytest.mark.parametrize("budget", [0.002, 0.005])
def test_a_burst_of_hits_stalls_no_step_for_longer_than_the_budget(budget, asynchronous):
    with engine_for(700, Shape(asynchronous=asynchronous), sync_load_budget=budget) as (sim, _):
        prompts = [sim.ask(sim.text(700))[1] for _ in range(10)]
        assert sim.engine.reset()
        for prompt in prompts:
            sim.submit(prompt, 3)
        sim.settle()
        assert sim.counts["host"] == 7000 and loads(sim)["sync"] and loads(sim)["async"]
        assert budget / 2 < max(sim.engine.device.stalls) <= budget


def test_without_a_budget_loads_are_asynchronous():
    with Simulation(sync_load_budget=0) as sim:
        sim.start(Shape())
        sim.ask(prompt := sim.text(193))
        assert sim.ask(prompt)[0] == {"host": 192} and loads(sim) == {"async": 1}
        assert not sim.engine.scheduler.requires_kv_delivery


NEIGHBOURS = {
    "decoding": ({}, 0),
    "a prefill that ends": ({"running": 12_000}, 0),
    "a prefill in slices": ({"running": 30_000}, 4096),
    "a prefill behind it": ({"queued": 30_000}, 0),
}


@pytest.mark.slow
@scheduling
@pytest.mark.parametrize("neighbours", NEIGHBOURS)
def test_no_hit_answers_later_than_recomputing(neighbours, asynchronous):
    others, prefill_slice = NEIGHBOURS[neighbours]
    chosen = set()
    for step_seconds in (0.02, 0.2):
        speeds = Speeds(step_seconds=step_seconds)
        shape = Shape(asynchronous=asynchronous, speeds=speeds, prefill_slice=prefill_slice)
        with engine_for(30_000, shape) as (sim, prompt):
            for tokens in (512, 2560, 8192, 29_952):
                before, part = loads(sim), [*prompt[:tokens], 1]
                hit = beside_decoding(sim, part, **others)
                # Where another prompt fills the step in either case, a stall is not made up for.
                slack = 0.005 if "queued" in others else 0.0
                assert hit.seconds <= recomputed(sim, part, **others).seconds + slack + 0.001
                chosen |= set(loads(sim) - before) or {"recompute"}
    assert chosen >= {"sync", "recompute"} and ("async" in chosen or "queued" in others)


def test_with_a_full_queue_a_hit_is_loaded_to_save_compute():
    with engine_for(2560, Shape(speeds=Speeds(step_seconds=0.2))) as (sim, prompt):
        assert not beside_decoding(sim, prompt, queued=8000).loaded
        assert sim.engine.connectors[0].monitor.totals["missed_tokens", "slow"] == 2560
        assert sim.engine.reset()
        for each in [prompt, *(sim.text(8000) for _ in range(4))]:
            sim.submit(each)
        sim.settle()
        assert sim.counts["host"] == 2560


@scheduling
def test_the_rate_of_prefill_leaves_out_the_wait_behind_the_step_in_flight(asynchronous):
    with engine_for(20_000, Shape(asynchronous=asynchronous)) as (sim, _):
        for _ in range(6):
            beside_decoding(sim, sim.text(20_000))
        speeds = side(sim).speeds
        assert math.isclose(speeds.prefill_rate, CARD.prefill_rate, rel_tol=0.05)
        assert math.isclose(speeds.decode_seconds, CARD.step_seconds, rel_tol=0.1)
        assert math.isclose(speeds.link_rate, CARD.link_rate, rel_tol=0.01)


# A synchronous load that fails.


@scheduling
@pytest.mark.parametrize("ranks", [{}, {"tp": 2}, {"connectors": ("first", "second")}], ids=str)
@pytest.mark.parametrize("meanwhile", ["nothing", "shared", "aborted", "shared by an aborted one"])
def test_a_failed_synchronous_load_gives_no_token_and_leaves_nothing_behind(
    sim, meanwhile, ranks, asynchronous
):
    sim.world.jitter = False
    sim.start(Shape(asynchronous=asynchronous, batch_tokens=400, **ranks))
    sim.ask(known := sim.text(128))
    sim.ask(sim.text(390), wishes={"max_offload_tokens": 0})
    for worker in sim.engine.workers:
        for layer in worker.layers:
            layer.cache[:] = 0
    assert sim.engine.reset()
    break_next_load(sim)
    prompts = [known + sim.text(70) for _ in range(1 + meanwhile.startswith("shared"))]
    names = [sim.submit(prompt, 5) for prompt in prompts]
    if "aborted" in meanwhile:  # As when a client leaves during the step.
        sim.engine.core.aborts_queue.put(names[-1:])
        del sim.replies[names[-1]]
    sim.settle()
    assert sim.counts["failed requests"] == len(names) - ("aborted" in meanwhile)
    assert sim.engine.connectors[0].monitor.totals["missed_tokens", "unreadable"] == 128
    assert sim.engine.workers[-1].connectors[0].monitor.totals.pop(("faults", "failed_loads")) == 1
    sim.engine.has_failed_loads = False  # From here on, any wrong byte that is read raises.
    for prompt in prompts:
        sim.submit(prompt, 5)
    sim.settle()
    assert sim.ask(prompts[-1])[0] == {"host": 197}


def test_a_request_preempted_right_after_its_load_has_failed_gets_no_wrong_token(sim):
    sim.world.jitter = False
    # In any other role, vLLM does not preempt a request that has a step in flight.
    sim.start(Shape(asynchronous=True, blocks=10, max_tokens=144, role="kv_producer"))
    sim.ask(prompt := sim.text(128))
    sim.ask(sim.text(140), wishes={"max_offload_tokens": 0})  # This overwrites its blocks.
    assert sim.engine.reset()
    break_next_load(sim)
    sim.submit(sim.text(16), 20)  # Its second step needs a block, and none is left.
    sim.submit(prompt, 5)
    sim.settle()
    assert sim.counts["preemptions"] and not sim.counts["failed requests"]


@pytest.mark.parametrize(
    "broken",
    [
        "ucm.connector.scheduler.load.request_load.RequestLoad.leased_moves",
        "ucm.connector.worker.worker.Worker.start",
    ],
    ids=["scheduler", "worker"],
)
def test_a_bug_in_a_synchronous_load_is_not_swallowed(sim, broken, monkeypatch):
    sim.world.jitter = False
    sim.start(Shape())
    sim.ask(prompt := sim.text(100))
    assert sim.engine.reset()
    sim.engine.has_failed_loads = True
    monkeypatch.setattr("ucm.monitor.Monitor.note", lambda *_, **__: None)  # As in production.
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    sim.submit(prompt)
    sim.step()
    assert sim.counts["failed requests"] == 1


if MINOR >= 35:

    def test_a_hit_is_loaded_while_it_waits_for_another_request_to_end(sim):
        sim.start(Shape(max_num_seqs=1, early_loads=4))
        sim.ask(prompt := sim.text(200))
        assert sim.engine.reset()
        sim.submit(sim.text(5), 100)
        sim.step()
        sim.submit(prompt)
        for _ in range(30):
            sim.step()
        assert len(sim.replies) == 2
        assert sim.engine.connectors[0].monitor.totals["hit_tokens", "memory"] == 199
        sim.settle()
        assert not +faults(sim)
