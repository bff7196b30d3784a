"""What the scheduler side and the workers tell each other in a step: jobs, and their results."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm.connector import compat
from ucm.connector.layout.groups import Group, Rank, RankLayout
from ucm.connector.layout.parts import Placement
from ucm.store.handshake import Ticket


class Move(NamedTuple):
    """Pairs some rows of a chunk in the pool with the blocks that hold them in the KV cache."""

    group: int
    offset: int | Placement  # Where the chunk starts in the pool, or its parts in several pools.
    chunk_rows: int  # The number of rows in the whole chunk.
    position: int  # The first row of the chunk to move.
    count_rows: int  # The number of rows to move.
    blocks: list[int]  # vLLM's ids of the blocks, in the order of the rows.


@dataclass(frozen=True)
class JoinPool:
    """Map the pool that later moves refer to, and host-register its first piece.

    This job is sent only while no transfer runs. The `seconds` of its result are the time that the
    rank takes to load its slice of one GiB of chunks.
    """

    tickets: dict[str, Ticket]  # Each host has a ticket for its own store.
    groups: tuple[Group, ...]
    ranks: list[RankLayout]


@dataclass(frozen=True)
class RegisterPool:
    """Host-register the rest of the pool, while transfers go on."""


@dataclass(frozen=True)
class LeavePool:
    """Unmap the pool, so that its memory comes free when its server has ended."""


@dataclass(frozen=True)
class Save:
    """Copy blocks to the pool, while the model goes on."""

    moves: list[Move]


@dataclass(frozen=True)
class AsyncLoad:
    """Copy chunks into blocks, while the model goes on with other requests."""

    moves: list[Move] | None  # With None, the job only reports that a promised load has failed.
    request_id: str | None = None  # vLLM ends this request's wait when the load has ended.


# A worker reports this as an invalid block to say that no token of the step may be used.
VOID_STEP = -1


@dataclass(frozen=True)
class SyncLoad:
    """Copy chunks into blocks before this step's forward pass."""

    moves: list[Move] | None  # With None, the job fails.
    # If the job fails, the workers report these as invalid: the blocks that it fills and those that
    # are computed from them, or else `VOID_STEP`.
    blocks: list[int]


@dataclass(frozen=True)
class Compare:
    """Measure how far each move's chunk lies from its blocks. The reply lists `Difference`s."""

    moves: list[Move]


class Difference(NamedTuple):
    """How far a stored chunk lies from a recomputed one: 0 if equal, and about 1.4 if unrelated."""

    plane: float  # The norm of the error over the norm of the values, in the worst plane.
    row: float  # The same ratio for the worst token, as the root mean square over all planes.
    opaque: float  # The fraction of differing bytes, among those that only the backend can read.

    @classmethod
    def worst(cls, several: Iterable["Difference"]) -> "Difference":
        """Return the maximum of each of the three figures."""
        return cls(*map(max, zip(*several, strict=True)))


@dataclass
class RelayJob:
    """A job for the one rank that connects the scheduler side to the store of another host."""

    relay: Rank


@dataclass
class OpenStore(RelayJob):
    """Start the host's store, or reach it. The reply is an `OpenedStore`."""

    engine_id: str


@dataclass
class CallStore(RelayJob):
    """Pass messages on to the store. Its answers come as `StoreReplies`, with any later step."""

    token: bytes  # The token of the session with the store.
    messages: list[bytes] = field(default_factory=list)
    awaited: bool = False  # True if a request waits for a reply.
    kill: bool = False  # True if the server has been silent for too long, and is to be killed.
    close: bool = False  # True if the session is to be closed.


@dataclass
class NameWeights(RelayJob):
    """Hash the host's weight files. The reply is their name."""


Work = (
    JoinPool | RegisterPool | LeavePool | Save | AsyncLoad | SyncLoad | Compare
    | OpenStore | CallStore | NameWeights
)  # fmt: skip
# These jobs touch no KV cache, so a worker does not wait for them when it drains.
BACKGROUND = (RegisterPool, CallStore, NameWeights)


class OpenedStore(NamedTuple):
    """The reply to `OpenStore`."""

    ticket: Ticket
    pool_size: int
    description: str


class StoreReplies(NamedTuple):
    """What a host's store has answered since the relay's last report."""

    token: bytes  # The token of the session with the store.
    messages: list[bytes]
    broken: bool  # True if the server has ended, or a message to it was lost.
    handed_off: bool = False  # True if it has ended because a new server has taken over.


class JobResult(NamedTuple):
    """One rank's result of a job."""

    job_id: int
    good: bool
    seconds: float  # The time that the bytes took to move, without any wait for the model.
    reply: object = None  # What a relay or a comparison found, or the text of its error.


@dataclass
class ConnectorMetadata(compat.KVConnectorMetadata):
    """What the scheduler side sends to every worker with a step."""

    jobs: dict[int, Work] = field(default_factory=dict)  # The keys are job ids.
    idle: bool = False  # True if no request computes, so the step may wait a little for its loads.

    def __bool__(self) -> bool:
        """Be false without jobs: vllm-gaudi takes any true metadata for another connector's."""
        return bool(self.jobs)


@dataclass
class WorkerMetadata(compat.KVConnectorWorkerMetadata):
    """What the workers send back with a step's output."""

    results: list[JobResult]
    replies: list[StoreReplies] = field(default_factory=list)

    def aggregate(self, other: compat.KVConnectorWorkerMetadata) -> "WorkerMetadata":
        assert isinstance(other, WorkerMetadata)
        return WorkerMetadata(self.results + other.results, self.replies + other.replies)
