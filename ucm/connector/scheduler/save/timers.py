"""Which requests need a look in which step. Most steps of a decoding request need none."""

from ucm.connector.scheduler.state import RequestState


class SaveTimers:
    def __init__(self) -> None:
        self._step = 0
        self._pages: dict[int, dict[RequestState, None]] = {}  # By step.

    def put(self, state: RequestState, steps: int = 0) -> None:
        """In the next step to be taken, or so many after it."""
        self.remove(state)
        state.page = self._step + steps
        self._pages.setdefault(state.page, {})[state] = None

    def remove(self, state: RequestState) -> None:
        self._pages.get(state.page, {}).pop(state, None)

    def take(self) -> dict[RequestState, None]:
        self._step += 1
        return self._pages.pop(self._step - 1, {})
