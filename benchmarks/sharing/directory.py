"""Each store's traffic to a real directory, in fleets of several sizes on simulated time."""

import argparse
import random
import statistics
import tempfile
from typing import Any

from valkey import Valkey as ValkeyClient

from benchmarks.sharing.fleet import Host, simulated_world
from tests.fleet.servers import PASSWORD, Valkey
from ucm.bench.results import Results, say
from ucm.cli.common import Commands
from ucm.simulation.requests import TraceRequest

SHARED_BLOCKS = 4  # Every prompt starts with these, as with a system prompt.
TURN_BLOCKS = 8  # Each turn of a chat adds so many.
TURNS = 5


def add_to(benchmarks: Commands) -> None:
    parser = benchmarks.add_parser("directory", help=__doc__)
    parser.set_defaults(run=_run)
    parser.add_argument("--stores", default="8,16,64")
    parser.add_argument("--seconds", type=int, default=30, help="each has one request a second")


def _run(arguments: argparse.Namespace) -> None:
    results = Results("Chats of five turns behind a random balancer")
    groups = {
        "calls": results.group("Calls to the directory", "per store and second"),
        "bytes": results.group("Bytes to and from it", "per store and second"),
        "cpu": results.group("Its time in those calls", "microseconds per store and second"),
    }
    for stores in map(int, arguments.stores.split(",")):
        with tempfile.TemporaryDirectory() as folder, Valkey(folder) as server:
            admin = ValkeyClient("127.0.0.1", server.port, password=PASSWORD)
            usage = _measure(server.url, admin, stores, arguments.seconds)
            for name, group in groups.items():
                group.add(f"{stores} stores", usage[name] / stores / arguments.seconds)
            entry_bytes = statistics.median(map(admin.memory_usage, admin.keys()[:100]))
            results.notes.append(f"With {stores} stores, an entry takes {entry_bytes:.0f} bytes.")
        say(f"{stores} stores")
    print(results.table())


def _measure(url: str, admin: Any, stores: int, seconds: int) -> dict[str, float]:
    choose = random.Random(0)
    with simulated_world(url) as world:
        hosts = [Host(world, 160, has_peers=True) for _ in range(stores)]
        world.run_for(1)
        chats = [list(range(SHARED_BLOCKS)) for _ in hosts]
        before = _read_usage(admin)
        for second in range(seconds):
            began = world.time
            for number, blocks in enumerate(chats):
                if (second + number) % TURNS == 0:
                    del blocks[SHARED_BLOCKS:]
                blocks += [choose.getrandbits(63) for _ in range(TURN_BLOCKS)]
                choose.choice(hosts).serve(TraceRequest(list(blocks), len(blocks), 1))
            world.run_for(max(began + 1 - world.time, 0))
        return {name: total - before[name] for name, total in _read_usage(admin).items()}


def _read_usage(admin: Any) -> dict[str, float]:
    info = admin.info("everything")
    scripts = info["cmdstat_evalsha"]
    return {
        "calls": scripts["calls"],
        "bytes": info["total_net_input_bytes"] + info["total_net_output_bytes"],
        "cpu": scripts["usec"],
    }
