"""Decides which chunks the disk gets while its writes have a budget."""

from collections import deque
from collections.abc import Sequence

from ucm.store.core.admission import AdmissionRule
from ucm.store.core.disk.tier import Disk
from ucm.store.core.eviction.history import Run
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.memory.tier import Memory
from ucm.store.features.write_budget.ledger import Ledger

MAX_OFFERS = 1024  # This many requests may wait for the budget to be read.

# An offer has one request's keys in their order, as groups that each have a grade.
Offer = list[tuple[int, Sequence[bytes]]]


class BudgetRule(AdmissionRule):
    """Admits an urgent chunk at once. Others wait until their request has ended and is graded."""

    def __init__(self, ledger: Ledger, disk: Disk, memory: Memory) -> None:
        self.ledger = ledger
        self.declined = 0  # This counts the chunks that the budget has kept from the disk.
        self._disk = disk
        self._memory = memory
        self._offers: deque[Offer] = deque(maxlen=MAX_OFFERS)

    def admits(self, key: bytes, size: int, urgent: bool) -> bool:
        return urgent and not self._disk.has_copy(key, size)

    def charge(self, chunk: Chunk) -> None:
        self.ledger.spend(chunk.size)

    def refund(self, chunk: Chunk) -> None:
        self.ledger.spend(-chunk.size)

    def compressed(self, saved: int) -> None:
        self.ledger.spend(-saved)

    def finish(self, runs: list[Run[bytes]]) -> None:
        self.offer([(self._memory.history.grade(run), run.keys) for run in runs])

    def is_deciding(self) -> bool:
        return bool(self._offers)

    def tick(self) -> None:
        self.ledger.tick()
        self._decide_offers()

    def offer(self, offer: Offer) -> None:
        """Write those of a request's chunks that the budget allows, once the budget is known."""
        self._offers.append(offer)
        self._decide_offers()

    def _decide_offers(self) -> None:
        while self._offers and self.ledger.ready and self._disk.indexed:
            offer = self._offers.popleft()
            self._decide(offer)
            self._disk.write_back([key for _, keys in offer for key in keys], urgent=False)

    def _decide(self, offer: Offer) -> None:
        """Queue an offer's chunks for writing, up to the first that is declined or has left memory.

        The chunks after that one could never hit.
        """
        budget = self.ledger.budget
        admitting = True
        for grade, keys in offer:
            chunks = [self._memory.chunks.get(key) for key in keys if self._disk_lacks(key)]
            size = sum(chunk.size for chunk in chunks if chunk)
            if admitting and size:
                admitting = budget.wants(grade, size)
            for chunk in chunks:
                if chunk is None or chunk.length is None:
                    admitting = False
                elif admitting and budget.affords(chunk.size):
                    self._disk.mark_dirty(chunk)
                else:
                    admitting = False
                    self.declined += 1
                    self._disk.chunks_lost += 1

    def _disk_lacks(self, key: bytes) -> bool:
        return not self._disk.keeps(key) and not self._disk.is_dirty(key)
