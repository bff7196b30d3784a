"""For each patch, something that works with it and fails without it."""

import pytest
from vllm.lora.request import LoRARequest

from tests.sim.engine import Shape
from tests.sim.run import Simulation
from tests.sim.versions import MINOR, OLDER
from ucm.connector.patches import wrapping


def reply(sim, prompt, **options):
    """Run a request until its reply is out, while the save is still under way."""
    sim.submit(prompt, **options)
    while sim.replies:
        sim.step()


def a_change_of_weights_is_a_miss(sim):
    sim.start(Shape(prefix_caching=False))
    sim.ask(prompt := sim.text(97))
    sim.engine.core.collective_rpc("reload_weights", args=(1,))
    reply(sim, prompt)


def a_sleep_waits_for_saves(sim):
    sim.start(Shape(tp=4, prefix_caching=False))
    sim.settle()
    reply(sim, prompt := sim.text(97))
    sim.engine.core.model_executor.sleep(1)
    sim.world.run_for(1)
    sim.engine.core.model_executor.wake_up()
    assert sim.ask(prompt)[0] == {"host": 96}


def a_shutdown_waits_for_saves(sim):
    sim.start(Shape())
    sim.settle()
    reply(sim, prompt := sim.text(97))
    sim.engine.core.shutdown()
    sim.kill_server()
    sim.engine = None
    sim.start(Shape())
    assert sim.ask(prompt)[0] == {"disk": 96}


def a_reset_gets_its_blocks_back(sim):
    sim.start(Shape())
    sim.settle()
    reply(sim, sim.text(97))
    assert sim.engine.reset()


def an_adapter_edited_after_its_load_is_not_cached(sim):
    sim.start(Shape())
    (file := sim.folder / "adapter_config.json").write_text("as loaded")
    sim.engine.core.add_lora(lora := LoRARequest("name", 1, str(sim.folder)))
    file.write_text("as edited since")
    sim.ask(prompt := sim.text(97), lora=lora)
    assert sim.ask(prompt, lora=lora)[0] == {}


def an_idle_engine_saves(sim):
    sim.start(Shape(tp=2, pp=2))
    reply(sim, sim.text(97))
    sim.settle()
    assert len(list(sim.disk.glob("*/*/*.ucm"))) == 3


def a_load_ends(sim):
    sim.start(Shape(prefix_caching=False))
    sim.ask(prompt := sim.text(97))
    assert sim.ask(prompt)[0] == {"host": 96}


def loaded_requests_do_not_starve_each_other(sim):
    sim.world.jitter = False  # Then all loads start in one step.
    sim.start(Shape(blocks=38))
    sim.engine.scheduler.scheduler_reserve_full_isl = False  # This is an option of 0.22.
    prompts = [sim.text(200) for _ in range(10)]
    for prompt in prompts:
        sim.ask(prompt)
    assert sim.engine.reset()
    for prompt in prompts:
        sim.submit(prompt + sim.text(150), 3)
    sim.settle()
    assert sim.counts["host"] >= 10 * 192


def a_failed_load_of_a_window_is_undone(sim):
    sim.world.jitter = False
    sim.start(Shape("window"))
    sim.ask(prompt := sim.text(97))
    sim.engine.workers[0].links[0].faults, sim.engine.has_failed_loads = 2, True
    assert sim.engine.reset()
    reply(sim, prompt)
    assert sim.counts["rollbacks"] == 1 and not sim.counts["failed requests"]


# The keys are the names of the wrapped methods.
PATCHES = {
    "collective_rpc": a_change_of_weights_is_a_miss,
    "shutdown": a_shutdown_waits_for_saves,
    "reset_prefix_cache": a_reset_gets_its_blocks_back,
    "add_lora": an_adapter_edited_after_its_load_is_not_cached,
}
if MINOR < 35:
    PATCHES |= dict.fromkeys(["sleep", "wake_up"], a_sleep_waits_for_saves)
if OLDER:
    PATCHES |= dict.fromkeys(["has_requests", "update_from_output"], an_idle_engine_saves)
    PATCHES["schedule"] = a_load_ends
    PATCHES["allocate_slots"] = loaded_requests_do_not_starve_each_other
else:
    PATCHES["update_from_output"] = a_failed_load_of_a_window_is_undone


@pytest.fixture
def wrapped(monkeypatch):
    """The names of the methods that are wrapped. Those that start as False are left as they are."""
    names, around = {}, wrapping.around

    def noted(target, name, *args):
        if names.setdefault(name, True):
            around(target, name, *args)

    monkeypatch.setattr(wrapping, "around", noted)
    if OLDER:
        monkeypatch.setattr("ucm.connector.patches.legacy.around", noted)
    return names


@pytest.mark.parametrize("method", PATCHES)
def test_a_patch_is_needed(method, wrapped):
    with Simulation() as sim:
        PATCHES[method](sim)
    wrapped[method] = False
    with Simulation() as sim, pytest.raises((AssertionError, AttributeError, RuntimeError)):
        PATCHES[method](sim)


def test_this_version_gets_no_other_patch(sim, wrapped):
    sim.start(Shape(recomputes=not OLDER))
    sim.settle()
    # One is a further way to sleep. The other needs media, so the real engine's tests have it.
    assert wrapped.keys() - {"discard", "reset_encoder_cache"} == PATCHES.keys()


def test_an_engine_without_ucm_is_not_patched(sim, wrapped):
    sim.start(Shape(connectors=()))
    sim.ask(sim.text(50))
    assert not wrapped


if MINOR < 22:

    def test_the_runner_alone_would_lose_the_ranks_reports(monkeypatch):
        monkeypatch.setattr("ucm.connector.patches.engine.Engine.on_connectors", lambda *_: [])
        with Simulation() as sim, pytest.raises(AssertionError):
            an_idle_engine_saves(sim)
