"""`vllm bench serve` on real engines: without a connector, with UCM and with LMCache.

Chats and questions about shared documents arrive at random, at several rates. They need four times
the device's cache. `--agent-trace` replays coding agents in their place. All contestants get the
same requests, cores and host memory.

Run from the repository's root, after `benchmarks/peers/install lmcache`.
"""

import argparse
import operator
import signal
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.load.agents import AgentTraffic
from benchmarks.load.curves import Curves, Point
from benchmarks.load.race import PLAIN, Race, Setup
from benchmarks.load.traffic import REPLY_TOKENS, ChatsAndDocuments, Traffic
from benchmarks.peers import HOME
from benchmarks.peers.lmcache_server import LmCache
from ucm.bench.results import BenchmarkError
from ucm.bench.ttft import BLOCK_TOKENS, CacheContestant, Ucm
from ucm.cli.bench import add_benchmark, run_alone
from ucm.cli.common import whole_number

OVERSUBSCRIPTION = 4  # The working set, in device caches.
STAND_IN = "A Llama of 4 layers with seeded random weights"


def save_stand_in(folder: Path, positions: int) -> str:
    """Two cores prefill a real model too slowly for enough requests. This one has 32 KiB of KV for
    a token in float32."""
    import torch

    from tests.engine import models

    shape = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    shape |= {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": positions}
    models.save_tokenizer(models.save_model(folder, dtype=torch.float32, **shape))
    return str(folder)


def measure(arguments: argparse.Namespace) -> Curves:
    if not (HOME / "lmcache").is_dir():
        raise BenchmarkError("Run `benchmarks/peers/install lmcache` first.")
    traffic: Traffic
    if arguments.agent_trace:
        traffic = AgentTraffic(arguments.agent_trace, arguments.tokens)
        what = f"agents from {arguments.agent_trace.name}"
    else:
        traffic = ChatsAndDocuments(arguments.documents, arguments.chats, arguments.tokens)
        what = f"{arguments.documents} documents and {arguments.chats} chats"
    device_tokens = traffic.working_set // OVERSUBSCRIPTION // BLOCK_TOKENS * BLOCK_TOKENS
    if device_tokens < traffic.longest:
        raise BenchmarkError(
            "the device's cache would not hold one request: the traffic is too small"
        )
    caches: list[CacheContestant] = [Ucm(f"{arguments.cpu_gib}GiB"), LmCache(arguments.cpu_gib)]
    curves = Curves(
        f"{arguments.model or STAND_IN}, {arguments.dtype}: "
        f"{what} of up to {arguments.tokens} tokens"
    )
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory("", "ucm-bench-", arguments.disk_path)
        scratch = Path(stack.enter_context(folder)).resolve()
        model = arguments.model or save_stand_in(scratch / "model", traffic.longest)
        goal = (arguments.first_token_ms, arguments.per_token_ms)
        setup = Setup(model, arguments.dtype, traffic, device_tokens, *goal)
        race = Race(setup, caches, scratch, stack)
        race.warm_up()
        curves.points = {r: {name: Point() for name in race.engines} for r in arguments.rates}
        for _ in range(arguments.rounds):
            for rate, points in curves.points.items():
                race.measure(arguments.requests, rate, points)
    curves.notes += [
        f"The working set is {traffic.working_set} tokens, and the device holds {device_tokens}. "
        f"Each cache has {arguments.cpu_gib} GiB of memory, and a disk.",
        f"{arguments.requests * arguments.rounds} requests at each rate, with replies of "
        f"{REPLY_TOKENS} tokens.",
        f"The goal: a first token in {goal[0]} ms, then {goal[1]} ms a token.",
    ]
    for cache in caches:  # Another batch rounds differently, which can change a near tie.
        same = sum(map(operator.eq, race.replies[cache.name], plain := race.replies[PLAIN]))
        curves.notes.append(f"{cache.name}: {same} of {len(plain)} replies as without a connector.")
    return curves


def rates(text: str) -> list[float]:
    numbers = sorted({float(word) for word in text.split(",")})
    if not all(0.001 <= number <= 10_000 for number in numbers):
        raise argparse.ArgumentTypeError("a rate is from 0.001 to 10000 requests a second")
    return numbers


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.load",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", help="to serve, in place of a small one with random weights")
    parser.add_argument(
        "--agent-trace", type=Path, help="to replay, scaled down, in place of chats and documents"
    )
    parser.add_argument("--dtype", default="float32", help="vLLM's")
    parser.add_argument("--rates", type=rates, default="1,2,3,4", help="requests a second")
    for flag, least, default, about in [
        ("--requests", 10, 60, "at each rate, in a round"),
        ("--documents", 1, 16, "that the questions are about"),
        ("--chats", 1, 16, "that are open at a time"),
        ("--tokens", 512, 2048, "in a document, and in a chat at its end"),
        ("--first-token-ms", 1, 500, "the goal for a request's first token"),
        ("--per-token-ms", 1, 100, "the goal for the mean time between its tokens"),
        ("--cpu-gib", 1, 3, "of host memory for each cache; LMCache's is in /dev/shm"),
    ]:
        kind = partial(whole_number, least=least)
        parser.add_argument(flag, type=kind, default=default, help=about)
    parser.add_argument("--disk-path", default=".", help="to make a scratch folder in")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engines are ended too.
    run_alone(add_benchmark(parser, measure, rounds=1))


if __name__ == "__main__":
    main()
