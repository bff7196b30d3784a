"""How many tokens of a chat's earlier turns are computed again, with tails and without.

It counts in the simulator, because the CPU engine packs its pages and so has no tails. Run from the
repository's root: python -m benchmarks.tails
"""

import argparse
import statistics

from tests.sim.engine import Shape
from tests.sim.run import Simulation, quiet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--chats", type=int, default=100)
chats = parser.parse_args().chats

print(f"{'block':>6}{'whole blocks':>14}{'with tails':>12}")
with quiet():
    for block in (16, 64, 128):
        means = []
        for backend in ("CPU_ATTN", "FLASH_ATTN"):
            with Simulation(pool_slots=2000) as sim:
                sim.start(Shape(backend=backend, block=block))
                again = []  # The tokens of each chat that its second turn computes again.
                for _ in range(chats):
                    _, chat = sim.ask(sim.text(sim.random.randrange(128, 384)), 5)
                    again.append(len(chat) - sum(sim.ask(chat + sim.text(5))[0].values()))
                means.append(statistics.mean(again))
        print(f"{block:6}{means[0]:14.1f}{means[1]:12.1f}")
