"""Joins the chunk history and the list of divergences to a store."""

from ucm.store import messages
from ucm.store.catalog import ChunkFilter
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.holds import Reservation
from ucm.store.core.session import IncomingCall, Session
from ucm.store.features.history.divergences import Divergences
from ucm.store.features.history.history import History, is_erased_by
from ucm.store.protocol import StoreStatus


class MissHistory:
    """Handles `messages.Recall`, `SavesGivenUp` and `Diverged`, and notes each saved chunk."""

    def __init__(self, store: Dispatcher) -> None:
        self._sessions = store.sessions
        self._history = History(store.tiers, store.cache)
        self._divergences = Divergences()
        store.register(messages.Recall, self._recall)
        store.register(messages.SavesGivenUp, self._given_up)
        store.register(messages.Diverged, self._diverged)
        store.hooks.commit.add(self._committed)
        store.hooks.erase.add(self._erased)
        store.hooks.status.add(self._describe)
        if self._history.file:
            store.hooks.tick.add(self._history.file.tick)
            store.hooks.close.add(self._history.file.write)

    def _recall(self, call: IncomingCall, message: messages.Recall) -> None:
        self._history.give_up_all_but(self._sessions.values())
        call.reply(self._history.recall(message, call.session))

    def _given_up(self, call: IncomingCall, message: messages.SavesGivenUp) -> None:
        self._history.give_up(call.session)

    def _diverged(self, call: IncomingCall, message: messages.Diverged) -> None:
        self._divergences.add(message.divergence)

    def _committed(self, session: Session, reservation: Reservation) -> None:
        self._history.stored(chunk.key for chunk in reservation.lengths)

    def _erased(self, choice: ChunkFilter) -> None:
        if is_erased_by(choice):
            self._history.erase()

    def _describe(self, status: StoreStatus) -> None:
        status.divergences = self._divergences.listed()
