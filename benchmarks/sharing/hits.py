"""Hits of several stores behind a round-robin balancer, and what is left after one is removed."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.sharing.fleet import Host, simulated_world
from ucm.bench.results import Results, say
from ucm.cli.common import Commands
from ucm.simulation import trace as traces
from ucm.simulation import traffic
from ucm.simulation.requests import Trace, TraceRequest
from ucm.store import messages
from ucm.store.features.peers.directory import LIVE_SECONDS

CATCH_UP_SECONDS = 0.001


def add_to(benchmarks: Commands) -> None:
    for name, run, about in (
        ("hits", _run_hits, "several stores against one pool of their size"),
        ("drain", _run_drain, "the hits that survive the removal of a store"),
    ):
        parser = benchmarks.add_parser(name, help=about)
        parser.set_defaults(run=run)
        parser.add_argument("trace", type=Path, nargs="?", help="by default, synthetic chats")
        parser.add_argument("--stores", type=int, default=8)
        parser.add_argument("--blocks", type=int, default=2500, help="of each store")
        parser.add_argument("--requests", type=int, help="replay only the first so many")
        about = "store so many of the trace's blocks as one chunk, which makes the run quicker"
        parser.add_argument("--merge", type=int, default=1, help=about)


def _replay(world: Any, hosts: list[Host], requests: Sequence[TraceRequest]) -> list[int]:
    """Give the requests to the hosts in turn, each at its time. Returns each one's hit."""
    hits = []
    began = world.time
    for number, request in enumerate(requests):
        first_time = requests[0].time or 0
        due = number if request.time is None else request.time - first_time
        # The clock jumps, so that idle hours take no time. The stores then catch up.
        world.time = max(world.time, began + due)
        world.run_for(CATCH_UP_SECONDS)
        hits.append(hosts[number % len(hosts)].serve(request))
    return hits


def _read(arguments: argparse.Namespace) -> Trace:
    trace = traces.read(arguments.trace) if arguments.trace else traffic.generate("chats")
    merge = arguments.merge
    requests = [
        request._replace(blocks=request.blocks[merge - 1 :: merge])
        for request in trace.requests[: arguments.requests]
    ]
    return Trace(requests, trace.block_tokens * merge)


def _title(arguments: argparse.Namespace) -> str:
    name = arguments.trace.name if arguments.trace else "Synthetic chats"
    return f"{name}, {arguments.stores} stores of {arguments.blocks:,} blocks"


def _run_hits(arguments: argparse.Namespace) -> None:
    trace = _read(arguments)
    asked = sum(request.tokens for request in trace.requests)
    results = Results(_title(arguments))
    rates = results.group("Tokens that hit", "share")
    for name, stores, has_peers in (
        ("one pool", 1, False),
        ("stores that are peers", arguments.stores, True),
        ("stores without peers", arguments.stores, False),
    ):
        with simulated_world() as world:
            blocks = arguments.blocks * arguments.stores // stores // arguments.merge
            hosts = [Host(world, blocks, has_peers) for _ in range(stores)]
            world.run_for(1)
            rates.add(name, sum(_replay(world, hosts, trace.requests)) * trace.block_tokens / asked)
        say(f"{name}: {rates.median(name):.3f}")
    print(results.table())


def _run_drain(arguments: argparse.Namespace) -> None:
    """Remove a store halfway through the trace, and count the later hits on what it alone had."""
    trace = _read(arguments)
    half = len(trace.requests) // 2
    hits = {}
    notes = []
    for fate in ("stays", "is drained", "is removed without a drain"):
        with simulated_world() as world:
            blocks = arguments.blocks // arguments.merge
            hosts = [Host(world, blocks, True) for _ in range(arguments.stores)]
            world.run_for(1)
            _replay(world, hosts, trace.requests[:half])
            leaving = hosts.pop()
            if fate == "is drained":
                status = leaving.ask(messages.Drain(start=True))
                while not status.done:
                    world.run_for(0.1)
                    status = leaving.ask(messages.Drain(start=False))
                notes.append(f"The drain gave {status.given:,} chunks, and left {status.left:,}.")
            if fate != "stays":  # One that stays gets no more requests, but serves its peers.
                leaving.server.kill()
            world.run_for(LIVE_SECONDS + 1)
            hits[fate] = sum(_replay(world, hosts, trace.requests[half:]))
        say(f"The store {fate}: {hits[fate]:,} chunks hit")
    results = Results(_title(arguments), notes=notes)
    without = hits.pop("is removed without a drain")
    gains = results.group("Hits beyond those without the store", "chunks")
    for fate, count in hits.items():
        gains.add(f"the store {fate}", count - without)
    print(results.table())
