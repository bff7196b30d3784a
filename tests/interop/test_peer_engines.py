"""Two real engines whose private stores are peers, and share no storage."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.engine.models import tokens
from tests.engine.serving import close
from tests.fleet.servers import Valkey
from tests.interop.conftest import ARGUMENTS
from tests.store.key_files import OLD, write_keys
from tests.waiting import until
from ucm.bench.engine import ONE_CORE, Router, VllmServer
from ucm.bench.private_store import find_store, store_of
from ucm.store import messages


def start_two(stack, model, folder, roles, **settings):
    directory = stack.enter_context(Valkey(folder))
    settings |= {"cpu_size": "128MiB", "disk_size": 0, "peer_address": "127.0.0.1"}
    variables = ONE_CORE | {"UCM_PEER_DIRECTORY": directory.url}

    def start(number):
        log = folder / f"{number}.log"
        return stack.enter_context(
            VllmServer(model, settings, log, ARGUMENTS, variables, roles[number])
        )

    with ThreadPoolExecutor(2) as threads:
        engines = list(threads.map(start, range(2)))
    for engine in engines:
        until(lambda engine=engine: store_of(engine).ask(messages.Status()).tiers["peer"].peers)
    return engines


def compute(engine, prompt):
    """Have an engine compute a prompt and announce it. Returns the answer of vLLM's own hit."""
    engine.complete(prompt, 1)
    own = engine.complete(prompt, 6)
    engine.forget()  # This waits for the saves.
    store_of(engine).ask(messages.Flush())
    return own


def test_an_engine_hits_on_what_the_other_has_computed(model, tmp_path):
    keys = str(write_keys(tmp_path / "keys", OLD))
    with ExitStack() as stack:
        first, second = start_two(stack, model, tmp_path, ["kv_both"] * 2, key_file=keys)
        prompts = [tokens(1025, seed) for seed in range(3)]
        own = [compute(first, prompt) for prompt in prompts]

        assert second.complete(prompts[0], 6).same_as(own[0])
        assert second.hits() == {"memory": 0, "disk": 0, "peer": 1024, "remote": 0}
        until(lambda: second.metric("ucm_hit_tokens_total", 'tier="peer"') == 1024)

        def fetched():
            return store_of(second).ask(messages.Status()).totals["tier_bytes", "peer", "read"]

        one_prompt = fetched()
        second.complete([1], 1, kv_transfer_params={"prefetch": prompts[1]})
        until(lambda: fetched() == 2 * one_prompt)
        find_store(first).kill()
        assert second.complete(prompts[1], 6).same_as(own[1]) and second.hits()["memory"] == 1024

        recomputed = second.complete(prompts[2], 6)
        assert not recomputed.cached_tokens and close(recomputed, own[2])
    assert "unexpected error" not in first.log.read_text() + second.log.read_text()


def test_a_prefiller_hands_over_to_a_decoder(model, tmp_path):
    with ExitStack() as stack:
        prefiller, decoder = start_two(stack, model, tmp_path, ["kv_producer", "kv_consumer"])
        router = stack.enter_context(Router([prefiller], [decoder], tmp_path / "router"))
        prompt = tokens(1025, 1)
        answer = router.complete(prompt, 6, model="tiny")
        assert decoder.hits()["peer"] == 1024
        assert answer.same_as(decoder.complete(prompt, 6))
        assert close(answer, decoder.complete(prompt, 6, cache_salt="alone"))
