"""Benchmarks. Each runs its contestants in turn, within one run."""
