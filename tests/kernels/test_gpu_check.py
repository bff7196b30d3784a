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
from torch.overrides import TorchFunctionMode

from benchmarks.gpu_check import correctness
from benchmarks.gpu_check.rig import Rig
from ucm import runtime
from ucm.bench.kernels import Workload
from ucm.kernels import host_memory
from ucm.kernels.device import transfers_for
from ucm.kernels.layout import CacheSlice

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


@pytest.mark.extended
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
    assert {"one large copy", "UCM's choice", "2 processes: all"} <= names


class OnePieceACopy(TorchFunctionMode):
    """Stands in for the driver's refusal of a copy that spans two registered pieces."""

    def __init__(self, pool):
        super().__init__()
        self._pool = pool.untyped_storage().data_ptr()

    def __torch_function__(self, function, types, arguments=(), options=None):
        for side in arguments if function in (torch.Tensor.to, torch.Tensor.copy_) else ():
            if torch.is_tensor(side) and side.untyped_storage().data_ptr() == self._pool:
                assert side.nbytes <= host_memory.PIECE
        return function(*arguments, **options or {})


def moving(move, workload, count=None):
    return lambda: move(
        [CacheSlice(workload.layout, workload.runs[:count])], workload.pool
    ).result()


def test_the_checks_never_copy_several_pieces_of_the_pool_at_once(monkeypatch):
    rig = Rig.rehearsal()
    case, transfers = rig.cases[0], transfers_for(rig.device)
    monkeypatch.setattr(host_memory, "PIECE", case.chunk_bytes)
    workload = Workload(case, torch.empty(2 * case.chunk_bytes, dtype=torch.uint8), rig.device)
    with OnePieceACopy(workload.pool):
        save, load = moving(transfers.save, workload), moving(transfers.load, workload)
        correctness.check_round_trip(rig, workload, save, load)
        correctness.check_loads_before_a_graph(rig, workload, transfers)
        with pytest.raises(AssertionError):
            workload.pool.to(rig.device)


def test_the_checks_notice_bytes_that_did_not_arrive():
    rig = Rig.rehearsal()
    case, transfers = rig.cases[0], transfers_for(rig.device)
    workload = Workload(case, torch.empty(2 * case.chunk_bytes, dtype=torch.uint8), rig.device)
    for saved, loaded, where in ((-1, None, "after a save"), (None, -1, "after a load")):
        save, load = (
            moving(transfers.save, workload, saved),
            moving(transfers.load, workload, loaded),
        )
        with pytest.raises(AssertionError, match=where):
            correctness.check_round_trip(rig, workload, save, load)
    transfers.load_for_model = lambda *_: runtime.finished(0.0)
    with pytest.raises(AssertionError, match="the graph"):
        correctness.check_loads_before_a_graph(rig, workload, transfers)
