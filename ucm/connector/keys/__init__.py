"""Computes the keys of chunks from everything that decides their bytes."""
