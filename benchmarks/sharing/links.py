"""NIXL and Mooncake's transfer engine alone, each between two processes on loopback."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from ucm import paging
from ucm.store.features.peers.interfaces import ucx_variables

ADDRESS = "127.0.0.1"


@contextmanager
def link(library: str, chunk_size: int, chunks: int) -> Iterator[Callable[[], object]]:
    """Yield a function that has one process write so many chunks into the memory of another."""
    context = multiprocessing.get_context("spawn")
    pipes = []
    processes = []
    for _ in range(2):
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=_side, args=(library, chunk_size, chunks, theirs)))
        processes[-1].start()
    writer, target = pipes

    def transfer() -> None:
        target.send("receive")
        writer.send("write")
        writer.recv()
        target.send("rest")

    try:
        descriptions = [pipe.recv() for pipe in pipes]
        writer.send(descriptions[1])
        target.send(descriptions[0])
        yield transfer
    finally:
        for process in processes:
            process.kill()


def _side(library: str, chunk_size: int, chunks: int, pipe: Connection) -> None:
    memory = paging.allocate(chunk_size * chunks)
    places = [paging.address_of(memory) + number * chunk_size for number in range(chunks)]
    side = _Nixl(places, chunk_size) if library == "NIXL" else _Mooncake(places, chunk_size)
    pipe.send((side.description, places))
    other, other_places = pipe.recv()
    while True:
        if pipe.recv() == "write":
            side.write(other, other_places)
            pipe.send("written")
        else:
            side.receive(pipe.poll)
            pipe.recv()


class _Nixl:
    """It has the transport's own settings, and polls without a pause."""

    def __init__(self, places: list[int], size: int) -> None:
        os.environ.update(ucx_variables(ADDRESS, os.environ))
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self._agent = nixl_agent(str(os.getpid()), nixl_agent_config(enable_prog_thread=False))
        self._agent.register_memory([(places[0], size * len(places), 0, "")], "DRAM")
        self.description = self._agent.get_agent_metadata()
        self._places = places
        self._size = size
        self._other = None

    def write(self, other: Any, other_places: list[int]) -> None:
        agent = self._agent
        self._other = self._other or agent.add_remote_agent(other)
        source, target = (
            agent.get_xfer_descs([(place, self._size, 0) for place in places], "DRAM")
            for places in (self._places, other_places)
        )
        handle = agent.initialize_xfer("WRITE", source, target, self._other)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        handle.release()
        assert state == "DONE"

    def receive(self, has_ended: Callable[[], bool]) -> None:
        while not has_ended():
            self._agent.get_new_notifs()


class _Mooncake:
    """Its own threads move the bytes. It listens on every address, whatever it is told."""

    def __init__(self, places: list[int], size: int) -> None:
        os.environ |= {"MC_LOG_LEVEL": "ERROR", "MC_TCP_BIND_ADDRESS": ADDRESS}
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        self._engine.initialize(ADDRESS, "P2PHANDSHAKE", "tcp", "")
        self._engine.register_memory(places[0], size * len(places))
        self.description = f"{ADDRESS}:{self._engine.get_rpc_port()}"
        self._places = places
        self._size = size

    def write(self, other: Any, other_places: list[int]) -> None:
        sizes = [self._size] * len(self._places)
        failure = self._engine.batch_transfer_sync_write(other, self._places, other_places, sizes)
        assert not failure

    def receive(self, has_ended: Callable[[], bool]) -> None:
        while not has_ended():
            time.sleep(0.01)
