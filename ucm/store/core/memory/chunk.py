"""The record that the server keeps for each chunk in the pool."""

from collections.abc import Callable
from dataclasses import dataclass

NO_TENANT = 0  # The chunk's tenant is unknown, or tenants are not told apart.


@dataclass(eq=False, slots=True)
class Chunk:
    """One copy of a chunk, and the slot of the pool that it occupies.

    A chunk is *held* while a lease, a reservation or an I/O job uses its slot. A held slot is
    never moved or reused.
    """

    key: bytes
    offset: int  # Where the slot starts in the pool, in bytes.
    size: int  # The bytes of the slot, including the header.
    length: int | None = None  # The bytes of the payload. It is None until the slot is filled.
    created_ns: int = 0
    dropped: bool = False  # The chunk is gone, and its slot is freed when the last hold ends.
    ref_count: int = 0  # The number of holds of any kind.
    leases: int = 0  # The number of holds that are leases.
    overdue: bool = False  # The client that fills the slot has stalled, so no lease waits for it.
    tenant: int = NO_TENANT  # Only an evictor that tells tenants apart sets this.

    @property
    def filling(self) -> bool:
        """Whether a client or a lower tier is still writing into the slot."""
        return self.length is None and not self.dropped


# Returns True for a chunk that the current eviction must leave alone.
IsProtected = Callable[[Chunk], bool]


def protect_none(chunk: Chunk) -> bool:
    return False
