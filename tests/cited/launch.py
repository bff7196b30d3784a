"""Runs a benchmark with engines that start sooner: python -m tests.cited.launch MODULE ARGUMENTS"""

import os
import runpy
import sys
from unittest.mock import patch

from benchmarks.peers.lmcache_server import LmCache
from tests.engine.forking import ForkingEngine
from ucm.bench.engine import ONE_CORE, Engine

if __name__ == "__main__":
    # LMCache does not start in a forked worker.
    LmCache.start = patch.object(Engine, "LAUNCHER", Engine.LAUNCHER)(LmCache.start)
    Engine.LAUNCHER = ForkingEngine.LAUNCHER
    os.environ.update(ONE_CORE)
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
