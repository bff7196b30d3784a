"""NIXL for the hand-over and UCM for reuse, as the example sets them up, behind vllm-router."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests import systems
from tests.engine.models import tokens
from tests.engine.serving import close
from tests.interop.conftest import ARGUMENTS
from tests.waiting import until
from ucm.bench.engine import ONE_CORE, Router, VllmServer, free_port

EXAMPLE = Path(__file__).parents[2] / "examples/disaggregated_prefill"


def start(role, model, folder):
    config = json.loads((EXAMPLE / f"nixl-{role}.json").read_text())
    config["kv_connector_extra_config"]["connectors"][0]["kv_buffer_device"] = "cpu"
    variables = {"PYTHONPATH": str(systems.pip("nixl", "nixl==1.5.2", "nixl-cu12==1.5.2"))}
    variables |= {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,self", "UCX_TCP_CM_REUSEADDR": "y"}
    variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
    variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    variables |= {"UCM_CPU_SIZE": "128MiB", "UCM_DISK_PATH": str(folder / role)}
    arguments = [*ARGUMENTS, "--kv-transfer-config", json.dumps(config)]
    return VllmServer(model, None, folder / f"{role}.log", arguments, variables | ONE_CORE)


def ucm_hits(engine, tier):
    engine.complete([1], 1)  # An idle engine reports nothing.
    return engine.metric("ucm_hit_tokens_total", f'tier="{tier}"')


def test_nixl_hands_over_and_both_sides_reuse(model, folder):
    with ThreadPoolExecutor(2) as threads:
        prefiller, decoder = threads.map(
            lambda r: start(r, model, folder), ["prefiller", "decoder"]
        )
    first, second, third = (tokens(1200, 1)[:length] for length in (600, 900, 1200))

    def routed(router, prompt):
        for engine in (prefiller, decoder):
            engine.forget()
        pulls = decoder.metric("vllm:nixl_bytes_transferred_count")
        answer = router.complete(prompt, 6, model="tiny")
        until(lambda: decoder.metric("vllm:nixl_bytes_transferred_count") == pulls + 1)
        assert close(answer, decoder.complete(prompt, 6, cache_salt=f"alone {len(prompt)}"))
        return answer

    with decoder:
        with prefiller, Router([prefiller], [decoder], folder / "router.log") as router:
            routed(router, first)
            answer = routed(router, second)
            until(lambda: ucm_hits(prefiller, "memory") == 512)
            # The decoder's UCM had the first turn too, and left the prompt to NIXL all the same.
            assert not ucm_hits(decoder, "memory")
            assert decoder.metric("ucm_missed_tokens_total", 'reason="not_wanted"') == 599 + 899
            decoder.forget()
            assert close(decoder.complete(second, 6), answer)
            until(lambda: ucm_hits(decoder, "memory") == 896)  # It has saved what NIXL brought.
        with (
            start("prefiller", model, folder) as prefiller,
            Router([prefiller], [decoder], folder / "router.log") as router,
        ):
            routed(router, third)
            until(lambda: ucm_hits(prefiller, "disk") == 896)
    assert "unexpected error" not in decoder.log.read_text() + prefiller.log.read_text()
