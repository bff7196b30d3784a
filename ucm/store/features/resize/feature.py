"""Handles `messages.Resize`. Other features hear of the new settings through `Hooks.resize`."""

import logging
from dataclasses import replace

from msgspec.structs import asdict

from ucm.settings import format_size
from ucm.store import messages
from ucm.store.config import PIN_FRACTION
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.session import IncomingCall
from ucm.store.features.resize.shrinker import PoolResizer

log = logging.getLogger("vllm.ucm")


class Resizing:
    """Changes the sizes, the tenants' share and the write budget of a running store."""

    def __init__(self, store: Dispatcher) -> None:
        self._store = store
        self._pool_resizer = PoolResizer(store.cache.memory, store.wake)
        store.register(messages.Resize, self._handle)
        store.hooks.tick.add(self._pool_resizer.tick)

    def resize(self, message: messages.Resize) -> str:
        """Apply all of the changes and return "", or apply none and return the reason."""
        refusal = self._refusal(message)
        if refusal:
            return refusal
        store = self._store
        changes = {name: value for name, value in asdict(message).items() if value is not None}
        store.tiers = replace(store.tiers, **changes)
        self._pool_resizer.resize(store.tiers.cpu_size)
        if store.disk:
            store.disk.quota.resize(store.tiers.disk_size)
            if store.disk.indexed:
                store.disk.trim()  # Otherwise the next write would evict the excess all at once.
        store.hooks.resize.run(store.tiers)
        log.info("UCM has been resized: %s", store.tiers)
        return ""

    def _handle(self, call: IncomingCall, message: messages.Resize) -> None:
        call.reply(self.resize(message))

    def _refusal(self, message: messages.Resize) -> str:
        tiers = self._store.tiers
        mapped = self._store.cache.memory.pool.mapped
        if not tiers.disk_path and (message.disk_size or message.disk_writes_per_day):
            return "it has no disk tier"
        if message.cpu_size is None:
            return ""
        if message.cpu_size > max(mapped, tiers.cpu_size):
            return f"its pool cannot grow past the {format_size(mapped)} that it began with"
        if tiers.pin_size > message.cpu_size * PIN_FRACTION:
            pin_size = format_size(tiers.pin_size)
            return f"its pin_size, {pin_size}, would be more than a fifth of the pool"
        if message.cpu_size <= tiers.cpu_size:
            return ""
        if self._pool_resizer.busy:
            return "its pool is still shrinking"
        if self._has_engine_from_before_shrinking():
            return "its pool can grow again only when the engines from before it shrank have ended"
        return ""

    def _has_engine_from_before_shrinking(self) -> bool:
        """Such an engine's device would go on copying to and from the pages that were freed."""
        freed_at = self._pool_resizer.freed_at
        return freed_at is not None and any(
            session.may_be_engine and session.opened_at <= freed_at
            for session in self._store.sessions.values()
        )
