"""How much of a tier each tenant holds. A tenant is a `cache_salt`, which the store knows only by
the label in a chunk's header."""

import heapq
from contextlib import suppress

from ucm.store.chunk import Damaged, Header, read_description

# Labels are folded onto so many numbers, which bounds all that is kept for each tenant.
NUMBERS = 1 << 16
UNKNOWN = 0  # The chunk's header has not been read.
UNSALTED = 1  # All requests without a salt are one tenant, or none would have to keep to a share.
NEAR = 0.8  # With this part of its share, a tenant is watched.
LISTED = 10  # Tenants that `ucm status` shows for each tier.


class Tenants:
    def __init__(self, share: float) -> None:
        self.share = share
        self._labels = {UNSALTED: "unsalted", UNKNOWN: "unknown"}  # The latest for each number.

    def number(self, header: Header | None) -> int:
        if header and isinstance(label := header.description.get("salt"), str):
            with suppress(ValueError):
                number = 2 + int(label[:8], 16) % (NUMBERS - 2)
                self._labels[number] = label[:32]
                return number
        return UNSALTED

    def number_in(self, description: bytes) -> int:
        """Of a chunk that is yet to be saved."""
        with suppress(Damaged):
            return self.number(Header(b"", 0, 0, read_description(description)))
        return UNSALTED

    def label(self, number: int) -> str:
        return self._labels[number]


class Usage:
    """Of one tier. All sizes are in bytes."""

    def __init__(self, tenants: Tenants) -> None:
        self.tenants = tenants
        self._sizes: dict[int, int] = {}
        self._near: set[int] = set()
        self._limit = 0.0

    def add(self, tenant: int, size: int) -> None:
        """Or take away, if `size` is negative."""
        if held := self._sizes.pop(tenant, 0) + size:
            self._sizes[tenant] = held
        (self._near.add if held > NEAR * self._limit else self._near.discard)(tenant)

    def near(self, capacity: int) -> set[int]:
        """Those that are over their share, or close to it."""
        if self._limit != (limit := capacity * self.tenants.share):
            self._limit = limit
            self._near = {each for each, held in self._sizes.items() if held > NEAR * limit}
        return self._near - {UNKNOWN}

    def over(self, capacity: int, asker: int = UNKNOWN, wanted: int = 0) -> list[int]:
        """Those that are over their share once `asker` has what it `wanted`, the largest first."""
        tenants = self.near(capacity) | {asker} - {UNKNOWN}
        sizes = {each: self._sizes.get(each, 0) + wanted * (each == asker) for each in tenants}
        return sorted((t for t in tenants if sizes[t] > self._limit), key=lambda t: (-sizes[t], t))

    def holds(self, tenant: int) -> bool:
        return tenant in self._sizes

    def excess(self, tenant: int) -> float:
        return self._sizes.get(tenant, 0) - self._limit

    def largest(self) -> dict[str, int]:
        listed = heapq.nlargest(LISTED, self._sizes, key=self._sizes.__getitem__)
        return {self.tenants.label(tenant): self._sizes[tenant] for tenant in listed}
