"""Three clients use a full store while faults come and go, and a fourth times its calls.

Each round has a calm, and then every fault once, in a seeded order. In the first third of the
rounds the server is killed too. After that it lives on, to show what it leaks.

Run from the repository's root: python -m benchmarks.soak
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.soak.peers import RigWithPeer
from benchmarks.soak.rig import Rig
from benchmarks.soak.traffic import Count
from ucm.bench.results import BenchmarkError, Results, say
from ucm.cli.bench import add_benchmark, run_alone

KEYS = [f"absent {number}" for number in range(32)]


class Watcher:
    def __init__(self, rig: Rig, seconds: float, results: Results) -> None:
        self._rig, self._seconds = rig, seconds
        self._finds = results.group("A find of 32 keys", "ms")
        self._hits = results.group("A hit from memory", "ms")
        self._cpu = results.group("The server's use of a core", "%")
        self._memory = results.group("Memory beyond the pool", "MiB")
        self._files = results.group("Open files", "count")
        self._threads = results.group("Threads", "count")

    def time_calls(self, name: str) -> None:
        store, server = self._rig.store, psutil.Process(self._rig.server.pid)
        server.cpu_percent()
        end = time.monotonic() + self._seconds
        while time.monotonic() < end:
            began = time.perf_counter()
            store.find(KEYS)
            self._finds.add(name, (time.perf_counter() - began) * 1e3)
            if store.find(["hot"]) == ["memory"]:
                began = time.perf_counter()
                value = store.get("hot")
                self._hits.add(name, (time.perf_counter() - began) * 1e3)
                if value not in (b"hot", None):
                    raise BenchmarkError("a value has come back with wrong bytes")
            elif store.get("hot") is None:  # A put would leave one that the disk has where it is.
                store.put("hot", b"hot")
            time.sleep(0.005)
        self._cpu.add(name, server.cpu_percent())

    def take_stock(self, when: str) -> None:
        for who, pid in {
            "server": self._rig.server.pid,
            "client": self._rig.clients[0].pid,
        }.items():
            process, name = psutil.Process(pid), f"the {who}, {when}"
            memory = process.memory_info()
            self._memory.add(name, (memory.rss - memory.shared) / (1 << 20))
            self._files.add(name, process.num_fds())
            self._threads.add(name, process.num_threads())


def soak(rig: Rig, rounds: int, seconds: float) -> Results:
    results = Results("The soak")
    watcher = Watcher(rig, seconds, results)
    for number in range(rounds):
        say(f"Round {number + 1} of {rounds}")
        third = ("first", "second", "last")[3 * number // rounds] + " third"
        watcher.time_calls(f"calm, {third}")
        watcher.take_stock(third)
        for name in rig.choose.sample(list(rig.faults), len(rig.faults)):
            with rig.faults[name]():
                watcher.time_calls(name)
        if 3 * number < rounds:
            rig.kill_server()
        if rig.count(Count.WRONG) or not all(client.is_alive() for client in rig.clients):
            raise BenchmarkError("a client has read wrong bytes, or has ended")
    counted = ", ".join(f"{what.name.lower()} {rig.count(what):,}" for what in Count)
    results.notes.append(f"Values asked for: {counted}.")
    return results


def measure(arguments: argparse.Namespace) -> Results:
    kind = RigWithPeer if arguments.peers else Rig
    with (
        tempfile.TemporaryDirectory("", "ucm-bench-", ".") as folder,
        closing(kind(Path(folder), arguments.seed, arguments.protected)) as rig,
    ):
        rig.start_clients()
        results = soak(rig, arguments.rounds, arguments.seconds)
        rig.stop_clients()
        rig.store.flush()
        idle = psutil.Process(rig.server.pid).cpu_percent(10)
        results.notes.append(f"Once idle, the server took {idle:.1f}% of a core.")
        return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the traffic and the faults")
    parser.add_argument("--seconds", type=float, default=4, help="that each fault lasts")
    about = "with key_file, tenant_share and disk_writes_per_day"
    parser.add_argument("--protected", action="store_true", help=about)
    parser.add_argument("--peers", action="store_true", help="with a peer, and its faults too")
    run_alone(add_benchmark(parser, measure, rounds=30))
