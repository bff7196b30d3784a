"""More kinds of model and of cache on the fake card, and what else an engine goes through."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from tests.engine.models import tokens
from tests.fake_gpu.serving import LENGTH, SEATS, FakeCardEngine, tiny_model
from tests.waiting import until
from ucm.bench.private_store import empty_memory_tier

pytestmark = pytest.mark.engine

ONE_STEP = {"sync_load_budget": "1s"}
# vLLM would take FlashAttention 4, for which the fake card has no stand-in.
FP8 = ["--kv-cache-dtype", "fp8", "--attention-config", '{"flash_attn_version": 3}']
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 2, "mamba_d_head": 128}
MAMBA |= {"dtype": torch.float16}  # Triton's interpreter cannot compute in bf16.


@pytest.mark.parametrize(
    "architecture, changes, arguments",
    [
        pytest.param("gemma2", {}, [], id="sliding window"),
        pytest.param("granitemoehybrid", MAMBA, [], id="Mamba-2"),
        pytest.param("deepseek_v2", {}, [], id="MLA"),
        pytest.param("llama", {}, FP8, id="fp8, with piecewise graphs"),
    ],
)
def test_hits_from_memory_and_disk_equal_vllms_own(tmp_path, architecture, changes, arguments):
    model = tiny_model(tmp_path / "model", architecture, **changes)
    settings = ONE_STEP | {"disk_path": str(tmp_path / "kv"), "disk_size": "1GiB"}
    with FakeCardEngine(model, settings, *arguments, compiles=arguments == FP8) as engine:
        own = engine.prefill(prompt := tokens(LENGTH))
        assert engine.ask_afresh(prompt, own) == {"memory": own.cached_tokens, "sync": 1}
        empty_memory_tier(engine)
        assert engine.ask_afresh(prompt, own) == {"disk": own.cached_tokens, "sync": 1}
        engine.assert_healthy()


def test_a_hit_after_sleep_and_wake_equals_vllms_own(tmp_path):
    model = tiny_model(tmp_path / "model")
    with FakeCardEngine(model, ONE_STEP, "--enable-sleep-mode") as engine:
        own = engine.prefill(prompt := tokens(LENGTH))
        engine.complete(tokens(LENGTH, seed=1), 1)  # Its save may still run when the sleep begins.
        engine.post("/sleep?level=1", {})
        engine.post("/wake_up", {})
        assert engine.ask_afresh(prompt, own) == {"memory": LENGTH - 1, "sync": 1}
        engine.assert_healthy()


def test_aborts_under_load_change_no_block_and_leak_none(tmp_path):
    """No hit is recomputed for being slow. It loads asynchronously while all seats are taken."""
    model, prompts = tiny_model(tmp_path / "model"), [tokens(LENGTH, seed) for seed in range(6)]
    with FakeCardEngine(model, ONE_STEP, "--max-num-inflight-kv-loads", "4") as engine:
        owns = [engine.prefill(prompt) for prompt in prompts]

        def stream(prompt):
            body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "stream": True}
            return engine.open("/v1/completions", body)

        def leave_early(number):
            """Half of the clients leave at once, and the others after their first token."""
            with stream(prompts[number % 6][: 200 + 8 * number] + tokens(130, number)) as response:
                if number % 2:
                    response.readline()

        def loads(mode):
            return engine.metric("ucm_loads_total", f'mode="{mode}"')

        for mode, seats_taken in (("sync", 0), ("async", SEATS)):
            before = loads(mode)
            with ThreadPoolExecutor(12) as clients:
                with ExitStack() as neighbours:
                    for _ in range(seats_taken):
                        neighbours.enter_context(stream([5, 6, 7])).readline()
                    aborted = clients.map(leave_early, range(24))
                    answers = clients.map(engine.complete, prompts)
                    until(lambda mode=mode, before=before: loads(mode) > before)
                assert all(answer.cached_tokens == LENGTH - 1 for answer in answers)
                list(aborted)

            # Another batch rounds differently, so the loaded blocks are read again, alone.
            until(lambda: not engine.metric("vllm:num_requests_running"))
            for prompt, own in zip(prompts, owns, strict=True):
                again, loaded = engine.ask(prompt)
                assert again.same_as(own) and not loaded
            engine.forget()  # vLLM can empty its cache only if no block is held.
        assert engine.ask_afresh(prompts[0], owns[0]) == {"memory": LENGTH - 1, "sync": 1}
        engine.assert_healthy()
