"""A disk of many chunks against one of fewer, and then the index alone, at sizes for which few
file systems have the inodes. All but 512 of the files are sparse.

Run from the repository's root: python -m benchmarks.index
"""

import argparse
import os
import random
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from ucm.bench.results import BenchmarkError, Results, say
from ucm.cli.bench import add_benchmark, run_alone
from ucm.cli.common import whole_numbers
from ucm.store import Client
from ucm.store.core.disk.index import MAX_CHUNKS, Index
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
    for shard in (f"{number:02x}" for number in range(256)):
        Path(folder, "v1", shard).mkdir(exist_ok=True)
        for _ in range(count // 256):
            name = f"{folder}/v1/{shard}/{shard}{os.urandom(31).hex()}.ucm"
            with open(name, "wb", buffering=0) as file:
                file.truncate(FILE_BYTES)


def memory_of(store: Client) -> int:
    return psutil.Process(store._ask(Status()).pid).memory_info().rss


def measure_files(arguments: argparse.Namespace, results: Results) -> None:
    first_hit = results.group("From a restart to the first hit", "ms")
    scans = results.group("From a restart until the disk takes writes", "s")
    lookups = results.group("A lookup of 512 keys", "ms")
    memory = results.group("The server's memory beyond that at its first hit", "bytes a chunk")
    with ExitStack() as stack:
        folders = {}
        for count in arguments.files:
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
                    scans.add(name, time.perf_counter() - began)
                    memory.add(name, (memory_of(store) - before) / count)
                    for _ in range(100):
                        began = time.perf_counter()
                        if not all(store.find(KEYS)):
                            raise BenchmarkError("a lookup missed")
                        lookups.add(name, (time.perf_counter() - began) * 1e3)


def measure_alone(arguments: argparse.Namespace, results: Results) -> None:
    lookups = results.group("The index alone: 512 keys, of which half are there", "ms")
    memory = results.group("The index alone: its memory", "bytes a chunk")
    choose, own = random.Random(0), psutil.Process()
    indexes: dict[str, tuple[Index, list[bytes]]] = {}
    for count in arguments.entries:
        say(f"Indexing {count:,} chunks")
        index, some = indexes[f"{count:,} chunks"] = Index(), []
        before = own.memory_info().rss
        for number in range(count):
            index.add(key := choose.randbytes(32), FILE_BYTES, choose.getrandbits(62))
            if number % (count // 50_000 + 1) == 0:
                some.append(key)
        memory.add(f"{count:,} chunks", (own.memory_info().rss - before) / count)
    for _ in range(100 * arguments.rounds):
        for name, (index, some) in indexes.items():
            keys = choose.sample(some, 256) + [choose.randbytes(32) for _ in range(256)]
            began = time.perf_counter()
            if len(list(index.present(keys))) != 256:
                raise BenchmarkError("the index has other keys than it was given")
            lookups.add(name, (time.perf_counter() - began) * 1e3)


def measure(arguments: argparse.Namespace) -> Results:
    results = Results("The disk tier's index")
    measure_files(arguments, results)
    measure_alone(arguments, results)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    counts = partial(whole_numbers, least=1000, most=MAX_CHUNKS)
    parser.add_argument("--files", type=counts, default="2000000,10000000", help="in each folder")
    parser.add_argument("--entries", type=counts, default="2000000,20000000", help="in each index")
    run_alone(add_benchmark(parser, measure, rounds=3))
