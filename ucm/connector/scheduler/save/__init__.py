"""Chooses which blocks to save, and saves them."""
