"""Chunks with a valid checksum and wrong content, and what audits have made of them."""

from ucm.monitor import labelled
from ucm.store import chunk


def audited(sim):
    return labelled(sim.engine.connectors[0].monitor.totals, "audited_chunks")


def forged(data):
    """The same chunk, with its payload in reverse and a checksum that fits."""
    slot = memoryview(bytearray(data))
    payload = slot[chunk.HEADER_BYTES :][: chunk.header_or_none(slot).length]
    payload[:] = bytes(payload)[::-1]
    chunk.seal(slot)
    return bytes(slot)


def forge_all(sim):
    for file in sim.folder.glob("disk*/*/*/*.ucm"):
        if chunk.header_or_none(data := file.read_bytes()).description["encoding"] != "cut":
            file.write_bytes(forged(data))
    sim.world.remote.values |= {name: forged(v) for name, v in sim.world.remote.values.items()}
