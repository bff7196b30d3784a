"""A hit on its way into vLLM's blocks.

Most are leased whole, and go to the workers at once. One larger than the pool is a *stream*:
it goes in parts, and while the workers copy one, the store reads the next.
"""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import takewhile

from ucm import runtime
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.metadata import Move
from ucm.connector.scheduler.load.lookup import Lookup
from ucm.store.connection import Call
from ucm.store.protocol import MEMORY, Slot


class RequestLoad:
    def __init__(self, layout: ChunkLayout, lookup: Lookup, table: tuple[list[int], ...]) -> None:
        self.began = runtime.now()
        self.miss: str | None = None  # Why it failed.
        self.size = 0  # Bytes.
        self.tokens: dict[int, int] = {}  # By tier.
        self._layout, self._lookup, self._table = layout, lookup, table
        self._have = 0
        self._rest = list(lookup.hit.rest)
        self._reading: deque[tuple[Call, list[Span]]] = deque()
        self._leases: dict[Call, int] = {}  # Being read or copied, with their bytes.

    def begin(self, have: int, end: int) -> list[Move]:
        """The moves for what is leased already. It fills the tokens from `have` to `end`."""
        chunk, hit = self._layout.chunk, self._lookup.hit
        # A token counts for the slowest tier that it needed.
        slowest: dict[int, int] = {}
        for span, tier in self._lookup.sources.items():
            if tier > slowest.get(cell := span.start // chunk, 0):
                slowest[cell] = tier
        others = max(slowest.values(), default=MEMORY) if not self._layout.full else MEMORY
        first, last = have // chunk, (end - 1) // chunk
        tiers = [slowest.get(cell, others) for cell in range(first, last + 1)]
        tokens = {tier: count * chunk for tier, count in Counter(tiers).items()}
        tokens[tiers[0]] -= have % chunk
        tokens[tiers[-1]] -= -end % chunk
        self._have, self.tokens = have, tokens
        return self._moves(hit.slots)

    def first_part(self) -> Call:
        """A stream takes the lookup's lease over."""
        hit = self._lookup.hit
        lease, hit.lease = hit.lease, None
        assert lease
        self._leases[lease] = self._lookup.size(hit.slots)
        return lease

    def parts(self) -> Iterator[tuple[Call, list[Move]]]:
        """Those that have been read since the last call, each with its lease."""
        while self._reading and self._reading[0][0].done:
            lease, spans = self._reading.popleft()
            answers = zip(spans, takewhile(bool, lease.result or ()), strict=False)
            slots = {span: Slot(*answer) for span, answer in answers}
            self._rest[:0] = spans[len(slots) :]  # They may only have lacked room.
            if slots and all(slot.length == self._layout.length(s) for s, slot in slots.items()):
                yield lease, self._moves(slots)
            else:
                self.release(lease)
                self.fail()
        while self._rest:
            size = self._lookup.size(spans := self._lookup.window(self._rest))
            if self._leases and size + sum(self._leases.values()) > self._lookup.room:
                break
            del self._rest[: len(spans)]
            self._reading.append((lease := self._lookup.lease_part(spans), spans))
            self._leases[lease] = size

    def release(self, lease: Call) -> None:
        self._lookup.connection.release(lease)
        del self._leases[lease]

    @property
    def streaming(self) -> bool:
        return bool(self._rest or self._leases)

    def fail(self, miss: str = "unreadable") -> None:
        """Read no more. vLLM hears of it once the workers have ended the parts that they have."""
        self.miss, self._rest = self.miss or miss, []
        while self._reading:
            self.release(self._reading.pop()[0])

    def end(self) -> None:
        self._lookup.release()

    def _moves(self, slots: dict[Span, Slot]) -> list[Move]:
        moves, have = [], self._have
        for (index, first, last), slot in slots.items():
            group, blocks = self._layout.groups[index], self._table[index]
            size, rows = group.block_tokens, group.block_rows
            start, stop = max(first, have), min(last, len(blocks) * size)
            if start < stop:
                ids = blocks[start // size : -(-stop // size)]
                position, count = (start - first) * rows // size, (stop - start) * rows // size
                moves.append(
                    Move(index, slot.offset, (last - first) * rows // size, position, count, ids)
                )
                self.size += count * group.row_bytes
        return moves
