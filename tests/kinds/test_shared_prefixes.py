"""The second request with a prefix saves the window or state at its end, and the third one hits."""

import random

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation
from ucm.connector.scheduler.load import shared_prefix

CHUNK = 32
NO_CHECKPOINTS = {"checkpoint_tokens": 4096}
KINDS = ["window", "two block sizes", "chunked", "mamba", "only window", "only mamba"]


def hit(sim, prompt):
    return sum(sim.ask(prompt)[0].values())


def three_questions(sim, prefix, lengths):
    return [[*prefix, number, *sim.text(length - 1)] for number, length in enumerate(lengths)]


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_third_request_hits_the_whole_chunks_for_any_lengths(kind, asynchronous):
    choose = random.Random(kind)
    with Simulation(pool_slots=2000, **NO_CHECKPOINTS) as sim:
        batch = 400 if asynchronous else 96
        sim.start(Shape(kind, asynchronous=asynchronous, batch_tokens=batch, blocks=200))
        for length in [32, 33, 63, 64, 96, 192, *(choose.randint(32, 250) for _ in range(6))]:
            lengths = [choose.choice([1, 2, 16, 17, 50, 140]) for _ in range(3)]
            hits = [hit(sim, each) for each in three_questions(sim, sim.text(length), lengths)]
            assert hits[0] == 0 and length // CHUNK * CHUNK <= hits[2] <= length, (length, lengths)


@pytest.mark.parametrize("kind", ["window", "mamba"])
@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_three_engines_in_turn_find_it_in_a_lower_tier(kind, tier):
    with Simulation(
        disk_slots=4000 * (tier == "disk"), remote=tier == "remote", **NO_CHECKPOINTS
    ) as sim:
        sim.world.remote.probes = 4  # Few of the possible ends can be asked about.
        loaded = []
        for prompt in three_questions(sim, sim.text(200), [70] * 3):
            sim.start(Shape(kind, batch_tokens=400))
            loaded.append(sim.ask(prompt)[0])
        assert loaded == [{}, {}, {tier: 192}]


def test_with_a_draft_model_the_last_chunk_needs_one_more_shared_token():
    with Simulation(**NO_CHECKPOINTS) as sim:
        sim.start(Shape("window", drafts="eagle", prefix_caching=False, batch_tokens=400))
        for length, expected in [(192, 160), (193, 192)]:
            prompts = three_questions(sim, sim.text(length), [70] * 3)
            assert [hit(sim, prompt) for prompt in prompts] == [0, 0, expected]


@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_the_end_that_vllms_own_cache_finds_is_saved_too(kind):
    with Simulation(**NO_CHECKPOINTS) as sim:
        sim.start(Shape(kind, batch_tokens=400))
        *firsts, third = three_questions(sim, sim.text(215), [70] * 3)
        for prompt in firsts:
            sim.submit(prompt)
            sim.settle()
        assert hit(sim, third) == 208


@pytest.mark.parametrize("kind", ["window", "only window"])
def test_a_prefix_that_one_request_had_costs_no_window(kind):
    with Simulation(**NO_CHECKPOINTS) as sim:
        sim.start(Shape(kind, batch_tokens=400))
        sim.ask(prompt := sim.text(300))
        files = len(list(sim.disk.glob("*/*/*.ucm")))
        assert hit(sim, prompt) == 288
        assert len(list(sim.disk.glob("*/*/*.ucm"))) == files
        assert hit(sim, prompt[:280] + sim.text(5)) == 0


def test_without_full_attention_only_recent_prompts_are_remembered(monkeypatch):
    monkeypatch.setattr(shared_prefix, "MAX_SEEN", 10)
    with Simulation(**NO_CHECKPOINTS) as sim:
        sim.start(Shape("only window", batch_tokens=400))
        first, *others = three_questions(sim, sim.text(200), [70] * 4)
        sim.ask(first)
        sim.ask(sim.text(390))
        assert [hit(sim, prompt) for prompt in others] == [0, 0, 192]
