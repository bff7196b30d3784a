"""`ucm bench ttft` and `ucm bench store`, with the peers as further contestants."""

import argparse
import sys

from benchmarks.peers import HOME, storage
from benchmarks.peers.lmcache_server import LmCache
from ucm.cli import bench

parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
benchmarks = parser.add_subparsers(required=True)
bench.add_ttft(benchmarks, rivals=[LmCache()])
bench.add_store(benchmarks, rivals=storage.start_all)
if not HOME.is_dir():
    sys.exit("Run benchmarks/peers/install first.")
bench.run_alone(parser)
