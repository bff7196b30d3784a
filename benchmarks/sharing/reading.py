"""Reading a peer's memory against NIXL alone, and what serving costs the host's own hits."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import psutil

from benchmarks.sharing.links import link
from tests.fleet.servers import Valkey
from tests.peers import hosts
from tests.store.clients import server_of
from ucm.bench.results import BenchmarkError, Results, race
from ucm.cli.common import Commands
from ucm.settings import MIB
from ucm.store import Client, messages
from ucm.store.catalog import ChunkFilter

OWN_CHUNKS = 16  # One of the host's own hits has so many chunks.


def add_to(benchmarks: Commands) -> None:
    for name, run, about in (
        ("read", _run_read, "reading a peer's memory, against NIXL alone"),
        ("serve", _run_serve, "the host's own hits, while a peer reads as fast as it can"),
    ):
        parser = benchmarks.add_parser(name, help=about)
        parser.set_defaults(run=run)
        parser.add_argument("--chunk-mib", type=int, default=6)
        parser.add_argument("--chunks", type=int, default=96)
        parser.add_argument("--rounds", type=int, default=9)
        if name == "read":
            parser.add_argument("--mooncake", action="store_true", help="measure it too")
        else:
            about = "keep one core for the own hits, as on a host that has cores to spare"
            parser.add_argument("--spare-core", action="store_true", help=about)


def _start_holder(stack: ExitStack, arguments: argparse.Namespace) -> tuple[Any, Client, list[str]]:
    """Return a directory, a store that has some chunks in memory, and their keys."""
    directory = stack.enter_context(
        Valkey(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    )
    holder = stack.enter_context(hosts.start(directory, cpu_size=_pool_size(arguments)))
    hosts.joined(holder)
    keys = list(map(str, range(arguments.chunks)))
    hosts.put(holder, dict.fromkeys(keys, os.urandom(arguments.chunk_mib * MIB)))
    return directory, holder, keys


def _pool_size(arguments: argparse.Namespace) -> int:
    return int(2 * arguments.chunks * arguments.chunk_mib * MIB)


def _fetch(reader: Client, keys: list[str]) -> None:
    """Find the chunks on the peer, have them read and verified, and drop them again."""
    with reader.lease(keys) as views:
        if None in views:
            raise BenchmarkError("the peer has not delivered every chunk")
    hosts.ask(reader, messages.Erase(ChunkFilter(), pretend=False))


def _run_read(arguments: argparse.Namespace) -> None:
    size = arguments.chunk_mib * MIB
    results = Results(f"{arguments.chunks} chunks of {arguments.chunk_mib} MiB, over loopback")
    with ExitStack() as stack:
        directory, _, keys = _start_holder(stack, arguments)
        reader = stack.enter_context(hosts.start(directory, cpu_size=_pool_size(arguments)))
        hosts.joined(reader)
        libraries = ["NIXL", "Mooncake"] if arguments.mooncake else ["NIXL"]
        contestants = {
            f"{name} alone": stack.enter_context(link(name, size, arguments.chunks))
            for name in libraries
        }
        contestants["UCM, found and verified"] = lambda: _fetch(reader, keys)
        race(results.group("Reading", "GB/s"), contestants, arguments.rounds, size * len(keys))
    print(results.table())


def _keep_reading(
    url: str, pool_size: int, keys: list[str], wanted: Event, reads: Event, pids: Connection
) -> None:
    """Be the peer, and send its processes' ids to `pids`. `reads` is set while it reads."""
    settings = hosts.SETTINGS | {"peer_directory": url, "cpu_size": pool_size}
    with Client(**settings) as reader:
        hosts.joined(reader)
        pids.send([os.getpid(), server_of(reader).pid, hosts.mover_of(reader).pid])
        while wanted.wait():
            reads.set()
            _fetch(reader, keys)
            if not wanted.is_set():
                reads.clear()


def _run_serve(arguments: argparse.Namespace) -> None:
    results = Results(f"The host's own hits of {OWN_CHUNKS} chunks of {arguments.chunk_mib} MiB")
    whole = results.group("Found, leased and copied", "ms")
    in_store = results.group("Of that, found and leased", "ms")
    context = multiprocessing.get_context("spawn")
    wanted = context.Event()
    reads = context.Event()
    with ExitStack() as stack:
        directory, holder, keys = _start_holder(stack, arguments)
        pids, peers_end = context.Pipe()
        given = (directory.url, _pool_size(arguments), keys, wanted, reads, peers_end)
        peer = context.Process(target=_keep_reading, args=given)
        peer.start()
        stack.callback(peer.kill)
        of_peer = list(map(psutil.Process, pids.recv()))
        cores = sorted(os.sched_getaffinity(0))
        device = memoryview(bytearray(arguments.chunk_mib * MIB))
        for _ in range(arguments.rounds):
            for name, serves in (("while it serves nobody", False), ("while a peer reads", True)):
                if serves:
                    wanted.set()
                else:
                    wanted.clear()
                while reads.is_set() != serves:
                    time.sleep(0.01)
                if arguments.spare_core:
                    _keep_one_core(server_of(holder), of_peer, cores)
                times = [_time_own_hit(holder, keys[:OWN_CHUNKS], device) for _ in range(30)]
                in_store.add(name, 1000 * statistics.median(leased for leased, _ in times))
                whole.add(name, 1000 * statistics.median(copied for _, copied in times))
        sent = hosts.ask(holder, messages.Status()).totals.get(("tier_bytes", "peer", "write"), 0)
        results.notes.append(f"Meanwhile the host sent {sent / 1e9:.1f} GB to its peer.")
    print(results.table())


def _keep_one_core(store: psutil.Process, peer: list[psutil.Process], cores: list[int]) -> None:
    """Give the first core to this process and the store's loop, and the rest to all other work."""
    for process in (store, *store.children(), *peer):
        for thread in process.threads():
            name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text()
            is_own = process is store and (thread.id == store.pid or name.startswith("ZMQ"))
            os.sched_setaffinity(thread.id, cores[:1] if is_own else cores[1:])
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores[:1])


def _time_own_hit(client: Client, keys: list[str], device: memoryview) -> tuple[float, float]:
    """Return the seconds until a hit was leased, and until it was copied."""
    time.sleep(0.02)
    began = time.perf_counter()
    with client.lease(keys) as views:
        leased = time.perf_counter()
        for view in filter(None, views):
            device[:] = view
    return leased - began, time.perf_counter() - began
