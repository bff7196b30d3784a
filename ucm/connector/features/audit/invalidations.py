"""Tells the store which chunks an audit has found wrong, until it has confirmed that it knows."""

from cachetools import FIFOCache

from ucm import runtime
from ucm.store import messages
from ucm.store.calls import Call, Caller

MAX_KEYS = 16_384  # Beyond this many keys, the oldest are forgotten.
RETRY_SECONDS = 1.0  # The pause after the store has failed to take an invalidation.


class PendingInvalidations:
    """The keys of all wrong chunks so far, and which of them the store may not know yet."""

    def __init__(self) -> None:
        self._keys: FIFOCache[bytes, None] = FIFOCache(MAX_KEYS)
        self._unsent: FIFOCache[bytes, None] = FIFOCache(MAX_KEYS)
        self._calls: dict[Call[None], list[bytes]] = {}  # The keys of each unanswered call.
        self._retry_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._unsent or self._calls)

    def add(self, key: bytes) -> None:
        self._keys[key] = None
        self._unsent[key] = None

    def start_over(self) -> None:
        """Send all keys again, to a new store. The last one may have ended before it acted."""
        self._unsent.update(self._keys)
        self._calls.clear()
        self._retry_at = 0.0

    def send(self, connection: Caller) -> None:
        """Send the keys that the store has not been given, and those of the calls that failed."""
        for call in [call for call in self._calls if call.done]:
            keys = self._calls.pop(call)
            if call.error:
                self._unsent.update({key: None for key in keys if key in self._keys})
                self._retry_at = runtime.now() + RETRY_SECONDS
        if self._unsent and not connection.silent and runtime.now() >= self._retry_at:
            keys = list(self._unsent)
            self._unsent.clear()
            self._calls[connection.ask(messages.Invalidate(keys))] = keys
