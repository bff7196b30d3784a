"""The store: a server process that keeps chunks in a pool and in lower tiers, and its clients."""

from ucm.store.client import Client
from ucm.store.core.remote.backends import RemoteTier
from ucm.store.protocol import StoreError

__all__ = ["Client", "RemoteTier", "StoreError"]
