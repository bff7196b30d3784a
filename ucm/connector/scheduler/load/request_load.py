"""A hit on its way into vLLM's blocks.

Most hits are leased whole, and go to the workers at once. One too large to lease is a *stream*:
it goes in batches, and while the workers copy one batch, the store reads the next.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from ucm import runtime
from ucm.connector.layout.chunks import ChunkLayout, Span
from ucm.connector.metadata import Move
from ucm.connector.scheduler.load.room import STREAM_BATCHES, first_batch, slot_bytes
from ucm.connector.scheduler.load.search import Search
from ucm.metrics import MissReason
from ucm.store.calls import Call
from ucm.store.protocol import MAX_TIMEOUT, Slot, Tier

LeaseCall = Call[list[Slot | None]]
Release = Callable[[], None]  # Ends a batch's lease. Call it once every rank has copied the batch.


class RequestLoad:
    """Fills the tokens from `start` to `end`, in the blocks of `table`, with a search's hit."""

    def __init__(
        self,
        layout: ChunkLayout,
        search: Search,
        table: tuple[list[int], ...],
        start: int,
        end: int,
    ) -> None:
        self.began = runtime.now()
        self.miss: MissReason | None = None  # Why the load has failed, if it has.
        self.size = 0  # The bytes that have gone to the workers.
        self._layout = layout
        self._search = search
        self._table = table
        self._start = start
        self._end = end
        self._rest = list(search.hit.rest)  # The chunks of a stream that are not being read yet.
        self._reading: deque[tuple[LeaseCall, list[Span]]] = deque()
        # The bytes of each batch that is being read or copied, by the holder of its lease. The
        # search holds the first batch.
        self._batches: dict[LeaseCall | Search, int] = {}

    @property
    def streaming(self) -> bool:
        """Whether the load is a stream that has batches left to read or to copy."""
        return bool(self._rest or self._batches)

    @cached_property
    def tokens_by_tier(self) -> dict[Tier, int]:
        """The load's tokens, each under the slowest tier that it needed."""
        chunk = self._layout.chunk
        slowest: dict[int, Tier] = {}  # The keys are the numbers of the chunks within the prompt.
        for span, tier in self._search.hit.sources.items():
            number = span.start // chunk
            slowest[number] = max(tier, slowest.get(number, tier))
        # Without full attention, the one window or state stands for all tokens before it.
        others = Tier.MEMORY if self._layout.full else max(slowest.values(), default=Tier.MEMORY)
        numbers = range(self._start // chunk, (self._end - 1) // chunk + 1)
        tiers = [slowest.get(number, others) for number in numbers]
        tokens = {tier: count * chunk for tier, count in Counter(tiers).items()}
        # The load may begin within its first chunk, and end within its last.
        tokens[tiers[0]] -= self._start % chunk
        tokens[tiers[-1]] -= -self._end % chunk
        return tokens

    def leased_moves(self) -> list[Move]:
        """Return the moves for all chunks that the search has leased."""
        return self._moves(self._search.hit.slots | self._search.hit.partial)

    def begin_stream(self) -> Release:
        """Count what the search has leased as the stream's first batch."""
        self._batches[self._search] = slot_bytes(self._layout, self._search.hit.slots)
        return partial(self._release, self._search)

    def next_batches(self) -> Iterator[tuple[list[Move], Release]]:
        """Yield the batches that have been read since the last call, and start further reads."""
        while self._reading and self._reading[0][0].done:
            lease, spans = self._reading.popleft()
            slots: dict[Span, Slot] = {}
            for span, slot in zip(spans, lease.result or (), strict=False):
                if not slot:
                    break
                slots[span] = slot
            # The store may just have lacked room for the later chunks, so they are asked for again.
            self._rest[:0] = spans[len(slots) :]
            if slots and all(slot.length == self._layout.length(s) for s, slot in slots.items()):
                yield self._moves(slots), partial(self._release, lease)
            else:
                self._release(lease)
                self.fail()
        self.read_ahead()

    def fail(self, miss: MissReason = MissReason.UNREADABLE) -> None:
        """Read no more. vLLM hears of it once the workers have ended the batches that they have."""
        self.miss = self.miss or miss
        self._rest = []
        while self._reading:
            lease, _ = self._reading.pop()
            self._release(lease)

    def end(self) -> None:
        """End the search's leases, once every rank has reported."""
        self._search.release()

    def read_ahead(self) -> None:
        """Ask the store for as many further batches as the room for leases holds."""
        search = self._search
        limits = search.lookup.limits
        # A batch may have to wait for the reads of the batches before it.
        timeout = min(STREAM_BATCHES * limits.timeout, MAX_TIMEOUT)
        while self._rest:
            spans = first_batch(self._layout, self._rest, limits.room)
            size = slot_bytes(self._layout, spans)
            if self._batches and size + sum(self._batches.values()) > limits.room:
                break
            del self._rest[: len(spans)]
            lease = search.connection.lease(search.keys(spans), timeout)
            self._reading.append((lease, spans))
            self._batches[lease] = size

    def _release(self, holder: LeaseCall | Search) -> None:
        del self._batches[holder]
        if isinstance(holder, Search):
            holder.release()
        else:
            self._search.connection.release(holder)

    def _moves(self, slots: dict[Span, Slot]) -> list[Move]:
        """Return a move for the tokens of each chunk that the request lacks and will read."""
        moves = []
        num_tokens = self._search.query.num_tokens
        for span, slot in slots.items():
            group = self._layout.groups[span.group]
            blocks = self._table[span.group]
            size = group.block_tokens
            start = max(span.start, self._start, self._layout.first_read(span.group, num_tokens))
            stop = min(span.stop, len(blocks) * size, self._search.hit.end)
            if start >= stop:
                continue
            rows = group.block_rows
            chunk_rows = (span.stop - span.start) * rows // size
            position = (start - span.start) * rows // size
            count = (stop - start) * rows // size
            ids = blocks[start // size : -(-stop // size)]
            moves.append(Move(span.group, slot.offset, chunk_rows, position, count, ids))
            self.size += count * group.row_bytes
        return moves
