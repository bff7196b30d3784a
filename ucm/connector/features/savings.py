"""Values each hit by the time that the engine would have needed to prefill it."""

import hashlib
from collections.abc import Container

from ucm.connector.keys.manager import KeyManager
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import Looking, RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.metrics import MICROSECOND, MissReason
from ucm.monitor import Monitor
from ucm.store.calls import Call, Caller
from ucm.store.messages import PrefillRate

NOTABLE_CHANGE = 0.1  # The store is told the rate again once that has changed by this fraction.


class SavedPrefill(Observer):
    """Keeps the metric `saved_prefill_seconds`.

    An engine that only hits, as after a restart, never measures its rate of prefill. So the store
    keeps the rate of earlier engines, which is used until this one has measured its own.
    """

    def __init__(
        self, speeds: Speeds, keys: KeyManager, link: StoreLink, ranks: int, monitor: Monitor
    ) -> None:
        # The loads of these requests save nothing, because a prefiller has just computed them.
        self.handed_over: Container[RequestState] = ()
        self._speeds = speeds
        self._keys = keys
        self._link = link
        self._ranks = ranks
        self._monitor = monitor
        self._earlier_rate = 0.0  # An earlier engine prefilled this many tokens a second.
        self._told_rate: float | None = None  # This is None while the store is yet to be asked.
        self._call: Call[float] | None = None
        self._unvalued_tokens = 0  # These have hit while no rate was known.

    def seconds_for(self, state: RequestState, tokens: int) -> float | None:
        """Return the time that loading `tokens` has saved a request, or None if that is unknown."""
        return self._prefill_seconds(self._saved_tokens(state, tokens))

    def load_ended(
        self, state: RequestState, looking: Looking, tokens: int, miss: MissReason | None
    ) -> None:
        if miss:
            return
        self._unvalued_tokens += self._saved_tokens(state, tokens)
        self._count()
        if self._unvalued_tokens:
            self._told_rate = None  # Ask again: the store may have been reading its file of rates.

    def connected(self, connection: Caller) -> None:
        self._told_rate = None

    def step(self, ready: bool, idle: bool) -> None:
        if self._call or self._unvalued_tokens:
            self._count()
        rate = self._speeds.prefill_rate
        told = self._told_rate
        if told is not None and abs(rate - told) <= NOTABLE_CHANGE * told:
            return
        connection = self._link.ready
        if connection and self._keys.root and not self._call:
            kind = hashlib.sha256(b"%b %d" % (self._keys.root, self._ranks)).digest()
            self._call = connection.ask(PrefillRate(kind, rate))
            self._told_rate = rate

    def _saved_tokens(self, state: RequestState, loaded: int) -> int:
        return 0 if state in self.handed_over else loaded

    def _prefill_seconds(self, tokens: int) -> float | None:
        rate = self._speeds.prefill_rate or self._earlier_rate
        if not tokens:
            return 0.0
        return tokens / rate if rate else None

    def _count(self) -> None:
        if self._call and self._call.done:
            self._earlier_rate = self._call.result or self._earlier_rate
            self._call = None
        seconds = self._prefill_seconds(self._unvalued_tokens)
        if seconds:
            self._monitor.count("saved_prefill_seconds", round(seconds / MICROSECOND))
            self._unvalued_tokens = 0
