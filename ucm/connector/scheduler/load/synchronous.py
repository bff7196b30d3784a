"""Completes the synchronous loads of a step, once vLLM has scheduled all of it.

vLLM's model runners copy some blocks before they let a connector load: a recurrent state into the
block of the step's last token, and a shared block that a request will write to. Such a copy of a
block that is loaded in the same step takes stale bytes, so the load fills the copy's target too.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.metadata import VOID_STEP, Move, SyncLoad
from ucm.connector.scheduler.jobs import TransferJob

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

BlockTable = tuple[list[int], ...]  # A request's block ids, by cache group.


class _Planned(NamedTuple):
    """A load that waits for the rest of its step to be scheduled."""

    job: TransferJob
    moves: list[Move]
    request_id: str
    table: BlockTable
    end: int  # The tokens that the request has once it is loaded.


class SyncLoads:
    """The synchronous loads of the step that is being scheduled."""

    def __init__(self, layout: ChunkLayout, reports_invalid_blocks: bool) -> None:
        """With `reports_invalid_blocks`, vLLM hears which blocks a failed load left unfilled."""
        self._layout = layout
        self._reports_invalid_blocks = reports_invalid_blocks
        self._planned: list[_Planned] = []

    def promise(self, table: BlockTable, start: int) -> SyncLoad:
        """Return a load from the token `start` on, which fails unless `complete` fills it in."""
        if not self._reports_invalid_blocks:
            return SyncLoad(None, [VOID_STEP])
        return SyncLoad(None, table[0][start // self._layout.groups[0].block_tokens :])

    def add(
        self, job: TransferJob, moves: list[Move], request_id: str, table: BlockTable, end: int
    ) -> None:
        """Have `complete` give the `moves` to `job`. They load the tokens up to `end`."""
        self._planned.append(_Planned(job, moves, request_id, table, end))

    def complete(self, output: "SchedulerOutput") -> None:
        """Give each load of this step its moves, and those for the copies of its blocks."""
        if not self._planned:
            return
        loads = self._planned
        self._planned = []
        targets: dict[int, list[int]] = defaultdict(list)  # The blocks that each one is copied to.
        for source, target in output.kv_cache_block_copies or ():
            targets[source].append(target)
        for load in loads:
            step_end = load.end + output.num_scheduled_tokens[load.request_id]
            for group in self._layout.states:
                blocks = load.table[group]
                size = self._layout.groups[group].block_tokens
                targets[blocks[(load.end - 1) // size]].append(blocks[(step_end - 1) // size])
            assert isinstance(load.job.work, SyncLoad)
            moves = list(self._with_copies(load.moves, targets)) if targets else load.moves
            load.job.work = replace(load.job.work, moves=moves)

    def _with_copies(self, moves: list[Move], targets: Mapping[int, list[int]]) -> Iterator[Move]:
        """Add a move for each copy's target.

        It follows the move with the same chunk, so the chunk goes to the device only once.
        """
        for move in moves:
            yield move
            block_rows = self._layout.groups[move.group].block_rows
            for number, block in enumerate(move.blocks):
                for target in targets.get(block, ()):
                    skipped = number * block_rows
                    yield move._replace(
                        position=move.position + skipped,
                        count_rows=min(block_rows, move.count_rows - skipped),
                        blocks=[target],
                    )
