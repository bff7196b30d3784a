"""The store: a server process that keeps chunks in a pool and in lower tiers, and its clients."""

from ucm.store.client import Client
from ucm.store.protocol import StoreError
from ucm.store.tiers.remote.backends import RemoteTier

__all__ = ["Client", "RemoteTier", "StoreError"]
