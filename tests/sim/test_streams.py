"""Hits that are larger than the pool, or that are read ahead."""

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation
from ucm.connector.scheduler.state import KVStatus


@pytest.fixture
def small():
    """The simulation has a pool of four chunks."""
    with Simulation(pool_slots=4, chunk_tokens=16) as simulation:
        yield simulation


def totals(sim):
    return sim.engine.connectors[0].monitor.totals


def stored(sim, shape, tokens=385):
    sim.start(shape)
    for _ in range(3):  # Saves that find no room are dropped.
        sim.ask(prompt := [n % 50 for n in range(tokens)])
    sim.start(shape)
    return prompt


@pytest.mark.parametrize(
    "shape",
    [
        Shape(recomputes=True, batch_tokens=64),
        Shape(recomputes=True, batch_tokens=64, tp=2, pp=2),
        Shape("window", recomputes=True, batch_tokens=64, asynchronous=True),
    ],
    ids=["one rank", "four ranks", "window"],
)
def test_a_prefix_of_six_pools_streams_if_vllm_recomputes_failed_loads(small, shape):
    prompt = stored(small, shape)
    assert small.ask(prompt)[0] == {"disk": 384} and totals(small)["hit_tokens", "disk"] == 384


def test_under_the_default_policy_it_is_shortened_and_the_log_names_the_setting(small, monkeypatch):
    prompt, lines = stored(small, Shape(batch_tokens=64)), []
    monkeypatch.setattr(
        "ucm.connector.connector.log.warning", lambda *words, **_: lines.append(words[1])
    )
    assert (
        small.ask(prompt)[0] == {"disk": 48} and totals(small)["missed_tokens", "too_large"] == 336
    )
    assert any("kv_load_failure_policy" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["damage", "kill_server", "abort", "reset"])
def test_a_stream_may_break_at_any_step(small, fault):
    broken = 0
    for steps in range(1, 40, 3):
        prompt = stored(small, Shape(recomputes=True, batch_tokens=64, asynchronous=True))
        small.settle()
        name = small.submit(prompt)
        for _ in range(steps):
            small.step()
        if fault == "damage":
            for file in small.disk.glob("*/*/*.ucm"):
                file.write_bytes(file.read_bytes()[:4096] + bytes(4096))
        elif fault != "abort":
            getattr(small, fault)()
        elif name in small.replies:
            small.abort(name)
        small.settle()
        reason = "not_wanted" if fault in ("abort", "reset") else "unreadable"
        broken += totals(small)["missed_tokens", reason] == 384
        small.remove_folder()
    assert broken >= 3


def test_a_failed_stream_saves_the_damaged_chunk_again():
    with Simulation(pool_slots=16, disk_slots=0, remote=True, chunk_tokens=16) as sim:
        prompt = stored(sim, shape := Shape(recomputes=True, batch_tokens=64))
        values = sim.world.remote.values
        name = list(values)[12]
        values[name] = bytes(len(values[name]))
        sim.submit(prompt)
        sim.settle()
        assert totals(sim)["missed_tokens", "unreadable"] == 384
        sim.start(shape)
        assert sim.ask(prompt)[0] == {"remote": 384}


def test_many_requests_for_one_prefix_read_it_once(sim):
    prompt = stored(sim, Shape(prefix_caching=False, blocks=400), 257)
    for _ in range(10):
        sim.submit(prompt)
    sim.settle()
    assert sum(sim.counts[tier] for tier in ("host", "disk")) >= 10 * 256
    files = sum(file.stat().st_size for file in sim.disk.glob("*/*/*.ucm"))
    assert sim.world.server.service.monitor.totals["tier_bytes", "disk", "read"] == files


def test_a_request_in_the_queue_is_read_before_vllm_asks_about_it(sim):
    prompt = stored(sim, Shape(), 257)
    for _ in range(12):  # vLLM runs no more than this many at once.
        sim.submit(sim.text(5), 60)
    while len(sim.engine.scheduler.running) < 12:
        sim.step()
    name = sim.submit(prompt)
    for _ in range(30):
        sim.step()
    assert sim.engine.connectors[0]._scheduler.states[name].status is KVStatus.QUEUED
    sim.remove_folder()
    sim.settle()
    assert sim.counts["disk"] == 256


def test_reading_ahead_takes_at_most_a_quarter_of_the_pool():
    with Simulation(pool_slots=80) as sim:
        sim.start(Shape())
        prompts = [sim.ask(sim.text(256))[1] for _ in range(8)]
        sim.start(Shape())
        for prompt in [sim.text(5) for _ in range(12)] + prompts:
            sim.submit(prompt, 60)
        for _ in range(50):
            sim.step()
        read = sim.world.server.service.monitor.totals["tier_bytes", "disk", "read"]
        assert 16 * 8192 <= read <= 20 * 8192
        sim.settle()
