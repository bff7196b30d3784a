"""Keeps the engine connected to the store of each of its hosts, and the workers mapped to their
host's pool."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ucm import runtime
from ucm.connector.features.audit.invalidations import PendingInvalidations
from ucm.connector.features.multihost.joint import JointConnection, sharding_of
from ucm.connector.features.multihost.shardings import ShardingRecords
from ucm.connector.layout.groups import Group, RankLayout
from ucm.connector.layout.parts import host_labels, parts_by_host
from ucm.connector.metadata import JoinPool, LeavePool, RegisterPool
from ucm.connector.scheduler.jobs import TransferJob, TransferJobs
from ucm.connector.scheduler.load.speeds import Speeds
from ucm.monitor import Monitor
from ucm.store import handshake
from ucm.store.calls import Caller
from ucm.store.connection import Channel, Connection
from ucm.store.protocol import StoreError

RETRY_SECONDS = 2.0  # Between two tries to reach a store.
FLUSH_SECONDS = 5.0  # At shutdown, for a private store to write what it has.


def _hang_up(dialed: Future[Channel]) -> None:
    if not dialed.exception():
        dialed.result().close()


class Dialer:
    """Reaches one host's store without blocking, as often as it takes."""

    def __init__(
        self, dial: Callable[[], Future[Channel]], wake: Callable[[float], None], monitor: Monitor
    ) -> None:
        """`wake` makes an idle engine look for work again, after so many seconds."""
        self.has_ended = False  # The last store that it reached.
        self._begin, self._wake, self._monitor = dial, wake, monitor
        self._retry_at = 0.0
        self._dialing: Future[Channel] | None = self._dial()
        self._taken: Channel | None = None

    @property
    def is_due(self) -> bool:
        """Whether `take` has something to do."""
        return self._dialing.done() if self._dialing else runtime.now() >= self._retry_at

    def take(self) -> Channel | None:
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
        self._taken, self.has_ended = (wire := dialed.result()), False
        wire.watch(partial(self._hear_end, wire))
        return wire

    def close(self) -> None:
        """Let go of a store that has been reached and not taken, or is still being reached."""
        self._taken = None
        if dialing := self._dialing:
            self._dialing = None
            dialing.add_done_callback(_hang_up)

    def rest(self, seconds: float) -> None:
        self._retry_at = runtime.now() + seconds
        self._wake(seconds)

    def _dial(self) -> Future[Channel]:
        dialing = self._begin()
        dialing.add_done_callback(lambda _: self._wake(0.0))
        return dialing

    def _hear_end(self, wire: Channel) -> None:
        """An idle engine must step now, or it would keep the dead store's pool in memory."""
        if wire is self._taken:
            self.has_ended = True
            self._wake(0.0)
            self._wake(RETRY_SECONDS)


