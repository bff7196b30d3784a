"""Joins to a store the two features that build on the eviction policy."""

from ucm.store import messages
from ucm.store.config import Tiers
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.hooks import Gauges
from ucm.store.core.session import IncomingCall
from ucm.store.features.estimates import Curve
from ucm.store.features.saved_policy import keep_learned
from ucm.store.protocol import StoreStatus


class HitRateEstimates:
    """Handles `messages.Demand`, and reports the hit rates that other sizes would have."""

    def __init__(self, store: Dispatcher) -> None:
        self._cache = store.cache
        self._sizes = _sizes_of(store.tiers)
        self._curve = Curve(*self._sizes)
        store.register(messages.Demand, self._demand)
        store.hooks.finish.add(self._finished)
        store.hooks.resize.add(self._resized)
        store.hooks.status.add(self._describe)
        store.hooks.gauges.add(self._add_gauges)

    def _demand(self, call: IncomingCall, message: messages.Demand) -> None:
        self._curve.ask(message.keys, message.covered, message.asked)
        call.reply(None)

    def _finished(self, request: messages.Finish) -> None:
        self._curve.use(request.chain, request.ends, request.reply, self._cache.size_of)

    def _resized(self, tiers: Tiers) -> None:
        if _sizes_of(tiers) != self._sizes:
            self._sizes = _sizes_of(tiers)
            self._curve = Curve(*self._sizes)

    def _describe(self, status: StoreStatus) -> None:
        status.estimated_hit_rates = self._curve.rates()

    def _add_gauges(self, gauges: Gauges) -> None:
        for tier, rates in self._curve.rates().items():
            for times, rate in rates.items():
                gauges["estimated_hit_rate", tier, times] = rate


class SavedPolicy:
    """Keeps what the evictors have learned in a file, if the store has a disk."""

    def __init__(self, store: Dispatcher) -> None:
        if not store.disk:
            return
        memory_policy = store.cache.memory.default_evictor.policy
        disk_policy = store.disk.default_evictor.policy
        self.file = keep_learned(store.disk.files.first_folder, memory_policy, disk_policy)
        store.hooks.finish.add(self._finished)
        store.hooks.tick.add(self.file.tick)
        store.hooks.close.add(self.file.write)

    def _finished(self, request: messages.Finish) -> None:
        self.file.changed = True


def _sizes_of(tiers: Tiers) -> tuple[int, int]:
    """Return the bytes of memory and of the disk."""
    return tiers.cpu_size, tiers.disk_size if tiers.disk_path else 0
