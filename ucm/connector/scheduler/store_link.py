"""Keeps the engine connected to its store, and the workers mapped to that store's pool."""

import hashlib
import re
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import astuple
from functools import partial

from ucm import runtime
from ucm.monitor import Monitor
from ucm.settings import SettingError, Settings
from ucm.store import handshake
from ucm.store.config import size_tiers
from ucm.store.connection import Connection, Wire
from ucm.store.protocol import StoreError

RETRY_SECONDS = 2.0


def store_address(engine_id: str, settings: Settings) -> str:
    """The data-parallel ranks of one engine arrive at the same address, and share a server."""
    name = repr((re.sub(r"(_dp\d+)+$", "", engine_id), astuple(settings)))
    return handshake.address_of(hashlib.sha256(name.encode()).hexdigest()[:32])


def _check_version(address: str) -> None:
    """A server that is not there yet may come later."""
    with suppress(StoreError):
        try:
            handshake.join(address, handshake.new_token(), RETRY_SECONDS).close()
        except handshake.WrongVersion as error:
            raise SettingError(f"UCM setting server: {error}") from None


class StoreLink:
    """A restarted server is a new pool, so nothing is promised until every rank has mapped it."""

    def __init__(self, engine_id: str, settings: Settings, ranks: int, monitor: Monitor):
        tiers = None if settings.server else size_tiers(settings)
        self.description = str(tiers or f"the store at {settings.server}")
        if settings.server:
            if settings.max_age:  # To ignore it would keep data for longer than was meant.
                raise SettingError("UCM setting max_age: with `server`, give it to `ucm serve`")
            _check_version(settings.server)
        self._dial = partial(Wire, settings.server or store_address(engine_id, settings), tiers)
        self._ranks, self._monitor = ranks, monitor
        self._dialing: Future[Wire] | None = runtime.spawn(self._dial)
        self._retry_at = 0.0
        self._joined = 0
        self._troubled = False
        self.connection: Connection | None = None

    @property
    def ready(self) -> Connection | None:
        connection = self.connection
        return (
            connection
            if connection and not connection.lost and self._joined == self._ranks
            else None
        )

    @property
    def joining(self) -> bool:
        return self.connection is not None and self._joined < self._ranks

    def poll(self, timeout: float = 0.0) -> None:
        if connection := self.connection:
            connection.poll(timeout)
            troubled = connection.silent or connection.lost
            if troubled and not self._troubled:
                state = "has ended" if connection.lost else "does not answer"
                self._monitor.note("store_outages", f"recomputes for now: its store {state}")
            self._troubled = troubled

    def renew(self) -> handshake.Ticket | None:
        """Call only while no worker uses the pool. Returns a ticket for the workers to join."""
        if self.connection and self.connection.lost:
            self.close()
        if self.connection:
            return None
        if not self._dialing:
            if runtime.now() >= self._retry_at:
                self._dialing = runtime.spawn(self._dial)
            return None
        if not self._dialing.done():
            return None
        dialed, self._dialing = self._dialing, None
        self._retry_at = runtime.now() + RETRY_SECONDS
        if error := dialed.exception():
            self._monitor.note("failed_starts", f"recomputes for now: {error}")
            return None
        self.connection, self._joined = Connection(dialed.result()), 0
        return self.connection.wire.ticket

    def joined(self, ticket: handshake.Ticket, good: bool) -> None:
        if self.connection and self.connection.wire.ticket == ticket:
            if good:
                self._joined += 1
                if self.ready:  # The workers have placed the pool's pages near their devices.
                    self.connection.call("populate")
            else:
                self.close()
                self._retry_at = runtime.now() + 5 * RETRY_SECONDS

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None
