"""The faults that befall compressed chunks."""

from dataclasses import replace

from tests.sim.engine import Shape
from ucm.store import chunk

# The chunks of the other models have one page of payload, which cannot shrink.
MODEL = Shape(kind="wide mla")
SLOTS = 19  # A chunk of this model is as large as so many of the others.


def switch_compression(sim):
    """The next store has another setting, and so meets files of both kinds."""
    sim.tiers = replace(sim.tiers, compression=sim.random.choice(["on", "on", "off", "auto"]))
    sim.kill_server()


def damage_compressed_chunks(sim):
    files = sorted(sim.folder.glob("disk*/*/*/*.ucm"))
    for file in sim.random.sample(files, min(len(files), 10)):
        file.write_bytes(_damaged(sim.random, file.read_bytes()))
    values = sim.world.remote.values
    for name in sim.random.sample(list(values), min(len(values), 10)):
        values[name] = _damaged(sim.random, values[name])


def _damaged(choose, stored):
    """Change a plane's size, any byte of the body, or the size that names the slot's."""
    if not chunk.is_compressed(stored) or len(stored) < 2 * chunk.HEADER_BYTES:
        return stored
    data = bytearray(stored)
    how = choose.choice(["plane", "body", "size"])
    if how == "size":
        size = len(data) + choose.choice([-2, -1, 1, 2, 4])
        return bytes(data[:size].ljust(size, b"\0"))
    end = chunk.HEADER_BYTES + 16 if how == "plane" else chunk.body_end(len(data))
    data[choose.randrange(chunk.HEADER_BYTES, end)] ^= 1 << choose.randrange(8)
    return bytes(data)


FAULTS = (switch_compression, *[damage_compressed_chunks] * 3)
