"""Changes how much of the pool is used, while requests go on.

Workers map the pool once, so it never grows past its first size. To shrink, its chunks move away
from its end, and the pages there go back to Linux.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ucm import runtime
from ucm.store.core.memory.chunk import Chunk, protect_none
from ucm.store.core.memory.tier import Memory

MOVE_BYTES = 8 << 20  # One tick moves about this much, so that calls are answered in between.
RETRY_SECONDS = 0.5  # The pause between two tries to move the chunks that were held.


class PoolResizer:
    """Grows the pool at once, or shrinks it over many ticks. `wake` asks for the next tick."""

    def __init__(self, memory: Memory, wake: Callable[[], object]) -> None:
        self.freed_at: float | None = None  # When pages last went back to Linux.
        self._memory = memory
        self._pool = memory.pool
        self._wake = wake
        self._shrinking = False
        self._to_move: list[Chunk] = []
        self._retry_at = 0.0
        self._freeing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._shrinking or bool(self._freeing)

    def resize(self, size: int) -> None:
        """Use `size` bytes of the pool. It must not grow while this is `busy`."""
        before = self._pool.size
        self._pool.resize(size)
        if self._pool.size < before:
            self._shrinking = True
            self._retry_at = 0.0
        elif self._pool.size > before:
            runtime.spawn(self._pool.populate)

    def tick(self) -> None:
        if self._freeing and self._freeing.done():
            self._freeing = None
            self.freed_at = runtime.now()
        if not self._shrinking:
            return
        if self._pool.outside:
            self._move_some()
        elif not self._freeing:
            self._shrinking = False
            self._to_move = []
            self._freeing = runtime.spawn(partial(self._pool.give_back, self._pool.size))

    def _move_some(self) -> None:
        if not self._to_move and runtime.now() >= self._retry_at:
            self._retry_at = runtime.now() + RETRY_SECONDS
            self._to_move = list(filter(self._lies_outside, self._memory.chunks.values()))
        moved = 0
        while self._to_move and moved < MOVE_BYTES:
            chunk = self._to_move.pop()
            if self._lies_outside(chunk) and not chunk.ref_count:
                self._move_inside(chunk)
                moved += chunk.size
        if self._to_move:
            self._wake()

    def _lies_outside(self, chunk: Chunk) -> bool:
        return not chunk.dropped and chunk.offset + chunk.size > self._pool.size

    def _move_inside(self, chunk: Chunk) -> None:
        target = self._memory.allocate(chunk.size, protect_none)
        # `allocate` may itself evict or move this chunk, so check its position again.
        still_outside = self._lies_outside(chunk)
        if target is None:
            if still_outside:
                self._memory.drop(chunk)
        elif still_outside:
            self._pool.free(self._memory.compactor.move(chunk, target), chunk.size)
        else:
            self._pool.free(target, chunk.size)
