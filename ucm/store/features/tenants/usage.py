"""How much of a tier each tenant holds.

A tenant is a `cache_salt`, which the store knows only by the label in a chunk's header.
"""

import heapq
from contextlib import suppress

from ucm.store.chunk import Damaged, Header, read_description
from ucm.store.core.memory.chunk import NO_TENANT

# Labels are folded onto this many numbers, which bounds all that is kept for each tenant.
NUMBERS = 1 << 16
UNSALTED = 1  # All requests without a salt are one tenant, or they would escape every share.
FIRST_SALTED = 2
NEAR = 0.8  # A tenant that holds this fraction of its share is watched.
LISTED = 10  # `ucm status` shows this many tenants for each tier.


class Tenants:
    """Gives each tenant a small number. Each may hold the fraction `share` of a full tier."""

    def __init__(self, share: float) -> None:
        self.share = share
        # Several labels may have one number. This keeps the latest.
        self._labels = {UNSALTED: "unsalted", NO_TENANT: "unknown"}

    def number(self, header: Header | None) -> int:
        """Return the tenant of a stored chunk."""
        label = header.description.get("salt") if header else None
        if isinstance(label, str):
            with suppress(ValueError):
                number = FIRST_SALTED + int(label[:8], 16) % (NUMBERS - FIRST_SALTED)
                self._labels[number] = label[:32]
                return number
        return UNSALTED

    def number_in(self, description: bytes) -> int:
        """Return the tenant of a chunk that is about to be saved with this description."""
        with suppress(Damaged):
            return self.number(Header(b"", 0, 0, read_description(description)))
        return UNSALTED

    def label(self, number: int) -> str:
        return self._labels[number]


class Usage:
    """The bytes that each tenant holds in one tier. A `capacity` is that tier's size in bytes."""

    def __init__(self, tenants: Tenants) -> None:
        self.tenants = tenants
        self._sizes: dict[int, int] = {}
        self._near: set[int] = set()
        self._limit = 0.0  # The bytes of one share.

    def add(self, tenant: int, size: int) -> None:
        """Count more bytes for a tenant, or fewer if `size` is negative."""
        held = self._sizes.pop(tenant, 0) + size
        if held:
            self._sizes[tenant] = held
        if held > NEAR * self._limit:
            self._near.add(tenant)
        else:
            self._near.discard(tenant)

    def near(self, capacity: int) -> set[int]:
        """Return the tenants that are over their share, or close to it."""
        limit = capacity * self.tenants.share
        if limit != self._limit:
            self._limit = limit
            self._near = {tenant for tenant, held in self._sizes.items() if held > NEAR * limit}
        return self._near - {NO_TENANT}

    def over(self, capacity: int, asker: int = NO_TENANT, wanted: int = 0) -> list[int]:
        """Return who is over their share once `asker` has `wanted` bytes more, largest first."""
        sizes = {tenant: self._sizes.get(tenant, 0) for tenant in self.near(capacity)}
        if asker != NO_TENANT:
            sizes[asker] = self._sizes.get(asker, 0) + wanted
        over = (tenant for tenant, size in sizes.items() if size > self._limit)
        return sorted(over, key=lambda tenant: (-sizes[tenant], tenant))

    def holds(self, tenant: int) -> bool:
        return tenant in self._sizes

    def excess(self, tenant: int) -> float:
        """Return the bytes by which a tenant is over its share."""
        return self._sizes.get(tenant, 0) - self._limit

    def largest(self) -> dict[str, int]:
        """Return the bytes of the largest tenants, by their labels."""
        listed = heapq.nlargest(LISTED, self._sizes, key=self._sizes.__getitem__)
        return {self.tenants.label(tenant): self._sizes[tenant] for tenant in listed}
