"""What disaggregated prefill adds to the time of prefill. It needs vllm-router.

Three engines take turns: one alone, and a prefiller and a decoder behind the router.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ucm.bench.engine import Router, VllmServer
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.private_store import end_with_store
from ucm.bench.results import BenchmarkError, Results, say
from ucm.bench.ttft import random_tokens

PREFILL = "vllm:time_to_first_token_seconds_sum"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=4097)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--remote-url", help="hand over through this tier, and not through a folder"
    )
    parser.add_argument("--peer-directory", help="hand over between peers, with this directory")
    arguments = parser.parse_args()
    results = Results(f"{arguments.model}, {arguments.tokens} tokens")
    first_token = results.group("First token", "s")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "ucm-bench-", ".")))
        settings: dict[str, Any] = {"cpu_size": "1GiB", "disk_path": str(folder / "kv")}
        if arguments.remote_url:
            settings |= {"remote_url": arguments.remote_url, "disk_size": 0}
        if arguments.peer_directory:
            settings |= {"peer_directory": arguments.peer_directory, "disk_size": 0}
            settings["peer_address"] = "127.0.0.1"
        flags = ["--max-model-len", str(arguments.tokens + 255), "--gpu-memory-utilization", "0.25"]
        flags += ["--dtype", arguments.dtype]

        def start(role: str) -> VllmServer:
            say(f"Starting vLLM: {role}")
            given = None if role == "alone" else settings
            return stack.enter_context(
                VllmServer(arguments.model, given, folder / role, flags, role=role)
            )

        alone = start("alone")
        prefiller = start("kv_producer")
        decoder = start("kv_consumer")
        end_with_store(stack, prefiller)
        end_with_store(stack, decoder)
        router = stack.enter_context(Router([prefiller], [decoder], folder / "router"))
        for number in range(arguments.rounds + 1):
            prompt = random_tokens(arguments.tokens, number)
            hits_before = sum(decoder.hits().values())
            prefill_before = prefiller.metric(PREFILL)
            direct = alone.complete(prompt, 4, model=arguments.model)
            routed = router.complete(prompt, 4, model=arguments.model)
            loaded = sum(decoder.hits().values()) - hits_before
            if loaded < arguments.tokens - 256 or direct.tokens != routed.tokens:
                raise BenchmarkError(
                    f"the decoder loaded {loaded} tokens, and said {routed.text!r}"
                )
            prefill = prefiller.metric(PREFILL) - prefill_before
            say(f"{direct.first_token_seconds:.3f} s, and {routed.first_token_seconds:.3f} s")
            if number:  # The first round only warms the three engines up.
                first_token.add("one engine, no connector", direct.first_token_seconds)
                first_token.add("prefiller, hand-over and decoder", routed.first_token_seconds)
                first_token.add("of that, the prefiller's own", prefill)
                first_token.add("and all after it", routed.first_token_seconds - prefill)
    print(results.table())


if __name__ == "__main__":
    main()
