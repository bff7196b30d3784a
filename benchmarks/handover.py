"""What disaggregated prefill adds to the time of prefill. It needs vllm-router.

Three engines take turns: one alone, and a prefiller and a decoder behind the router.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ucm.bench.engine import Engine, Router
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.results import BenchmarkError, Results, say
from ucm.bench.ttft import end_with_store, random_tokens

PREFILL = "vllm:time_to_first_token_seconds_sum"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=4097)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--remote-url", help="to hand over through; a folder here by default")
    arguments = parser.parse_args()
    results = Results(f"{arguments.model}, {arguments.tokens} tokens")
    first_token = results.group("First token", "s")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "ucm-bench-", ".")))
        settings: dict[str, Any] = {"cpu_size": "1GiB", "disk_path": str(folder / "kv")}
        if arguments.remote_url:
            settings |= {"remote_url": arguments.remote_url, "disk_size": 0}
        flags = ["--max-model-len", str(arguments.tokens + 255), "--gpu-memory-utilization", "0.25"]
        flags += ["--dtype", arguments.dtype]

        def start(role: str) -> Engine:
            say(f"Starting vLLM: {role}")
            given = None if role == "alone" else settings
            return stack.enter_context(
                Engine(arguments.model, given, folder / role, flags, role=role)
            )

        alone, prefiller, decoder = map(start, ("alone", "kv_producer", "kv_consumer"))
        end_with_store(stack, prefiller)
        end_with_store(stack, decoder)
        router = stack.enter_context(Router([prefiller], [decoder], folder / "router"))
        for number in range(arguments.rounds + 1):
            prompt, before = random_tokens(arguments.tokens, number), sum(decoder.hits().values())
            began = prefiller.metric(PREFILL)
            one, two = (each.complete(prompt, 4, model=arguments.model) for each in (alone, router))
            loaded = sum(decoder.hits().values()) - before
            if loaded < arguments.tokens - 256 or one.tokens != two.tokens:
                raise BenchmarkError(f"the decoder loaded {loaded} tokens, and said {two.text!r}")
            prefill = prefiller.metric(PREFILL) - began
            say(f"{one.first_token_seconds:.3f} s, and {two.first_token_seconds:.3f} s")
            if number:  # The first warms all three up.
                first_token.add("one engine, no connector", one.first_token_seconds)
                first_token.add("prefiller, hand-over and decoder", two.first_token_seconds)
                first_token.add("of that, the prefiller's own", prefill)
                first_token.add("and all after it", two.first_token_seconds - prefill)
    print(results.table())


if __name__ == "__main__":
    main()
