"""The store's estimates of other sizes, against replays at those sizes.

Run from the repository's root: python -m benchmarks.curve [TRACE ...]
"""

import argparse
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from xxhash import xxh3_128_digest

from ucm.simulation import traffic
from ucm.simulation.replay import replay
from ucm.simulation.requests import Trace
from ucm.simulation.trace import read
from ucm.store.features.estimates import TIMES, Curve


def errors(trace: Trace, blocks: int, disk_blocks: int) -> Iterator[tuple[str, float, float]]:
    """For each tier and size: its name, the replay's hit rate, and the estimate less that."""
    curve = Curve(blocks, disk_blocks)
    key = cache(lambda block: xxh3_128_digest(b"%d" % block))
    for number, request in enumerate(trace.requests):
        keys = list(map(key, request.blocks))
        curve.ask(keys, len(keys) * trace.block_tokens, request.tokens)
        now = number if request.time is None else request.time
        curve.use(keys, [], request.reply, lambda _: 1, now)
    rates = curve.rates()
    for times in TIMES:
        for tier, sizes in (
            ("memory", (int(blocks * times), 0)),
            ("disk", (blocks, int(disk_blocks * times))),
        ):
            real = replay(trace, "ucm", *sizes).hit_rate
            yield f"{tier} {times:g}x", real, rates[tier][f"{times:g}"] - real


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="*", help="beside the synthetic traffic")
    parser.add_argument("--requests", type=int, default=3000, help="of each synthetic kind")
    arguments = parser.parse_args()
    traces = {path.name: read(path) for path in arguments.traces}
    traces |= {kind: traffic.generate(kind, requests=arguments.requests) for kind in traffic.KINDS}
    for name, trace in traces.items():
        for blocks in (2000, 10_000):
            rows = sorted(errors(trace, blocks, 4 * blocks))
            cells = ", ".join(f"{what} {real:.3f} {error:+.3f}" for what, real, error in rows)
            print(f"{name}, {blocks:,} blocks: {cells}", flush=True)
