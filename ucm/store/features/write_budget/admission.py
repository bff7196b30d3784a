"""Which chunks the disk gets, while `disk_writes_per_day` is set."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from ucm.store.core.memory.tier import Chunk
from ucm.store.features.write_budget.ledger import Ledger

MAX_OFFERS = 1024  # Requests that may wait for the budget to be read.

Offer = list[tuple[int, Sequence[bytes]]]  # A request's keys in their order, by grade.


class Admission:
    def __init__(
        self, ledger: Ledger, in_memory: Mapping[bytes, Chunk], lacks: Callable[[bytes], bool]
    ) -> None:
        """`lacks` tells that the disk neither has a chunk, nor is about to write it."""
        self.ledger = ledger
        self.offers: deque[Offer] = deque(maxlen=MAX_OFFERS)
        self.declined = 0  # Chunks.
        self._in_memory, self._lacks = in_memory, lacks

    def admit(self, offer: Offer) -> Iterator[Chunk]:
        """The caller pays for each chunk before it takes the next. The first that is declined, or
        has left memory, ends it: those after it could never hit."""
        budget, is_open = self.ledger.budget, True
        for grade, keys in offer:
            chunks = list(map(self._in_memory.get, filter(self._lacks, keys)))
            size = sum(chunk.size for chunk in chunks if chunk)
            is_open = is_open and (not size or budget.wants(grade, size))
            for chunk in chunks:
                if chunk is None or chunk.length is None:
                    is_open = False
                elif is_open := is_open and budget.affords(chunk.size):
                    yield chunk
                else:
                    self.declined += 1
