"""Connects the scheduler side to the store of a host on which the scheduler does not run.

The lowest rank on that host starts the store. It then passes on the scheduler side's messages and
the store's replies, which travel with the engine's steps.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from ucm import runtime
from ucm.connector.keys.weights import name_loaded
from ucm.connector.local_store import LocalStore
from ucm.connector.metadata import CallStore, OpenedStore, OpenStore, StoreReplies
from ucm.settings import Settings
from ucm.store import handshake, messages, protocol
from ucm.store.connection import Channel
from ucm.store.protocol import StoreError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

FLUSH_SECONDS = 1.5  # At shutdown, a private store gets this long to write what it holds.
_FLUSH_ID = 1 << 62  # This call id is larger than any that the scheduler side uses.


class Relay:
    """A worker's connection to its host's store. `settings` are those of this host."""

    def __init__(
        self, config: "VllmConfig", cache_config: "KVCacheConfig", settings: Settings
    ) -> None:
        self._config = config
        self._cache_config = cache_config
        self._settings = settings
        self._store: LocalStore | None = None
        self._wire: Channel | None = None
        self._replies: list[bytes] = []
        self._overrun = False  # True if a message could not be queued, which breaks the session.

    def open(self, job: OpenStore) -> OpenedStore:
        """Start or reach the store, and open a session. This blocks, and none may be open yet."""
        if not self._store:
            self._store = LocalStore(
                self._config, self._cache_config, self._settings, job.engine_id
            )
        wire = self._store.connect()
        self._wire = wire
        self._overrun = False
        return OpenedStore(wire.ticket, wire.pool_size, self._store.description)

    def name_weights(self) -> str:
        """Name this host's weights. This blocks, and may read all of their files."""
        return name_loaded(self._config, self._settings)

    def forward(self, job: CallStore, patience: float) -> None:
        """Send the job's messages to the store, unless they belong to an earlier session.

        If a request waits for a reply, this waits up to `patience` seconds, so that the reply can
        go back with this same step.
        """
        wire = self._wire
        if not wire or wire.ticket.token != job.token:
            return
        if not all(map(wire.send, job.messages)):
            self._overrun = True
        if job.kill:
            wire.kill_server()
        if job.close:
            self._close()
        elif job.awaited:
            reply = wire.receive(patience)
            if reply:
                self._replies.append(reply)

    def take_replies(self) -> StoreReplies | None:
        """Return what the store has answered since the last call, or None if there is no news."""
        wire = self._wire
        if not wire:
            return None
        while reply := wire.receive(0.0):
            self._replies.append(reply)
        replies, self._replies = self._replies, []
        broken = self._overrun or wire.broken()
        if not (replies or broken):
            return None
        return StoreReplies(wire.ticket.token, replies, broken, broken and wire.was_handed_off())

    def shutdown(self) -> None:
        """Flush a private store and disconnect. A shared store goes on writing by itself."""
        wire = self._wire
        if wire and handshake.is_private(wire.ticket.address):
            deadline = runtime.now() + FLUSH_SECONDS
            wire.send(messages.encode(_FLUSH_ID, messages.Flush()))
            with suppress(StoreError):
                left = FLUSH_SECONDS
                while left > 0 and not wire.broken():
                    reply = wire.receive(left)
                    if reply and protocol.decode(reply)[0] == _FLUSH_ID:
                        break
                    left = deadline - runtime.now()
        self._close()

    def _close(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire = None
        self._replies = []
