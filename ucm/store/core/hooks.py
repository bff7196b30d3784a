"""The events of a store that a feature can observe."""

from collections.abc import Callable, Iterator
from typing import Generic, ParamSpec

from ucm.monitor import Monitor
from ucm.store.catalog import ChunkFilter
from ucm.store.config import Tiers
from ucm.store.core.holds import Reservation
from ucm.store.core.session import Session
from ucm.store.guard import attempt
from ucm.store.messages import Finish
from ucm.store.protocol import StoreStatus

P = ParamSpec("P")

Gauges = dict[tuple[str, ...], float]  # Each goes by its metric's name, followed by its labels.


class Hook(Generic[P]):
    """The observers of one event. One that raises is logged, and the others still run."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._observers: list[Callable[P, object]] = []

    def __iter__(self) -> Iterator[Callable[P, object]]:
        return iter(self._observers)

    def add(self, observer: Callable[P, object]) -> None:
        self._observers.append(observer)

    def run(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for observer in self._observers:
            attempt(self._monitor, observer, *args, **kwargs)


class Hooks:
    """All observers run on the server's loop and must not block, except those of `close`."""

    def __init__(self, monitor: Monitor) -> None:
        # This runs after every event, and a few times a second.
        self.tick: Hook[[]] = Hook(monitor)
        # This runs after the tiers and the leases have had their turn in each such tick.
        self.after_tick: Hook[[]] = Hook(monitor)
        # The server is about to end or hand off. Each observer runs on a thread, and may block.
        self.close: Hook[[]] = Hook(monitor)

        # A session has committed a reservation.
        self.commit: Hook[[Session, Reservation]] = Hook(monitor)
        # An engine's request has ended.
        self.finish: Hook[[Finish]] = Hook(monitor)
        # An operator has erased the chunks with these labels.
        self.erase: Hook[[ChunkFilter]] = Hook(monitor)
        # An audit has found these keys' copies wrong, if they were saved by these times in ns.
        self.invalidate: Hook[[list[tuple[bytes, int]]]] = Hook(monitor)
        # An operator has changed some settings, and these are the new ones.
        self.resize: Hook[[Tiers]] = Hook(monitor)

        # Each observer adds its own fields to the answer for `ucm status`.
        self.status: Hook[[StoreStatus]] = Hook(monitor)
        # Each observer adds its own counters to the answer for `Client.stats`.
        self.stats: Hook[[dict[str, int]]] = Hook(monitor)
        # Each observer adds the current values of its own gauges to the metrics.
        self.gauges: Hook[[Gauges]] = Hook(monitor)
