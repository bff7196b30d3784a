"""What models and tenants have got from a store, and what they hold in it.

A *tenant* is a `cache_salt`, which the store knows only by its hash.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

UNSALTED = "unsalted"  # All requests without a salt are this one tenant.
OTHERS = "others"  # This stands for the models or tenants that a store has no room to tell apart.
MAX_REPORTED = 1024  # One message may have the traffic of this many tenants.
MAX_COUNT = 1 << 62  # Sums stop here, so that they always fit into a message.

ModelName = Annotated[str, Meta(max_length=1024)]
TenantName = Annotated[str, Meta(max_length=32)]
_Count = Annotated[int, Meta(ge=0)]


class Traffic(msgspec.Struct):
    """Sums over requests. The tokens are counted as in the metrics of the same names."""

    requests: _Count = 0
    device_tokens: _Count = 0
    asked_tokens: _Count = 0
    hit_tokens: _Count = 0
    hit_bytes: _Count = 0  # The size of the chunks that hit.

    def add(self, other: "Traffic") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, min(getattr(self, name) + getattr(other, name), MAX_COUNT))


class Account(msgspec.Struct):
    """One model's or tenant's traffic since the store started, and what it holds now."""

    traffic: Traffic
    stored_bytes: dict[str, int]  # These go by the tier's label, for the tiers of this host.


class Accounts(msgspec.Struct):
    """The result of a `ListAccounts`."""

    models: dict[str, Account]
    tenants: dict[str, Account]
    uncounted_bytes: int  # The store has not found out yet whose these bytes on its disk are.
