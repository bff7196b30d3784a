"""Each kind of cache and parallelism on the real engine: a hit after a restart gives the output of
vLLM's own prefix hit, and with the loaded bytes zeroed it does not."""

import pytest
import torch

from tests.engine.models import HYBRID, save_model, save_model_with_mtp, tokens
from tests.engine.offline import Offline, connector, engine_core, zero_the_pool
from tests.engine.serving import close

pytestmark = pytest.mark.engine

PROMPT = tokens(700)
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}
RARE = pytest.mark.extended
NEEDS_AVX512 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's fp8 cache needs AVX-512"
)


def assert_hit_is_real(engine, prompt, hit):
    """The output must come from the stored bytes, so it must change when they are zeroed."""
    engine.call(lambda llm: llm.reset_prefix_cache())
    engine.call(zero_the_pool)
    zeroed = engine.ask_afresh(prompt)
    assert zeroed.loaded == {"memory": hit.cached}
    assert zeroed.logprobs != pytest.approx(hit.logprobs, abs=0.1)


@pytest.mark.parametrize(
    "architecture, arguments",
    [
        pytest.param("llama", {"max_num_batched_tokens": 200}, id="grouped-query"),
        pytest.param("llama", {"kv_cache_dtype": "fp8"}, id="fp8", marks=[RARE, NEEDS_AVX512]),
        pytest.param("llama", {"speculative_config": NGRAM}, id="n-gram", marks=RARE),
        pytest.param("gemma2", HYBRID, id="sliding-window"),
        # vLLM's CPU kernel cannot keep a state from the middle of a step, so a step is one block.
        pytest.param("granitemoehybrid", HYBRID | {"max_num_batched_tokens": 128}, id="mamba"),
        pytest.param(
            "qwen3_next", HYBRID | {"max_num_batched_tokens": 128}, id="linear", marks=RARE
        ),
        pytest.param("llama", {"pipeline_parallel_size": 2}, id="pp2", marks=RARE),
    ],
)
def test_a_prompt_and_its_reply_hit_after_a_restart(architecture, arguments, tmp_path, disk):
    model = save_model(tmp_path / "model", architecture)
    with Offline(model, disk, **arguments) as engine:
        cold = engine.ask(PROMPT, 150)
        own = engine.ask(PROMPT)
        next_turn = PROMPT + cold.tokens + tokens(20, seed=1)
        own_next = engine.ask(next_turn)
        groups = engine.call(lambda llm: len(engine_core(llm).get_kv_cache_group_metadata()))
    assert (cold.cached, own.cached, own.loaded) == (0, 640, {})
    assert own_next.cached == 768
    assert (groups > 1) == (architecture != "llama")

    with Offline(model, disk, **arguments) as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 640}
        assert hit.output == own.output
        hit_next = engine.ask_afresh(next_turn)
        assert sum(hit_next.loaded.values()) == 768 and "disk" in hit_next.loaded
        assert hit_next.output == own_next.output
        assert_hit_is_real(engine, PROMPT, hit)


@RARE
def test_mtp_hits_with_the_drafts_layer(tmp_path, disk):
    model = save_model_with_mtp(tmp_path / "model")
    mtp = {"method": "mtp", "num_speculative_tokens": 1}
    with Offline(model, disk, speculative_config=mtp) as engine:
        engine.ask(PROMPT)
        own = engine.ask(PROMPT)
        layers = engine.call(lambda llm: connector(llm)._scheduler.link._groups[0].layers)
    assert own.cached == 640 and len(layers) == 5
    with Offline(model, disk, speculative_config=mtp) as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 640} and hit.output == own.output
        assert_hit_is_real(engine, PROMPT, hit)


def test_mla_hits_up_to_the_last_token(tmp_path, disk):
    """In MLA's pages each token is a row, so a hit reaches past the last whole block. On most CPUs
    vLLM has no prefix hit of its own for MLA, so the hit is compared with decoding straight on."""
    model = save_model(tmp_path / "model", "deepseek_v2")
    with Offline(model, disk) as engine:
        cold = engine.ask(PROMPT, 7)
    longer = PROMPT + cold.tokens[:1]
    with Offline(model, disk) as engine:
        hit = engine.ask(longer)
        assert hit.loaded == {"disk": 700}
        assert hit.output == (cold.tokens[1:], cold.logprobs[1:])
        assert_hit_is_real(engine, longer, hit)


@pytest.mark.parametrize(
    "kv_heads",
    [pytest.param(2, id="split heads"), pytest.param(1, id="repeated heads", marks=RARE)],
)
def test_what_one_tensor_parallel_size_wrote_another_reads(kv_heads, tmp_path, disk):
    # The model is in float32, because a sum over two ranks rounds differently from one rank's.
    model = save_model(tmp_path / "model", dtype=torch.float32, num_key_value_heads=kv_heads)
    other = tokens(700, seed=1)

    def start(size):
        return Offline(model, disk, tensor_parallel_size=size, dtype="float32")

    with start(2) as engine:
        engine.ask(PROMPT)
        own_of_two = engine.ask(PROMPT)
    with start(1) as engine:
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 640} and close(hit, own_of_two)
        engine.ask(other)
        own_of_one = engine.ask(other)
    with start(2) as engine:
        hit = engine.ask(other)
        assert hit.loaded == {"disk": 640} and close(hit, own_of_one)
        hit = engine.ask(PROMPT)
        assert hit.loaded == {"disk": 640} and hit.output == own_of_two.output
        assert_hit_is_real(engine, PROMPT, hit)
