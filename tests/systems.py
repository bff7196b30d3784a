"""Installs the outside systems that tests need, each once, into ~/.cache/ucm-dev/systems.

Call these functions from a fixture or a test, so that collecting the tests installs nothing.
"""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xxhash

# This is read at import, before conftest.py gives the tests a cache folder of their own.
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ucm-dev", "systems")


def installed(name, recipe, install):
    """Returns a folder that `install(folder)` has filled. Another `recipe` gets another folder."""
    folder = HOME / f"{name}-{xxhash.xxh32_hexdigest(repr(recipe).encode())}"
    HOME.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            (folder / ".complete").touch()
    return folder


def conda(name, *packages):
    """Installs conda-forge packages, and returns the folder of their programs."""
    command = ["micromamba", "create", "-qy", "-c", "conda-forge", *packages, "-p"]
    return installed(name, packages, lambda folder: _run(*command, folder)) / "bin"


def pip(name, *packages):
    """Installs packages without their dependencies, and returns a folder for PYTHONPATH."""
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", *packages, "--target"]
    return installed(name, (packages, sys.version), lambda folder: _run(*command, folder))


def debian(program, *packages):
    """Returns the path of `program`. If it is missing, this first installs the Debian packages."""
    if not shutil.which(program):
        if os.geteuid():
            pytest.skip(f"it needs {program}, which only root can install")
        _run("apt-get", "update", "-qq")
        _run("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qqy", *packages)
    return shutil.which(program)


def _run(*command):
    subprocess.run(command, check=True)
