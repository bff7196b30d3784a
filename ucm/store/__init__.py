"""The store: a server process that keeps chunks of KV cache, and the clients that call it.

The server keeps chunks in the *pool*, which is memory that it shares with its clients, and in the
*lower tiers*, which are the disk and a remote system. A *private* store is started by its first
client and ends after its last one. A *shared* store is started with `ucm serve`.

The modules at this level are what both sides need. `server/` has the process, `core/` finds, saves
and evicts chunks, and `features/` has everything optional.
"""

from ucm.store.client import Client
from ucm.store.core.remote.backends import RemoteTier
from ucm.store.protocol import StoreError

__all__ = ["Client", "RemoteTier", "StoreError"]
