"""Keeps the engine connected to each host's store, and its workers mapped to their host's pool."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from ucm.connector.layout.groups import Group, RankLayout
from ucm.connector.layout.parts import host_labels
from ucm.connector.metadata import JoinPool, LeavePool, RegisterPool
from ucm.connector.scheduler.dialer import RETRY_SECONDS, Dialer
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.connector.scheduler.observer import Observer, Observers
from ucm.monitor import Monitor
from ucm.store import handshake
from ucm.store.calls import Caller
from ucm.store.connection import Connection
from ucm.store.protocol import StoreError

log = logging.getLogger("vllm.ucm")

FLUSH_SECONDS = 5.0  # At shutdown, a private store gets this long to write what it has.


class Topology:
    """Decides how the hosts' stores are called. This one has a single store, with whole chunks.

    The multihost feature has a subclass, which spreads each chunk over several stores.
    """

    @property
    def busy(self) -> bool:
        """Whether a `refresh` is under way, which `advance` must carry on."""
        return False

    @property
    def may_find_more(self) -> bool:
        """Whether a connection that reads more chunks may be ready in a moment."""
        return False

    def connect(self, stores: Mapping[str, Connection]) -> Caller:
        """Return one connection to these stores, which are given by host."""
        (store,) = stores.values()
        return store

    def refresh(self, local_store: Connection) -> None:
        """Look for chunks that other engines have sharded in another way, if that is due."""

    def advance(self, connection: Caller | None) -> Caller | None:
        """Go on with a `refresh`. Return `connection`, or a new one that reads more chunks."""
        return connection

    def disconnect(self, connection: Caller) -> None:
        """End the connection's open calls, because one of its stores has ended."""


