"""What the scheduler side and the workers tell each other in a step: jobs, and their results."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ucm.connector import compat
from ucm.connector.layout.groups import Group, Rank, RankLayout
from ucm.connector.layout.parts import Placement
from ucm.store.handshake import Ticket


class Move(NamedTuple):
    """`count_rows` rows of the chunk at `offset`, from row `position` on, and their blocks."""

    group: int
    offset: int | Placement
    chunk_rows: int
    position: int
    count_rows: int
    blocks: list[int]


@dataclass(frozen=True)
class JoinPool:
    """Map the pool that later moves refer to, and host-register its first piece. It comes only when
    no transfer is under way. Its result's seconds are those in which the rank loads one GiB."""

    tickets: dict[str, Ticket]  # By host.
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
    moves: list[Move]


@dataclass(frozen=True)
class AsyncLoad:
    """Runs beside the model. With `moves` None, it only reports that a promised load has failed."""

    moves: list[Move] | None
    request_id: str | None = None  # The request whose wait vLLM ends when this load has ended.


# Reported as an invalid block, this says that no token of the step may be used.
VOID_STEP = -1


@dataclass(frozen=True)
class SyncLoad:
    """Runs before this step's forward pass. With `moves` None it fails."""

    moves: list[Move] | None
    # What the workers report as invalid if it fails: the blocks that it fills and those that are
    # computed from them, or else `VOID_STEP`.
    blocks: list[int]


@dataclass(frozen=True)
class Compare:
    """Measure how far each move's chunk lies from its blocks. The reply has a `Difference` each."""

    moves: list[Move]


class Difference(NamedTuple):
    """Between a stored chunk and a recomputed one. 0 is equal, and unrelated KV gives about 1.4."""

    plane: float  # The length of the error over that of the values, in the worst head of any layer.
    row: float  # The same for the worst token, as the root mean square over all heads and layers.
    opaque: float  # The share of bytes that differ, where only the backend knows what they mean.

    @classmethod
    def worst(cls, several: Iterable["Difference"]) -> "Difference":
        return cls(*map(max, zip(*several, strict=True)))


@dataclass
class RelayJob:
    """For one rank alone, which stands in for the scheduler side on its host."""

    relay: Rank


@dataclass
class OpenStore(RelayJob):
    """Start the host's store, or reach it. The reply is an `OpenedStore`."""

    engine_id: str


@dataclass
class CallStore(RelayJob):
    """Pass messages on to the store. Its answers come as `StoreReplies`, with any later step."""

    token: bytes  # Of the session.
    messages: list[bytes] = field(default_factory=list)
    awaited: bool = False  # A request waits for a reply.
    kill: bool = False  # The server, which has been silent for too long.
    close: bool = False  # The session.


@dataclass
class NameWeights(RelayJob):
    """Hash the host's weight files. The reply is their name."""


Work = (
    JoinPool | RegisterPool | LeavePool | Save | AsyncLoad | SyncLoad | Compare
    | OpenStore | CallStore | NameWeights
)  # fmt: skip
# These touch no KV cache, so nothing waits for their end.
BACKGROUND = (RegisterPool, CallStore, NameWeights)


class OpenedStore(NamedTuple):
    ticket: Ticket
    pool_size: int
    description: str


class StoreReplies(NamedTuple):
    token: bytes  # Of the session.
    messages: list[bytes]
    broken: bool  # The server has ended.


class JobResult(NamedTuple):
    """One rank's part of a job."""

    job_id: int
    good: bool
    seconds: float  # That the bytes took to move, without any wait for the model.
    reply: object = None  # What a relay or a comparison found, or the text of its error.


@dataclass
class ConnectorMetadata(compat.KVConnectorMetadata):
    jobs: dict[int, Work] = field(default_factory=dict)  # By id.
    idle: bool = False  # No request computes, so the step may wait a little for its loads.

    def __bool__(self) -> bool:
        """vllm-gaudi takes any metadata that is true for that of another connector."""
        return bool(self.jobs)


@dataclass
class WorkerMetadata(compat.KVConnectorWorkerMetadata):
    results: list[JobResult]
    replies: list[StoreReplies] = field(default_factory=list)

    def aggregate(self, other: compat.KVConnectorWorkerMetadata) -> "WorkerMetadata":
        assert isinstance(other, WorkerMetadata)
        return WorkerMetadata(self.results + other.results, self.replies + other.replies)
