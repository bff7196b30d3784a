"""Joins the stores of an engine's hosts into one connection, which also reads other shardings."""

from collections.abc import Mapping

from ucm.connector.features.multihost.joint import JointConnection, sharding_of
from ucm.connector.features.multihost.shardings import ShardingRecords
from ucm.connector.layout.groups import Group, RankLayout
from ucm.connector.layout.parts import parts_by_host
from ucm.connector.scheduler.store_link import Topology
from ucm.store.calls import Caller
from ucm.store.connection import Connection


class MultiHostTopology(Topology):
    """An engine on one host needs this too, to read what engines over several hosts have stored.

    Until it meets such chunks, that engine calls its store directly.
    """

    def __init__(
        self, groups: tuple[Group, ...], ranks: list[RankLayout], labels: dict[str, str]
    ) -> None:
        """`labels` go into the header of the record that tells others of this engine's sharding."""
        self._groups = groups
        self._parts = parts_by_host(groups, ranks)
        self._records = ShardingRecords(groups, sharding_of(self._parts.values()), labels)
        self._stores: Mapping[str, Connection] = {}
        self._num_read = 0  # The connection reads this many of the other engines' shardings.

    @property
    def busy(self) -> bool:
        return self._records.busy

    @property
    def may_find_more(self) -> bool:
        return self._records.is_searching

    def connect(self, stores: Mapping[str, Connection]) -> Caller:
        self._stores = stores
        first, *others = stores.values()
        is_local = bool(first.wire.pool)
        if is_local and not others and not self._records.others:
            return first
        return self._read_all_shardings(first)

    def refresh(self, local_store: Connection) -> None:
        if self._records.is_due:
            self._records.refresh(local_store)

    def advance(self, connection: Caller | None) -> Caller | None:
        if not self._records.busy:
            return connection
        self._records.advance()
        if connection and self._num_read < len(self._records.others):
            return self._read_all_shardings(connection)
        return connection

    def disconnect(self, connection: Caller) -> None:
        self._stores = {}  # A closed store's pool must not stay in memory for their sake.
        if isinstance(connection, JointConnection):
            connection.fail_calls()

    def _read_all_shardings(self, connection: Caller) -> Caller:
        if not isinstance(connection, JointConnection):
            connection = JointConnection(self._stores, self._parts, self._groups)
        self._num_read = len(self._records.others)
        return connection.reading(self._records.others)
