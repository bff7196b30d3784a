"""The commands that check and time a card, rehearsed on the fake one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.fake_gpu import card
from tests.fake_gpu.serving import tiny_model
from ucm.bench import ttft

pytestmark = pytest.mark.engine

GPU_CHECK = Path(__file__).parents[2] / "scripts/gpu-check"
UNFINISHED = 3


@pytest.mark.timeout(2400)
def test_every_contestant_passes_the_check_of_engines(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "OUT": str(tmp_path)}
    command = [GPU_CHECK, "--engine", "--rehearse", "--keep", tmp_path / "kept"]
    while (status := subprocess.call(command, env=environment)) == UNFINISHED:
        pass
    report = json.loads((tmp_path / "gpu-engines.json").read_text())
    assert set(report["checks"].values()) == {"ok"} and status == 0
    hits = {row["name"] for row in report["results"] if "of a hit" in row["group"]}
    peers = {"OffloadingConnector", "SimpleCPUOffloadConnector"}
    assert hits == {"vLLM's own hit", "UCM", "UCM from disk", *peers}
    assert (tmp_path / "gpu-engines.png").stat().st_size


def test_the_native_engine_passes_the_check_of_transfers(tmp_path):
    environment = os.environ | card.environment() | {"PYTHON": sys.executable, "OUT": str(tmp_path)}
    subprocess.run([GPU_CHECK, "--rehearse"], env=environment, check=True)
    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert set(report["checks"].values()) == {"ok"}
    assert any("UCM's choice is native CUDA" in note for note in report["notes"])


def test_the_doctor_finds_the_native_engine():
    command = [Path(sys.executable).with_name("ucm"), "doctor"]
    environment = os.environ | card.environment()
    assert "native CUDA on cuda" in subprocess.check_output(command, env=environment, text=True)


def test_the_first_token_is_timed_with_vllms_defaults(tmp_path):
    """Only the flags that the fake card needs are added, so this calls the command's function."""
    model = tiny_model(tmp_path / "model", vocab_size=30_000)
    flags = [*card.VLLM_FLAGS, "-cc", json.dumps(card.NO_COMPILATION), "--max-num-seqs", "2"]
    work = ttft.TtftWorkload(
        str(model), 257, 1, 1, False, [*flags, "--max-num-batched-tokens", "512"]
    )
    with patch.dict(os.environ, card.environment()):
        results = ttft.run(work, [ttft.Ucm("64MiB")], str(tmp_path))
    for tier in ("memory", "disk"):
        hit = f"UCM from {tier}: 256 cached tokens, for vLLM's 256 and its answer bit for bit"
        assert hit in results.notes
