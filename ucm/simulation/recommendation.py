"""Finds the smallest cache that gets nearly all the hits that a trace allows."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ucm.simulation.policies import UCM_WITH_COPIES
from ucm.simulation.replay import ReplayResult
from ucm.simulation.requests import Trace
from ucm.store.protocol import LEASE_FRACTION

WANTED_SHARE = 0.95  # The recommended size gets this share of the hits that UCM could add.
LEAST_GAIN = 0.005  # A cache that adds less than this to the hit rate is not worth having.
LEAST_BYTES = 1 << 20  # No setting takes a smaller size.


class Recommendation(NamedTuple):
    """A capacity for the largest tier. Every save goes to every tier, so sizes do not add up."""

    blocks: int  # This is 0 if no size helps.
    size: int  # The same capacity in bytes, or 0 if the trace's blocks have no known size.
    hit_rate: float
    unlimited_hit_rate: float
    least_memory_blocks: int  # A smaller memory tier cannot load the trace's longest prompt whole.


def recommend(trace: Trace, replay: Callable[[str, int], ReplayResult]) -> Recommendation:
    """Search among round sizes. `replay` takes a policy, and the blocks of a single tier."""
    keys = {key for request in trace.requests for key in request.blocks}
    keys.update(tail.key for request in trace.requests for tail in request.tails)
    everything = max(len(keys), 1)
    longest = max(request.tokens for request in trace.requests)
    least_memory = math.ceil(longest / trace.block_tokens / LEASE_FRACTION)

    unlimited = replay("lru", everything)  # All policies are equal here, and this one is fastest.
    gain = unlimited.hit_rate - unlimited.device_hit_rate
    if gain < LEAST_GAIN:
        return Recommendation(0, 0, unlimited.device_hit_rate, unlimited.hit_rate, least_memory)

    unit = trace.block_bytes or 1  # The sizes are in bytes if those are known, and else in blocks.
    least = max(unit, LEAST_BYTES) if trace.block_bytes else 1
    sizes = _round_sizes(least, everything * unit)

    @cache
    def hit_rate(size: int) -> float:
        if size == sizes[-1]:
            return unlimited.hit_rate
        # The largest tier gets every save, also of what the device still holds.
        return replay(UCM_WITH_COPIES, size // unit).hit_rate

    size = sizes[bisect_left(sizes, unlimited.device_hit_rate + WANTED_SHARE * gain, key=hit_rate)]
    in_bytes = size if trace.block_bytes else 0
    return Recommendation(size // unit, in_bytes, hit_rate(size), unlimited.hit_rate, least_memory)


def _round_sizes(least: int, most: int) -> list[int]:
    """Return sizes such as 64, 96, 128 and 192, from `least` to the first that reaches `most`."""
    ladder = sorted(factor << power for factor in (2, 3) for power in range(most.bit_length() + 20))
    sizes = [size for size in [1, *ladder] if size >= least]
    return sizes[: bisect_left(sizes, most) + 1]
