"""How many steps a synchronous or an asynchronous load takes, beside a request that decodes."""

from functools import partial

import pytest

from tests.engine import paced
from tests.engine.models import HYBRID, save_model, tokens
from tests.engine.offline import Offline, engine_core, totals

pytestmark = pytest.mark.engine


def count_without_a_clock(llm):
    """Steps are what is judged here, so a busy machine must not turn time into further steps."""
    from ucm.connector.scheduler.load import manager, speeds

    manager.LOOKUP_SECONDS = 30
    speeds.SAMPLE_TOKENS = 1 << 30


@pytest.mark.quick
@pytest.mark.parametrize("budget, mode", [("1s", "sync"), (0, "async")])
def test_a_hit_answers_as_vllms_own_and_a_synchronous_one_in_as_many_steps(llama, budget, mode):
    prompt = tokens(1921)
    with Offline(llama, {"disk_size": 0, "sync_load_budget": budget}, **paced.ARGUMENTS) as engine:
        engine.call(count_without_a_clock)
        assert engine.call(paced.beside_decoding, prompt)[:2] == (1, 0)
        steps, cached, own = engine.call(paced.beside_decoding, prompt)
        assert (steps, cached) == (1, 1920) and not engine.call(totals, "loads")
        assert engine.call(lambda llm: llm.reset_prefix_cache())
        steps, cached, hit = engine.call(paced.beside_decoding, prompt)
        assert (cached, hit) == (1920, own) and (steps == 1) == (mode == "sync")
        assert engine.call(totals, "loads") == {mode: 1}
        assert engine.call(totals, "hit_tokens") == {"memory": 1920}


def break_next_load(llm, tries):
    """Makes the next load's first `tries` fail. It tries the fast copy, and then the plain one."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    executor = engine_core(llm).model_executor
    (transfers,) = executor.collective_rpc(lambda _: get_kv_transfer_group()._worker._transfers)

    def fail(name, *_):
        delattr(transfers, name)
        raise OSError("the link is down")

    for name in ("load_for_model", "load_plainly")[:tries]:
        setattr(transfers, name, partial(fail, name))


def forget_all_kv(llm):
    """Zeroes vLLM's cache, so that a block that a load leaves unfilled is not right by chance."""

    def zero(_):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        for tensor in get_kv_transfer_group()._tensors.values():
            tensor.zero_()

    assert llm.reset_prefix_cache()
    engine_core(llm).model_executor.collective_rpc(zero)


SYNCHRONOUS = {"disk_size": 0, "sync_load_budget": "1s"}


@pytest.mark.quick
def test_a_load_that_fails_once_is_repeated_and_one_that_fails_twice_ends_its_request(llama):
    prompt = tokens(641)
    with Offline(llama, SYNCHRONOUS, distributed_executor_backend="uni") as engine:
        engine.ask(prompt)
        own = engine.ask(prompt)
        engine.call(forget_all_kv)
        engine.call(break_next_load, 1)
        hit = engine.ask(prompt)
        assert hit.loaded == {"memory": 640} and hit.output == own.output
        assert "repeats a load" in engine.log()
        engine.call(break_next_load, 2)
        assert engine.ask_afresh(prompt).tokens == []
        hit = engine.ask(prompt)  # vLLM has not kept the blocks that were never filled.
        assert hit.loaded == {"memory": 640} and hit.output == own.output


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_next"], ids=["window", "state"])
def test_a_hybrid_models_hit_takes_one_step_and_outlives_a_failed_load(architecture, tmp_path):
    model = save_model(tmp_path, architecture)
    prompt = tokens(700)
    arguments = paced.ARGUMENTS | HYBRID
    with Offline(model, SYNCHRONOUS, **arguments) as engine:
        engine.call(count_without_a_clock)
        engine.ask(prompt)
        own = engine.call(paced.beside_decoding, prompt)
        engine.call(forget_all_kv)
        assert engine.call(paced.beside_decoding, prompt) == own and own[:2] == (1, 640)
        assert engine.call(totals, "loads") == {"sync": 1}
        own = engine.ask(prompt)
        engine.call(forget_all_kv)
        engine.call(break_next_load, 2)
        assert engine.ask(prompt).output == own.output
        assert engine.call(totals, "missed_tokens")["unreadable"] == 640
        assert sum(engine.call(totals, "loads").values()) == 3
