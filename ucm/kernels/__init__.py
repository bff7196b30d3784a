"""Moves bytes between a paged cache and a flat buffer: a gather fills the buffer, a scatter the
cache. `layout` says where the bytes are, `kernel` moves them, `transfer` crosses to a device."""
