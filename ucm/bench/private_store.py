"""Finds and controls the private store of a `VllmServer`, for benchmarks, the demo and tests."""

import os
import time
from contextlib import ExitStack, suppress

import psutil

from ucm.bench.engine import VllmServer
from ucm.bench.results import BenchmarkError
from ucm.store import catalog, handshake, messages
from ucm.store.running import Store

START_SECONDS = 30.0


def find_store(engine: VllmServer) -> psutil.Process:
    """Return the process of the engine's private store, and wait for it if it is still starting.

    The store is not a child of the engine, but its last argument is the pid that started it.
    """
    root = psutil.Process(engine.process.pid)
    starters = {str(process.pid) for process in (root, *root.children(recursive=True))}
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                command = process.cmdline()
                # The leader of the session has the same arguments, but only forks the store.
                is_launcher = os.getsid(process.pid) == process.pid
                if "ucm.store.server" in command and command[-1] in starters and not is_launcher:
                    return process
        time.sleep(0.05)
    raise BenchmarkError("the engine has no private store")


def store_of(engine: VllmServer) -> Store:
    """Return the engine's private store, as an object that takes requests."""
    sockets = find_store(engine).net_connections("unix")
    # psutil shows the zero byte that begins an abstract socket's address as "@".
    addresses = {str(socket.laddr).replace("@", "\0", 1) for socket in sockets}
    (address,) = addresses.intersection(handshake.find_servers())
    return Store(address)


def empty_memory_tier(engine: VllmServer) -> None:
    """Drop every chunk from the store's memory, so that the next hit comes from a lower tier."""
    store_of(engine).ask(messages.Erase(catalog.ChunkFilter(), pretend=False))


def end_with_store(stack: ExitStack, engine: VllmServer) -> None:
    """Make `stack` kill the engine when it closes, and then wait for the engine's private store.

    The store outlives the engine for a moment, and writes to its folder until it ends.
    """
    stack.callback(await_exit, find_store(engine))
    stack.callback(engine.kill)


def await_exit(process: psutil.Process, timeout: float = 30) -> None:
    """Wait until a store's process has ended and has closed its files."""
    deadline = time.monotonic() + timeout
    with suppress(psutil.NoSuchProcess):
        # Even a zombie's files stay open for as long as any of its threads lives.
        while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            if time.monotonic() > deadline:
                raise BenchmarkError("the store has outlived its engine")
            time.sleep(0.05)
