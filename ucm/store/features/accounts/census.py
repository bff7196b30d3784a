"""Finds out whose the stored bytes are, by going through the chunks of memory and of the disk.

This happens only when an operator asks, so saves and evictions pay nothing for it. Only a chunk's
header tells whose it is. Each file's header is read once, and its owner is then remembered.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ucm.store.accounts import OTHERS, UNSALTED
from ucm.store.chunk import Header, header_or_none
from ucm.store.core.disk.files import read_start
from ucm.store.core.disk.table import column
from ucm.store.core.disk.tier import Disk
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.io_threads import IoJob, Progress

# This many rows of the index, or this many headers, are gone through at a time.
ROWS = 1024
HEADERS = 128
MAX_OWNERS = 60_000  # Further pairs of a model and a tenant count as `OTHERS`.
MAX_MODELS = 256


class Owner(NamedTuple):
    """Whose a chunk is. The values of a `Client` have no model."""

    model: str
    tenant: str


@dataclass
class Holdings:
    """The bytes that each model and each tenant holds in one tier."""

    by_model: Counter[str] = field(default_factory=Counter)
    by_tenant: Counter[str] = field(default_factory=Counter)

    def add(self, owner: Owner, size: int) -> None:
        self.by_model[owner.model] += size
        self.by_tenant[owner.tenant] += size


class Census:
    """Counts one store's chunks, again and again."""

    def __init__(self, store: Dispatcher) -> None:
        self._memory = store.cache.memory
        self._disk = store.disk
        self._wake = store.wake
        self._forget_owners()

    def count(self, holdings: dict[str, Holdings]) -> Iterator[bool]:
        """Fill `holdings`, which go by tier, in small steps.

        Each step yields True if the next has to wait for the disk.
        """
        if len(self._owners) >= MAX_OWNERS:  # Most of them may have no chunks any more.
            self._forget_owners()
        yield from self._count_memory(holdings.setdefault("memory", Holdings()))
        if self._disk:
            yield from self._count_disk(self._disk, holdings.setdefault("disk", Holdings()))

    def _forget_owners(self) -> None:
        self._owners = [Owner(OTHERS, OTHERS)]
        self._numbers: dict[Owner, int] = {}  # This has each owner's place in `_owners`.
        self._models: set[str] = set()
        rows = len(self._disk.index.values) if self._disk else 1
        # These two have each row's owner, and the `_tag` of the key that the row had at the time.
        self._row_owners = column("H", rows)
        self._row_tags = column("I", rows)

    def _count_memory(self, holdings: Holdings) -> Iterator[bool]:
        chunks = list(self._memory.chunks.values())
        for start in range(0, len(chunks), HEADERS):
            for chunk in chunks[start : start + HEADERS]:
                if not chunk.dropped and not chunk.filling:
                    number = self._number_of(header_or_none(self._memory.slot(chunk)))
                    holdings.add(self._owners[number], chunk.size)
            yield False

    def _count_disk(self, disk: Disk, holdings: Holdings) -> Iterator[bool]:
        index = disk.index
        for start in range(1, index.table.last_row + 1, ROWS):
            rows = range(start, min(start + ROWS, index.table.last_row + 1))
            keys = {row: index.table.key(row) for row in rows if index.values[row]}
            unknown = [row for row, key in keys.items() if self._row_tags[row] != _tag(key)]
            for first in range(0, len(unknown), HEADERS):
                batch = {row: keys[row] for row in unknown[first : first + HEADERS]}
                yield from self._learn_owners(disk, batch)
            for row, key in keys.items():
                if self._row_tags[row] == _tag(key):
                    holdings.add(self._owners[self._row_owners[row]], index.size(key) or 0)
            yield False

    def _learn_owners(self, disk: Disk, keys: dict[int, bytes]) -> Iterator[bool]:
        """Read the headers of these rows' files. A file that cannot be read stays unknown."""
        if disk.down:
            return
        results: list[Future[dict[int, Header | None]]] = []

        def done(result: Future[dict[int, Header | None]]) -> None:
            results.append(result)
            self._wake()  # This runs late in a tick, and the count goes on only in the next.

        progress = Progress()
        paths = [(row, disk.files.path(key)) for row, key in keys.items()]
        work = partial(_read_headers, progress.over(paths))
        disk.jobs.submit(IoJob("label", work, done, progress=progress))
        while not results:
            yield True
        if results[0].exception():
            return
        for row, header in results[0].result().items():
            if header:
                self._row_owners[row] = self._number_of(header)
                self._row_tags[row] = _tag(keys[row])

    def _number_of(self, header: Header | None) -> int:
        """Return the number of the header's owner, who is added if there is room."""
        if not header:
            return 0
        model = str(header.description.get("model", ""))
        if model not in self._models and len(self._models) >= MAX_MODELS:
            return 0
        self._models.add(model)
        owner = Owner(model, str(header.description.get("salt") or UNSALTED)[:32])
        if owner not in self._numbers and len(self._owners) >= MAX_OWNERS:
            owner = Owner(model, OTHERS)
        if owner not in self._numbers:
            self._numbers[owner] = len(self._owners)
            self._owners.append(owner)
        return self._numbers[owner]


def _tag(key: bytes) -> int:
    """Return 32 bits that stand for a key, and are never 0 as those of an unknown row are."""
    return hash(key) & 0xFFFFFFFF | 1


def _read_headers(paths: Iterable[tuple[int, str]]) -> dict[int, Header | None]:
    headers = {}
    for row, path in paths:
        with suppress(OSError):  # The file may have been evicted, or may not be written yet.
            headers[row] = header_or_none(read_start(path))
    return headers
