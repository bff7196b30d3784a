"""A real `vllm serve` of whichever version is installed."""

import base64
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engine.forking import ForkingEngine
from tests.engine.models import save_model, save_tokenizer, tokens
from tests.sim.versions import MINOR, PATCH
from tests.waiting import until
from ucm.bench.engine import VllmServer
from ucm.bench.private_store import await_exit, find_store
from ucm.store import chunk

pytestmark = pytest.mark.engine

DTYPE, TOLERANCE = ("float32", 1e-3) if MINOR > 9 else ("float16", 0.05)
ARGUMENTS = ["--max-model-len", "1024", "--max-num-seqs", "8", "--dtype", DTYPE]
ARGUMENTS += ["--block-size", "128", "--enable-prefix-caching", "--enable-chunked-prefill"]
ARGUMENTS += ["--chat-template", "{{ messages[0]['content'] }}"]
ARGUMENTS += ["--chat-template-content-format", "string"]
EMBEDDINGS = MINOR >= 11
NO_PROMPT = "" if MINOR == 11 else None
ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind" if (MINOR, PATCH) > (11, 0) else "all|all"}
ENVIRONMENT["OMP_NUM_THREADS"] = "1"
PROMPTS = {name: tokens(769, seed) for seed, name in enumerate(["hit", "damage", "forge", "abort"])}


def chat(prompt, **options):
    """Only a chat's reply tells of cached tokens in every version."""
    message = {"role": "user", "content": " ".join(f"t{token}" for token in prompt)}
    return {"messages": [message], "max_tokens": 4, "temperature": 0, "logprobs": True} | options


def ask(engine, prompt):
    """Return the tokens that were cached, and the output."""
    reply = engine.post("/v1/chat/completions", chat(prompt, ignore_eos=True))
    steps = reply["choices"][0]["logprobs"]["content"]
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return cached, [step["token"] for step in steps], [step["logprob"] for step in steps]


def near(answer):
    """Allow for the rounding of another split of the prefill, or another number of ranks."""
    return answer[1], pytest.approx(answer[2], abs=TOLERANCE)


def forget(engine):
    """A reset fails if any block is still held, and older versions say so only in their log."""
    deadline, success = time.monotonic() + 20, "Successfully reset prefix cache"
    before = engine.log.read_text().count(success)
    while engine.log.read_text().count(success) == before:
        assert time.monotonic() < deadline
        engine.forget()
        time.sleep(0.1)


def embeddings(seed):
    torch.manual_seed(seed)
    torch.save(torch.randn(257, 128, dtype=torch.bfloat16), data := io.BytesIO())
    return {"prompt_embeds": base64.b64encode(data.getvalue()).decode()}


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """An engine whose disk another one has filled, with that one's answers and files."""
    folder = tmp_path_factory.mktemp("restart")
    model = save_model(folder / "model", dtype=torch.float32)
    save_tokenizer(model)
    settings = {"cpu_size": "64MiB", "disk_path": str(folder / "kv")}
    arguments = ARGUMENTS + ["--enable-prompt-embeds"] * EMBEDDINGS
    own, files, known = {}, {}, set()
    with ForkingEngine(str(model), settings, folder / "log", arguments, ENVIRONMENT) as engine:
        for name, prompt in PROMPTS.items():
            for count, length in enumerate((257, 513, 769), len(known) + 1):
                assert ask(engine, prompt[:length])[0] == length - 257
                deadline = time.monotonic() + 20  # The engine is idle: it must save by itself.
                while len(found := set(folder.glob("kv/*/*/*.ucm"))) < count:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
                files[name], known = [*files.get(name, []), *found - known], found
            own[name] = ask(engine, prompt)
        if EMBEDDINGS:
            own["embeddings"] = engine.complete(NO_PROMPT, 4, **embeddings(0))
        forget(engine)
        store = find_store(engine)
        engine.kill()
        await_exit(store)
    with VllmServer(str(model), settings, folder / "log", arguments, ENVIRONMENT) as engine:
        yield engine, own, files
        assert "unexpected error" not in engine.log.read_text()


