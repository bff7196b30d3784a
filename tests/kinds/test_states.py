"""Where a prompt leaves a recurrent state, for each way in which vLLM may compute it."""

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation
from tests.sim.versions import MINOR
from ucm.connector.patches import states

BLOCK = 128
LONG = {"block": BLOCK, "max_tokens": 1400, "batch_tokens": 2048, "blocks": 200}


@pytest.fixture
def sim():
    with Simulation(pool_slots=4000, chunk_tokens=256, checkpoint_tokens=8192) as simulation:
        simulation.world.jitter = False
        yield simulation


def steps_of(sim, prompt, **options):
    before = sim.engine.device.steps
    sim.ask(prompt, **options)
    return sim.engine.device.steps - before


@pytest.mark.parametrize("checkpoints", [0, 1, 64], ids="checkpoints {}".format)
@pytest.mark.parametrize("match_unit", [None, 16], ids="unit {}".format)
def test_a_longer_prompt_hits_all_whole_blocks(sim, match_unit, checkpoints):
    sim.start(Shape("mamba", match_unit=match_unit, checkpoints=checkpoints, **LONG))
    for tokens in (129, 200, 1030, 1100, 1151, 1152):
        sim.ask(prompt := sim.text(tokens), 3)
        assert sim.ask(prompt + sim.text(70))[0] == {"host": tokens // BLOCK * BLOCK}


def test_a_turn_that_resumes_within_a_block_on_the_device_leaves_a_state_too(sim):
    sim.start(Shape("mamba", match_unit=16, checkpoints=1, **LONG))
    sim.ask(first := sim.text(700))
    sim.submit(second := first + sim.text(451))
    sim.settle()
    assert sim.counts["skipped"] == 688
    assert sim.ask(second + sim.text(70))[0] == {"host": 1024}


def test_without_the_patch_such_a_prompt_leaves_no_state(sim, monkeypatch):
    monkeypatch.setattr(states, "end_steps_at", lambda *_: None)
    sim.start(Shape("mamba", match_unit=16, checkpoints=1, **LONG))
    sim.ask(prompt := sim.text(1151))
    assert sim.ask(prompt + sim.text(70))[0] == {}


def test_a_prompt_takes_no_further_step_unless_that_gains_a_state(sim):
    sim.start(Shape("mamba", match_unit=16, checkpoints=1, **LONG))
    assert steps_of(sim, sim.text(1151), wishes={"max_offload_tokens": 0}) == 1
    for tokens in (100, 1030):
        unsaved = steps_of(sim, sim.text(tokens), wishes={"max_offload_tokens": 0})
        assert steps_of(sim, sim.text(tokens)) == unsaved
    sim.start(Shape("mamba", checkpoints=1, **LONG))
    assert steps_of(sim, sim.text(1151)) == 1


def load_a_state_with_few_blocks_free(sim):
    """Try each number of free blocks, up to one with which the request fits."""
    sim.world.jitter = False  # A late reply of the store's would skip one of the numbers.
    sim.start(Shape("mamba", blocks=60))
    sim.ask(prompt := sim.text(65))
    pool = sim.engine.scheduler.kv_cache_manager.block_pool
    for free in range(4, 16):
        assert sim.engine.reset()
        taken = pool.get_new_blocks(pool.get_num_free_blocks() - free)
        sim.submit(prompt)
        sim.step()
        has_fitted = sim.counts["host"] == 64 * (free - 3)
        pool.free_blocks(taken)
        sim.settle()
    assert has_fitted


def test_a_request_that_loads_a_state_waits_until_all_its_blocks_are_free(sim, monkeypatch):
    load_a_state_with_few_blocks_free(sim)
    if MINOR < 36:
        monkeypatch.setattr(states, "count_loaded_states", lambda *_: None)
        with pytest.raises(ValueError, match="Cannot get 1 free blocks"), Simulation() as unpatched:
            load_a_state_with_few_blocks_free(unpatched)
