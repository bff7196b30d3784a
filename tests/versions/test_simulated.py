"""The simulator, around the engine core and model-runner code of whichever version is installed."""

from collections import Counter
from dataclasses import replace

import pytest
from vllm.lora.request import LoRARequest

from tests.sim.device import Speeds
from tests.sim.engine import Shape
from tests.sim.run import Simulation, episode
from tests.sim.versions import KINDS, MINOR, OLDER, RUNNERS


@pytest.mark.extended
@pytest.mark.slow
def test_every_request_ends_rightly_and_nothing_leaks():
    counts = sum((episode(seed, 200, fault_rate=0.03) for seed in range(100, 110)), Counter())
    rare = [Simulation.sleep, Simulation.update_weights, Simulation.kill_server]
    for seed in range(110, 114):
        counts += episode(seed, 80, faults=rare, fault_rate=0.1)
    happened = ["host", "disk", "aborts", "store_outages", "sleep", "update_weights"]
    assert [name for name in happened if not counts[name]] == []


@pytest.mark.parametrize("runner", RUNNERS, ids="V{}".format)
@pytest.mark.parametrize("ranks", [{}, {"tp": 2}, {"tp": 2, "pp": 2}], ids=str)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "two block sizes"])
def test_a_prompt_and_its_reply_hit_after_a_restart(sim, kind, ranks, runner):
    shape = Shape(kind, runner=runner, blocks=200, **ranks)
    sim.start(shape)
    loaded, whole = sim.ask(prompt := sim.text(193), 64)
    assert loaded == {}
    assert sim.ask(prompt)[0] == {"host": 192}
    sim.start(shape)
    assert sim.ask(whole)[0] == {"disk": 256}


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN"])
def test_what_two_ranks_wrote_one_reads(sim, backend):
    sim.start(shape := Shape(backend=backend, layout="LBHNC", tp=2))
    sim.ask(prompt := sim.text(97))
    sim.start(replace(shape, tp=1))
    assert sim.ask(prompt)[0] == {"disk": 96}


def test_a_load_that_fails_on_one_rank_is_recomputed(sim, monkeypatch):
    sim.settings["sync_load_budget"] = 0
    sim.start(Shape(tp=2, pp=2, recomputes=not OLDER))  # UCM sees to it in older ones.
    sim.ask(prompt := sim.text(100))
    broken = sim.engine.workers[1].connector
    monkeypatch.setattr(broken._worker._transfers, "load", lambda *_: 1 / 0)
    assert sim.engine.reset()
    sim.submit(prompt, 3)
    sim.drain()
    assert broken.monitor.totals.pop(("faults", "failed_loads")) == 1
    sim.settle()


def test_a_request_may_be_aborted_at_any_step_and_its_id_used_again(sim):
    sim.start(Shape(tp=2, asynchronous=MINOR > 9, batch_tokens=64, blocks=40))
    sim.ask(known := sim.text(130))
    for steps in range(12):
        assert sim.engine.reset()
        name = sim.submit(prompt := known + sim.text(130), 30)
        for _ in range(steps):
            sim.step()
        sim.abort(name)
        if MINOR < 22 and not sim.engine.in_flight():  # Later versions make ids unique.
            sim.counts["requests"] -= 1
        sim.submit(sim.text(200))  # This takes the blocks that have just come free.
        sim.settle()
        assert sim.ask(prompt)[0]["host"] >= 128


@pytest.mark.parametrize("level", [1, 2])
def test_hits_go_on_after_a_sleep_and_after_a_wake_without_one(sim, level):
    sim.start(Shape(tp=2))
    core = sim.engine.core
    core.wake_up()
    sim.ask(prompt := sim.text(97))
    core.sleep(level)
    sim.world.run_for(1)
    core.wake_up()
    core.wake_up()
    if level == 2:
        core.collective_rpc("reload_weights", args=(0,))
    assert sim.ask(prompt)[0] == {"host": 96}


def test_a_save_that_outlasts_the_wait_before_a_sleep_stores_no_wrong_chunk(sim):
    sim.start(Shape())
    sim.ask(sim.text(97))
    device = sim.engine.device
    speeds = device.speeds
    device.speeds = speeds._replace(link_rate=10.0)  # The next save takes ten minutes.
    sim.submit(prompt := sim.text(97))
    while sim.replies:
        sim.step()
    sim.step()
    if MINOR >= 22:
        # These versions refuse to sleep while the save holds its blocks, so it stays good.
        with pytest.raises(RuntimeError, match="Failed to reset KV cache"):
            sim.engine.core.sleep(1)
        sim.engine.core.resume_scheduler()
    else:
        sim.engine.has_failed_saves = True
        sim.engine.core.sleep(1)
        sim.engine.core.wake_up()
    device.speeds = speeds
    sim.world.run_for(3600)
    sim.settle()
    assert sim.ask(prompt)[0] == ({"host": 96} if MINOR >= 22 else {})
    assert sim.ask(prompt)[0] == {"host": 96}


@pytest.mark.slow
def test_a_preempted_request_saves_no_rejected_draft(sim):
    sim.start(Shape(drafts="ngram", blocks=30, prefix_caching=False))
    for _ in range(12):
        names = [sim.submit(sim.text(20), 150) for _ in range(12)]
        wholes = [sim.engine.sequences[name].tokens[:170].tolist() for name in names]
        sim.settle()
        assert sum(bool(sim.ask(whole)[0]) for whole in wholes) > 6  # A crowd drops some saves.
    assert sim.counts["preemptions"]


def test_a_hit_that_is_loading_when_the_weights_change_is_not_saved_under_the_new_ones():
    with Simulation(sync_load_budget=0) as sim:
        sim.start(Shape(prefix_caching=False, speeds=Speeds(link_rate=20_000)))
        sim.ask(prompt := sim.text(97))
        sim.submit(prompt)
        while not sim.counts["LOOKUP -> LOADING"]:
            sim.step()
        sim.engine.lenient = True
        sim.engine.core.collective_rpc("reload_weights", args=(1,))
        sim.submit(sim.text(5))  # UCM notices the change when it next has work.
        sim.settle()
        sim.engine.lenient = False
        assert sim.ask(prompt)[0] == {}


@pytest.mark.parametrize("same", ["name", "name and path"])
def test_what_vllm_keeps_of_a_replaced_adapter_is_not_saved_for_the_new_one(sim, same):
    def adapter(number):
        folder = sim.folder / ("adapter" if same == "name and path" else f"adapter {number}")
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text("version" * number)
        return LoRARequest("policy", number, str(folder))

    def own_hit(lora):
        before = sim.counts["skipped"] - sim.counts["host"]
        sim.submit(prompt, lora=lora)
        sim.settle()
        return sim.counts["skipped"] - sim.counts["host"] - before

    sim.start(Shape())
    prompt = sim.text(97)
    assert not own_hit(adapter(1))
    is_stale = own_hit(second := adapter(2))  # Some versions of vLLM tell the two apart.
    assert sim.ask(prompt, lora=second)[0] == ({} if is_stale else {"host": 96})
