"""What must hit and what must miss, on the real engine."""

import hashlib
import os
import shutil
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.engine.models import VOCABULARY, save_adapter, save_image_model, save_model, tokens
from tests.engine.offline import Offline, connector
from ucm.bench.engine import transfer_config
from ucm.connector.keys import file_digests, memos
from ucm.connector.keys.hashing import root_of
from ucm.connector.keys.identity import describe_engine
from ucm.connector.keys.weight_checksum import checksum_weights

pytestmark = pytest.mark.engine

PROMPT = tokens(257)


def assert_only_the_same_hits(start, requests):
    """Each request misses after the others, and hits in the next engine with its own output."""
    with start() as engine:
        cold = [engine.ask_afresh(**request) for request in requests]
    assert [reply.cached for reply in cold] == [0] * len(requests)
    with start() as engine:
        for request, expected in reversed(list(zip(requests, cold, strict=True))):
            hit = engine.ask_afresh(**request)
            assert hit.loaded == {"disk": 256} and hit.output == expected.output
    return cold


def remember_new_files():
    """UCM normally remembers a file's digest only once the file is a few seconds old."""
    patch.object(file_digests, "SETTLE_NS", 0).start()


def count_memos_of(file):
    """How many of UCM's memos hold the digest of this file's contents."""
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    return sum(memo.read_text().startswith(digest) for memo in memos.home_folder().path.glob("*"))


def test_weights_count_by_content(llama, tmp_path, disk):
    with Offline(llama, disk) as engine:
        cold = engine.ask(PROMPT)
    moved = shutil.copytree(llama, tmp_path / "moved")
    weights = moved / "model.safetensors"
    memos_before = count_memos_of(weights)
    with Offline(moved, disk, enter=remember_new_files) as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 256} and hit.output == cold.output
    assert count_memos_of(weights) == memos_before + 1

    # The file gets other weights, but keeps its inode, size and modification time. UCM must not
    # believe the digest that it has just remembered.
    other = save_model(tmp_path / "other", seed=1)
    before = weights.stat()
    with weights.open("r+b") as file:
        file.write((other / "model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    with Offline(moved, disk, enter=remember_new_files) as engine:
        miss = engine.ask(PROMPT)
        assert not miss.cached and miss.output != cold.output
        assert engine.ask_afresh(PROMPT).loaded == {"memory": 256}


def test_weights_that_ucm_cannot_see_need_a_model_id(llama, disk):
    with Offline(llama, disk, load_format="dummy") as engine:
        cold = engine.ask(PROMPT)
        assert not engine.ask_afresh(PROMPT).cached
        assert "UCM caches nothing: the dummy loader" in engine.log()
    with Offline(llama, disk | {"model_id": "random 0"}, load_format="dummy") as engine:
        engine.ask(PROMPT)
        hit = engine.ask_afresh(PROMPT)
        assert hit.loaded == {"memory": 256} and hit.output == cold.output


def test_no_hit_crosses_an_update_of_the_weights(llama, disk):
    def update(llm):
        llm.apply_model(lambda model: model.model.embed_tokens.weight.data.neg_().numel())

    other = tokens(257, seed=1)
    with Offline(llama, disk) as engine:
        first = engine.ask(PROMPT)
        engine.call(update)
        second = engine.ask_afresh(PROMPT)
        assert not second.cached and second.output != first.output
        hit = engine.ask_afresh(PROMPT)
        assert hit.loaded == {"memory": 256} and hit.output == second.output
        engine.ask(other)
        # Some CPUs' layers hide their weights, and then any call may have changed them.
        (checksum,) = engine.call(lambda llm: llm.collective_rpc(checksum_weights))
        assert engine.ask_afresh(PROMPT).cached == (0 if checksum["hidden"] else 256)
        assert engine.ask_afresh(PROMPT).loaded == {"memory": 256}
    with Offline(llama, disk) as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 256} and hit.output == first.output
        assert not engine.ask(other).cached


def route_at_random():
    """Turns on vLLM's simulated router, which sends each token to random experts."""
    from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
        RoutingSimulator,
    )

    os.environ["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random"
    # vLLM's CPU kernel takes the experts' numbers only in 32 bits.
    simulate = RoutingSimulator.simulate_routing
    RoutingSimulator.simulate_routing = lambda **given: simulate(
        **given | {"indices_type": torch.int32}
    )


@pytest.mark.extended
def test_an_ordinary_engine_misses_what_a_random_router_has_computed(tmp_path, disk):
    model = save_model(tmp_path / "model", "mixtral")
    with Offline(model, disk, enter=route_at_random) as engine:
        random = engine.ask(PROMPT)
        assert engine.ask_afresh(PROMPT).loaded == {"memory": 256}
    with Offline(model, disk) as engine:
        miss = engine.ask(PROMPT)
        assert not miss.cached and miss.output != random.output


@pytest.mark.extended
def test_deepseek_on_one_rank_reads_the_chunks_of_two_and_those_under_its_former_keys(
    tmp_path, disk
):
    """The model rewrites the kind of RoPE in its configuration. A lone worker in the scheduler's
    process does that to the very object that keys describe, so an earlier UCM gave such an
    engine other keys."""

    def use_former_keys(llm):
        keys = connector(llm)._scheduler.keys
        config = keys._config
        layout = keys._layout
        as_rewritten = describe_engine(config, layout.groups, layout.chunk, "")
        keys.root = root_of(as_rewritten, keys.weights.name())
        keys.other_roots = []
        return llm.llm_engine.model_config.hf_config.rope_parameters["rope_type"]

    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    model = save_model(tmp_path / "model", "deepseek_v2", rope_parameters=rope)
    other = tokens(257, 1)
    with Offline(model, disk, distributed_executor_backend="uni") as engine:
        assert engine.call(use_former_keys) == "deepseek_yarn"
        engine.ask(other)
        before = engine.ask_afresh(other)
    with Offline(model, disk, tensor_parallel_size=2) as engine:
        cold = engine.ask(PROMPT)
        assert not cold.cached
    with Offline(model, disk, distributed_executor_backend="uni") as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 256} and hit.tokens[0] == cold.tokens[0]
        hit = engine.ask(other)
        assert hit.loaded == {"disk": 256} and hit.output == before.output


