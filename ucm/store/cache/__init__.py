"""Decides what stays in the store, across its tiers."""
