"""`ucm bench ttft`: time to first token on a real engine, without a cache and from each tier."""

import fcntl
import math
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
from ucm.bench.engine import Completion, VllmServer, is_cpu_build
from ucm.bench.private_store import (
    await_exit,
    empty_memory_tier,
    find_store,
    store_of,
)
from ucm.bench.results import BenchmarkError, Results, say
from ucm.bench.store import drop_from_page_cache
from ucm.output import progress
from ucm.store import messages

REPLY_TOKENS = 64
TURN_TOKENS = 40  # The length of the message that begins a chat's next turn.
BLOCK_TOKENS = 128
QUIET_SECONDS = 1.2  # vLLM's processes spin for a second after a request.
GPU_MEMORY_UTILIZATION = 0.9  # All engines together take this fraction of the GPU's memory.
OWN = "vLLM's own hit"
NO_CONNECTOR = "no connector"

# This starts an engine. It takes UCM's settings or None, the log, more flags and more variables.
Start = Callable[..., VllmServer]


class CacheContestant(Protocol):
    """A KV cache that takes part in the race. `Ucm` is one, and benchmarks/peers has another."""

    name: str

    @property
    def tiers(self) -> Sequence[str]:
        """The names of its tiers. Memory comes first, and the others are timed after a restart."""

    def start(self, start: Start, folder: Path, tier: str) -> VllmServer:
        """Start an engine with this cache, to measure `tier`. Its files go into `folder`."""

    def kill(self) -> None:
        """End the engine and the cache's own processes, if they are running."""

    def settle(self) -> None:
        """Wait until its saves have reached every tier."""

    def empty_memory(self) -> None:
        """Empty its memory tier, so that the next hit comes from a lower one."""

    def hits(self) -> dict[str, int]:
        """A count for each tier, which grows with every hit from that tier."""

    def server(self) -> psutil.Process:
        """The cache's own process, which reads its lower tiers."""


@dataclass
class TtftWorkload:
    """What the engines are asked."""

    model: str
    tokens: int  # The length of each document.
    documents: int
    rounds: int  # The number of hits that are timed for each tier.
    turns: bool  # Whether a hit's prompt is the next turn of a chat, or the same document again.
    arguments: Sequence[str]  # More flags for vLLM.


def random_tokens(count: int, seed: object) -> list[int]:
    """A prompt of `count` tokens, which is the same for the same `seed`."""
    choose = random.Random(str(seed))
    return [choose.randrange(100, 30000) for _ in range(count)]


def ask(
    engine: VllmServer,
    prompt: list[int],
    tier: str | None = None,
    tokens: int = 4,
    hits: Callable[[], dict[str, int]] | None = None,
    **options: Any,
) -> Completion:
    """Complete `prompt` by `tokens` tokens, on an engine that has just been warmed up.

    With a `tier`, it raises unless the hit has come from that tier alone. The counts for that come
    from `hits`, or else from the engine. A vLLM that does not count by tier is not checked.
    """
    hits = hits or engine.hits
    before = hits()
    engine.complete([1, 2, 3], 2)  # vLLM's first request after a pause does work of its own.
    answer = engine.complete(prompt, tokens, ignore_eos=True, **options)
    loaded = {name for name, count in hits().items() if count > before[name]}
    if tier and engine.counts_tiers() and loaded != {tier}:
        raise BenchmarkError(f"expected a hit from {tier}, but it came from {loaded or 'none'}")
    return answer


def run(work: TtftWorkload, caches: Sequence[CacheContestant], folder: str) -> Results:
    """Time misses, and then hits from each tier. The caches keep their files under `folder`.

    Each cache has an engine of its own, beside one without a connector, and they take turns.
    vLLM's own prefix cache must not serve the hits. On the CPU it holds one document, so each
    pushes out the one before. On a GPU it has vLLM's defaults, except for the engine's fraction of
    the memory, and it is emptied before each hit.
    """
    kind = "chats" if work.turns else "documents"
    results = Results(f"{work.model}, {work.documents} {kind} of {work.tokens} tokens")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "ucm-bench-", folder)))
        race = _Race(work, results, scratch.resolve(), stack, len(caches) + 1)
        race.time_misses(caches)
        for tier in dict.fromkeys(tier for cache in caches for tier in cache.tiers):
            race.time_hits([cache for cache in caches if tier in cache.tiers], tier)
    return results


