"""One `vllm serve`, with vLLM's default failure policy, under load and on storage that fails."""

import errno
import os
import random
import resource
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
import torch

from tests.engine.models import save_model, save_tokenizer, tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import ask, close, flush
from tests.hanging import hang
from tests.waiting import until
from ucm.bench.private_store import find_store
from ucm.store import chunk

pytestmark = pytest.mark.engine

MIB = 1 << 20
# Each tier is larger than the one above it. A pool within the device's size would hold little that
# the device lacks, and its hits would be accidents.
DEVICE_BLOCKS = 32  # A block is 2 MiB.
POOL = 128 * MIB
QUOTA = 200 * MIB
_seeds = count(100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "kv"


@pytest.fixture(scope="module")
def engine(folder):
    # The model is in float32, so that the shape of a batch moves a log-probability by little.
    # With these sizes a chunk is 4 MiB.
    sizes = {"num_key_value_heads": 4, "head_dim": 128}
    model = save_model(folder.parent / "model", dtype=torch.float32, **sizes)
    save_tokenizer(model)
    settings = {"cpu_size": POOL, "disk_path": str(folder), "disk_size": QUOTA}
    arguments = ["--dtype", "float32", "--max-model-len", "2048", "--max-num-seqs", "16"]
    arguments += ["--num-gpu-blocks-override", str(DEVICE_BLOCKS)]
    arguments += ["--max-num-batched-tokens", "512"]
    with PreloadedEngine(str(model), settings, folder.parent / "log", arguments) as engine:
        yield engine
        assert "unexpected error" not in engine.log.read_text()


def files(folder):
    return set(folder.glob("*/*/*.ucm"))


def size(file):
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def intact(file):
    with suppress(FileNotFoundError, chunk.Damaged):
        return chunk.verify(memoryview(file.read_bytes()), bytes.fromhex(file.stem))


def restart_store(engine):
    """Kills the store and waits for the next one, which starts with an empty memory tier."""
    find_store(engine).kill()
    await_store(engine)


def await_store(engine):
    """Waits until the engine has a store again, which a hit shows."""
    prompt = tokens(129, next(_seeds))
    until(lambda: ask(engine, prompt, 1)[1])


def on_disk_alone(engine, folder):
    """Puts a new prompt of three chunks on disk, and nowhere else.

    Returns the prompt, its answer without a cache, and its chunks' files in the prompt's order.
    """
    prompt = tokens(769, next(_seeds))
    chunks = []
    cold = engine.complete(prompt, 4, kv_transfer_params={"max_offload_tokens": 0})
    flush(engine)
    for length in (257, 513, 769):
        before = files(folder)
        ask(engine, prompt[:length], 1)
        flush(engine)
        (new,) = files(folder) - before
        chunks.append(new)
    restart_store(engine)
    return prompt, cold, chunks


def flip(file, _):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def swap(file, other):
    data = file.read_bytes()
    file.write_bytes(other.read_bytes())
    other.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "cut": lambda file, _: os.truncate(file, MIB + 1),
    "empty": lambda file, _: os.truncate(file, 0),
    "swapped": swap,
    "deleted": lambda file, _: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_a_shorter_hit_and_is_written_again(engine, folder, damage):
    prompt, cold, chunks = on_disk_alone(engine, folder)
    logged = len(engine.log.read_text())
    DAMAGE[damage](*chunks[1:])
    answer, loaded = ask(engine, prompt)
    assert loaded == {"disk": 256} and close(answer, cold)
    assert engine.log.read_text()[logged:].count(f"UCM recomputes {folder}") == 1
    until(lambda: intact(chunks[1]))
    answer, loaded = ask(engine, prompt)
    assert sum(loaded.values()) == 768 and close(answer, cold)


def test_a_folder_that_was_removed_comes_back(engine, folder):
    prompt, cold, chunks = on_disk_alone(engine, folder)
    # A rename is atomic. Deleting the files would race with the store, which may write its note.
    folder.rename(folder.with_name("gone"))
    answer, loaded = ask(engine, prompt)
    assert not loaded and close(answer, cold)
    until(lambda: files(folder) >= set(chunks))


def test_a_read_that_hangs_is_a_miss_and_the_disk_comes_back(engine, folder):
    prompt, cold, chunks = on_disk_alone(engine, folder)
    aside = folder / "aside"
    aside.hardlink_to(chunks[0])
    hang(chunks[0])
    answer, loaded = ask(engine, prompt)
    assert not loaded and close(answer, cold)
    assert "UCM leaves the disk out" in engine.log.read_text()
    with open(chunks[0], "wb"):  # Opening the pipe's other end lets the read go on.
        aside.rename(chunks[0])
    before = files(folder)
    ask(engine, tokens(257, next(_seeds)))
    until(lambda: files(folder) - before)
    restart_store(engine)
    answer, loaded = ask(engine, prompt)
    assert loaded == {"disk": 768} and close(answer, cold)


def test_what_a_disk_refused_is_written_when_it_works_again(engine, folder):
    store = find_store(engine)
    prompt = tokens(257, next(_seeds))
    store.rlimit(resource.RLIMIT_FSIZE, (2 * MIB, resource.RLIM_INFINITY))  # Writes end halfway.
    cold, _ = ask(engine, prompt)
    until(lambda: os.strerror(errno.EFBIG) in engine.log.read_text())
    answer, loaded = ask(engine, prompt)
    assert loaded == {"memory": 256} and close(answer, cold)
    before = files(folder)
    store.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    until(lambda: files(folder) - before)
    restart_store(engine)
    answer, loaded = ask(engine, prompt)
    assert loaded == {"disk": 256} and close(answer, cold)


def test_a_store_that_freezes_is_replaced(engine, folder):
    prompt, cold, _ = on_disk_alone(engine, folder)
    find_store(engine).send_signal(signal.SIGSTOP)
    other = tokens(300, next(_seeds))
    assert not ask(engine, other)[1]
    await_store(engine)
    answer, loaded = ask(engine, prompt)
    assert loaded == {"disk": 768} and close(answer, cold)
    assert "UCM recomputes for now: its store" in engine.log.read_text()


def test_junk_from_a_client_is_ignored_or_refused(engine, tmp_path):
    prompt = tokens(300, next(_seeds))
    cold, _ = ask(engine, prompt)
    nested = {}
    for _ in range(50):
        nested = {"a": [nested]}
    lure = {"disk_path": str(tmp_path / "lure"), "do_remote_prefill": True, "namespace": 5}
    for junk in ({}, lure, nested, {"x": "y" * MIB}, {"max_load_tokens": None}, "text", [1], 5):
        engine.forget()
        try:
            answer = engine.complete(prompt, 4, kv_transfer_params=junk)
        except urllib.error.HTTPError as refusal:
            assert refusal.code == 400 and not isinstance(junk, dict)
        else:
            assert answer.cached_tokens == 256 and close(answer, cold)
    assert not (tmp_path / "lure").exists()


def test_hundreds_of_overlapping_requests_with_disconnects(engine, folder):
    choose = random.Random(0)
    stems = [tokens(1024, next(_seeds)) for _ in range(14)]  # Their 224 MiB exceed the quota.
    prompts = [
        stem[:length] + tokens(9, next(_seeds)) for stem in stems for length in (300, 640, 1024)
    ]
    # A salt of its own makes each of these a run without any cache.
    expected = [engine.complete(p, 6, cache_salt=f"cold {n}") for n, p in enumerate(prompts)]
    assert not any(answer.cached_tokens for answer in expected)

    def send(index, disconnect_after):
        """Returns the bytes that are on disk after the request."""
        if disconnect_after is None:
            assert close(engine.complete(prompts[index], 6), expected[index])
        else:
            body = {"prompt": prompts[index], "max_tokens": 200, "stream": True}
            with engine.open("/v1/completions", body):
                time.sleep(disconnect_after)
        return sum(map(size, list(folder.glob("*/*/*"))))

    with ThreadPoolExecutor(24) as clients:
        for _ in range(4):
            before = engine.hits()
            indexes = [choose.randrange(len(prompts)) for _ in range(100)]
            waits = [choose.random() * 0.3 if choose.random() < 0.2 else None for _ in indexes]
            assert max(clients.map(send, indexes, waits)) <= 1.1 * QUOTA
            assert {t for t, n in engine.hits().items() if n > before[t]} == {"memory", "disk"}
    await_store(engine)  # The store still saves and hits.
    until(lambda: engine.metric("vllm:kv_cache_usage_perc") == 0)
    assert not engine.metric("vllm:request_success_total", 'finished_reason="error"')
    assert find_store(engine).memory_info().rss < POOL + 150e6