def test_a_hit_after_a_restart_is_vllms_own_hit(restarted):
    engine, own, _ = restarted
    assert own["hit"][0] == 768
    assert ask(engine, PROMPTS["hit"]) == own["hit"]  # From disk: nothing else has it.
    forget(engine)
    assert ask(engine, PROMPTS["hit"]) == own["hit"]
    assert "patches: weight updates" in engine.log.read_text()
    if (MINOR, PATCH) > (11, 0):
        until(lambda: engine.metric("ucm_hit_tokens_total", 'tier="memory"') == 768)
        assert engine.metric("ucm_hit_tokens_total", 'tier="disk"') == 768
    else:
        # An engine logs its counts only now and then, and only while it takes steps.
        until(lambda: ask(engine, PROMPTS["hit"]) and "hits: disk 768" in engine.log.read_text())


def test_the_output_comes_from_the_stored_bytes(restarted):
    engine, own, files = restarted
    for file in files["forge"]:
        data = memoryview(bytearray(file.read_bytes()))
        data[chunk.HEADER_BYTES :] = bytes(len(data) - chunk.HEADER_BYTES)
        chunk.seal(data)
        file.write_bytes(data)
    forged = ask(engine, PROMPTS["forge"])
    assert forged[0] == 768 and forged[1:] != near(own["forge"])


def test_a_damaged_file_ends_the_hit(restarted):
    engine, own, files = restarted
    data = bytearray(files["damage"][1].read_bytes())
    data[len(data) // 2] ^= 1
    files["damage"][1].write_bytes(data)
    answer = ask(engine, PROMPTS["damage"])
    assert answer[0] == 256 and answer[1:] == near(own["damage"])
    assert "damaged_chunks=1" in engine.log.read_text()


def test_aborts_leave_no_block_behind_and_change_no_answer(restarted):
    engine, own, _ = restarted
    choose, prompt = random.Random(0), PROMPTS["abort"]

    def abort(seed, wait):
        body = chat(prompt + tokens(130, seed), max_tokens=100, ignore_eos=True, stream=True)
        with engine.open("/v1/chat/completions", body) as response:
            response.readline() if wait is None else time.sleep(wait)

    with ThreadPoolExecutor(6) as clients:
        for _ in range(6):
            waits = [None, 0, *(choose.random() ** 2 * 0.05 for _ in range(4))]
            list(clients.map(abort, [choose.random() for _ in waits], waits))
            forget(engine)
            assert ask(engine, prompt) == own["abort"]
            forget(engine)


if EMBEDDINGS:

    def test_prompt_embeddings_in_bf16_count_by_content(restarted):
        engine, own, _ = restarted
        assert not engine.complete(NO_PROMPT, 4, **embeddings(1)).cached_tokens
        hit, cold = engine.complete(NO_PROMPT, 4, **embeddings(0)), own["embeddings"]
        assert (cold.cached_tokens, hit.cached_tokens) == (0, 256)
        assert hit.tokens == cold.tokens and hit.logprobs == pytest.approx(cold.logprobs, abs=1e-3)


def test_two_ranks_read_what_one_wrote_and_write_their_own(restarted):
    first, own, _ = restarted
    folder = first.log.parent
    settings = {"cpu_size": "64MiB", "disk_path": str(folder / "kv")}
    arguments = [*ARGUMENTS, "--tensor-parallel-size", "2"]
    with VllmServer(
        str(folder / "model"), settings, folder / "two", arguments, ENVIRONMENT
    ) as engine:
        hit = ask(engine, PROMPTS["hit"])
        assert hit[0] == 768 and hit[1:] == near(own["hit"])
        prompt = tokens(257, seed=9)
        assert ask(engine, prompt)[0] == 0
        own_hit = ask(engine, prompt)
        forget(engine)
        assert ask(engine, prompt) == own_hit and own_hit[0] == 256
