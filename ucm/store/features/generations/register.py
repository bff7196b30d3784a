"""The server's list of generations: those on its disk, and those of the engines that it has had."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from ucm import runtime
from ucm.store.features.generations import files
from ucm.store.generation import Generation
from ucm.store.protocol import StoreError

DISK_SECONDS = 3.0  # After this long, a call is answered without the records on the disk.
MAX_WAITING = 64  # At most this many calls may wait for the disk, or hang in it.
MAX_RELATED = 32  # One answer has at most this many generations.


class _Waiting(NamedTuple):
    """A call that is to be answered once the disk has been read, or at its deadline."""

    generation: Generation
    answer: Callable[[list[Generation]], None]
    deadline: float


class GenerationRegistry:
    """Answers `RegisterGeneration` calls, without blocking the server's loop."""

    def __init__(self, folders: Sequence[str], wake: Callable[[], object]) -> None:
        """`folders` is `disk_path`. A thread calls `wake` to have the loop call `tick` soon."""
        self._folders = folders
        self._wake = wake
        self._known: LRUCache[str, Generation] = LRUCache(files.MAX_RECORDS)  # The keys are names.
        # The call that waits for each read. It is None if the read hangs and the call is answered.
        self._reads: dict[Future[dict[str, Generation]], _Waiting | None] = {}

    def add(self, generation: Generation, answer: Callable[[list[Generation]], None]) -> None:
        """Register an engine's generation.

        `answer` is called, now or from a later `tick`, with the generations of the same model that
        were known before, the latest first.
        """
        generation.started = time.time()
        if not self._folders:
            answer(self._remember(generation, {}))
            return
        if len(self._reads) >= MAX_WAITING:
            raise StoreError("too many calls wait for the disk")
        read = runtime.spawn(partial(files.exchange, self._folders, generation))
        self._reads[read] = _Waiting(generation, answer, runtime.now() + DISK_SECONDS)
        read.add_done_callback(lambda _: self._wake())

    def tick(self) -> None:
        """Answer the calls whose read of the disk has ended, or has taken too long."""
        for read, waiting in list(self._reads.items()):
            done = read.done()
            if waiting and (done or runtime.now() > waiting.deadline):
                stored = read.result() if done and not read.exception() else {}
                waiting.answer(self._remember(waiting.generation, stored))
                self._reads[read] = None
            if done:
                del self._reads[read]

    def _remember(self, generation: Generation, stored: dict[str, Generation]) -> list[Generation]:
        """Add a generation and the disk's `stored` ones to the list, and return the answer."""
        records = [*self._known.values(), *stored.values()]
        earlier: dict[str, Generation] = {}  # The latest record of each name, the latest first.
        for each in sorted(records, key=lambda each: each.started, reverse=True):
            earlier.setdefault(each.name, each)
        # The oldest are inserted first, so those are the ones that a full list drops.
        for each in [*reversed(earlier.values()), generation]:
            self._known[each.name] = each
        related = [each for each in earlier.values() if generation.is_related(each)]
        return related[:MAX_RELATED]
