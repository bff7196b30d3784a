"""The eviction policy: it evicts the chunks that promise the fewest hits for the time they stay.

`history.py` follows requests and groups their chunks into runs. `reuse.py` learns when such runs
are used again, and scores them. `order.py` finds the run with the lowest score in one tier.
"""
