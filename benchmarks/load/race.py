"""Gives each contestant an engine of its own, and replays the same requests to them in turns."""

import io
import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.load.curves import COMPUTED, LOADED, OWN, Point
from benchmarks.load.traffic import PIECE_TOKENS, Request, Traffic
from benchmarks.peers import QUIET
from ucm.bench.engine import VllmServer
from ucm.bench.results import BenchmarkError, say
from ucm.bench.ttft import BLOCK_TOKENS, QUIET_SECONDS, CacheContestant

PLAIN = "no connector"


@dataclass
class Setup:
    model: str
    dtype: str
    traffic: Traffic
    device_tokens: int  # What vLLM's own cache holds.
    first_token_ms: int  # The goal, with `per_token_ms`: a request's mean time between tokens.
    per_token_ms: int


class Race:
    def __init__(
        self, setup: Setup, caches: Sequence[CacheContestant], scratch: Path, stack: ExitStack
    ) -> None:
        self._setup, self._caches, self._scratch, self._stack = setup, caches, scratch, stack
        self._turn = 0
        say("Starting vLLM without a connector")
        self.engines = {PLAIN: self._start_engine(None, scratch / "log")}
        for cache in caches:
            say(f"Starting vLLM with {cache.name}")
            (folder := scratch / cache.name).mkdir()
            stack.callback(cache.kill)
            self.engines[cache.name] = cache.start(self._start_engine, folder, "memory")
        self.replies: dict[str, list[str]] = {name: [] for name in self.engines}

    def warm_up(self) -> None:
        """Fills the caches. Without a connector only the last prompts stay, so it gets only those.
        Then a few requests that do not count take each engine down every path for a first time."""
        prompts = self._setup.traffic.warm_up()
        last: list[Request] = []
        for request in reversed(prompts):
            if sum(each["input_length"] for each in last) < self._setup.device_tokens:
                last.insert(0, request)
        trial = self._setup.traffic.take(6, rate=4)
        for name, engine in self.engines.items():
            say(f"Warming up {name}")
            self._replay(engine, last if name == PLAIN else prompts, "--max-concurrency", "1")
            self._replay(engine, trial)

    def measure(self, requests: int, rate: float, points: Mapping[str, Point]) -> None:
        """Adds one round to each contestant's point. Another one begins each time."""
        trace, names = self._setup.traffic.take(requests, rate), list(self.engines)
        self._turn = (self._turn + 1) % len(names)
        for name in names[self._turn :] + names[: self._turn]:
            engine, point = self.engines[name], points[name]
            before = _prompt_tokens(engine)
            result = self._replay(engine, trace)
            tokens = _prompt_tokens(engine) - before
            if name == PLAIN and tokens[OWN] > 0.75 * tokens.total():
                raise BenchmarkError("vLLM's own cache holds nearly all of this traffic")
            if name != PLAIN and not tokens[LOADED]:
                raise BenchmarkError(f"{name} had no hit at {rate:g} requests a second")
            point.count_tokens(tokens)
            point.first_tokens += result["ttfts"]
            point.between_tokens += [gap for gaps in result["itls"] for gap in gaps]
            point.within_goal += round(result["request_goodput"] * result["duration"])
            point.duration += result["duration"]
            self.replies[name] += result["generated_texts"]
            say(f"{name}, {rate:g} a second: first token p50 {result['median_ttft_ms']:.0f} ms")

    def _replay(self, engine: VllmServer, trace: list[Request], *flags: str) -> dict[str, Any]:
        """`vllm bench serve`, in this process. That saves importing vLLM each time, and only within
        one process does it turn a trace into the same tokens."""
        os.environ.update(QUIET, no_proxy="127.0.0.1")
        from vllm.benchmarks import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        setup, path = self._setup, self._scratch / "trace.jsonl"
        path.write_text("".join(json.dumps(request) + "\n" for request in trace))
        command = ["--base-url", engine.url, "--model", setup.model, "--temperature", "0"]
        command += ["--dataset-name", "timed_trace", "--dataset-path", str(path)]
        command += ["--timed-trace-chunk-hash-size", str(PIECE_TOKENS)]
        command += ["--num-prompts", str(len(trace)), "--save-detailed", "--disable-tqdm", *flags]
        command += ["--goodput", f"ttft:{setup.first_token_ms}", f"tpot:{setup.per_token_ms}"]
        serve.add_cli_args(parser := FlexibleArgumentParser())
        with redirect_stdout(io.StringIO()):
            result: dict[str, Any] = serve.main(parser.parse_args(command))
        if result["completed"] < len(trace):
            raise BenchmarkError(f"a request failed: {max(result['errors'])}")
        for cache in self._caches:  # So that no contestant's work runs into the next one's turn.
            cache.settle()
        time.sleep(QUIET_SECONDS)
        return result

    def _start_engine(
        self,
        settings: Mapping[str, Any] | None,
        log: Path,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> VllmServer:
        setup = self._setup
        blocks = setup.device_tokens // BLOCK_TOKENS + 1  # vLLM keeps one for itself.
        flags = ["--dtype", setup.dtype, "--max-model-len", str(setup.traffic.longest)]
        flags += ["--block-size", str(BLOCK_TOKENS), "--num-gpu-blocks-override", str(blocks)]
        flags += ["--gpu-memory-utilization", "0.25", *arguments]
        return self._stack.enter_context(VllmServer(setup.model, settings, log, flags, environment))


def _prompt_tokens(engine: VllmServer) -> Counter[str]:
    """So far, by vLLM's own count of where their KV came from."""
    name = "vllm:prompt_tokens_by_source_total"
    return Counter({s: int(engine.metric(name, f'source="{s}"')) for s in (OWN, LOADED, COMPUTED)})
