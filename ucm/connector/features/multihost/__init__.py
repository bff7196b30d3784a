"""Serves an engine whose ranks span hosts, and reads what such an engine has stored.

Each host's store holds a *part* of every chunk: the heads and layers of that host's ranks. A
*sharding* is the way in which one engine divides its chunks into parts. Start with `topology.py`.
"""
