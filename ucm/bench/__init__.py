"""The benchmarks of `ucm bench`.

Each compares *contestants*, which do the same work and take turns within one run.
"""
