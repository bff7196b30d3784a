"""The server's side of `ucm pause` and `ucm resume`."""

import logging

from ucm.store import messages
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.hooks import Gauges
from ucm.store.core.session import IncomingCall
from ucm.store.protocol import PAUSABLE, StoreStatus

log = logging.getLogger("vllm.ucm")


class Pausing:
    """Lets an operator pause loads or saves, and shows which are paused."""

    def __init__(self, store: Dispatcher) -> None:
        self._cache = store.cache
        store.register(messages.Pause, self._handle)
        store.hooks.status.add(self._describe)
        store.hooks.gauges.add(self._add_gauges)

    def _handle(self, call: IncomingCall, message: messages.Pause) -> None:
        if message.paused:
            self._cache.paused.add(message.what)
        else:
            self._cache.paused.discard(message.what)
        log.info("UCM has %s its %s", "paused" if message.paused else "resumed", message.what)
        call.reply(None)

    def _describe(self, status: StoreStatus) -> None:
        status.paused = sorted(self._cache.paused)

    def _add_gauges(self, gauges: Gauges) -> None:
        for what in PAUSABLE:
            gauges["paused", what] = int(what in self._cache.paused)
