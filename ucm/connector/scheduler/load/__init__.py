"""Finds a request's hit, and loads it.

`manager.py` answers vLLM. For each request it runs a `Search`, whose heart is a `Lookup`, which
asks the store through a `ChunkFinder`. `choice.py` then decides how the hit is loaded.
"""
