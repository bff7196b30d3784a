"""Keeps each tenant to its share of the disk."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ucm import runtime
from ucm.store.chunk import Header, header_or_none
from ucm.store.core.disk.files import read_start
from ucm.store.core.disk.order import Order
from ucm.store.core.disk.table import column
from ucm.store.core.disk.tier import Disk
from ucm.store.core.eviction.history import Run
from ucm.store.core.io_threads import IoJob, Progress
from ucm.store.core.memory.chunk import NO_TENANT, Chunk
from ucm.store.features.tenants.usage import Tenants, Usage

ROWS = 4096  # This many rows are gone through at a time, which holds up the server for under 1 ms.
HEADERS = 128  # One job reads this many headers.
PATIENCE_SECONDS = 30.0  # After a start, writes wait this long for the headers to be read.


class DiskShares:
    """A `DiskEvictor` that wraps the default one, and evicts first from tenants over their share.

    It is also the index's observer, and keeps the tenant of each row. Only a file's header tells
    whose it is, so it reads the headers of the files that a scan has found.
    """

    def __init__(self, tenants: Tenants, disk: Disk) -> None:
        self.usage = Usage(tenants)
        self.usage.add(NO_TENANT, disk.index.total)
        self._disk = disk
        self._index = disk.index
        self._inner = disk.default_evictor
        self._owners = column("H", len(disk.index.values))  # This has the tenant of each row.
        self._orders: dict[int, Order] = {}  # Only the tenants near their share have an order.
        # A new order is built bit by bit. For each unfinished one, this has the next row to add.
        self._next_rows: dict[int, int] = {}
        # A *search* goes through the index for rows whose tenant is unknown.
        self._searched_to = 0  # The last row that the search has seen. It is 0 between searches.
        self._has_unknown = True  # A row without a tenant was added since the last search began.
        self._ready_at = math.inf

    @property
    def ready(self) -> bool:
        """Whether evictions need wait no longer for the headers."""
        return runtime.now() >= self._ready_at

    def tenant_of(self, key: bytes) -> int:
        return self._owners[self._index.table.row(key)]

    def victims(self, newcomer: Chunk | None) -> Iterator[int]:
        asker = newcomer.tenant if newcomer else NO_TENANT
        wanted = newcomer.size if newcomer else 0
        over = self.usage.over(self._disk.quota.room, asker, wanted)
        for tenant in over:
            order = self._order_of(tenant)
            # The asker gives up whatever it takes. Others give up only what is over their share.
            left = math.inf if tenant == asker else self.usage.excess(tenant)
            while left > 0:
                row = order.first()
                if not row:
                    break
                # The policy's own choice is the better one, where it falls on this tenant.
                preferred = self._inner.next_victim()
                if self._owners[preferred] == tenant:
                    row = preferred
                left -= self._index.size(self._index.table.key(row)) or 0
                yield row
        if asker not in over:
            yield from self._inner.victims(newcomer)

    def add(self, chunk: Chunk) -> None:
        self._inner.add(chunk)
        self._assign(chunk.key, chunk.tenant)

    def finish(self, runs: list[Run[bytes]]) -> None:
        self._inner.finish(runs)

    def tick(self) -> None:
        self._inner.tick()
        near = self.usage.near(self._disk.quota.room)
        for tenant in self._orders.keys() - near:
            del self._orders[tenant]
            self._next_rows.pop(tenant, None)
        for tenant in near:
            self._order_of(tenant)
        if not self._disk.indexed:
            return
        if self._ready_at == math.inf:
            self._ready_at = runtime.now() + PATIENCE_SECONDS
        if not self.usage.holds(NO_TENANT):
            # A written chunk lacks its tenant only for a moment, which needs no search.
            self._searched_to = 0
            self._has_unknown = False
            self._ready_at = 0.0
        if (self._searched_to or self._has_unknown) and not self._disk.jobs.count("label"):
            self._search()

    def moved(self, row: int, before: int, after: int) -> None:
        order = self._orders.get(self._owners[row])
        if order:
            order.note(row, before, after)

    def resized(self, row: int, change: int, gone: bool) -> None:
        tenant = self._owners[row]
        self.usage.add(tenant, change)
        if gone:
            self._owners[row] = NO_TENANT
        elif tenant == NO_TENANT:
            self._has_unknown = True

    def _assign(self, key: bytes, tenant: int) -> None:
        row = self._index.table.row(key)
        previous = self._owners[row]
        if not row or previous == tenant:
            return
        size = self._index.size(key) or 0
        value = self._index.values[row]
        self._owners[row] = tenant
        self.usage.add(previous, -size)
        self.usage.add(tenant, size)
        if previous in self._orders:
            self._orders[previous].note(row, value, 0)
        if tenant in self._orders:
            self._orders[tenant].note(row, 0, value)

    def _order_of(self, tenant: int) -> Order:
        """Return the order of a tenant's chunks. Each call adds more rows to an unfinished one."""
        if tenant not in self._orders:
            self._orders[tenant] = Order(self._index.values, self._owners, tenant)
            self._next_rows[tenant] = 0
        order = self._orders[tenant]
        if tenant in self._next_rows:
            start = self._next_rows.pop(tenant)
            order.take_in(range(start, min(start + ROWS, len(self._owners))))
            if start + ROWS <= self._index.table.last_row:
                self._next_rows[tenant] = start + ROWS
        return order

    def _search(self) -> None:
        """Start a job that reads the headers of the next rows whose tenant is unknown."""
        table = self._index.table
        if not self._searched_to:
            self._has_unknown = False
        keys = []
        for row in range(self._searched_to + 1, min(self._searched_to + ROWS, table.last_row) + 1):
            self._searched_to = row
            if self._index.values[row] and self._owners[row] == NO_TENANT:
                keys.append(table.key(row))
                if len(keys) == HEADERS:
                    break
        is_last = self._searched_to == table.last_row
        if is_last:
            self._searched_to = 0
        progress = Progress()
        work = partial(self._read_headers, progress.over(keys))
        done = partial(self._take_headers, is_last)
        self._disk.jobs.submit(IoJob("label", work, done, progress=progress))

    def _read_headers(self, keys: Iterable[bytes]) -> dict[bytes, Header | None]:
        """Read the files' headers, on a thread."""
        headers: dict[bytes, Header | None] = {}
        for key in keys:
            with suppress(OSError):
                headers[key] = header_or_none(read_start(self._disk.files.path(key)))
        return headers

    def _take_headers(self, is_last: bool, result: Future[dict[bytes, Header | None]]) -> None:
        if result.exception():
            self._has_unknown = True
            return
        for key, header in result.result().items():
            self._assign(key, self.usage.tenants.number(header))
        if is_last:
            self._ready_at = 0.0
