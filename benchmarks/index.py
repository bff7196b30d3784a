"""A disk of a million chunks, against one of 100,000. All but 512 of the files are sparse.

Run from the repository's root: python -m benchmarks.index
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from ucm.bench.results import BenchmarkError, Results, say
from ucm.cli.bench import add_benchmark, run_alone
from ucm.store import Client
from ucm.store.messages import Status

KEYS = [str(number) for number in range(512)]
FILE_BYTES = 8192


def start(folder: str) -> Client:
    return Client(cpu_size="8MiB", disk_path=folder, disk_size="1TiB")


def fill(folder: str, count: int) -> None:
    say(f"Writing {count:,} files")
    with start(folder) as store:
        for key in KEYS:
            store.put(key, key.encode())
    for shard in range(256):
        Path(folder, f"v1/{shard:02x}").mkdir(exist_ok=True)
    for name in sorted(os.urandom(32).hex() for _ in range(count - len(KEYS))):
        with open(f"{folder}/v1/{name[:2]}/{name}.ucm", "wb", buffering=0) as file:
            file.truncate(FILE_BYTES)


def memory_of(store: Client) -> int:
    return psutil.Process(store._ask(Status()).pid).memory_info().rss


def measure(arguments: argparse.Namespace) -> Results:
    results = Results("The disk tier's index")
    first_hit = results.group("From a restart to the first hit", "ms")
    lookups = results.group("A lookup of 512 keys", "ms")
    memory = results.group("The server's memory beyond that at its first hit", "bytes a chunk")
    with ExitStack() as stack:
        folders = {}
        for count in (100_000, 1_000_000):
            folders[count] = stack.enter_context(tempfile.TemporaryDirectory("", "ucm-bench-", "."))
            fill(folders[count], count)
        os.sync()
        for number in range(arguments.rounds):
            say(f"Round {number + 1} of {arguments.rounds}")
            for count, folder in folders.items():
                name, began = f"{count:,} chunks", time.perf_counter()
                with start(folder) as store:
                    if store.get("7") != b"7":
                        raise BenchmarkError("the first lookup missed")
                    first_hit.add(name, (time.perf_counter() - began) * 1e3)
                    before = memory_of(store)
                    while store.stats()["disk_used"] < count * FILE_BYTES:
                        time.sleep(0.2)
                    memory.add(name, (memory_of(store) - before) / count)
                    for _ in range(100):
                        began = time.perf_counter()
                        if not all(store.find(KEYS)):
                            raise BenchmarkError("a lookup missed")
                        lookups.add(name, (time.perf_counter() - began) * 1e3)
    return results


if __name__ == "__main__":
    run_alone(add_benchmark(argparse.ArgumentParser(description=__doc__), measure, rounds=5))
