"""`vllm serve` with a real model, as a user runs it."""

import os
import re

import psutil
import pytest
import torch

from tests.engine.models import tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import ask
from ucm.bench.engine import ONE_CORE, EngineError, VllmServer
from ucm.bench.models import DEFAULT_MODEL
from ucm.bench.private_store import await_exit, find_store

pytestmark = pytest.mark.engine

MIB = 1 << 20
# Without AVX-512, bf16 is many times slower.
DTYPE = "auto" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "float32"


def test_a_prompt_that_one_engine_prefilled_is_answered_by_the_next_from_disk(tmp_path):
    settings = {"cpu_size": "128MiB", "disk_path": str(tmp_path / "kv"), "disk_size": "1 GB"}
    prompt = tokens(1025)
    shared_memory = set(os.listdir("/dev/shm"))

    def start(kind):
        arguments = ["--max-model-len", "2048", "--max-num-batched-tokens", "512", "--dtype", DTYPE]
        return kind(DEFAULT_MODEL, settings, tmp_path / "log", arguments, ONE_CORE)

    with start(PreloadedEngine) as engine:
        cold, loaded = ask(engine, prompt)
        assert (cold.cached_tokens, loaded) == (0, {})
        hit, loaded = ask(engine, prompt)
        assert loaded == {"memory": 1024} and hit.same_as(cold)
        (line,) = re.findall("UCM is on.*", engine.log.read_text())
        assert f"memory 128 MiB, disk 953.7 MiB in {tmp_path}/kv, native" in line

        store = find_store(engine)
        assert store.memory_info().rss < 128 * MIB + 150e6
        assert not store.net_connections("inet")
        processes = psutil.Process(engine.process.pid).children(recursive=True)
        engine.kill()
        for process in (*processes, store):
            await_exit(process)
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_memory if "ucm" in name]
    assert {file.suffix for file in (tmp_path / "kv").glob("*/*/*")} == {".ucm"}

    # This engine starts as a user's does: each of its processes is a new interpreter.
    with start(VllmServer) as engine:
        hit, loaded = ask(engine, prompt)
        assert (hit.cached_tokens, loaded) == (1024, {"disk": 1024}) and hit.same_as(cold)

        # This prompt is whole blocks, so vLLM computes its last token again, as in decoding.
        straight, _ = ask(engine, prompt[:1023], 5)
        for _ in range(2):
            hit, loaded = ask(engine, prompt[:1023] + straight.tokens[:1])
            assert loaded == {"memory": 1023}
            assert (hit.tokens, hit.logprobs) == (straight.tokens[1:], straight.logprobs[1:])

        # A chat's next turn hits on the reply too.
        first = tokens(120, seed=1)
        reply, _ = ask(engine, first, max_tokens=12)
        second = first + reply.tokens + tokens(5, seed=2)
        own = engine.complete(second, 4)
        hit, loaded = ask(engine, second)
        assert own.cached_tokens == 128 and loaded == {"memory": 128} and hit.same_as(own)

        # On SIGTERM vLLM kills its whole process tree. The store outlives that, and finishes.
        store = find_store(engine)
        policy = tmp_path / "kv/v1/policy"
        policy.unlink()
    await_exit(store)
    assert policy.exists()


def test_a_bad_setting_stops_start_up_with_its_name_and_the_cause(llama, tmp_path):
    arguments = ["--skip-tokenizer-init", "--max-model-len", "512"]
    with pytest.raises(EngineError, match="UCM setting cpu_size: 8 would be bytes; add a unit"):
        PreloadedEngine(str(llama), {"cpu_size": 8}, tmp_path / "log", arguments)