class StoreLink:
    """Owns the connections to the stores. It is ready once every rank has mapped its pool."""

    def __init__(
        self,
        dialers: Mapping[str, Dialer],
        topology: Topology,
        jobs: TransferJobs,
        groups: tuple[Group, ...],
        ranks: list[RankLayout],
        speeds: Speeds,
        observers: Observers,
        monitor: Monitor,
    ) -> None:
        """`dialers` are given by host, with the scheduler's own host first if it has ranks."""
        self.connection: Caller | None = None  # It calls all hosts' stores as if they were one.
        self.registered = False  # All ranks have host-registered the whole pool.
        self.in_handoff = False  # The link is down only because a new server has taken over.
        self.spans_hosts = len(dialers) > 1
        self._dialers = dialers
        self._topology = topology
        self._jobs = jobs
        self._groups = groups
        self._ranks = ranks
        self._speeds = speeds
        self._observers = observers
        self._monitor = monitor
        self._stores: dict[str, Connection] = {}  # The stores that have been reached, by host.
        self._joined = False  # All ranks have mapped their pools.
        self._in_outage = False

    @property
    def ready(self) -> Caller | None:
        """The connection, if hits and saves can use it."""
        connection = self.connection
        return connection if connection and self._joined and not connection.lost else None

    @property
    def local_store(self) -> Connection | None:
        """The store on the scheduler's own host. There is none if that host has no rank."""
        return next((store for store in self._stores.values() if store.wire.pool), None)

    @property
    def needs_step(self) -> bool:
        """Whether an idle engine must step, to drop a store that has ended or to reach one."""
        if self._topology.busy:
            return True
        for host, dialer in self._dialers.items():
            store = self._stores.get(host)
            if store and (dialer.has_ended or store.lost):
                return True
            if not store and dialer.is_due:
                return True
        return False

    def hosts_up(self) -> dict[str, bool]:
        """Tell, by each host's label, whether its store answers."""
        stores = map(self._stores.get, self._dialers)
        up = [bool(store and not store.silent and not store.lost) for store in stores]
        return dict(zip(host_labels(self._dialers), up, strict=True))

    def failing(self) -> str:
        """Name the stores that do not answer, for the log."""
        down = [label for label, up in self.hosts_up().items() if not up]
        return f"its store on {', '.join(down)}" if self.spans_hosts and down else "its store"

    def tell_awaited(self, what: list[str]) -> None:
        """Tell each store what the engine still waits for, which `ucm status` then shows."""
        for store in self._stores.values():
            store.awaits(what)

    def refresh_topology(self) -> None:
        """Look for chunks that engines with other hosts have stored, and this one can read too."""
        store = self.local_store
        if store and self.ready:
            self._topology.refresh(store)

    def may_find_more(self, asked: Caller) -> bool:
        """Whether a search through `asked` may have overlooked chunks that a later one finds."""
        return self._topology.may_find_more or asked is not self.connection

    def poll(self, timeout: float = 0.0) -> None:
        """Take in the stores' replies, waiting up to `timeout` seconds for the first."""
        connection = self.connection
        if not connection:
            for store in self._stores.values():
                store.poll()
            self._topology.advance(None)
            return
        connection.poll(timeout)
        self.connection = self._topology.advance(connection)
        in_outage = connection.silent or connection.lost
        if in_outage and not self._in_outage:
            self._note_outage(connection)
        self._in_outage = in_outage

    def renew(self) -> None:
        """Replace the connections that are lost. Call this only while no worker uses a pool."""
        lost = [host for host, store in self._stores.items() if store.lost]
        for host in lost:
            self._stores.pop(host).close()
        if self.connection:
            # A new pool must not fill while the workers still map the old one, so they leave first.
            if lost:
                self._leave(self.connection)
            return
        for host, dialer in self._dialers.items():
            if host not in self._stores:
                wire = dialer.take()
                if wire:
                    self._stores[host] = Connection(wire)
        if len(self._stores) == len(self._dialers):
            stores = {host: self._stores[host] for host in self._dialers}
            self.connection = self._topology.connect(stores)
            self._observers.notify(Observer.connected, self.connection)
            tickets = {host: store.wire.ticket for host, store in stores.items()}
            self._jobs.add(JoinPool(tickets, self._groups, self._ranks), self._hear_join)

    def flush(self) -> None:
        """Wait for a private store's writes. A shared store goes on writing by itself."""
        store = self.local_store
        if store and handshake.is_private(store.wire.ticket.address):
            with suppress(StoreError):
                store.wait(store.flush(), FLUSH_SECONDS)

    def close(self) -> None:
        """Hang up. Workers that still run unmap the pools too, so that their memory comes free."""
        for dialer in self._dialers.values():
            dialer.close()
        while self._stores:
            _, store = self._stores.popitem()
            store.close()
        if self.connection:
            self._leave(self.connection)

    def _note_outage(self, connection: Caller) -> None:
        failing = [store for store in self._stores.values() if store.silent or store.lost]
        self.in_handoff = bool(failing) and all(store.wire.was_handed_off() for store in failing)
        if self.in_handoff:  # An operator has planned this, so it is no fault.
            log.info("UCM joins the store that has taken over")
            return
        what = "has ended" if connection.lost else "does not answer"
        self._monitor.note("store_outages", f"recomputes for now: {self.failing()} {what}")

    def _leave(self, connection: Caller) -> None:
        self._topology.disconnect(connection)
        self.connection = None
        self.registered = False
        self._joined = False
        self._jobs.add(LeavePool(), lambda _: None)

    def _hear_join(self, job: TransferJob) -> None:
        if not self.connection:  # The link was closed while the ranks were mapping the pool.
            return
        if not job.good:
            self.close()
            for dialer in self._dialers.values():
                dialer.rest(5 * RETRY_SECONDS)
            return
        self._joined = True
        self.in_handoff = False
        if job.seconds:  # This is the time for one GiB. A rank that sleeps cannot measure it.
            self._speeds.link_rate = (1 << 30) / job.seconds
        self._jobs.add(RegisterPool(), partial(self._hear_registration, dict(self._stores)))
        self.refresh_topology()

    def _hear_registration(self, stores: dict[str, Connection], job: TransferJob) -> None:
        if stores == self._stores:  # A store may have been replaced while the ranks registered.
            self.registered = job.good
            for store in stores.values():
                store.populate()  # The workers have placed the pool's pages near their devices.
