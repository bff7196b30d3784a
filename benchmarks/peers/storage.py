"""The peers' storage layers, without an engine. Each runs in a process of its own, in layers.py."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.peers import HOME, QUIET
from ucm.bench.limits import StorePass
from ucm.bench.results import BenchmarkError

# This table gives, for each contestant, the argument by which layers.py knows it.
LAYERS = {
    "vLLM's file tier, a job for each chunk": "vllm",
    "LMCache's fs_native": "lmcache",
    "uc-manager's Posix store, psync": "psync",
    "uc-manager's Posix store, aio": "aio",
}


class Layer:
    """One of the `LAYERS` as a `Contestant`. `pages` is "small" or "huge", for its buffers."""

    def __init__(
        self, name: str, pages: str, folder: str, work: StorePass, stack: ExitStack
    ) -> None:
        self.name = f"{name}, {pages} pages"
        self.cpu_seconds = 0.0  # The layer's processor time in the latest pass.
        self._work = work
        kind = LAYERS[name]
        python = HOME / "uc-manager/bin/python" if name.startswith("uc") else sys.executable
        command = [python, Path(__file__).with_name("layers.py"), kind, pages]
        home = Path(folder, f"{kind} {pages}")
        home.mkdir()
        self._log = home / "log.txt"
        process = subprocess.Popen(
            [*command, str(work.chunk_bytes), str(work.count)],
            cwd=home,
            env=os.environ | QUIET | {"PYTHONPATH": str(HOME / kind)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context(self._log.open("w")),
            text=True,
            bufsize=1,
        )
        self._process = stack.enter_context(process)

    def measure(self) -> float:
        assert self._process.stdin and self._process.stdout
        print(len(self._work.reads), file=self._process.stdin)
        line = self._process.stdout.readline()
        if not line:
            raise BenchmarkError(f"{self.name} failed:\n{self._log.read_text()[-2000:]}")
        seconds, self.cpu_seconds = map(float, line.split())
        return seconds


def start_all(folder: str, work: StorePass, stack: ExitStack) -> list[Layer]:
    """Start every layer with each size of pages, in the scratch `folder`. `stack` ends them."""
    return [
        Layer(name, pages, folder, work, stack) for pages in ("small", "huge") for name in LAYERS
    ]
