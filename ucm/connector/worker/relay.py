"""Stands in for the scheduler side on a host where that does not run. The host's lowest rank
starts its store, and passes messages between the two along with the engine's steps."""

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

FLUSH_SECONDS = 1.5  # At shutdown, for a private store to write what it has.
_FLUSH_ID = 1 << 62  # Beyond the ids of the scheduler side's calls.


class Relay:
    def __init__(
        self, config: "VllmConfig", cache_config: "KVCacheConfig", settings: Settings
    ) -> None:
        """The settings are this host's own."""
        self._config, self._cache_config, self._settings = config, cache_config, settings
        self._store: LocalStore | None = None
        self._wire: Channel | None = None
        self._replies: list[bytes] = []
        self._overrun = False  # A message could not be queued.

    def open(self, job: OpenStore) -> OpenedStore:
        """Blocks. It comes only while no session is open."""
        engine = (self._config, self._cache_config, self._settings, job.engine_id)
        self._store = self._store or LocalStore(*engine)
        wire = self._store.connect()
        self._wire, self._overrun = wire, False
        return OpenedStore(wire.ticket, wire.pool_size, self._store.description)

    def name_weights(self) -> str:
        """Blocks."""
        return name_loaded(self._config, self._settings)

    def forward(self, job: CallStore, patience: float) -> None:
        """A reply that a request waits for gets so many seconds to go back with this step."""
        if not (wire := self._wire) or wire.ticket.token != job.token:
            return
        self._overrun |= not all(map(wire.send, job.messages))
        if job.kill:
            wire.kill_server()
        if job.close:
            self._close()
        elif job.awaited and (reply := wire.receive(patience)):
            self._replies.append(reply)

    def take_replies(self) -> StoreReplies | None:
        if not (wire := self._wire):
            return None
        while reply := wire.receive(0.0):
            self._replies.append(reply)
        replies, self._replies = self._replies, []
        broken = self._overrun or wire.broken()
        return StoreReplies(wire.ticket.token, replies, broken) if replies or broken else None

    def shutdown(self) -> None:
        """A shared store outlives the engine, and goes on writing by itself."""
        if (wire := self._wire) and handshake.is_private(wire.ticket.address):
            deadline = runtime.now() + FLUSH_SECONDS
            wire.send(messages.encode(_FLUSH_ID, messages.Flush()))
            with suppress(StoreError):
                while (left := deadline - runtime.now()) > 0 and not wire.broken():
                    if (reply := wire.receive(left)) and protocol.decode(reply)[0] == _FLUSH_ID:
                        break
        self._close()

    def _close(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire, self._replies = None, []