class StoreLink:
    """A restarted server is a new pool, so nothing is promised until every rank has mapped it."""

    def __init__(
        self,
        dialers: Mapping[str, Dialer],
        jobs: TransferJobs,
        groups: tuple[Group, ...],
        ranks: list[RankLayout],
        labels: dict[str, str],
        speeds: Speeds,
        monitor: Monitor,
    ) -> None:
        """`dialers` are by host, with the scheduler's own first if it has ranks."""
        self.connection: Caller | None = None  # To all hosts' stores as one.
        self.registered = False  # All ranks have host-registered the whole pool.
        self.spans_hosts = len(dialers) > 1
        self._dialers, self._jobs, self._groups, self._ranks = dialers, jobs, groups, ranks
        self._speeds, self._monitor = speeds, monitor
        self._stores: dict[str, Connection] = {}  # By host.
        self._parts = parts_by_host(groups, ranks)
        self._cuts = ShardingRecords(groups, sharding_of(self._parts.values()), labels)
        self._cuts_read = 0  # How many of those the connection reads.
        self._invalidations = PendingInvalidations()
        self._joined = self._troubled = False

    @property
    def ready(self) -> Caller | None:
        connection = self.connection
        return connection if connection and self._joined and not connection.lost else None

    @property
    def needs_step(self) -> bool:
        return self._cuts.busy or any(
            dialer.has_ended or store.lost if (store := self._stores.get(host)) else dialer.is_due
            for host, dialer in self._dialers.items()
        )

    def hosts_up(self) -> dict[str, bool]:
        """By each host's label: whether its store answers."""
        stores = map(self._stores.get, self._dialers)
        up = [bool(store and not store.silent and not store.lost) for store in stores]
        return dict(zip(host_labels(self._dialers), up, strict=True))

    def failing(self) -> str:
        """The stores that do not answer, in words."""
        down = [label for label, up in self.hosts_up().items() if not up]
        return f"its store on {', '.join(down)}" if self.spans_hosts and down else "its store"

    def tell_awaited(self, what: list[str]) -> None:
        for store in self._stores.values():
            store.awaits(what)

    def invalidate(self, key: bytes) -> None:
        """The chunk holds wrong bytes. A store that is away hears of that when it is back."""
        self._invalidations.add(key)
        if self.connection:
            self._invalidations.tell(self.connection)

    def look_for_cuts(self) -> None:
        """Of engines over several hosts, whose chunks this one can read too."""
        if self._cuts.is_due and self.ready and (home := self._home):
            self._cuts.refresh(home)

    def may_find_more(self, asked: Caller) -> bool:
        """Whether a lookup through `asked` may have overlooked chunks in another engine's cut."""
        return self._cuts.is_searching or asked is not self.connection

    def poll(self, timeout: float = 0.0) -> None:
        if not (connection := self.connection):
            for store in self._stores.values():
                store.poll()
            return self._cuts.advance()
        connection.poll(timeout)
        if self._invalidations.busy:
            self._invalidations.tell(connection)
        if self._cuts.busy:
            self._cuts.advance()
            if self._cuts_read < len(self._cuts.others):
                self.connection = self._connect()
        troubled = connection.silent or connection.lost
        if troubled and not self._troubled:
            what = "has ended" if connection.lost else "does not answer"
            self._monitor.note("store_outages", f"recomputes for now: {self.failing()} {what}")
        self._troubled = troubled

    def renew(self) -> None:
        """Replace the connections that are lost. Call only while no worker uses a pool."""
        lost = [host for host, store in self._stores.items() if store.lost]
        for host in lost:
            self._stores.pop(host).close()
        if self.connection:  # A new pool must not fill while the workers still map the old one.
            return self._leave() if lost else None
        for host, dialer in self._dialers.items():
            if host not in self._stores and (wire := dialer.take()):
                self._stores[host] = Connection(wire)
        if len(self._stores) == len(self._dialers):
            self.connection = self._connect()
            self._invalidations.start_over()
            self._invalidations.tell(self.connection)
            tickets = {host: store.wire.ticket for host, store in self._stores.items()}
            self._jobs.add(JoinPool(tickets, self._groups, self._ranks), self._hear_join)

    def flush(self) -> None:
        """A shared store outlives the engine, and goes on writing by itself."""
        if (home := self._home) and handshake.is_private(home.wire.ticket.address):
            with suppress(StoreError):
                home.wait(home.flush(), FLUSH_SECONDS)

    def close(self) -> None:
        """The workers unmap the pools too, if they still run, so that their memory comes free."""
        for dialer in self._dialers.values():
            dialer.close()
        while self._stores:
            self._stores.popitem()[1].close()
        if self.connection:
            self._leave()

    @property
    def _home(self) -> Connection | None:
        """The store on the scheduler's own host."""
        return next((store for store in self._stores.values() if store.wire.pool), None)

    def _connect(self) -> Caller:
        cuts, self._cuts_read = self._cuts.others, len(self._cuts.others)
        if isinstance(self.connection, JointConnection):
            return self.connection.reading(cuts)
        if not self.spans_hosts and not cuts and (home := self._home):
            return home
        stores = {host: self._stores[host] for host in self._dialers}
        return JointConnection(stores, self._parts, self._groups).reading(cuts)

    def _leave(self) -> None:
        if isinstance(self.connection, JointConnection):
            self.connection.fail_calls()
        self.connection, self._joined, self.registered = None, False, False
        self._jobs.add(LeavePool(), lambda _: None)

    def _hear_join(self, job: TransferJob) -> None:
        if not self.connection:
            return
        if not job.good:
            self.close()
            for dialer in self._dialers.values():
                dialer.rest(5 * RETRY_SECONDS)
            return
        self._joined = True
        if job.seconds:  # A rank that sleeps cannot measure its link.
            self._speeds.link_rate = (1 << 30) / job.seconds
        self._jobs.add(RegisterPool(), partial(self._hear_registration, dict(self._stores)))
        self.look_for_cuts()

    def _hear_registration(self, stores: dict[str, Connection], job: TransferJob) -> None:
        if stores == self._stores:
            self.registered = job.good
            for store in stores.values():
                store.populate()  # The workers have placed the pool's pages near their devices.
