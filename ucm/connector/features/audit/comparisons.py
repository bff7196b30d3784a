"""Has the workers compare stored chunks with computed blocks: lease, compare, let both go."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.metadata import Compare, Difference, Move
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.connector.scheduler.save.block_refs import BlockRefs, Pieces
from ucm.connector.scheduler.store_link import StoreLink
from ucm.monitor import Monitor
from ucm.store.calls import Call, Caller
from ucm.store.protocol import Slot

MAX_CHUNKS = 16  # One job compares at most this many chunks, which bounds its device memory.
POOL_FRACTION = 0.125  # One job leases at most this much of the pool, unless one chunk is larger.

# Takes the chunks that were to be compared, with None for each that could not be.
Listener = Callable[[dict[Span, Difference | None]], None]


@dataclass(eq=False)
class ComparisonBatch:
    """The chunks that one job compares."""

    keys: dict[Span, bytes]
    pieces: Pieces  # This is empty once vLLM has its blocks back.
    listener: Listener
    connection: Caller | None = None  # The lease was asked for through this.
    lease: Call[list[Slot | None]] | None = None
    job: TransferJob | None = None


class Comparisons:
    """Runs one comparison at a time, since no request waits for them."""

    def __init__(
        self,
        layout: ChunkLayout,
        link: StoreLink,
        jobs: TransferJobs,
        block_refs: BlockRefs,
        timeout: float,
        monitor: Monitor,
    ) -> None:
        """The store gets `timeout` seconds to read the chunks of one comparison."""
        self._layout = layout
        self._link = link
        self._jobs = jobs
        self._block_refs = block_refs
        self._timeout = timeout
        self._monitor = monitor
        self._queue: deque[ComparisonBatch] = deque()

    def busy(self) -> bool:
        return bool(self._queue)

    def add(self, keys: dict[Span, bytes], pieces: Pieces, listener: Listener) -> None:
        """Compare the stored chunks that have these `keys` with the blocks in `pieces`."""
        room = self._link.ready.pool_size * POOL_FRACTION if self._link.ready else 0
        count = min(max(int(room / self._layout.longest), 1), MAX_CHUNKS)
        spans = list(pieces)
        for at in range(0, len(spans), count):
            batch = {span: pieces[span] for span in spans[at : at + count]}
            comparison = ComparisonBatch({span: keys[span] for span in batch}, batch, listener)
            self._block_refs.add(batch)
            self._queue.append(comparison)

    def advance(self) -> None:
        """Lease the next comparison's chunks, and give it to the workers once they are leased."""
        while self._queue and not self._queue[0].job:
            first = self._queue[0]
            connection = self._link.ready
            if connection and first.pieces and not first.lease:
                first.connection = connection
                first.lease = connection.lease(list(first.keys.values()), self._timeout)
            if first.pieces and first.lease and first.connection is connection:
                if not first.lease.done:
                    return
                self._submit(first, first.lease.result or [])
            if not first.job:  # Its chunks, its blocks or its store are gone.
                self._give_up(first)

    def abandon(self) -> None:
        """Give vLLM all its blocks back. A job may go on reading them, but counts for nothing."""
        for comparison in self._queue:
            self._block_refs.remove(comparison.pieces)
            comparison.pieces = {}
        unsent = [comparison for comparison in self._queue if not comparison.job]
        # All are released before any listener runs, so that one that raises leaks nothing.
        for comparison in unsent:
            self._release(comparison)
        for comparison in unsent:
            comparison.listener(dict.fromkeys(comparison.keys))

    def _submit(self, comparison: ComparisonBatch, slots: list[Slot | None]) -> None:
        moves = {}
        for (span, blocks), slot in zip(comparison.pieces.items(), slots, strict=False):
            if slot and slot.length == self._layout.length(span):
                rows = self._layout.rows(span)
                ids = [block.block_id for block in blocks]
                moves[span] = Move(span.group, slot.offset, rows, 0, rows, ids)
        if moves:
            work = Compare(list(moves.values()))
            comparison.job = self._jobs.add(work, partial(self._hear, comparison, list(moves)))

    def _give_up(self, comparison: ComparisonBatch) -> None:
        self._release(comparison)
        comparison.listener(dict.fromkeys(comparison.keys))

    def _hear(self, comparison: ComparisonBatch, compared: list[Span], job: TransferJob) -> None:
        self._release(comparison)
        # The table of jobs calls this, outside the observers' guard. An exception would make it
        # lose the results of the loads and saves that came with the same step.
        try:
            found: dict[Span, Difference | None] = dict.fromkeys(comparison.keys)
            if job.good and comparison.pieces:
                differences = cast(list[list[Difference]], job.replies)
                for span, *by_rank in zip(compared, *differences, strict=True):
                    found[span] = Difference.worst(by_rank)
            comparison.listener(found)
        except Exception:  # noqa: BLE001
            message = "met an unexpected error in an audit, and carries on"
            self._monitor.note("unexpected_errors", message, traceback=True)

    def _release(self, comparison: ComparisonBatch) -> None:
        self._queue.remove(comparison)
        self._block_refs.remove(comparison.pieces)
        if comparison.connection and comparison.lease:
            comparison.connection.release(comparison.lease)
