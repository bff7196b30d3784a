"""Every benchmark that the docs cite runs to its end, at a tiny size. No figure is judged here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import systems
from tests.engine.models import save_model, save_tokenizer

ROOT = Path(__file__).parents[2]
ONE_ROUND = "--rounds 1"
TINY_MODEL = "--model MODEL --dtype float32"

# By the words after `python -m benchmarks.`: the arguments, and a row of the output.
BENCHMARKS = {
    "curve": ("--requests 50", "disk 4x"),
    "hooks": (ONE_ROUND, "all save"),
    "index": (f"--files 1000 --entries 1000 {ONE_ROUND}", "1,000 chunks"),
    "peers store": (f"--chunk-kib 64 --mib 1 --read-percent 50 {ONE_ROUND}", "fs_native"),
    "remote_tiers": (f"--chunk-kib 64 --mib 1 --read-percent 50 {ONE_ROUND}", "UCM"),
    "soak": (f"--seconds 0.2 --protected {ONE_ROUND}", "Values asked for"),
    "tails": ("--chats 2", "with tails"),
}
WITH_ENGINES = {
    "audit": ("--model MODEL --batches 2", "one other token"),
    "handover": (f"{TINY_MODEL} --tokens 513 {ONE_ROUND}", "and all after it"),
    "load": ("--requests 10 --rates 20 --documents 6 --chats 6 --tokens 512", "LMCache"),
    "peers ttft": (f"{TINY_MODEL} --tokens 513 --documents 2 {ONE_ROUND}", "LMCache from disk"),
    "routing": (f"{TINY_MODEL} --chats 2 --rounds 2", "Dynamo"),
    "steps": ("--tokens 1792", "sync_load_budget 0, UCM's hit"),
    "streaming": (f"--tokens 513 {ONE_ROUND}", "UCM from disk: 512 cached tokens"),
    "sync_budget": (f"--tokens 256 {ONE_ROUND}", "the neighbour's longest wait"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tokenizer(save_model(folder, dtype=torch.float32, vocab_size=30_000))
    return str(folder)


@pytest.fixture(scope="module")
def environment():
    """It has the peers and Dynamo's router."""
    variables = os.environ | {"XDG_CACHE_HOME": str(systems.HOME.parents[1])}
    python312 = systems.conda("python", "python=3.12", "pip") / "python"
    install = ROOT / "benchmarks/peers/install"
    subprocess.run([install], env=variables | {"PYTHON312": str(python312)}, check=True)
    return variables | {"PYTHONPATH": str(systems.pip("dynamo", "ai-dynamo-runtime==1.6.1"))}


def test_no_cited_benchmark_is_left_out():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text() for page in pages)
    cited = set(re.findall(r"python -m benchmarks\.(peers \w+|\w+)", text))
    assert cited == BENCHMARKS.keys() | WITH_ENGINES.keys()


@pytest.mark.parametrize(
    "name", [*BENCHMARKS, *(pytest.param(name, marks=pytest.mark.engine) for name in WITH_ENGINES)]
)
def test_it_runs_and_reports(name, model, environment):
    arguments, row = (BENCHMARKS | WITH_ENGINES)[name]
    words = [
        model if word == "MODEL" else word for word in f"benchmarks.{name} {arguments}".split()
    ]
    launcher = ["tests.cited.launch"] if name in WITH_ENGINES else []
    command = [sys.executable, "-m", *launcher, *words]
    assert row in subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
