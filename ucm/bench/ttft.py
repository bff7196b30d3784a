"""`ucm bench ttft`: time to first token on a real engine, without a cache and from each tier."""

import fcntl
import os
import random
import secrets
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import psutil

from ucm import paging
from ucm.bench.engine import Answer, Engine, is_cpu_build
from ucm.bench.results import BenchmarkError, Results, say
from ucm.bench.store import drop_from_page_cache
from ucm.store import catalog, handshake, messages
from ucm.store.running import Store

REPLY_TOKENS = 64
TURN_TOKENS = 40
BLOCK_TOKENS = 128
QUIET_SECONDS = 1.2  # vLLM's processes spin for a second after a request.
GPU_MEMORY_UTILIZATION = 0.9  # Of all engines together.
OWN = "vLLM's own hit"

Start = Callable[..., Engine]  # Takes the settings, the log, more arguments and the environment.


class Cache(Protocol):
    """A contestant. benchmarks/peers has others."""

    name: str

    @property
    def tiers(self) -> Sequence[str]:
        """Memory first. The others are timed after a restart."""

    def start(self, start: Start, folder: Path, tier: str) -> Engine: ...

    def kill(self) -> None: ...

    def settle(self) -> None:
        """Wait for its saves."""

    def empty_memory(self) -> None: ...

    def hits(self) -> dict[str, int]:
        """Tokens so far, by tier."""


@dataclass
class Work:
    model: str
    tokens: int
    documents: int
    rounds: int
    turns: bool
    arguments: Sequence[str]


def random_tokens(count: int, seed: object) -> list[int]:
    choose = random.Random(str(seed))
    return [choose.randrange(100, 30000) for _ in range(count)]


def ask(
    engine: Engine,
    prompt: list[int],
    tier: str | None = None,
    tokens: int = 4,
    hits: Callable[[], dict[str, int]] | None = None,
    **options: Any,
) -> Answer:
    """Raises unless the hit comes from `tier` alone, where vLLM tells."""
    hits = hits or engine.hits
    before = hits()
    engine.complete([1, 2, 3], 2)  # vLLM's first request after a pause does work of its own.
    answer = engine.complete(prompt, tokens, ignore_eos=True, **options)
    loaded = {name for name, count in hits().items() if count > before[name]}
    if tier and engine.counts_tiers() and loaded != {tier}:
        raise BenchmarkError(f"expected a hit from {tier}, but it came from {loaded or 'none'}")
    return answer


def run(work: Work, caches: Sequence[Cache], folder: str) -> Results:
    """Each cache has an engine of its own, beside one without a connector, and they take turns.
    On the CPU, an engine's own cache holds one document, so each pushes out the one before. On a
    GPU it has vLLM's defaults but for its share of the card, and is emptied before each hit."""
    kind = "chats" if work.turns else "documents"
    results = Results(f"{work.model}, {work.documents} {kind} of {work.tokens} tokens")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "ucm-bench-", folder)))
        race = _Race(work, results, scratch.resolve(), stack, len(caches) + 1)
        race.prefill(caches)
        for tier in dict.fromkeys(tier for cache in caches for tier in cache.tiers):
            race.hit([cache for cache in caches if tier in cache.tiers], tier)
    return results


