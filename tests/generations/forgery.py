"""Chunks with a valid checksum and wrong content, and what audits have made of them."""

from ucm.monitor import labelled
from ucm.store import chunk


def audited(sim):
    """Return the engine's count of compared chunks, by "match" and "mismatch"."""
    return labelled(sim.engine.connectors[0].monitor.totals, "audited_chunks")


def forged(data):
    """Return the same chunk, with its payload in reverse and a checksum that fits."""
    slot = memoryview(bytearray(data))
    payload = slot[chunk.HEADER_BYTES :][: chunk.header_or_none(slot).length]
    payload[:] = bytes(payload)[::-1]
    chunk.seal(slot)
    return bytes(slot)


def forge_all(sim):
    """Forge every chunk on the disks and in the remote tier, except the records of shardings."""
    for file in sim.folder.glob("disk*/*/*/*.ucm"):
        if chunk.header_or_none(data := file.read_bytes()).description["encoding"] != "cut":
            file.write_bytes(forged(data))
    sim.world.remote.values |= {name: forged(v) for name, v in sim.world.remote.values.items()}
