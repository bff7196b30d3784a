"""On the real engine, beside a request that decodes: how many steps a hit takes, in either mode."""

import pytest

from tests.engine import paced
from tests.engine.models import tokens
from tests.engine.offline import Offline, connector
from ucm.monitor import labelled

pytestmark = [pytest.mark.engine, pytest.mark.quick]


def count_without_a_clock(llm):
    """Steps are what is judged here, so a busy machine must not turn time into further steps."""
    from ucm.connector.scheduler.load import manager, speeds

    manager.LOOKUP_SECONDS, speeds.SAMPLE_TOKENS = 30, 1 << 30


def totals(llm, name):
    return labelled(connector(llm).monitor.totals, name)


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


def test_a_synchronous_load_that_fails_ends_its_request_and_no_other(llama):
    def break_one_load(llm):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        executor = llm.llm_engine.engine_core.engine_core.model_executor
        (transfers,) = executor.collective_rpc(lambda _: get_kv_transfer_group()._worker._transfers)

        def fail(*_):
            raise OSError("the link is down")

        def fail_and_recover(*_):
            del transfers.load_for_model, transfers.load_plainly
            fail()

        transfers.load_for_model, transfers.load_plainly = fail, fail_and_recover

    prompt = tokens(641)
    settings = {"disk_size": 0, "sync_load_budget": "1s"}
    with Offline(llama, settings, distributed_executor_backend="uni") as engine:
        engine.ask(prompt)
        own = engine.ask(prompt)
        engine.call(break_one_load)
        assert engine.ask_afresh(prompt).tokens == []
        hit = engine.ask(prompt)  # vLLM has not kept the blocks that were never filled.
        assert hit.loaded == {"memory": 640} and hit.output == own.output
