"""Moves bytes between a paged KV cache and a flat buffer.

A *gather* copies from the cache to the buffer, and a *scatter* copies back. `layout` says where the
bytes are, `kernel` moves them within one device, and `transfer` defines loads and saves between a
cache and the pool. docs/internals/transfers.md has the whole picture.
"""
