"""Lets stores on different hosts read each other's chunks. docs/peers.md describes it for users.

A *peer* is another store with the same `peer_directory`. The *directory* is a Valkey server, which
knows the stores and who holds which chunk. NIXL moves the chunks. `feature.py` puts all together.
"""
