"""Builds the fake card, and runs a command on it: python -m tests.fake_gpu.card COMMAND...

With --vllm-flags first, the command gets the flags that vLLM needs there, after its own.
The Python that runs this needs vLLM's CUDA build, whose packages have NVIDIA's headers. The card
computes on the CPU, so its times mean nothing.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tests.fake_gpu import driver

PACKAGES = Path(sysconfig.get_path("purelib"))
CUDA = PACKAGES / "nvidia/cu13"
LIBRARIES = [CUDA / "lib/libcudart.so.13", PACKAGES / "nvidia/nccl/lib/libnccl.so.2"]
HEADERS = [CUDA / "include", PACKAGES / "triton/backends/nvidia/include"]

# vLLM would compile its Triton kernels ahead, and the interpreter compiles nothing.
VLLM_FLAGS = ["--kernel-config", '{"enable_jit_warmup": false}', "--gpu-memory-utilization", "0.02"]
# Two choices for vLLM's compilation config. Its default, Inductor, makes code for a real card.
NO_COMPILATION = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
TRACE_ONLY = {"backend": "eager"}


def build():
    """One library under the names of the driver and of NVML. Preloaded, it also takes the place of
    the runtime and of NCCL."""
    defaults = driver.BUILDS / "defaults.cpp"
    defaults.parent.mkdir(parents=True, exist_ok=True)
    lines = [f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in _functions()]
    defaults.write_text("".join(lines))
    arguments = [*driver.DRIVER_SOURCES, *sorted(driver.SOURCES.glob("card_*.cpp")), defaults]
    for headers in HEADERS:
        arguments += ["-isystem", headers]
    # A preloaded C++ library could be older than the one that this Python needs.
    arguments += ["-static-libstdc++", "-Wl,--exclude-libs,ALL", "-ldl"]
    library = driver.build("libcuda.so.1", arguments)
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        if not library.with_name(name).exists():
            library.with_name(name).symlink_to(library.name)
    return library


def environment():
    """The variables with which a process, and all that it starts, finds the fake card."""
    library, here = build(), Path(__file__).parent
    paths = [here / "site", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMP_NUM_THREADS": "1",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # FlashInfer is not installed.
    }


def _functions():
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", *LIBRARIES], text=True)
    names = re.findall(r" T ((?:__cuda|cuda|nccl)\w+)", symbols)
    names += re.findall(r"\bcu[A-Z]\w+", (CUDA / "include/cuda.h").read_text())
    nvml_bindings = Path(find_spec("vllm").origin).parent / "third_party/pynvml.py"
    names += re.findall(r'"(nvml[A-Z]\w+)"', nvml_bindings.read_text())
    return sorted({*names, "nvmlInit"})


if __name__ == "__main__":
    command = sys.argv[1:]
    if command[0] == "--vllm-flags":
        command = [*command[1:], *VLLM_FLAGS, "--compilation-config", json.dumps(TRACE_ONLY)]
    os.execvpe(command[0], command, os.environ | environment())
