"""Audits, generations and the first blocks of a chunk, on the real engine."""

import random
import re
from pathlib import Path

import pytest

from tests.engine.audits import audited, run_batch
from tests.engine.models import HYBRID, save_model, tokens
from tests.engine.offline import Offline
from ucm.store import chunk

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "architecture, arguments",
    [
        ("llama", {"max_num_batched_tokens": 200}),
        pytest.param(
            "granitemoehybrid", HYBRID | {"max_num_batched_tokens": 128}, marks=pytest.mark.extended
        ),
    ],
    ids=["attention", "mamba"],
)
def test_an_audit_passes_rounding_and_catches_another_prompts_kv(
    architecture, arguments, tmp_path, disk
):
    model = save_model(tmp_path / "model", architecture)
    settings = disk | {"audit_rate": 1}
    prompts = [tokens(600, seed) for seed in range(5)]
    choose = random.Random(0)
    with Offline(model, settings, **arguments) as engine:
        cold = engine.ask(prompts[0])
        own = engine.ask(prompts[0])
        for _ in range(8):
            outcomes = engine.call(run_batch, choose.sample(prompts, choose.randint(1, 5)))
        assert list(outcomes) == ["match"] and outcomes["match"] > 20

    # Each file gets the payload of the next of its kind, and a checksum that fits.
    files = sorted(Path(disk["disk_path"]).glob("v1/*/*.ucm"), key=lambda file: file.name[-16:])
    slots = [bytearray(file.read_bytes()) for file in files]
    for file, slot, other in zip(files, slots, slots[1:], strict=False):
        if len(slot) == len(other):
            forged = memoryview(slot[: chunk.HEADER_BYTES] + other[chunk.HEADER_BYTES :])
            chunk.seal(forged)
            file.write_bytes(forged)
    with Offline(model, settings, **arguments) as engine:
        answer = engine.ask(prompts[0])
        assert not answer.cached and answer.output == cold.output and own.cached
        assert engine.call(audited)["mismatch"] and "UCM deletes chunk" in engine.log()


def test_start_up_names_a_changed_field_and_the_earlier_generation_must_then_be_equal(
    tmp_path, disk
):
    model = save_model(tmp_path / "model")
    first = tokens(600, seed=1)
    second = tokens(600, seed=2)
    with Offline(model, disk) as engine:
        engine.ask(first)
        engine.ask(second)
        own = engine.ask(second)
    with Offline(model, disk, hf_overrides={"rms_norm_eps": 0.01}) as engine:
        assert not engine.ask(first).cached
        (old,) = re.findall(
            r"last one, (\w+), .* in config.rms_norm_eps \(1e-06 -> 0.01\)", engine.log()
        )
    settings = disk | {"earlier_generation": old}
    with Offline(model, settings, hf_overrides={"rms_norm_eps": 0.02}) as engine:
        assert not engine.ask(first).cached and engine.call(audited)["mismatch"]
        assert not engine.ask(second).cached and f"UCM drops generation {old}" in engine.log()
    with Offline(model, settings, hf_overrides={"unread_field": 1}) as engine:
        assert not engine.ask(first).cached and list(engine.call(audited)) == ["match"]
        hit = engine.ask(second)
        assert hit.loaded == {"disk": 512} and hit.output == own.output


def test_with_events_a_prompt_hits_three_of_a_chunks_blocks(tmp_path, disk):
    from vllm.config import KVEventsConfig

    model = save_model(tmp_path / "model")
    prompt = tokens(600)
    other = prompt[:400] + tokens(100, seed=1)
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    settings = disk | {"chunk_tokens": 512}
    with Offline(model, settings, kv_events_config=events, enable_prefix_caching=False) as engine:
        engine.ask(prompt)
        engine.ask([1, 2], 40)  # The announcement takes a few steps.
        hit = engine.ask(other)
    with Offline(model, settings | {"namespace": "apart"}) as engine:
        engine.ask(prompt)
        own = engine.ask(other)
    assert (own.cached, own.loaded, hit.loaded) == (384, {}, {"memory": 384})
    assert hit.output == own.output
