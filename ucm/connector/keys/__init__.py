"""Computes the keys of chunks, from all that decides their bytes."""
