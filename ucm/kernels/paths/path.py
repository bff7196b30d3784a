"""What all paths have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from ucm.kernels import host_memory
from ucm.kernels.layout import Layout, Table
from ucm.kernels.streams import Event, Stream, Streams


class Transfer(NamedTuple):
    layout: Layout
    runs: Table  # Not empty, and within the cache and the pool.
    pool: torch.Tensor
    after: Event  # The cache is not touched before it.
    saving: bool


class Queued(NamedTuple):
    done: Event
    seconds: Callable[[], float]  # That the bytes took. To be called after `done`.


class Path(ABC):
    """Has streams of its own, and serves one direction for one thread at a time."""

    name: str

    def __init__(self, streams: Streams) -> None:
        self.streams = streams

    @abstractmethod
    def queue(self, transfer: Transfer) -> Queued:
        """Does not wait for the device. If it raises, nothing is left queued."""

    def finish(self, queued: Queued) -> float:
        self.streams.synchronize(queued.done)
        return queued.seconds()

    def run(self, transfer: Transfer) -> float:
        return self.finish(self.queue(transfer))


@contextmanager
def drained_on_error(streams: Streams, *used: Stream) -> Iterator[None]:
    """After an error the caller gives blocks and chunks away, so nothing may write to them late."""
    try:
        yield
    except BaseException:
        for stream in used:
            streams.synchronize(streams.record(stream))
        raise


def cut_at_pieces(addresses: Table, offsets: Table, sizes: Table) -> tuple[Table, Table, Table]:
    """Copies, as addresses on the device, offsets in the pool and bytes, cut so that none lies in
    two pieces of the pool. The driver refuses a copy that is only partly in one registration."""
    room = host_memory.PIECE - offsets % host_memory.PIECE
    over = sizes > room
    if not over.any():
        return addresses, offsets, sizes
    rest = cut_at_pieces((addresses + room)[over], (offsets + room)[over], (sizes - room)[over])
    return (
        np.concatenate([addresses, rest[0]]),
        np.concatenate([offsets, rest[1]]),
        np.concatenate([np.minimum(sizes, room), rest[2]]),
    )
