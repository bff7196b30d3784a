"""The kernels on hardware that is not here: compiled for GPUs, and run on an emulated ARM."""

import hashlib
import os
import platform
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import triton

from tests.kernels.fakes import CUDA, FakeCudart
from ucm import runtime
from ucm.kernels import host_memory
from ucm.kernels.device import transfers_for
from ucm.kernels.layout import CacheSlice, Layout, Place

ROOT = Path(__file__).parents[2]


@pytest.mark.extended
@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_triton_compiles_to_16_byte_loads_and_stores(target, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_for", target]
    output = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    variants = output.split("\f")[:-1]
    assert len(variants) == 4
    for assembly in variants:
        if target == "gfx942":
            assert "global_load_dwordx4" in assembly and "load_ubyte" not in assembly
            assert set(re.findall(r"global_store_(\w+)", assembly)) == {"dwordx4"}
        else:
            assert "ld.global.v4.b32" in assembly and not re.search(r"ld\.global\.[bu]8", assembly)
            assert set(re.findall(r"st\.global\.(\S+)", assembly)) == {"v4.b32"}


def test_the_native_kernels_ptx_is_made_from_todays_sources():
    ptx = (ROOT / "ucm/kernels/move.ptx").read_text()
    names = re.search(r"from (.*)\. Do not edit", ptx)[1].split()
    digest = hashlib.sha256(b"".join((ROOT / name).read_bytes() for name in names)).hexdigest()
    assert digest in ptx, "Run scripts/build-ptx."
    widest = next(entry for entry in ptx.split(".entry ") if entry.startswith("ucm_move_16"))
    assert re.search(r"ld\S*\.v4\.[bu]32", widest) and re.search(r"st\S*\.v4\.[bu]32", widest)


@pytest.mark.parametrize("target", ["sm_70", "sm_80", "sm_90", "sm_100"])
def test_nvidias_assembler_takes_that_ptx_and_spills_nothing(target, tmp_path):
    ptxas = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    command = [
        ptxas,
        "-v",
        f"-arch={target}",
        ROOT / "ucm/kernels/move.ptx",
        "-o",
        tmp_path / "out",
    ]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert report.count(" 0 bytes stack frame") == 3


PROGRAM = r"""
#include <cstdio>
#include "move.h"
int main() {
  char cache[] = "ab..cd..ef..gh..", buffer[] = "--------";
  ucm::Plane plane{reinterpret_cast<int64_t>(cache), 8, 4, 2, 0};
  ucm::Run runs[] = {{1, 0, 2, 0, 4, 0}, {0, 0, 2, 0, 4, 2}};
  auto name = ucm::instruction_sets().front();
  ucm::move({&plane, 1, 2, 2, runs, 2, buffer, 8}, false, ucm::copy_for(name), 2);
  std::printf("%s %s", name.c_str(), buffer);
}
"""


@pytest.mark.cross
def test_the_native_kernel_builds_and_runs_on_arm(tmp_path):
    cross = platform.machine() != "aarch64"
    (tmp_path / "main.cpp").write_text(PROGRAM)
    sources = [tmp_path / "main.cpp", ROOT / "csrc/move.cpp", ROOT / "csrc/copy.cpp"]
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-static", "-pthread", f"-I{ROOT}/csrc"]
    compiler = "aarch64-linux-gnu-g++" if cross else "g++"
    subprocess.run([compiler, *flags, *sources, "-o", tmp_path / "main"], check=True)
    command = ["qemu-aarch64"] * cross + [tmp_path / "main"]
    assert subprocess.check_output(command, text=True) == "portable efghabcd"


class FakeDevice:
    """Stands in for `torch.xpu`, `torch.npu` or `torch.hpu`, with only what all of them have."""

    class Stream:
        def __init__(self, device): ...
        def wait_event(self, event): ...

    class Event:
        def record(self, stream): ...
        def synchronize(self): ...

    def current_stream(self, device):
        return self.Stream(device)

    def set_device(self, device): ...

    def stream(self, stream):
        return nullcontext()


def test_a_device_other_than_cuda_needs_nothing_of_it(monkeypatch):
    device, empty = torch.device("xpu"), torch.empty
    cache, pool = torch.arange(192).to(torch.uint8).view(3, 4, 16), empty(64, dtype=torch.uint8)
    layout = Layout.dense([cache])
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", None)
        patch.setattr(torch, "get_device_module", {"xpu": FakeDevice()}.get)
        patch.setattr(torch, "empty", lambda *size, dtype, device=None: empty(*size, dtype=dtype))
        transfers = transfers_for(device)
        registration = host_memory.Registration(pool, device)
        assert not runtime.spawn(registration.first).result()
        transfers.start([layout], registration)
        assert transfers.name == "torch" and transfers.measure_link(pool) > 0
        for block, move in (
            (1, transfers.save),
            (0, transfers.load),
            (2, transfers.load_for_model),
        ):
            move([CacheSlice(layout, layout.by_block_table([block], Place(0, 4)))], pool).result()
        registration.close()
    assert cache.flatten().tolist() == 3 * list(range(64, 128))


def test_a_cuda_like_runtime_without_host_registration_leaves_the_pool_pageable(monkeypatch):
    FakeCudart(monkeypatch)
    monkeypatch.setattr(torch.cuda, "cudart", object)
    registration = host_memory.Registration(torch.empty(64, dtype=torch.uint8), CUDA)
    assert not registration.first() and registration.registered == 0
