"""Keeps the engine connected to its store, and the workers mapped to that store's pool."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import astuple
from functools import partial

from ucm import runtime
from ucm.connector.layout.groups import Group
from ucm.connector.metadata import JoinPool, LeavePool, RegisterPool
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.monitor import Monitor
from ucm.settings import SettingError, Settings
from ucm.store import handshake
from ucm.store.config import DeviceCache, size_tiers
from ucm.store.connection import Connection, Wire
from ucm.store.protocol import StoreError

RETRY_SECONDS = 2.0  # Between two tries to reach the store.
FLUSH_SECONDS = 5.0  # At shutdown, for a private store to write what it has.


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


def _hang_up(dialed: Future[Wire]) -> None:
    if not dialed.exception():
        dialed.result().close()


class Dialer:
    """Reaches the store on a thread, and starts it first if it is private."""

    def __init__(
        self,
        engine_id: str,
        settings: Settings,
        device_cache: DeviceCache,
        wake: Callable[[float], None],
        monitor: Monitor,
    ) -> None:
        """`wake` makes an idle engine look for work again, after so many seconds."""
        tiers = None if settings.server else size_tiers(settings, device_cache)
        self.description = str(tiers or f"the store at {settings.server}")
        self.is_private = not settings.server
        if settings.server:
            if settings.max_age:  # To ignore it would keep data for longer than was meant.
                raise SettingError("UCM setting max_age: with `server`, give it to `ucm serve`")
            _check_version(settings.server)
        self._connect = partial(Wire, settings.server or store_address(engine_id, settings), tiers)
        self._wake, self._monitor = wake, monitor
        self._retry_at = 0.0
        self._dialing: Future[Wire] | None = self._dial()

    @property
    def is_due(self) -> bool:
        """Whether `take` has something to do."""
        return self._dialing.done() if self._dialing else runtime.now() >= self._retry_at

    def take(self) -> Wire | None:
        if not self.is_due:
            return None
        if not (dialed := self._dialing):
            self._dialing = self._dial()
            return None
        self._dialing, self._retry_at = None, runtime.now() + RETRY_SECONDS
        if error := dialed.exception():
            self._monitor.note("failed_starts", f"recomputes for now: {error}")
            self.rest(RETRY_SECONDS)
            return None
        return dialed.result()

    def close(self) -> None:
        """Let go of a store that has been reached and not taken, or is still being reached."""
        if dialing := self._dialing:
            self._dialing = None
            dialing.add_done_callback(_hang_up)

    def rest(self, seconds: float) -> None:
        self._retry_at = runtime.now() + seconds
        self._wake(seconds)

    def _dial(self) -> Future[Wire]:
        dialing = runtime.spawn(self._connect)
        dialing.add_done_callback(lambda _: self._wake(0.0))
        return dialing


class StoreLink:
    """A restarted server is a new pool, so nothing is promised until every rank has mapped it."""

    def __init__(
        self,
        dialer: Dialer,
        jobs: TransferJobs,
        groups: tuple[Group, ...],
        speeds: Speeds,
        monitor: Monitor,
    ) -> None:
        self.connection: Connection | None = None
        self.registered = False  # All ranks have host-registered the whole pool.
        self._dialer, self._jobs, self._groups = dialer, jobs, groups
        self._speeds, self._monitor = speeds, monitor
        self._joined = self._troubled = False

    @property
    def ready(self) -> Connection | None:
        connection = self.connection
        return connection if connection and self._joined and not connection.lost else None

    @property
    def needs_step(self) -> bool:
        return self.connection.lost if self.connection else self._dialer.is_due

    def poll(self, timeout: float = 0.0) -> None:
        if connection := self.connection:
            connection.poll(timeout)
            troubled = connection.silent or connection.lost
            if troubled and not self._troubled:
                what = "has ended" if connection.lost else "does not answer"
                self._monitor.note("store_outages", f"recomputes for now: its store {what}")
            self._troubled = troubled

    def renew(self) -> None:
        """Replace a connection that is lost. Call only while no worker uses the pool."""
        if self.connection and self.connection.lost:
            self.close()
        if not self.connection and (wire := self._dialer.take()):
            self.connection = connection = Connection(wire)
            self._jobs.add(
                JoinPool(wire.ticket, self._groups), partial(self._hear_join, connection)
            )

    def flush(self) -> None:
        """A shared store outlives the engine, and goes on writing by itself."""
        if (connection := self.ready) and self._dialer.is_private:
            with suppress(StoreError):
                connection.wait(connection.flush(), FLUSH_SECONDS)

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection, self._joined, self.registered = None, False, False

    def abandon(self) -> None:
        """UCM will cache nothing. The workers unmap the pool too, so that its memory comes free."""
        if self.connection:
            self._jobs.add(LeavePool(), lambda _: None)
        self._dialer.close()
        self.close()

    def _hear_join(self, connection: Connection, job: TransferJob) -> None:
        if connection is not self.connection:
            return
        if not job.good:
            self.close()
            return self._dialer.rest(5 * RETRY_SECONDS)
        self._joined = True
        if job.seconds:  # A rank that sleeps cannot measure its link.
            self._speeds.link_rate = (1 << 30) / job.seconds
        self._jobs.add(RegisterPool(), partial(self._hear_registration, connection))

    def _hear_registration(self, connection: Connection, job: TransferJob) -> None:
        if connection is self.connection:
            self.registered = job.good
            connection.populate()  # The workers have placed the pool's pages near their devices.
