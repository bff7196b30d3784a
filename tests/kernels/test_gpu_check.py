"""`scripts/gpu-check`, rehearsed on the CPU."""

import json
import os
import re
import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from benchmarks.gpu_check import correctness
from benchmarks.gpu_check.rig import Rig
from ucm.bench.kernels import Workload
from ucm.kernels.transfer import transfers_for

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"


def with_dependencies(names):
    found, waiting = {}, list(names)
    while waiting:
        package = metadata.distribution(waiting.pop())
        if package.name not in found:
            found[package.name] = package
            needs = map(Requirement, package.requires or [])
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.mark.slow
def test_the_script_runs_with_only_what_it_says_it_needs(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    for package in with_dependencies(re.search("packages: (.*)", SCRIPT.read_text())[1].split()):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    python = tmp_path / "env/bin/python"
    environment = {"PATH": os.defpath, "PYTHON": python, "OUT": tmp_path}
    for absent in ("vllm", "zmq", "yaml", "msgspec", "psutil"):
        assert subprocess.run([python, "-c", f"import {absent}"], env=environment).returncode

    subprocess.run([SCRIPT, "--rehearse"], env=environment, check=True)

    report = json.loads((tmp_path / "gpu-check.json").read_text())
    assert set(report["checks"].values()) == {"ok"}
    names = {row["name"] for row in report["results"]}
    assert {"one large copy", "DMA into blocks", "2 processes: all"} <= names


def test_the_checks_notice_bytes_that_did_not_arrive():
    rig = Rig.rehearsal()
    case, transfers = rig.cases[0], transfers_for(rig.device)
    workload = Workload(case, torch.empty(2 * case.chunk_bytes, dtype=torch.uint8), rig.device)

    def moving(transfer, count):
        return lambda: transfer(workload.layout, workload.runs[:count], workload.pool, None)

    for saved, loaded, where in ((-1, None, "after a save"), (None, -1, "after a load")):
        save, load = moving(transfers.save, saved), moving(transfers.load, loaded)
        with pytest.raises(AssertionError, match=where):
            correctness.check_round_trip(rig, workload, save, load)
    transfers.load_for_model = lambda *_: lambda: 0.0
    with pytest.raises(AssertionError, match="the graph"):
        correctness.check_loads_before_a_graph(rig, workload, transfers)
