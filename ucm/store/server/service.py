"""Puts a store together: the core, the tiers that the settings ask for, and the features."""

import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from ucm.monitor import Monitor
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.core.disk.files import ChunkFiles, depth_for
from ucm.store.core.disk.tier import Disk
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.pool import Pool
from ucm.store.core.memory.tier import Memory
from ucm.store.core.remote.tier import Remote
from ucm.store.features.accounts.feature import Accounting
from ucm.store.features.device_copies import DeviceCopies
from ucm.store.features.erase import Eraser
from ucm.store.features.estimates import HitRateEstimates
from ucm.store.features.expiry import Expiry
from ucm.store.features.generations.feature import GenerationRecords
from ucm.store.features.history.feature import MissHistory
from ucm.store.features.invalidation import Invalidator
from ucm.store.features.pause import Pausing
from ucm.store.features.peers.feature import PeerSharing
from ucm.store.features.pins import PinnedChunks
from ucm.store.features.prefill_rates import PrefillRates
from ucm.store.features.resize.feature import Resizing
from ucm.store.features.saved_policy import SavedPolicy
from ucm.store.features.status import StoreReporter
from ucm.store.features.tails import TailCleanup
from ucm.store.features.tenants.feature import TenantShares
from ucm.store.features.write_budget.feature import WriteBudget
from ucm.store.key_file import open_codec

log = logging.getLogger("vllm.ucm")

# Each feature is called once with the new store, and registers whatever it needs there. Hooks and
# checks run in this order.
FEATURES: list[Callable[[Dispatcher], object]] = [
    TenantShares,
    Resizing,
    Pausing,
    Eraser,
    Invalidator,
    Expiry,
    PeerSharing,
    PinnedChunks,
    TailCleanup,
    MissHistory,
    WriteBudget,
    GenerationRecords,
    HitRateEstimates,
    SavedPolicy,
    PrefillRates,
    Accounting,
    DeviceCopies,
    StoreReporter,
]

# The disk reads into this fraction of the pool at a time. Reads that run together end together. If
# all batches of a stream did so, the disk would be idle while they are copied.
READ_FRACTION = 1 / 3

F = TypeVar("F")


class Service(Dispatcher):
    """A whole store without its sockets. `pool_fd` is the pool of an earlier server, if any."""

    def __init__(
        self, tiers: Tiers, wake: Callable[[], object], name: str = "", pool_fd: int | None = None
    ) -> None:
        monitor = Monitor(log)
        memory = Memory(Pool(tiers.cpu_size, pool_fd), monitor)
        lower = list(_open_lower_tiers(tiers, name, memory, wake, monitor))
        super().__init__(Cache(memory, lower), tiers, name, wake, monitor)
        self._limit_reads(tiers)
        self.hooks.resize.add(self._limit_reads)
        self._features = [feature(self) for feature in FEATURES]

    def feature(self, kind: type[F]) -> F:
        """Return this store's instance of a feature."""
        return next(feature for feature in self._features if isinstance(feature, kind))

    def _limit_reads(self, tiers: Tiers) -> None:
        if self.disk and not tiers.threads:
            self.disk.jobs.read_bytes = tiers.cpu_size * READ_FRACTION


def _open_lower_tiers(
    tiers: Tiers, name: str, memory: Memory, wake: Callable[[], object], monitor: Monitor
) -> Iterator[LowerTier]:
    """Yield the lower tiers that the settings ask for, from the fastest to the slowest."""
    codec = open_codec(tiers.key_file)
    if tiers.disk_path:
        depth = tiers.threads or depth_for(tiers.drives)
        files = ChunkFiles(tiers.disk_path, depth, codec, tiers.borrows_in, tiers.compression)
        disk = Disk(files, tiers.disk_size, memory, wake, monitor, name)
        disk.jobs.slowest_rate *= depth_for(tiers.drives) / depth_for(1)
        yield disk
    if tiers.remote_url:
        remote = Remote(tiers.remote_url, codec, memory, wake, monitor, tiers.compression)
        if tiers.threads:
            remote.jobs.threads.update(read=tiers.threads, write=tiers.threads)
        yield remote
