"""Tells the store which chunks an audit has found wrong, until it has heard of them."""

from ucm import runtime
from ucm.store import messages
from ucm.store.calls import Call, Caller

MAX_KEYS = 16_384  # The oldest are forgotten.
RETRY_SECONDS = 1.0


class PendingInvalidations:
    def __init__(self) -> None:
        self._keys: dict[bytes, None] = {}  # All so far, the oldest first.
        self._untold: dict[bytes, None] = {}
        self._calls: dict[Call[None], list[bytes]] = {}  # Those that are not answered yet.
        self._retry_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._untold or self._calls)

    def add(self, key: bytes) -> None:
        self._keys[key] = None
        self._untold[key] = None
        if len(self._keys) > MAX_KEYS:
            oldest = next(iter(self._keys))
            del self._keys[oldest]
            self._untold.pop(oldest, None)

    def start_over(self) -> None:
        """For a new store. The last one may have ended before it could delete or record them."""
        self._untold = dict(self._keys)
        self._calls.clear()
        self._retry_at = 0.0

    def tell(self, connection: Caller) -> None:
        for call in [call for call in self._calls if call.done]:
            keys = self._calls.pop(call)
            if call.error:
                self._untold |= dict.fromkeys(filter(self._keys.__contains__, keys))
                self._retry_at = runtime.now() + RETRY_SECONDS
        if self._untold and not connection.silent and runtime.now() >= self._retry_at:
            keys = list(self._untold)
            self._untold.clear()
            self._calls[connection.ask(messages.Invalidate(keys))] = keys
