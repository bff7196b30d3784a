"""What a data-parallel rank has saved lately, so that it can take that back.

Such a rank computes with experts that other ranks hold. An update of the weights may reach those
ranks first, and until it has reached this one, it saves KV of new weights under the old keys.
"""

from collections import deque

from ucm import runtime
from ucm.store import messages
from ucm.store.calls import Caller
from ucm.store.protocol import MAX_KEYS

SKEW_SECONDS = 600.0  # The longest time that an update is taken to need from rank to rank.


class RecentSaves:
    """The keys that were saved in the last `SKEW_SECONDS`."""

    def __init__(self) -> None:
        self._saved: deque[tuple[float, list[bytes]]] = deque()  # Each save's time and keys.
        self._wrong: list[bytes] = []  # The store is still to invalidate these keys.

    @property
    def has_unsent(self) -> bool:
        return bool(self._wrong)

    def add(self, keys: list[bytes]) -> None:
        self._forget_old()
        self._saved.append((runtime.now(), keys))

    def take_back(self) -> None:
        """Have all recent saves invalidated, because the weights have changed."""
        self._forget_old()
        while self._saved:
            self._wrong += self._saved.pop()[1]

    def send(self, connection: Caller) -> None:
        """Send the invalidations, unless the store is silent."""
        while self._wrong and not connection.silent:
            connection.ask(messages.Invalidate(self._wrong[-MAX_KEYS:]))
            del self._wrong[-MAX_KEYS:]

    def _forget_old(self) -> None:
        while self._saved and runtime.now() - self._saved[0][0] > SKEW_SECONDS:
            self._saved.popleft()
