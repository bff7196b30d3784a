"""The ways in which bytes can cross between a device's cache and the pool, one in each file."""
