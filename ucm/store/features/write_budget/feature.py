"""Turns the write budget on and off, by replacing the disk's admission rule."""

from ucm.store.config import Tiers
from ucm.store.core.admission import AdmissionRule
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.holds import Reservation
from ucm.store.core.session import Session
from ucm.store.features.write_budget.admission import BudgetRule
from ucm.store.features.write_budget.ledger import Ledger
from ucm.store.protocol import StoreStatus

USUAL_GRADE = 0


class WriteBudget:
    """Follows the setting `disk_writes_per_day`. While it is 0, the disk admits every chunk."""

    def __init__(self, store: Dispatcher) -> None:
        self.rule: BudgetRule | None = None
        if not store.disk:
            return
        self._disk = store.disk
        self._memory = store.cache.memory
        self._apply(store.tiers)
        store.hooks.resize.add(self._apply)
        store.hooks.commit.add(self._committed)
        store.hooks.close.add(self._close)
        store.hooks.status.add(self._describe)
        store.hooks.stats.add(self._add_stats)

    def _apply(self, tiers: Tiers) -> None:
        disk = self._disk
        per_day = tiers.disk_writes_per_day
        if self.rule and per_day:
            self.rule.ledger.budget.per_day = per_day
        elif per_day:
            ledger = Ledger(disk.files.first_folder, per_day, disk.jobs, disk.now_ns)
            self.rule = BudgetRule(ledger, disk, self._memory)
            disk.admission = self.rule
        elif self.rule:
            self.rule = None
            disk.admission = AdmissionRule()

    def _committed(self, session: Session, reservation: Reservation) -> None:
        # Only an engine tells when a request ends, so other clients' chunks are offered at once.
        if self.rule and not session.may_be_engine:
            self.rule.offer([(USUAL_GRADE, reservation.chain)])

    def _close(self) -> None:
        if self.rule:
            self.rule.ledger.close()

    def _describe(self, status: StoreStatus) -> None:
        if self.rule:
            status.tiers["disk"].write_budget = int(self.rule.ledger.budget.per_day)

    def _add_stats(self, stats: dict[str, int]) -> None:
        if self.rule and self.rule.declined:
            stats["chunks_declined"] = self.rule.declined
