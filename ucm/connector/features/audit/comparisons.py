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
from ucm.store.calls import Call, Caller
from ucm.store.protocol import Slot

MAX_CHUNKS = 16  # In one job. That bounds what it takes of a device's memory.
POOL_SHARE = 0.125  # The most that one job leases, unless a single chunk is larger.

# Takes the chunks that were to be compared, with None for each that could not be.
Listener = Callable[[dict[Span, Difference | None]], None]


@dataclass(eq=False)
class Batch:
    keys: dict[Span, bytes]
    pieces: Pieces  # Empty once vLLM has its blocks back.
    listener: Listener
    lease: tuple[Caller, Call[list[Slot | None]]] | None = None
    job: TransferJob | None = None


class Comparisons:
    """One batch at a time, since nothing waits for them."""

    def __init__(
        self,
        layout: ChunkLayout,
        link: StoreLink,
        jobs: TransferJobs,
        block_refs: BlockRefs,
        timeout: float,
    ) -> None:
        self._layout, self._link, self._jobs = layout, link, jobs
        self._block_refs, self._timeout = block_refs, timeout
        self._queue: deque[Batch] = deque()

    def busy(self) -> bool:
        return bool(self._queue)

    def add(self, keys: dict[Span, bytes], pieces: Pieces, listener: Listener) -> None:
        """The stored chunks with these keys, against these blocks."""
        self._block_refs.add(pieces)
        room = self._link.ready.pool_size * POOL_SHARE if self._link.ready else 0
        count, spans = min(max(int(room / self._layout.longest), 1), MAX_CHUNKS), list(pieces)
        for some in (spans[at : at + count] for at in range(0, len(spans), count)):
            parts = {span: keys[span] for span in some}, {span: pieces[span] for span in some}
            self._queue.append(Batch(*parts, listener))

    def advance(self) -> None:
        while self._queue and not (batch := self._queue[0]).job:
            connection = self._link.ready
            if connection and batch.pieces and not batch.lease:
                call = connection.lease(list(batch.keys.values()), self._timeout)
                batch.lease = (connection, call)
            if batch.pieces and batch.lease and batch.lease[0] is connection:
                if not batch.lease[1].done:
                    return
                self._submit(batch, batch.lease[1].result or [])
            if not batch.job:
                self._end(batch, [], None)

    def abandon(self) -> None:
        """Give vLLM all its blocks back. A job may go on reading them, but counts for nothing."""
        for batch in self._queue:
            self._block_refs.remove(batch.pieces)
            batch.pieces = {}
        while self._queue and not self._queue[-1].job:
            self._end(self._queue[-1], [], None)

    def _submit(self, batch: Batch, slots: list[Slot | None]) -> None:
        moves = {}
        for (span, blocks), slot in zip(batch.pieces.items(), slots, strict=False):
            if slot and slot.length == self._layout.length(span):
                rows, ids = self._layout.rows(span), [block.block_id for block in blocks]
                moves[span] = Move(span.group, slot.offset, rows, 0, rows, ids)
        if moves:
            work = Compare(list(moves.values()))
            batch.job = self._jobs.add(work, partial(self._end, batch, list(moves)))

    def _end(self, batch: Batch, compared: list[Span], job: TransferJob | None) -> None:
        self._queue.remove(batch)
        self._block_refs.remove(batch.pieces)
        if batch.lease:
            batch.lease[0].release(batch.lease[1])
        found: dict[Span, Difference | None] = dict.fromkeys(batch.keys)
        if job and job.good and batch.pieces:
            differences = cast(list[list[Difference]], job.replies)
            for span, *by_rank in zip(compared, *differences, strict=True):
                found[span] = Difference.worst(by_rank)
        batch.listener(found)
