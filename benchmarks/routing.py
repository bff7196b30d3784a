"""Chats over two replicas, routed by Dynamo's own router, beside round-robin.

The router hears the engines' KV events. It needs: pip install ai-dynamo-runtime
Run from the repository's root: python -m benchmarks.routing
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ucm.bench.engine import ONE_CORE, Engine, free_port
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.results import Results, say
from ucm.cli.bench import add_benchmark, run_alone

BLOCK_TOKENS = 128  # The CPU engine's.


class Dynamo:
    """Its selection service, in this process. Replicas go by their place in `endpoints`."""

    def __init__(self, endpoints: Sequence[str]) -> None:
        from dynamo._core import SelectionService

        self._service = SelectionService(indexer_threads=1)
        for number, endpoint in enumerate(endpoints):
            worker = {"worker_id": number, "endpoint": f"http://127.0.0.1/{number}"}
            worker |= {"kv_events_endpoint": endpoint, "block_size": BLOCK_TOKENS}
            self._call("upsert_worker", **worker, max_num_batched_tokens=2048)

    def select(self, prompt: list[int]) -> dict[str, Any]:
        return self._call("select", token_ids=prompt)

    def blocks(self, prompt: list[int], replica: int) -> tuple[int, ...]:
        """How far the prompt reaches on the device, with memory, and with the disk too."""
        workers = self._call("overlap_scores", token_ids=prompt)["workers"]
        own = next((each for each in workers if each["worker_id"] == replica), {})
        return tuple(own.get(f"{tier}_blocks", 0) for tier in ("device", "host_pinned", "disk"))

    def close(self) -> None:
        self._service.shutdown()

    def _call(self, name: str, **fields: object) -> dict[str, Any]:
        async def call() -> dict[str, Any]:
            return dict(await getattr(self._service, name)({"model_name": "model", **fields}))

        return asyncio.run(call())


def publishing(endpoint: str) -> list[str]:
    """vLLM binds an address only if it has a wildcard, or is a file."""
    return [
        "--kv-events-config",
        json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint}),
    ]


def measure(arguments: argparse.Namespace) -> Results:
    results = Results(f"{arguments.chats} chats of {arguments.rounds} turns, on two replicas")
    first_token = results.group("First token, after a chat's first turn", "s")
    cached = results.group("Prompt tokens that hit, after a chat's first turn", "%")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        endpoints = [f"ipc://{folder}/events-{free_port()}" for _ in range(2)]

        def start(endpoint: str) -> Engine:
            flags = [
                "--max-model-len",
                "2048",
                "--num-gpu-blocks-override",
                "18",
            ]  # About two chats.
            flags += ["--dtype", arguments.dtype, *publishing(endpoint)]
            log, settings = folder / f"{endpoint[-5:]}.log", {"cpu_size": "1GiB", "disk_size": 0}
            return stack.enter_context(Engine(arguments.model, settings, log, flags, ONE_CORE))

        with ThreadPoolExecutor(2) as threads:
            engines = list(threads.map(start, endpoints))
        stack.callback((router := Dynamo(endpoints)).close)
        routes: dict[str, Callable[[int, list[int]], int]] = {
            "round-robin": lambda number, _: number % 2,
            "Dynamo": lambda _, prompt: int(router.select(prompt)["worker_id"]),
        }
        for name, route in routes.items():
            say(name)
            texts, chats = random.Random(name), [list[int]() for _ in range(arguments.chats)]
            order = list(range(arguments.chats)) * arguments.rounds
            random.Random(0).shuffle(order)
            hit = asked = 0
            for number, chat in enumerate(map(chats.__getitem__, order)):
                returns = bool(chat)
                chat += [texts.randrange(100, 900) for _ in range(256)]
                answer = engines[route(number, chat)].complete(chat, 4)
                if returns:
                    first_token.add(name, answer.first_token_seconds)
                    hit, asked = hit + answer.cached_tokens, asked + len(chat)
                chat += answer.tokens
                time.sleep(0.1)
            cached.add(name, 100 * hit / asked)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--chats", type=int, default=6)
    run_alone(add_benchmark(parser, measure, rounds=4))
