"""Tells cache-aware routers which blocks this host holds."""
