"""The server's list of generations: those on its disk, and those of the engines that it has had."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from ucm import runtime
from ucm.store.features.generations import files
from ucm.store.features.generations.record import Generation
from ucm.store.protocol import StoreError

DISK_SECONDS = 3.0  # After this long, the answer goes without what the disk knows.
MAX_WAITING = 64  # Calls that wait for the disk, or hang in it.
MAX_RELATED = 32  # In one answer.


class _Waiting(NamedTuple):
    generation: Generation
    answer: Callable[[list[Generation]], None]
    deadline: float


class Register:
    def __init__(self, folders: Sequence[str], wake: Callable[[], object]) -> None:
        self._folders, self._wake = folders, wake
        self._known: dict[str, Generation] = {}  # By name.
        # A read that has been answered for has None, while its thread hangs.
        self._reads: dict[Future[dict[str, Generation]], _Waiting | None] = {}

    def introduce(self, generation: Generation, answer: Callable[[list[Generation]], None]) -> None:
        """Notes the generation. Answers with those of its model from before, the latest first."""
        generation.started = time.time()
        if not self._folders:
            return answer(self._note(generation, {}))
        if len(self._reads) >= MAX_WAITING:
            raise StoreError("too many calls wait for the disk")
        read = runtime.spawn(partial(files.exchange, self._folders, generation))
        self._reads[read] = _Waiting(generation, answer, runtime.now() + DISK_SECONDS)
        read.add_done_callback(lambda _: self._wake())

    def tick(self) -> None:
        for read, waiting in list(self._reads.items()):
            done = read.done()
            if waiting and (done or runtime.now() > waiting.deadline):
                stored = read.result() if done and not read.exception() else {}
                waiting.answer(self._note(waiting.generation, stored))
                self._reads[read] = None
            if done:
                del self._reads[read]

    def _note(self, generation: Generation, stored: dict[str, Generation]) -> list[Generation]:
        known = sorted([*self._known.values(), *stored.values()], key=lambda each: -each.started)
        before: dict[str, Generation] = {}
        for each in known:
            before.setdefault(each.name, each)
        others = [each for each in before.values() if each.name != generation.name]
        self._known = {each.name: each for each in [generation, *others][: files.MAX_RECORDS]}
        return list(filter(generation.is_related, before.values()))[:MAX_RELATED]
