"""Real prefillers and decoders behind the unchanged vllm-router.

Each engine reaches its store through `ucm serve`, so that the tests can change the storage under
the same engines, and so that restarts of a shared server are tested too.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
import torch

from tests.engine.models import save_model, save_tokenizer, tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import PLAIN_CHAT, close, prefill
from tests.fleet.servers import Valkey
from tests.waiting import settles_at, until
from ucm.bench.engine import Router
from ucm.store import Client

pytestmark = pytest.mark.engine

BLOCK = 128
ARGUMENTS = ["--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "8"]
ARGUMENTS += ["--max-num-batched-tokens", "512", "--served-model-name", "tiny"]
ARGUMENTS += PLAIN_CHAT
_seeds = count(1000)


class Fleet:
    """Two hosts: one with the prefillers, and one with the decoders."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.stores = []
        stack.callback(self.stop_stores)
        model = save_model(folder / "model", dtype=torch.float32)
        save_tokenizer(model)

        def start(role, ranks):
            settings = {"server": str(folder / f"{role}.sock"), "load_timeout": 3}
            arguments = [*ARGUMENTS, "--tensor-parallel-size", str(ranks)]
            log = folder / f"{next(_seeds)}.log"
            return stack.enter_context(
                PreloadedEngine(str(model), settings, log, arguments, role=role)
            )

        with ThreadPoolExecutor(2) as threads:  # A start keeps only one core busy.
            engines = list(threads.map(start, ["kv_producer", "kv_consumer"] * 2, [1, 1, 2, 1]))
        self.prefillers = engines[::2]
        self.decoders = engines[1::2]
        self.router = stack.enter_context(Router(self.prefillers, self.decoders, folder / "router"))

    def use(self, *storage):
        """Replaces each host's store by one with these flags, and waits until all engines hit."""
        self.stop_stores()
        for role in ("kv_producer", "kv_consumer"):
            command = [sys.executable, "-m", "ucm", "serve", "--cpu-size", "128MiB", *storage]
            self.stores.append(
                subprocess.Popen([*command, "--server", self.folder / f"{role}.sock"])
            )
        for engine in (*self.prefillers, *self.decoders):
            until(lambda engine=engine: self._caches(engine))

    def stop_stores(self):
        while self.stores:
            self.stores[-1].kill()
            self.stores.pop().wait()

    def flush(self, prefiller):
        """Waits for the prefiller's saves, which may end after its reply."""
        prefiller.forget()
        with Client(server=self.folder / "kv_producer.sock", load_timeout=60) as store:
            assert store.flush()

    def alone(self, prompt):
        """The answer of a single engine, with nothing cached."""
        return self.decoders[0].complete(prompt, 6, cache_salt=f"alone {next(_seeds)}")

    def decode(self, prompt, params):
        """Returns a decoder's answer, and the tokens that it loaded. Those are taken from its
        metrics, because its reply has the prefiller's cached tokens."""
        decoder = self.decoders[0]
        before = sum(decoder.hits().values())
        answer = decoder.complete(prompt, 6, kv_transfer_params=params)
        return answer, sum(decoder.hits().values()) - before

    @contextmanager
    def decoder_loads(self, tier, tokens):
        """Asserts that the decoders load that many tokens from that tier meanwhile. It reads their
        metrics, because the router reports the prefiller's cached tokens."""
        before = sum((Counter(decoder.hits()) for decoder in self.decoders), Counter())
        yield
        after = sum((Counter(decoder.hits()) for decoder in self.decoders), Counter())
        assert after - before == {tier: tokens}

    def _caches(self, engine):
        prompt = tokens(BLOCK + 1, next(_seeds))
        engine.complete(prompt, 1)
        engine.forget()
        return engine.complete(prompt, 1).cached_tokens


@pytest.fixture(scope="module")
def fleet():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        fleet = Fleet(Path(folder), stack)
        yield fleet
        for engine in (*fleet.prefillers, *fleet.decoders):
            assert "unexpected error" not in engine.log.read_text()


@pytest.fixture(scope="module", params=["disk", "remote"])
def storage(fleet, request, tmp_path_factory):
    """The name of the tier that both hosts use, and a function that destroys that tier."""
    folder = tmp_path_factory.mktemp("storage")
    if request.param == "disk":
        fleet.use("--disk-path", folder / "kv")
        yield "disk", lambda: shutil.rmtree(folder / "kv", ignore_errors=True)
    else:
        with Valkey(folder) as valkey:
            fleet.use("--remote-url", valkey.url, "--disk-size", "0")
            yield "remote", valkey.kill


def routed(fleet, prompt):
    return fleet.router.complete(prompt, 6, model="tiny")


