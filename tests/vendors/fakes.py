"""Fetches a vendor's plugin, and fakes the device libraries that it imports."""

import importlib.machinery
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch

PLATFORMS = ["manylinux2014_x86_64", "manylinux_2_24_x86_64", "manylinux_2_34_x86_64"]


def fetch(package, version):
    """Puts a package's Python code on the path. It is kept in the virtual environment."""
    folder = Path(sys.prefix, "plugins", f"{package}-{version}")
    if not (folder / "done").exists():
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(folder)]
        command += ["--only-binary=:all:", "--python-version=3.11"]
        command += [f"--platform={platform}" for platform in PLATFORMS]
        subprocess.run([*command, f"{package}=={version}"], check=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
        (folder / "done").touch()
    sys.path.append(str(folder))


class FakeLibraries:
    """An importer for which every module under these names exists, and does nothing."""

    def __init__(self, *names):
        self._names = tuple(f"{name}." for name in names)

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(self._names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(name=spec.name, __name__=spec.name, __version__="2.8.0", __path__=[])

    def exec_module(self, module):
        pass


def fake_npu():
    """The fakes cannot be undone, so these tests run last."""
    names = ["acl", "torch_npu", "torchair", "vllm_ascend.vllm_ascend_C"]
    names += [] if find_spec("scipy") else ["scipy"]
    sys.meta_path.insert(0, FakeLibraries(*names))
    import torch_npu

    torch_npu.npu_format_cast = lambda tensor, _: tensor
    torch.npu = torch_npu.npu
