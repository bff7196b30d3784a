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
from importlib import import_module
from pathlib import Path
from typing import Any

from ucm.bench.engine import ONE_CORE, VllmServer, free_port
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.results import Results
from ucm.cli.bench import add_benchmark, run_alone
from ucm.output import progress

BLOCK_TOKENS = 128  # This is the block size of vLLM's CPU engine.


class Dynamo:
    """Dynamo's selection service, run in this process.

    `endpoints` has the address of each replica's KV events. A replica's number is its index there.
    """

    def __init__(self, endpoints: Sequence[str]) -> None:
        self._service = import_module("dynamo._core").SelectionService(indexer_threads=1)
        for number, endpoint in enumerate(endpoints):
            self._call(
                "upsert_worker",
                worker_id=number,
                endpoint=f"http://127.0.0.1/{number}",
                kv_events_endpoint=endpoint,
                block_size=BLOCK_TOKENS,
                max_num_batched_tokens=2048,
            )

    def select(self, prompt: list[int]) -> dict[str, Any]:
        """Dynamo's decision for `prompt`, in which "worker_id" is the replica's number."""
        return self._call("select", token_ids=prompt)

    def blocks(self, prompt: list[int], replica: int) -> tuple[int, ...]:
        """The blocks of `prompt` that a replica has on its device, with memory, and with disk."""
        workers = self._call("overlap_scores", token_ids=prompt)["workers"]
        own: dict[str, int] = next((each for each in workers if each["worker_id"] == replica), {})
        return tuple(own.get(f"{tier}_blocks", 0) for tier in ("device", "host_pinned", "disk"))

    def close(self) -> None:
        self._service.shutdown()

    def _call(self, name: str, **fields: object) -> dict[str, Any]:
        async def call() -> dict[str, Any]:
            return dict(await getattr(self._service, name)({"model_name": "model", **fields}))

        return asyncio.run(call())


def publishing(endpoint: str) -> list[str]:
    """The flags that make vLLM publish its KV events at `endpoint`.

    vLLM binds the address only if it has a wildcard or is a file, and otherwise connects to it.
    """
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

        def start(endpoint: str) -> VllmServer:
            # vLLM's own cache holds about two chats.
            flags = ["--max-model-len", "2048", "--num-gpu-blocks-override", "18"]
            flags += ["--dtype", arguments.dtype, *publishing(endpoint)]
            log = folder / f"{endpoint[-5:]}.log"
            settings = {"cpu_size": "1GiB", "disk_size": 0}
            return stack.enter_context(VllmServer(arguments.model, settings, log, flags, ONE_CORE))

        with ThreadPoolExecutor(2) as threads:
            engines = list(threads.map(start, endpoints))
        router = Dynamo(endpoints)
        stack.callback(router.close)
        # A route takes a request's number and its prompt, and returns the replica's number.
        routes: dict[str, Callable[[int, list[int]], int]] = {
            "round-robin": lambda number, _: number % 2,
            "Dynamo": lambda _, prompt: int(router.select(prompt)["worker_id"]),
        }
        for name, route in routes.items():
            texts = random.Random(name)  # Each route gets other texts, so that it starts cold.
            chats: list[list[int]] = [[] for _ in range(arguments.chats)]
            order = list(range(arguments.chats)) * arguments.rounds
            random.Random(0).shuffle(order)
            hit = 0
            asked = 0
            for number, index in enumerate(progress(order, name)):
                chat = chats[index]
                is_first_turn = not chat
                chat += [texts.randrange(100, 900) for _ in range(256)]
                answer = engines[route(number, chat)].complete(chat, 4)
                if not is_first_turn:
                    first_token.add(name, answer.first_token_seconds)
                    hit += answer.cached_tokens
                    asked += len(chat)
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
