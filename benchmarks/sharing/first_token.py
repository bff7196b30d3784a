"""The first token of a prompt that another real engine has computed, by each way to get its KV."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers.lmcache_server import ENVIRONMENT, LmCache
from tests.fleet.servers import Valkey
from ucm.bench.engine import VllmServer, free_port
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.private_store import end_with_store
from ucm.bench.results import BenchmarkError, Results, say
from ucm.bench.ttft import random_tokens
from ucm.cli.common import Commands

Start = Callable[..., VllmServer]
Pair = tuple[VllmServer, VllmServer]  # The engine that computes a prompt, and the one that hits.

SETTLE_SECONDS = 1.5  # Every cache gets this long to finish its saves.


def add_to(benchmarks: Commands) -> None:
    parser = benchmarks.add_parser("ttft", help=__doc__)
    parser.set_defaults(run=_run)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=4097)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ways", default="peer,valkey,lmcache", help="each takes two engines")


def _run(arguments: argparse.Namespace) -> None:
    results = Results(f"{arguments.model}, {arguments.tokens} tokens")
    first_token = results.group("First token", "s")
    added = results.group("Beyond the same engine's own hit", "s")
    flags = ["--max-model-len", str(arguments.tokens + 255), "--gpu-memory-utilization", "0.12"]
    flags += ["--dtype", arguments.dtype]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(settings: Any, log: Path, more: Any = (), variables: Any = None) -> VllmServer:
            engine = VllmServer(arguments.model, settings, log, [*flags, *more], variables)
            stack.callback(engine.kill)
            return engine

        ways: dict[str, tuple[str, Callable[..., Pair]]] = {
            "peer": ("UCM from a peer", partial(_start_ucm, setting="peer_directory")),
            "valkey": ("UCM through Valkey", partial(_start_ucm, setting="remote_url")),
            "lmcache": ("LMCache from a peer", _start_lmcache),
        }
        pairs = {}
        for way in arguments.ways.split(","):
            name, start_pair = ways[way]
            say(f"Starting two engines: {name}")
            (folder / way).mkdir()
            pairs[name] = start_pair(stack, start, folder / way)
        for number in range(arguments.rounds + 1):
            for name, (first, second) in pairs.items():
                prompt = random_tokens(arguments.tokens, number)
                first.complete(prompt, 1)
                time.sleep(SETTLE_SECONDS)
                hit = second.complete(prompt, 1)
                time.sleep(SETTLE_SECONDS / 3)
                own = second.complete(prompt, 1)
                if hit.cached_tokens < arguments.tokens - 256 or not hit.same_as(own):
                    raise BenchmarkError(f"{name}: {hit.cached_tokens} tokens hit, or wrong ones")
                say(f"{name}: {hit.first_token_seconds:.3f} s")
                if number:  # The first round only warms the engines and their connections up.
                    first_token.add(name, hit.first_token_seconds)
                    added.add(name, hit.first_token_seconds - own.first_token_seconds)
    print(results.table())


def _start_ucm(stack: ExitStack, start: Start, folder: Path, setting: str) -> Pair:
    settings = {
        "cpu_size": "1GiB",
        "disk_size": 0,
        setting: stack.enter_context(Valkey(folder)).url,
    }
    if setting == "peer_directory":
        settings["peer_address"] = "127.0.0.1"
    first, second = (start(settings, folder / name) for name in ("first", "second"))
    end_with_store(stack, first)
    end_with_store(stack, second)
    return first, second


def _start_lmcache(stack: ExitStack, start: Start, folder: Path) -> Pair:
    """Start two of LMCache's servers in its peer mode, with their coordinator and engines."""
    port = str(free_port())
    command = [sys.executable, "-m", "lmcache.v1.mp_coordinator", "--host", "127.0.0.1"]
    log = stack.enter_context((folder / "coordinator").open("wb"))
    variables = os.environ | ENVIRONMENT
    coordinator = subprocess.Popen(
        [*command, "--port", port], env=variables, stdout=log, stderr=log
    )
    stack.callback(coordinator.kill)
    engines = []
    for name in ("first", "second"):
        flags = ["--coordinator-url", f"http://127.0.0.1:{port}"]
        flags += ["--coordinator-advertise-ip", "127.0.0.1"]
        flags += ["--p2p-advertise-url", f"127.0.0.1:{free_port()}"]
        cache = LmCache(memory_gib=1, peer_flags=flags)
        stack.callback(cache.kill)
        (folder / name).mkdir()
        engines.append(cache.start(start, folder / name, "memory"))
    return engines[0], engines[1]
