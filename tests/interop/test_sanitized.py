"""Fuzzes the reader of compressed chunks, with its native code built under AddressSanitizer."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pytest

from tests import systems
from tests.interop.test_upgrades import UNHOOK

ROOT = Path(__file__).parents[2]
SANITIZE = ["-fsanitize=address", "-O1", "-g1"]
CASES = 30_000
# This merges planes into a view that claims to be larger than its memory.
OVERFLOW = """
import ctypes
from ucm.store.compression import pieces, planes
memory = bytearray(4096)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
too_long = memoryview((ctypes.c_ubyte * 8192).from_address(address)).cast("B")
pieces.merge(too_long, *(memoryview(bytes(size)) for size in planes.sizes_for(8192)))
"""


def build_zstandard(folder):
    requirement = f"zstandard=={version('zstandard')}"
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-cache-dir"]
    command += ["--no-binary", "zstandard", "--target", folder, requirement]
    command += ["--config-settings=--build-option=--no-cffi-backend"]
    subprocess.run(command, env=os.environ | {"CFLAGS": " ".join(SANITIZE)}, check=True)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Returns a function that runs Python on a copy of UCM, whose native code is sanitized."""
    folder = tmp_path_factory.mktemp("sanitized")
    for name in ("ucm", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    (folder / "sitecustomize.py").write_text(UNHOOK)
    nanobind = systems.pip("nanobind", "nanobind") / "nanobind"
    headers = [nanobind / "include", nanobind / "ext/robin_map/include"]
    sources = [*ROOT.glob("csrc/store/*.cpp"), ROOT / "csrc/copy.cpp"]
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", *SANITIZE]
    # The sanitizer does not see streaming stores, so this build uses the portable copy.
    command += ["-D__builtin_cpu_supports(name)=0"]
    command += [f"-I{each}" for each in (*headers, sysconfig.get_path("include"))]
    command += [*sources, nanobind / "src/nb_combined.cpp"]
    subprocess.run([*command, "-o", folder / "ucm/store/compression/_planes.so"], check=True)
    zstandard = systems.installed("zstandard-asan", version("zstandard"), build_zstandard)
    (library,) = zstandard.glob("zstandard/backend_c*.so")
    assert b"__asan_report" in library.read_bytes()
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONMALLOC": "malloc",  # Python's own allocator would hide the ends of small buffers.
        "PYTHONPATH": f"{folder}:{zstandard}",
    }

    def run(*arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )

    return run


def test_the_sanitizer_sees_a_write_past_a_slot(sanitized):
    assert "heap-buffer-overflow" in sanitized("-c", OVERFLOW).stderr


def test_no_forged_chunk_makes_the_reader_leave_its_buffers(sanitized):
    result = sanitized("-m", "tests.store.fuzz", str(CASES))
    assert not result.returncode, result.stderr[-5000:]
    assert "/_planes.so" in result.stdout and "a compressed plane cannot be read" in result.stdout