def test_salts_and_embeddings_count(llama, disk):
    torch.manual_seed(0)
    embeds = torch.randn(257, 128, dtype=torch.bfloat16)
    changed = embeds.clone()
    changed[5, 0] += 1
    prompts = [PROMPT, [0] * 257, {"prompt_embeds": embeds}, {"prompt_embeds": changed}]
    prompts += [{"prompt_token_ids": PROMPT, "cache_salt": salt} for salt in ("a", "b")]
    assert_only_the_same_hits(
        lambda: Offline(llama, disk, enable_prompt_embeds=True), [{"prompt": p} for p in prompts]
    )


def test_an_adapter_counts_by_content(llama, tmp_path, disk):
    def lora(number, folder):
        return LoRARequest("same name", number, str(tmp_path / folder))

    save_adapter(tmp_path / "one", 1)
    save_adapter(tmp_path / "other", 2)
    with Offline(llama, disk, enable_lora=True) as engine:
        adapters = [None, lora(1, "one"), lora(2, "other")]
        cold = [engine.ask_afresh(PROMPT, lora=adapter) for adapter in adapters]
        assert not any(reply.cached for reply in cold)
        assert len({str(reply.output) for reply in cold}) == 3
        # A worker may go on with the adapter that it has loaded, or read the new one.
        save_adapter(tmp_path / "one", 3)
        assert not any(engine.ask_afresh(PROMPT, lora=lora(1, "one")).cached for _ in range(2))
    shutil.move(tmp_path / "other", tmp_path / "moved")
    with Offline(llama, disk, enable_lora=True) as engine:
        hit = engine.ask_afresh(PROMPT, lora=lora(1, "moved"))
        assert hit.loaded == {"disk": 256} and hit.output == cold[2].output
        miss = engine.ask_afresh(PROMPT, lora=lora(2, "one"))
        assert not miss.cached and miss.output != cold[1].output


def test_an_image_counts_by_its_pixels_whatever_its_name(tmp_path, disk):
    def prompt(colour, before=0, name="same name"):
        return {
            "prompt_token_ids": [*PROMPT[:before], VOCABULARY - 1, *PROMPT[before:126]],
            "multi_modal_data": {"image": [Image.new("RGB", (64, 64), colour)]},
            "multi_modal_uuids": {"image": [name]},
        }

    def start(model):
        return Offline(model, disk, skip_tokenizer_init=False)

    model = save_image_model(tmp_path / "model")
    with start(model) as engine:
        red = engine.ask(prompt("red"))
        later = engine.ask_afresh(prompt("red", before=3))
        assert red.cached == later.cached == 0
        again = engine.ask_afresh(prompt("red"))
        assert again.loaded == {"memory": 384} and again.output == red.output
    with start(shutil.copytree(model, tmp_path / "moved")) as engine:
        blue = engine.ask(prompt("blue"))
        assert not blue.cached and blue.output != red.output
        hit = engine.ask_afresh(prompt("red", name="another name"))
        assert hit.loaded == {"disk": 384} and hit.output == red.output


def test_prompt_log_probabilities_and_several_samples(llama, disk):
    def prompt_logprobs(llm):
        llm.reset_prefix_cache()
        sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        return [next(iter(step.values())).logprob for step in result.prompt_logprobs[1:]]

    with Offline(llama, disk) as engine:
        cold = engine.call(prompt_logprobs)
        assert len(cold) == 256 and engine.call(prompt_logprobs) == cold
        several = {"n": 3, "temperature": 1, "seed": 0}
        own = engine.ask(PROMPT, **several)
        hit = engine.ask_afresh(PROMPT, **several)
        assert not own.loaded and hit.loaded["memory"] >= 256 and hit.tokens == own.tokens


def test_an_embedding_request_gets_the_same_vector_twice(llama, disk):
    def embed(llm):
        llm.reset_prefix_cache()
        (result,) = llm.embed({"prompt_token_ids": PROMPT}, use_tqdm=False)
        return result.outputs.embedding, result.num_cached_tokens

    with Offline(llama, disk, runner="pooling", skip_tokenizer_init=False) as engine:
        cold, cached_at_first = engine.call(embed)
        again, cached = engine.call(embed)
    assert (cached_at_first, cached) == (0, 256) and again == cold


def test_behind_a_multi_connector_one_loads_and_both_save(llama, tmp_path):
    def start(*names):
        settings = [{"cpu_size": "16MiB", "disk_path": str(tmp_path / name)} for name in names]
        config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        config["kv_connector_extra_config"] = {"connectors": list(map(transfer_config, settings))}
        return Offline(llama, {}, kv_transfer_config=config)

    with start("first", "second") as engine:
        cold = engine.ask(PROMPT)
        hit = engine.ask_afresh(PROMPT)
        assert hit.loaded == {"memory": 256} and hit.output == cold.output
    with start("empty", "second") as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 256} and hit.output == cold.output
