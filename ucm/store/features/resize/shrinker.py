"""Changes how much of the pool is used, while requests go on.

Workers map the pool once, so it never grows past its first size. To shrink, its chunks move away
from its end, and the pages there go back to Linux.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ucm import runtime
from ucm.store.core.memory.tier import Chunk, Memory

MOVE_BYTES = 8 << 20  # In one go, so that calls are answered in between.
RETRY_SECONDS = 0.5  # Between two tries to move the chunks that were held.


class Resizer:
    def __init__(self, memory: Memory, wake: Callable[[], object]) -> None:
        self.freed_at: float | None = None  # When pages last went back.
        self._memory, self._pool, self._wake = memory, memory.pool, wake
        self._leaving: list[Chunk] = []
        self._retry_at = 0.0
        self._shrinks = False
        self._freeing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._shrinks or bool(self._freeing)

    def resize(self, size: int) -> None:
        """It must not grow while it is `busy`."""
        before = self._pool.size
        self._pool.resize(size)
        if self._pool.size < before:
            self._shrinks, self._retry_at = True, 0.0
        elif self._pool.size > before:
            runtime.spawn(self._pool.populate)

    def tick(self) -> None:
        if self._freeing and self._freeing.done():
            self._freeing, self.freed_at = None, runtime.now()
        if not self._shrinks:
            return
        if self._pool.outside:
            self._move_some()
        elif not self._freeing:
            self._shrinks, self._leaving = False, []
            self._freeing = runtime.spawn(partial(self._pool.give_back, self._pool.size))

    def _move_some(self) -> None:
        memory, moved = self._memory, 0
        if not self._leaving and runtime.now() >= self._retry_at:
            self._retry_at = runtime.now() + RETRY_SECONDS
            self._leaving = list(filter(memory.lies_outside, memory.chunks.values()))
        while self._leaving and moved < MOVE_BYTES:
            chunk = self._leaving.pop()
            if memory.lies_outside(chunk) and not chunk.ref_count:
                memory.move_inside(chunk)
                moved += chunk.size
        if self._leaving:
            self._wake()
