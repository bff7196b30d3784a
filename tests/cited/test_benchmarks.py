"""Every benchmark that the docs cite runs to its end, at a tiny size. No figure is judged here."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import systems
from tests.engine.models import save_model, save_tokenizer
from tests.engine.preloaded import as_a_script

ROOT = Path(__file__).parents[2]
ONE_ROUND = "--rounds 1"
TINY_MODEL = "--model MODEL --dtype float32"

# A key is what follows `python -m benchmarks.`. Its value holds the arguments, and a piece of text
# that the output must have.
BENCHMARKS = {
    "compression": (f"--model distilbert/distilgpt2 --tokens 256 --mib 1 {ONE_ROUND}", "stored in"),
    "curve": ("--requests 50", "disk 4x"),
    "hooks": (ONE_ROUND, "all save"),
    "index": (f"--files 1000 --entries 1000 {ONE_ROUND}", "1,000 chunks"),
    "peers store": (f"--chunk-kib 64 --mib 1 --read-percent 50 {ONE_ROUND}", "fs_native"),
    "remote_tiers": (f"--chunk-kib 64 --mib 1 --read-percent 50 {ONE_ROUND}", "UCM"),
    "sharing directory": ("--stores 2 --seconds 2", "an entry takes"),
    "sharing drain": ("--stores 2 --requests 40", "is drained"),
    "sharing hits": ("--stores 2 --requests 40", "stores that are peers"),
    "sharing read": (f"--chunk-mib 1 --chunks 4 --mooncake {ONE_ROUND}", "found and verified"),
    "sharing serve": (f"--chunk-mib 1 --chunks 16 {ONE_ROUND}", "while a peer reads"),
    "soak": (f"--seconds 0.2 --protected --peers {ONE_ROUND}", "Values asked for"),
    "tails": ("--chats 2", "with tails"),
}
WITH_ENGINES = {
    "audit": ("--model MODEL --batches 2", "one other token"),
    "handover": (f"{TINY_MODEL} --tokens 513 {ONE_ROUND}", "and all after it"),
    "load": ("--requests 10 --rates 20 --documents 6 --chats 6 --tokens 512", "LMCache"),
    "peers ttft": (f"{TINY_MODEL} --tokens 513 --documents 2 {ONE_ROUND}", "LMCache from disk"),
    "routing": (f"{TINY_MODEL} --chats 2 --rounds 2", "Dynamo"),
    "sharing ttft": (f"{TINY_MODEL} --tokens 513 --ways peer {ONE_ROUND}", "UCM from a peer"),
    "steps": ("--tokens 1792", "sync_load_budget 0, UCM's hit"),
    "streaming": (f"--tokens 513 {ONE_ROUND}", "UCM from disk: 512 cached tokens"),
    "sync_budget": (f"--tokens 256 {ONE_ROUND}", "the neighbour's longest wait"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tokenizer(save_model(folder, dtype=torch.float32, vocab_size=30_000))
    return str(folder)


@pytest.fixture(scope="module", autouse=True)
def _peers_and_dynamo():
    """Installs the other caches and Dynamo's router, and lets the benchmarks find them."""
    python312 = systems.conda("python", "python=3.12", "pip") / "python"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        patch.setenv("XDG_CACHE_HOME", str(systems.HOME.parents[1]))
        variables = os.environ | {"PYTHON312": str(python312)}
        subprocess.run([ROOT / "benchmarks/peers/install"], env=variables, check=True)
        patch.syspath_prepend(systems.pip("dynamo", "ai-dynamo-runtime==1.6.1"))
        yield


def test_no_cited_benchmark_is_left_out():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "".join(page.read_text() for page in pages)
    cited = set(re.findall(r"python -m benchmarks\.((?:peers|sharing) \w+|\w+)", text))
    assert cited == BENCHMARKS.keys() | WITH_ENGINES.keys()


def words_of(name, arguments, model):
    """The benchmark's module, followed by its arguments."""
    words = f"benchmarks.{name} {arguments}".split()
    return [model if word == "MODEL" else word for word in words]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_it_runs_and_reports(name, model):
    arguments, row = BENCHMARKS[name]
    command = [sys.executable, "-m", *words_of(name, arguments, model)]
    assert row in subprocess.check_output(command, text=True)


@pytest.mark.engine
@pytest.mark.parametrize("name", WITH_ENGINES)
def test_it_runs_on_engines_and_reports(name, model):
    """These run in pytest's own process, so that one fork server starts all of their engines."""
    arguments, row = WITH_ENGINES[name]
    words = words_of(name, arguments, model)
    with as_a_script(words) as output:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    assert row in output.getvalue()
