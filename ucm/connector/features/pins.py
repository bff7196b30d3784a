"""Passes requests' pins on to the store: a release when it arrives, a pin when its request ends."""

from collections import deque

from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.state import RequestState
from ucm.store import messages
from ucm.store.calls import Caller

MAX_UNSENT = 1024  # Releases that wait for a store.


class Pins:
    def __init__(self, layout: ChunkLayout) -> None:
        self.unsent: deque[bytes] = deque(maxlen=MAX_UNSENT)
        self._layout = layout
        # By name: the requests that will pin under it, unless it is released before they end.
        self._coming: dict[bytes, set[RequestState]] = {}

    def arrive(self, state: RequestState) -> None:
        for name in state.hints.releases:
            self._coming.pop(name, None)
            self.unsent.append(name)
        for name in state.hints.retains:
            self._coming.setdefault(name, set()).add(state)

    def send(self, connection: Caller | None) -> None:
        while connection and self.unsent:
            connection.tell(messages.Unpin(self.unsent.popleft()))

    def retire(self, state: RequestState, connection: Caller | None) -> None:
        """Without a `connection`, it pins nothing."""
        layout, hints = self._layout, state.hints
        names = [name for name in hints.retains if state in self._coming.get(name, ())]
        for name in names:
            self._coming[name].remove(state)
            if not self._coming[name]:
                del self._coming[name]
        unnamed = 0 if hints.retains else state.params.pin_seconds
        if not (connection and state.chain and (names or unnamed)):
            return
        self.send(connection)
        end = layout.reach(state.request.num_prompt_tokens, state.save_limit(layout.lookahead))
        keys = [state.chain.key(span) for span in layout.spans(min(end, state.saves.saved))]
        if unnamed:
            connection.pin(keys, unnamed)
        for name in names:
            connection.pin(keys, hints.retains[name], name)
