"""A hit on its way into vLLM's blocks.

Most are leased whole, and go to the workers at once. One larger than the pool is a *stream*:
it goes in parts, and while the workers copy one, the store reads the next.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import takewhile

from ucm import runtime
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.metadata import Move
from ucm.connector.scheduler.load.lookup import Lease, Lookup
from ucm.metrics import MissReason
from ucm.store.protocol import Slot, Tier

Release = Callable[[], None]  # Ends a part's lease, once every rank has copied the part.


class RequestLoad:
    """Fills the tokens from `start` to `end`, in the blocks of `table`."""

    def __init__(
        self,
        layout: ChunkLayout,
        lookup: Lookup,
        table: tuple[list[int], ...],
        start: int,
        end: int,
    ) -> None:
        self.began = runtime.now()
        self.miss: MissReason | None = None  # Why it has failed.
        self.size = 0  # Bytes that have gone to the workers.
        self._layout, self._lookup, self._table = layout, lookup, table
        self._start, self._end = start, end
        self._rest = list(lookup.hit.rest)  # Chunks of a stream that are not being read yet.
        self._reading: deque[tuple[Lease, list[Span]]] = deque()
        # The bytes of each part that is being read or copied. The lookup has leased the first.
        self._parts: dict[Lease | Lookup, int] = {}

    @property
    def streaming(self) -> bool:
        return bool(self._rest or self._parts)

    @cached_property
    def tokens_by_tier(self) -> dict[Tier, int]:
        """A token counts for the slowest tier that it needed."""
        chunk = self._layout.chunk
        slowest: dict[int, Tier] = {}  # By the number of the chunk within the prompt.
        for span, tier in self._lookup.hit.sources.items():
            number = span.start // chunk
            slowest[number] = max(tier, slowest.get(number, tier))
        # Without full attention, the one window or state stands for all tokens before it.
        others = Tier.MEMORY if self._layout.full else max(slowest.values(), default=Tier.MEMORY)
        numbers = range(self._start // chunk, (self._end - 1) // chunk + 1)
        tiers = [slowest.get(number, others) for number in numbers]
        tokens = {tier: count * chunk for tier, count in Counter(tiers).items()}
        tokens[tiers[0]] -= self._start % chunk
        tokens[tiers[-1]] -= -self._end % chunk
        return tokens

    def leased_moves(self) -> list[Move]:
        """For all that the lookup has leased."""
        return self._moves(self._lookup.hit.slots | self._lookup.hit.donated)

    def begin_stream(self) -> Release:
        self._parts[self._lookup] = self._lookup.size(self._lookup.hit.slots)
        return partial(self._release, self._lookup)

    def next_parts(self) -> Iterator[tuple[list[Move], Release]]:
        """Those of a stream that have been read since the last call. Starts further reads."""
        while self._reading and self._reading[0][0].done:
            lease, spans = self._reading.popleft()
            slots = dict(
                zip(spans, filter(None, takewhile(bool, lease.result or ())), strict=False)
            )
            self._rest[:0] = spans[len(slots) :]  # They may only have lacked room.
            if slots and all(slot.length == self._layout.length(s) for s, slot in slots.items()):
                yield self._moves(slots), partial(self._release, lease)
            else:
                self._release(lease)
                self.fail()
        while self._rest:
            size = self._lookup.size(spans := self._lookup.window(self._rest))
            if self._parts and size + sum(self._parts.values()) > self._lookup.room:
                break
            del self._rest[: len(spans)]
            self._reading.append((lease := self._lookup.lease_part(spans), spans))
            self._parts[lease] = size

    def fail(self, miss: MissReason = MissReason.UNREADABLE) -> None:
        """Read no more. vLLM hears of it once the workers have ended the parts that they have."""
        self.miss, self._rest = self.miss or miss, []
        while self._reading:
            self._release(self._reading.pop()[0])

    def end(self) -> None:
        self._lookup.release()

    def _release(self, part: Lease | Lookup) -> None:
        del self._parts[part]
        if isinstance(part, Lookup):
            part.release()
        else:
            self._lookup.connection.release(part)

    def _moves(self, slots: dict[Span, Slot]) -> list[Move]:
        moves, tokens = [], self._lookup.question.num_tokens
        for (index, first, last), slot in slots.items():
            group, blocks = self._layout.groups[index], self._table[index]
            size, rows = group.block_tokens, group.block_rows
            start = max(first, self._start, self._layout.first_read(index, tokens))
            stop = min(last, len(blocks) * size, self._lookup.hit.end)
            if start < stop:
                ids = blocks[start // size : -(-stop // size)]
                position, count = (start - first) * rows // size, (stop - start) * rows // size
                moves.append(
                    Move(index, slot.offset, (last - first) * rows // size, position, count, ids)
                )
                self.size += count * group.row_bytes
        return moves
