"""Finds a request's hit, and loads it."""
