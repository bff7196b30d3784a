"""`ucm bench ttft`: time to first token on a real engine, without UCM and from each tier."""

import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

from ucm.bench.engine import Answer, Engine
from ucm.bench.results import BenchmarkError, Results, say
from ucm.bench.store import drop_from_page_cache
from ucm.settings import format_size

REPLY_TOKENS = 24
TURN_TOKENS = 60
OWN = "vLLM's own hit"


def random_tokens(count: int, seed: object) -> list[int]:
    choose = random.Random(str(seed))
    return [choose.randrange(100, 30000) for _ in range(count)]


def ask(engine: Engine, prompt: list[int], tier: str | None = None, tokens: int = 4) -> Answer:
    """Raises unless the hit comes from `tier` alone, where vLLM tells."""
    engine.complete([1, 2, 3], 2)  # vLLM's first request after a pause does work of its own.
    before = engine.hits()
    answer = engine.complete(prompt, tokens, ignore_eos=True)
    loaded = {name for name, count in engine.hits().items() if count > before[name]}
    if tier and engine.counts_tiers() and loaded != {tier}:
        raise BenchmarkError(f"expected a hit from {tier}, but UCM loaded from {loaded or 'none'}")
    return answer


def run(
    model: str,
    settings: Mapping[str, Any],
    folder: str,
    *,
    tokens: int,
    rounds: int,
    turns: bool = False,
    arguments: Sequence[str] = (),
) -> Results:
    """Two engines take turns: one without a connector, and one with UCM, which is killed and
    started again before the disk's rounds. vLLM's own cache is emptied before UCM's hits."""
    results = Results(f"{model}, {'chats' if turns else 'documents'} of {tokens} tokens")
    hits = results.group("First token of a hit", "s")
    misses, decoding = (
        results.group("First token of a miss", "s"),
        results.group("Decoding", "tokens/s"),
    )
    prompts = [random_tokens(tokens, number) for number in range(rounds)]
    arguments = ["--max-model-len", str(tokens + 255), *arguments]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "ucm-bench-", folder)))
        settings = {**settings, "disk_path": str(scratch / "disk")}

        def start(name: str, given: Mapping[str, Any] | None) -> Engine:
            say(f"Starting vLLM {name}")
            return stack.enter_context(Engine(model, given, scratch / name, arguments))

        def miss(engine: Engine, name: str, prompt: list[int]) -> Answer:
            engine.forget()
            answer = ask(engine, prompt, tokens=REPLY_TOKENS)
            misses.add(name, answer.first_token_seconds)
            decoding.add(name, (REPLY_TOKENS - 1) / (answer.seconds - answer.first_token_seconds))
            say(f"{name}: {answer.first_token_seconds:.3f} s")
            return answer

        plain, cached = start("without a connector", None), start("with UCM", settings)
        for tier in (None, "memory", "disk"):
            if tier == "disk":
                store = find_store(cached)
                beyond = format_size(store.memory_info().rss - _pool_rss(store))
                say("kill -9 for the engine's whole process group")
                cached.kill()
                await_exit(store)
                drop_from_page_cache(scratch)
                cached = start("with UCM", settings)
            for prompt in prompts:
                reply = miss(plain, "no connector", prompt)
                if not tier:
                    miss(cached, "UCM, which saves", prompt)
                    continue
                again = prompt + (reply.tokens + random_tokens(TURN_TOKENS, tier)) * turns
                cached.forget()
                own, hit = ask(plain, again), ask(cached, again, tier)
                if not hit.same_as(own) and hit.cached_tokens == own.cached_tokens:
                    raise BenchmarkError(f"a hit from {tier} changed the answer")
                hits.add(OWN, own.first_token_seconds)
                hits.add(f"UCM, from {tier}", hit.first_token_seconds)
    speed = misses.median("no connector") / hits.median("UCM, from disk")
    results.notes += [
        f"A hit had {hit.cached_tokens} cached tokens, and vLLM's own {own.cached_tokens}.",
        "Where those are equal, so were the answers' tokens and log-probabilities, bit for bit.",
        f"From disk after a restart, the first token came {speed:.0f} times sooner than cold.",
        f"The store's process took {beyond} beyond cpu_size.",
    ]
    return results


def find_store(engine: Engine) -> psutil.Process:
    children = psutil.Process(engine.process.pid).children(recursive=True)
    alive = (child for child in children if child.status() != psutil.STATUS_ZOMBIE)
    return next(child for child in alive if "ucm.store.server" in child.cmdline())


def await_exit(process: psutil.Process, timeout: float = 30) -> None:
    deadline = time.monotonic() + timeout
    try:
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise BenchmarkError("the store has outlived its engine")
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass


def _pool_rss(process: psutil.Process) -> int:
    return sum(region.rss for region in process.memory_maps() if "ucm-pool" in region.path)