class _Race:
    """The engines of one run. `stack` ends them, and `engines` is how many there will be."""

    def __init__(
        self, work: TtftWorkload, results: Results, scratch: Path, stack: ExitStack, engines: int
    ) -> None:
        self._work = work
        self._results = results
        self._scratch = scratch
        self._stack = stack
        self._engines: dict[str, VllmServer] = {}
        self._gpu_fraction = None if is_cpu_build() else GPU_MEMORY_UTILIZATION / engines
        # Each prompt that should hit, with the answer that it gets from vLLM's own prefix cache.
        self._known: list[tuple[list[int], Completion]] = []

    def time_misses(self, caches: Sequence[CacheContestant]) -> None:
        """Start the engines, and give each every document, which also fills the caches."""
        first_token = self._results.group("First token of a miss", "s")
        decoding = self._results.group("Decoding after it", "tokens/s")
        say("Starting vLLM without a connector")
        self._engines[NO_CONNECTOR] = self._start_engine(None, self._scratch / "log")
        for cache in caches:
            self._start(cache, "memory")
        names = list(self._engines)
        for number in progress(range(self._work.documents), "Misses"):
            prompt = random_tokens(self._work.tokens, number)
            first = number % len(names)  # Another engine goes first for each document.
            for name in names[first:] + names[:first]:
                time.sleep(QUIET_SECONDS)
                answer = ask(self._engines[name], prompt, tokens=REPLY_TOKENS)
                seconds = answer.first_token_seconds
                first_token.add(name, seconds)
                decoding.add(name, (REPLY_TOKENS - 1) / (answer.seconds - seconds))
                say(f"{name}, miss: {seconds:.3f} s")
                for cache in caches:
                    cache.settle()
            if self._work.turns:
                prompt += answer.tokens + random_tokens(TURN_TOKENS, "turn")
            self._known.append((prompt, ask(self._engines[NO_CONNECTOR], prompt)))

    def time_hits(self, caches: Sequence[CacheContestant], tier: str) -> None:
        """Time each cache's hits from `tier`, beside those from vLLM's own prefix cache."""
        title = f"First token from {tier}"
        if tier != "memory":
            title += ", after a restart"
            for cache in caches:
                cache.kill()
                self._start(cache, tier)
        group = self._results.group(title, "s")
        cpu_seconds = dict.fromkeys(caches, 0.0)
        for number in progress(range(self._work.rounds), f"Hits from {tier}"):
            time.sleep(QUIET_SECONDS)
            # The engine without a connector is sure to hold only the prompt that it saw last.
            last_prompt, _ = self._known[-1]
            group.add(OWN, ask(self._engines[NO_CONNECTOR], last_prompt).first_token_seconds)
            prompt, own = self._known[number % len(self._known)]
            for cache in caches:
                self._forget(cache, tier)
                cpu_seconds[cache] -= _cpu_seconds(cache.server())
                hit = self._hit(cache, tier, prompt, own)
                cpu_seconds[cache] += _cpu_seconds(cache.server())
                group.add(cache.name, hit.first_token_seconds)
                if number == 0:
                    self._results.notes.append(f"{cache.name} from {tier}: {_compare(hit, own)}")
                cache.settle()
            if tier == "disk":
                group.add("the disk alone, for those bytes", self._read_alone(number))
        if tier == "disk":
            gib = self._work.rounds * sum(file.stat().st_size for file in self._files(0)) / 2**30
            cost = self._results.group("CPU time of the cache's server for them", "s/GiB")
            for cache, seconds in cpu_seconds.items():
                cost.add(cache.name, seconds / gib)

    def _forget(self, cache: CacheContestant, tier: str) -> None:
        """Empty everything that is faster than `tier`, and wait until the machine is idle."""
        # UCM reads a chunk back into memory when the device evicts it, so none may be left there.
        if self._gpu_fraction or tier != "memory":
            self._engines[cache.name].forget()
        if tier != "memory":
            cache.empty_memory()
            drop_from_page_cache(self._scratch / cache.name)
        time.sleep(QUIET_SECONDS)

    def _hit(
        self, cache: CacheContestant, tier: str, prompt: list[int], own: Completion
    ) -> Completion:
        """Make `prompt` hit in `tier`, and check the answer against `own`, from vLLM's own hit."""
        hit = ask(self._engines[cache.name], prompt, tier, hits=cache.hits)
        if hit.cached_tokens < self._work.tokens - 2 * BLOCK_TOKENS:
            raise BenchmarkError(f"{cache.name} hit only {hit.cached_tokens} tokens")
        # Hits of different lengths compute different tokens, and so may round differently.
        if hit.cached_tokens == own.cached_tokens and not hit.same_as(own):
            raise BenchmarkError(f"{cache.name} changed the answer")
        return hit

    def _files(self, number: int) -> list[Path]:
        """As many of UCM's files as one document has. Each `number` gets other ones, in turns."""
        files = sorted((self._scratch / "UCM").rglob("*.ucm"))
        return files[number % len(self._known) :: len(self._known)]

    def _read_alone(self, number: int) -> float:
        """The seconds that plain reads take for one document's files."""
        files = self._files(number)
        buffers = [paging.allocate(file.stat().st_size) for file in files]
        drop_from_page_cache(self._scratch / "UCM")
        time.sleep(QUIET_SECONDS)
        with ThreadPoolExecutor(len(files)) as threads:
            began = time.perf_counter()
            list(threads.map(_read, files, buffers))
            return time.perf_counter() - began

    def _start(self, cache: CacheContestant, tier: str) -> None:
        say(f"Starting vLLM with {cache.name}")
        folder = self._scratch / cache.name
        folder.mkdir(exist_ok=True)
        self._stack.callback(cache.kill)
        self._engines[cache.name] = cache.start(self._start_engine, folder, tier)

    def _start_engine(
        self,
        settings: Mapping[str, Any] | None,
        log: Path,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> VllmServer:
        longest_request = self._work.tokens + REPLY_TOKENS + TURN_TOKENS + 4
        blocks = math.ceil(longest_request / BLOCK_TOKENS)
        flags = ["--max-model-len", str(blocks * BLOCK_TOKENS)]
        flags += ["--gpu-memory-utilization", str(self._gpu_fraction or 0.25)]
        if not self._gpu_fraction:
            flags += ["--block-size", str(BLOCK_TOKENS)]
            flags += ["--num-gpu-blocks-override", str(blocks + 1)]
        flags += [*self._work.arguments, *arguments]
        return self._stack.enter_context(
            VllmServer(self._work.model, settings, log, flags, environment)
        )


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _compare(hit: Completion, own: Completion) -> str:
    text = f"{hit.cached_tokens} cached tokens, for vLLM's {own.cached_tokens}"
    if hit.cached_tokens == own.cached_tokens:
        text += " and its answer bit for bit"
    return text


def _read(path: Path, buffer: memoryview) -> None:
    with path.open("rb", buffering=0) as file:
        with suppress(OSError):  # Not every file system has O_DIRECT.
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        file.readinto(buffer)


class Ucm:
    """UCM as a `CacheContestant`. It has a remote tier if `remote_url` is given."""

    name = "UCM"

    def __init__(self, cpu_size: str, remote_url: str = "") -> None:
        self.tiers = ["memory", "disk"]
        if remote_url:
            self.tiers.append("remote")
        # A namespace of its own keeps out the chunks that earlier runs left in a remote tier.
        self._settings = {"cpu_size": cpu_size, "namespace": f"bench {secrets.token_hex(8)}"}
        self._url = remote_url
        self._engine: VllmServer | None = None

    def start(self, start: Start, folder: Path, tier: str) -> VllmServer:
        disk = {"disk_size": 0} if tier == "remote" else {"disk_path": str(folder)}
        self._engine = start(
            self._settings | disk, folder / "log", (), {"UCM_REMOTE_URL": self._url}
        )
        self._store = find_store(self._engine)
        return self._engine

    def hits(self) -> dict[str, int]:
        assert self._engine
        return self._engine.hits()

    def server(self) -> psutil.Process:
        return self._store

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