class _Race:
    def __init__(
        self, work: Work, results: Results, scratch: Path, stack: ExitStack, engines: int
    ) -> None:
        self._work, self._results, self._scratch, self._stack = work, results, scratch, stack
        self._engines: dict[str, Engine] = {}
        self._share_of_gpu = None if is_cpu_build() else GPU_MEMORY_UTILIZATION / engines
        self._known: list[tuple[list[int], Answer]] = []  # With the answer of vLLM's own hit.

    def prefill(self, caches: Sequence[Cache]) -> None:
        work, engines = self._work, self._engines
        first_token = self._results.group("First token of a miss", "s")
        decoding = self._results.group("Decoding after it", "tokens/s")
        say("Starting vLLM without a connector")
        plain = engines["no connector"] = self._start_engine(None, self._scratch / "log")
        for cache in caches:
            self._start(cache, "memory")
        for number in range(work.documents):
            prompt, names = random_tokens(work.tokens, number), list(engines)
            for name in names[number % len(names) :] + names[: number % len(names)]:
                time.sleep(QUIET_SECONDS)
                answer = ask(engines[name], prompt, tokens=REPLY_TOKENS)
                first_token.add(name, seconds := answer.first_token_seconds)
                decoding.add(name, (REPLY_TOKENS - 1) / (answer.seconds - seconds))
                say(f"{name}, miss: {seconds:.3f} s")
                for cache in caches:
                    cache.settle()
            prompt += (answer.tokens + random_tokens(TURN_TOKENS, "turn")) * work.turns
            self._known.append((prompt, ask(plain, prompt)))

    def hit(self, caches: Sequence[Cache], tier: str) -> None:
        restart = tier != "memory"
        group = self._results.group(f"First token from {tier}{', after a restart' * restart}", "s")
        for cache in caches if restart else ():
            cache.kill()
            self._start(cache, tier)
        for number in range(self._work.rounds):
            say(f"From {tier}, round {number + 1} of {self._work.rounds}")
            time.sleep(QUIET_SECONDS)
            group.add(
                OWN, ask(self._engines["no connector"], self._known[-1][0]).first_token_seconds
            )
            prompt, own = self._known[number % len(self._known)]
            for cache in caches:
                if restart:
                    cache.empty_memory()
                    drop_from_page_cache(self._scratch / cache.name)
                if self._share_of_gpu:
                    self._engines[cache.name].forget()
                time.sleep(QUIET_SECONDS)
                hit = ask(self._engines[cache.name], prompt, tier, hits=cache.hits)
                if hit.cached_tokens < self._work.tokens - 2 * BLOCK_TOKENS:
                    raise BenchmarkError(f"{cache.name} hit only {hit.cached_tokens} tokens")
                if hit.cached_tokens == own.cached_tokens and not hit.same_as(own):
                    raise BenchmarkError(f"{cache.name} changed the answer")
                group.add(cache.name, hit.first_token_seconds)
                if not number:
                    same = "and its answer bit for bit" * (hit.cached_tokens == own.cached_tokens)
                    tokens = f"{hit.cached_tokens} cached tokens, for vLLM's {own.cached_tokens}"
                    self._results.notes.append(f"{cache.name} from {tier}: {tokens} {same}".strip())
                cache.settle()
            if tier == "disk":
                group.add("the disk alone, for those bytes", self._read_alone(number))

    def _read_alone(self, number: int) -> float:
        """As many of UCM's files as a document has."""
        files = sorted((self._scratch / "UCM").rglob("*.ucm"))
        files = files[number % len(self._known) :: len(self._known)]
        buffers = [paging.allocate(file.stat().st_size) for file in files]
        drop_from_page_cache(self._scratch / "UCM")
        time.sleep(QUIET_SECONDS)
        with ThreadPoolExecutor(len(files)) as threads:
            began = time.perf_counter()
            list(threads.map(_read, files, buffers))
            return time.perf_counter() - began

    def _start(self, cache: Cache, tier: str) -> None:
        say(f"Starting vLLM with {cache.name}")
        (folder := self._scratch / cache.name).mkdir(exist_ok=True)
        self._stack.callback(cache.kill)
        self._engines[cache.name] = cache.start(self._start_engine, folder, tier)

    def _start_engine(
        self,
        settings: Mapping[str, Any] | None,
        log: Path,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> Engine:
        blocks = -(-(self._work.tokens + REPLY_TOKENS + TURN_TOKENS + 4) // BLOCK_TOKENS)
        flags = ["--max-model-len", str(blocks * BLOCK_TOKENS)]
        flags += ["--gpu-memory-utilization", str(self._share_of_gpu or 0.25)]
        if not self._share_of_gpu:
            flags += ["--block-size", str(BLOCK_TOKENS)]
            flags += ["--num-gpu-blocks-override", str(blocks + 1)]
        flags += [*self._work.arguments, *arguments]
        return self._stack.enter_context(
            Engine(self._work.model, settings, log, flags, environment)
        )


def _read(path: Path, buffer: memoryview) -> None:
    with path.open("rb", buffering=0) as file:
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        file.readinto(buffer)


class Ucm:
    name = "UCM"

    def __init__(self, cpu_size: str, remote_url: str = "") -> None:
        self.tiers = ["memory", "disk", *["remote"] * bool(remote_url)]
        self._settings = {"cpu_size": cpu_size, "namespace": f"bench {secrets.token_hex(8)}"}
        self._url = remote_url
        self._engine: Engine | None = None

    def start(self, start: Start, folder: Path, tier: str) -> Engine:
        disk = {"disk_size": 0} if tier == "remote" else {"disk_path": str(folder)}
        self._engine = start(
            self._settings | disk, folder / "log", (), {"UCM_REMOTE_URL": self._url}
        )
        self._store = find_store(self._engine)
        return self._engine

    def hits(self) -> dict[str, int]:
        assert self._engine
        return self._engine.hits()

    def kill(self) -> None:
        if self._engine:
            self._engine.kill()
            await_exit(self._store)
        self._engine = None

    def settle(self) -> None:
        time.sleep(0.1)
        assert self._engine
        store_of(self._engine).ask(messages.Flush())

    def empty_memory(self) -> None:
        assert self._engine
        empty_memory_tier(self._engine)


def empty_memory_tier(engine: Engine) -> None:
    store_of(engine).ask(messages.Erase(catalog.Choice(), pretend=False))


def store_of(engine: Engine) -> Store:
    """An engine's private store."""
    sockets = find_store(engine).net_connections("unix")
    (address,) = {str(s.laddr).replace("@", "\0", 1) for s in sockets} & {*handshake.find_servers()}
    return Store(address)


def find_store(engine: Engine) -> psutil.Process:
    """A private store is not the engine's child, but its last argument names who started it."""
    root = psutil.Process(engine.process.pid)
    starters = {str(process.pid) for process in (root, *root.children(recursive=True))}
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                command = process.cmdline()
                is_launcher = os.getsid(process.pid) == process.pid  # It is about to fork.
                if "ucm.store.server" in command and command[-1] in starters and not is_launcher:
                    return process
        time.sleep(0.05)
    raise BenchmarkError("the engine has no private store")


def end_with_store(stack: ExitStack, engine: Engine) -> None:
    """When `stack` closes, it kills the engine and waits for its private store. That outlives the
    engine, and writes to its folder until it ends."""
    stack.callback(await_exit, find_store(engine))
    stack.callback(engine.kill)


def await_exit(process: psutil.Process, timeout: float = 30) -> None:
    deadline = time.monotonic() + timeout
    try:
        # Its files stay open for as long as any of its threads lives.
        while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            if time.monotonic() > deadline:
                raise BenchmarkError("the store has outlived its engine")
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass
