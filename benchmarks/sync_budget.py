"""Synchronous and asynchronous loads on the CPU engine, beside a request that decodes.

Two engines take turns, one for each mode. Run from the repository's root:
python -m benchmarks.sync_budget
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from benchmarks.load.__main__ import save_stand_in
from tests.engine.models import tokens
from ucm.bench.engine import VllmServer
from ucm.bench.results import BenchmarkError, Results
from ucm.bench.ttft import QUIET_SECONDS
from ucm.cli.bench import add_benchmark, run_alone

BUDGETS = {"sync": "1s", "async": 0}
NEIGHBOUR_TOKENS = 1000  # The neighbour is the request that decodes.


def beside_decoding(engine: VllmServer, prompt: list[int]) -> tuple[float, float]:
    """Return the seconds to the prompt's first token, and the neighbour's longest wait for one."""
    body = {"prompt": [5, 6, 7], "max_tokens": NEIGHBOUR_TOKENS, "ignore_eos": True, "stream": True}
    times = []
    asking = None
    with ThreadPoolExecutor(1) as client, engine.open("/v1/completions", body) as neighbour:
        for _ in filter(bytes.strip, neighbour):
            times.append(time.perf_counter())
            if len(times) == 10:
                asking = client.submit(engine.complete, prompt, 1)
            if asking and asking.done():
                break
    if not asking:
        raise BenchmarkError("the neighbour ended before the prompt was sent")
    answer = asking.result()
    if answer.cached_tokens != len(prompt) - 1:
        raise BenchmarkError(f"only {answer.cached_tokens} tokens hit")
    return answer.first_token_seconds, max(b - a for a, b in pairwise(times[9:]))


def measure(arguments: argparse.Namespace) -> Results:
    results = Results("A hit from memory beside a decoding request, with 32 KiB of KV a token")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        longest = max(NEIGHBOUR_TOKENS, *arguments.tokens)
        model = save_stand_in(folder / "model", longest + 128)
        engines = {}
        for mode, budget in BUDGETS.items():
            settings = {"cpu_size": "1GiB", "disk_size": 0, "sync_load_budget": budget}
            flags = ["--dtype", "float32", "--gpu-memory-utilization", "0.25"]
            engines[mode] = stack.enter_context(VllmServer(model, settings, folder / mode, flags))
        for length in arguments.tokens:
            first = results.group(f"{length} tokens, its first token", "ms")
            gap = results.group(f"{length} tokens, the neighbour's longest wait", "ms")
            prompt = tokens(length + 1, length)
            for engine in engines.values():
                engine.complete(prompt, 1)
            for _ in range(arguments.rounds):
                for mode, engine in engines.items():
                    time.sleep(QUIET_SECONDS)
                    engine.forget()
                    seconds = beside_decoding(engine, prompt)
                    first.add(mode, seconds[0] * 1e3)
                    gap.add(mode, seconds[1] * 1e3)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=(1024, 4096, 8192))
    run_alone(add_benchmark(parser, measure, rounds=7))
