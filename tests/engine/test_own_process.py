"""An engine within its user's process, where the user's code runs between two steps."""

import pytest
from vllm import LLM, SamplingParams

from tests.engine import offline
from tests.engine.models import save_model, tokens
from tests.engine.offline import Forked, Offline, engine_core, totals
from ucm.bench.engine import transfer_config

pytestmark = pytest.mark.engine

PROMPT = tokens(257)
# With this argument the worker is in the same process too.
ALONE = {"distributed_executor_backend": "uni"}


def test_a_second_engine_in_the_process_leaves_the_first_unharmed(llama, tmp_path, disk):
    def start_second(first):
        arguments = offline.ARGUMENTS | ALONE | {"kv_transfer_config": transfer_config(settings)}
        first.second = LLM(str(other), **arguments)

    def ask_second(first):
        assert first.second.reset_prefix_cache()
        return offline.generate(first.second, PROMPT, 6, None, {})

    other = save_model(tmp_path / "other", seed=1)
    settings = disk | {"cpu_size": "64MiB"}
    with Offline(llama, disk, **ALONE) as first:
        first.ask(PROMPT)
        own = first.ask(PROMPT)
        first.call(start_second)
        cold = first.call(ask_second)
        assert not cold.cached and cold.output != own.output
        hit = first.call(ask_second)
        assert hit.cached == 256 and hit.output == cold.output
        first.ask(tokens(2000, 1), 1)
        hit = first.ask_afresh(PROMPT)
        assert hit.cached == 256 and hit.output == own.output
        # The two engines share vLLM's metrics, so the tier is taken from UCM's own counts.
        assert first.call(totals, "hit_tokens")["memory"] == 256


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_weights_that_are_written_straight_into_the_model_get_new_keys(llama, disk, prefix_caching):
    def negate(llm):
        worker = engine_core(llm).model_executor.driver_worker
        worker.get_model().model.embed_tokens.weight.data.neg_()

    def negate_between_steps(llm):
        engine = llm.llm_engine
        engine.add_request("by hand", {"prompt_token_ids": long}, SamplingParams(max_tokens=1))
        engine.step()
        negate(llm)
        engine.step()
        negate(llm)
        while engine.has_unfinished_requests():
            engine.step()

    other = tokens(257, 1)
    long = tokens(769, 2)
    arguments = ALONE | {"enable_prefix_caching": prefix_caching, "max_num_batched_tokens": 256}
    with Offline(llama, disk, **arguments) as engine:
        first = engine.ask(PROMPT)
        engine.call(negate)
        second = engine.ask(PROMPT)
        assert not second.loaded and (prefix_caching or second.output != first.output)
        updated = engine.ask(other)
        engine.call(negate)
        restored = engine.ask_afresh(other)
        assert not restored.cached and restored.output != updated.output
        hit = engine.ask_afresh(PROMPT)
        assert hit.loaded == {"memory": 256} and hit.output == first.output
        engine.call(negate_between_steps)
        assert engine.ask_afresh(long).cached <= 256  # Only its first step had these weights.


def answer_and_return(pipe, arguments):
    pipe.send(offline.generate(LLM(**arguments), PROMPT, 1, None, {}))


def test_the_last_prompt_of_a_forked_worker_is_saved(llama, disk):
    worker = Forked(answer_and_return, llama, disk, **ALONE)
    try:
        cold = worker.result()
    finally:
        worker.kill()
    with Offline(llama, disk) as engine:
        hit = engine.ask(PROMPT, 1)
    assert hit.loaded == {"disk": 256} and hit.output == cold.output
