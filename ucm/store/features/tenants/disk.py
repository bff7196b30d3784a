"""Which of the disk's chunks are whose, while `tenant_share` is set."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ucm import runtime
from ucm.store.chunk import Header, header_or_none
from ucm.store.core.disk.files import ChunkFiles, read_start
from ucm.store.core.disk.index import Index
from ucm.store.core.disk.order import Order
from ucm.store.core.disk.quota import Quota
from ucm.store.core.disk.table import column
from ucm.store.core.io_threads import IoThreads, Job, Progress
from ucm.store.features.tenants.usage import UNKNOWN, Tenants, Usage

ROWS = 4096  # Gone through at a time, which holds up the server for under 1 ms.
HEADERS = 128  # Read by one job.
PATIENCE_SECONDS = 30.0  # After a start, writes wait so long for the headers to be read.


class DiskShares:
    """It follows the index as its `Follower`. Only a file's header tells whose it is, so those of
    the files that a scan has found are read afterwards."""

    def __init__(
        self, tenants: Tenants, index: Index, files: ChunkFiles, quota: Quota, jobs: IoThreads
    ) -> None:
        self.usage = Usage(tenants)
        self._index, self._files, self._quota, self._jobs = index, files, quota, jobs
        self._owners = column("H", len(index.values))
        self.usage.add(UNKNOWN, index.total)
        self._orders: dict[int, Order] = {}  # For the tenants that are near their share.
        self._taken_in: dict[int, int] = {}  # By tenant, while its order lacks the rows from here.
        self._row = 0  # Where the search for unknown chunks goes on. 0 between two searches.
        self._has_unknown = True  # Since the last search began.
        self._wait_until: float | None = None

    @property
    def ready(self) -> bool:
        """Whether evictions need wait no longer for the headers."""
        return self._wait_until is not None and runtime.now() >= self._wait_until

    def tenant_of(self, key: bytes) -> int:
        return self._owners[self._index.table.row(key)]

    def assign(self, key: bytes, tenant: int) -> None:
        if (row := self._index.table.row(key)) and (before := self._owners[row]) != tenant:
            size, value = self._index.size(key) or 0, self._index.values[row]
            self._owners[row] = tenant
            for each, sign, change in ((before, -1, (value, 0)), (tenant, 1, (0, value))):
                self.usage.add(each, sign * size)
                if each in self._orders:
                    self._orders[each].note(row, *change)

    def victims(self, asker: int, wanted: int) -> Iterator[int]:
        """Rows to evict. The caller takes each out of the order before it asks for the next."""
        over = self.usage.over(self._quota.room, asker, wanted)
        for tenant in over:
            order = self._watch(tenant)
            left = self.usage.excess(tenant) if tenant != asker else math.inf
            while left > 0 and (row := order.first()):
                # The policy's own choice is the better one, where it falls on this tenant.
                row = best if self._owners[best := self._index.first()] == tenant else row
                left -= self._index.size(self._index.table.key(row)) or 0
                yield row
        if asker not in over:
            yield from iter(self._index.first, 0)

    def moved(self, row: int, before: int, after: int) -> None:
        if order := self._orders.get(self._owners[row]):
            order.note(row, before, after)

    def resized(self, row: int, change: int, gone: bool) -> None:
        self.usage.add(tenant := self._owners[row], change)
        self._has_unknown |= tenant == UNKNOWN and not gone
        if gone:
            self._owners[row] = UNKNOWN

    def tick(self, indexed: bool) -> None:
        near = self.usage.near(self._quota.room)
        for tenant in self._orders.keys() - near:
            del self._orders[tenant]
            self._taken_in.pop(tenant, None)
        for tenant in near:
            self._watch(tenant)
        if indexed and self._wait_until is None:
            self._wait_until = runtime.now() + PATIENCE_SECONDS
        if indexed and not self.usage.holds(
            UNKNOWN
        ):  # A write's chunk is unknown only for a moment.
            self._row, self._has_unknown, self._wait_until = 0, False, 0.0
        if indexed and (self._row or self._has_unknown) and not self._jobs.count("label"):
            self._search()

    def _watch(self, tenant: int) -> Order:
        """A new order takes in more of the rows with each call."""
        if tenant not in self._orders:
            self._orders[tenant] = Order(self._index.values, self._owners, tenant)
            self._taken_in[tenant] = 0
        if (start := self._taken_in.pop(tenant, None)) is not None:
            self._orders[tenant].take_in(range(start, min(start + ROWS, len(self._owners))))
            if start + ROWS <= self._index.table.last_row:
                self._taken_in[tenant] = start + ROWS
        return self._orders[tenant]

    def _search(self) -> None:
        index, keys = self._index, []
        self._has_unknown &= self._row > 0
        for row in range(self._row + 1, min(self._row + ROWS, index.table.last_row) + 1):
            self._row = row
            if index.values[row] and self._owners[row] == UNKNOWN:
                keys.append(index.table.key(row))
                if len(keys) == HEADERS:
                    break
        if is_last := self._row == index.table.last_row:
            self._row = 0
        progress = Progress()
        work = partial(self._read, progress.over(keys))
        self._jobs.submit(Job("label", work, partial(self._heard, is_last), progress=progress))

    def _read(self, keys: Iterable[bytes]) -> dict[bytes, Header | None]:
        """Blocks."""
        headers: dict[bytes, Header | None] = {}
        for key in keys:
            with suppress(OSError):
                headers[key] = header_or_none(read_start(self._files.path(key)))
        return headers

    def _heard(self, is_last: bool, result: Future[dict[bytes, Header | None]]) -> None:
        if result.exception():
            self._has_unknown = True
            return
        for key, header in result.result().items():
            self.assign(key, self.usage.tenants.number(header))
        if is_last:
            self._wait_until = 0.0
