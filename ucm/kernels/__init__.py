"""Moves bytes between a paged cache and a flat buffer: a gather fills the buffer, and a scatter the
cache. `layout` says where the bytes are, `kernel` moves them within one device, and `transfer`
describes loads and saves between a cache and the pool. docs/transfers.md has the whole picture."""
