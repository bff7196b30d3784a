"""The memory tier: chunks in the pool."""
