"""Benchmarks of the peer tier. They need the extra `peers`, and `valkey-server` on the path."""