@pytest.mark.parametrize("length", [130, 768, 1500])
def test_the_decoder_computes_no_whole_block(fleet, storage, length):
    for _ in fleet.prefillers:  # The router gives them requests in turn.
        prompt = tokens(length, next(_seeds))
        with fleet.decoder_loads(storage[0], min(length // BLOCK * BLOCK, length - 1)):
            answer = routed(fleet, prompt)
        assert close(answer, fleet.alone(prompt))


def test_a_decoder_reports_the_prefillers_cached_tokens(fleet, storage):
    prompt = tokens(600, next(_seeds))
    for cached in (0, 512):
        params = prefill(fleet.prefillers[0], prompt)
        fleet.decoders[0].forget()
        loaded = sum(fleet.decoders[0].hits().values())
        answer = fleet.decoders[0].complete(prompt, 6, kv_transfer_params=params)
        assert sum(fleet.decoders[0].hits().values()) - loaded == 512
        assert answer.cached_tokens == cached


def test_concurrent_requests(fleet, storage):
    prompts = [tokens(140 + 97 * n, next(_seeds)) for n in range(12)]
    whole_blocks = sum(len(prompt) // BLOCK * BLOCK for prompt in prompts)
    with fleet.decoder_loads(storage[0], whole_blocks), ThreadPoolExecutor(12) as clients:
        answers = list(clients.map(lambda prompt: routed(fleet, prompt), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert close(answer, fleet.alone(prompt))


@pytest.mark.parametrize("stream", [False, True])
def test_chat(fleet, storage, stream):
    prompt = tokens(300, next(_seeds))
    message = {"role": "user", "content": " ".join(f"t{token}" for token in prompt)}
    body = {"model": "tiny", "messages": [message], "max_tokens": 6, "temperature": 0}
    body["stream"] = stream
    with (
        fleet.decoder_loads(storage[0], 256),
        fleet.router.open("/v1/chat/completions", body) as response,
    ):
        events = [json.loads(line.removeprefix(b"data: ")) for line in response if b"{" in line]
    deltas = [c["delta" if stream else "message"] for event in events for c in event["choices"]]
    assert "".join(delta.get("content") or "" for delta in deltas) == fleet.alone(prompt).text


def test_the_engines_of_one_host_share_their_chunks_in_memory(fleet, storage):
    one, two = fleet.prefillers
    prompt = tokens(513, next(_seeds))
    cold = one.complete(prompt, 6)
    one.forget()  # This waits for its saves.
    before = two.hits()
    hit = two.complete(prompt, 6)
    assert two.hits()["memory"] - before["memory"] == 512 and close(hit, cold)


def test_metrics_count_once_over_ranks_and_engines(fleet, storage):
    def readings():
        for engine in fleet.prefillers:  # An idle engine reports nothing.
            engine.complete([1], 1)
        time.sleep(0.5)
        named = [("asked_tokens_total", ""), ("hit_tokens_total", "")]
        named += [
            ("tier_bytes_total", f'operation="write",tier="{t}"') for t in ("memory", storage[0])
        ]
        return [sum(e.metric(f"ucm_{n}", label) for e in fleet.prefillers) for n, label in named]

    def steady_readings():
        first = readings()
        return first if readings() == first else None

    one, two = fleet.prefillers
    before = until(steady_readings)
    prompt = tokens(513, next(_seeds))
    two.complete(prompt, 1)
    two.forget()
    assert one.complete(prompt, 1).cached_tokens == 512
    # The factors are tokens, layers, K and V, heads, a head's size and the bytes of a float32.
    size = 512 * 4 * 2 * 2 * 64 * 4
    expected = [1024, 512, size, size + 2 * 4096]
    settles_at(readings, [then + more for then, more in zip(before, expected, strict=True)])


def test_with_the_storage_lost_the_decoder_still_answers_rightly(fleet, storage):
    prompt = tokens(600, next(_seeds))
    params = prefill(fleet.prefillers[0], prompt)
    fleet.flush(fleet.prefillers[0])
    storage[1]()
    answer, loaded = fleet.decode(prompt, params)
    assert params and not loaded and close(answer, fleet.alone(prompt))
    prompt = tokens(600, next(_seeds))
    assert close(routed(fleet, prompt), fleet.alone(prompt))


def test_with_the_prefiller_killed_the_decoder_still_answers_rightly(fleet, tmp_path):
    fleet.use("--disk-path", tmp_path)
    doomed = fleet.prefillers[1]
    prompt = tokens(2000, next(_seeds))
    # The prefiller will not live to reply, but its parameters are the same for any such prompt.
    params = prefill(doomed, tokens(2000, next(_seeds)))
    fleet.flush(doomed)
    with ThreadPoolExecutor() as client:
        known = set(tmp_path.glob("*/*/*.ucm"))
        # It gets only the start of the prompt, so some chunks are missing however late it dies.
        request = client.submit(prefill, doomed, prompt[:1800])
        while not set(tmp_path.glob("*/*/*.ucm")) - known:
            time.sleep(0.001)
        doomed.kill()
        with suppress(urllib.error.URLError, ConnectionError):
            request.result()
    answer, loaded = fleet.decode(prompt, params)
    assert 0 < loaded < 1920 and close(answer, fleet.alone(prompt))
    assert "late_handovers" in fleet.decoders[0].log.read_text()
