"""Tells what requests asked for, so that operators can choose the sizes of their tiers."""
