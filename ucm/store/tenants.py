"""A tenant is a `cache_salt`. The store knows it only by the label in a chunk's header."""

import heapq
from collections.abc import Mapping
from contextlib import suppress

from ucm.store.chunk import Header

UNSALTED = 0  # All requests without a salt are one tenant, or none would need to keep to a share.
LISTED = 10  # Tenants that `ucm status` shows for each tier.


def tenant_of(header: Header | None) -> int:
    """The first 64 bits of the salt's label."""
    if header and isinstance(label := header.description.get("salt"), str):
        with suppress(ValueError):
            return int.from_bytes(bytes.fromhex(label[:16]), "big")
    return UNSALTED


def largest(sizes: Mapping[int, int]) -> dict[str, int]:
    """For `ucm status`: the bytes of those that hold most, by the start of their labels."""
    listed = heapq.nlargest(LISTED, sizes, key=sizes.__getitem__)
    return {f"{tenant:016x}" if tenant else "unsalted": sizes[tenant] for tenant in listed}
