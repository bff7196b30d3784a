"""Ranks chunks by the hits that they promise."""
