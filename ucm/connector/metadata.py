"""What the scheduler side and the workers tell each other in a step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ucm.connector import compat
from ucm.connector.layout.groups import Group, RankLayout
from ucm.store.handshake import Ticket


class Move(NamedTuple):
    """`count_rows` rows of the chunk at `offset`, from row `position` on, and their blocks."""

    group: int
    offset: int
    chunk_rows: int
    position: int
    count_rows: int
    blocks: list[int]


class Setup(NamedTuple):
    """Names the pool that the moves after it refer to. Comes only when none is under way."""

    ticket: Ticket
    groups: tuple[Group, ...]


@dataclass
class ConnectorMetadata(compat.KVConnectorMetadata):
    setup: Setup | None = None
    # By request. None stands for a load that was promised and must be reported as failed.
    loads: dict[str, list[Move] | None] = field(default_factory=dict)
    saves: dict[int, list[Move]] = field(default_factory=dict)
    parts: dict[int, list[Move]] = field(default_factory=dict)  # Of loads that stream.
    idle: bool = False  # No request computes, so the step may wait a little for its loads.

    def __bool__(self) -> bool:
        """vllm-gaudi takes any metadata that is true for that of another connector."""
        return bool(self.setup or self.loads or self.saves or self.parts)


@dataclass
class WorkerMetadata(compat.KVConnectorWorkerMetadata):
    """One entry per rank and event."""

    shares: list[RankLayout] = field(default_factory=list)
    joined: list[tuple[Ticket, bool]] = field(default_factory=list)
    saved: list[tuple[int, bool]] = field(default_factory=list)
    parts: list[tuple[int, bool]] = field(default_factory=list)
    # Only for a vLLM before 0.32. Later ones have a channel of their own.
    loaded: list[tuple[str, bool]] = field(default_factory=list)

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(
            **{name: mine + vars(other)[name] for name, mine in vars(self).items()}
        )
