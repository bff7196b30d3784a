"""Engines whose stores compress, under random traffic and faults."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.sim.run import Simulation, episode
from tests.sim.store.compression import FAULTS, MODEL
from ucm.store import chunk
from ucm.store.compression import stored


@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_a_later_engine_hits_on_compressed_chunks(tier):
    sizes = {"disk_slots": 0, "remote": True} if tier == "remote" else {}
    with Simulation(**sizes) as sim:
        sim.tiers = replace(sim.tiers, compression="on")
        sim.start(MODEL)
        prompt = sim.text(257)
        sim.ask(prompt)
        sim.tiers = replace(sim.tiers, compression="off")
        sim.start(MODEL)
        files = [file.read_bytes() for file in sim.disk.glob("v1/*/*.ucm")]
        assert sum(map(chunk.is_compressed, [*files, *sim.world.remote.values.values()])) >= 2
        assert sim.ask(prompt)[0] == {tier: 256}
        sim.stop()


@pytest.mark.slow
def test_no_damaged_piece_reaches_a_request(monkeypatch):
    def finish(reader, real=stored._BodyReader.finish):
        real(reader)
        counts["encrypted reads" if reader._cipher else "plain reads"] += 1

    counts = Counter()
    monkeypatch.setattr(stored._BodyReader, "finish", finish)
    happened = ["plain reads", "encrypted reads", "disk", "damaged_chunks"]
    happened += [fault.__name__ for fault in FAULTS]
    for seed in (13, 48, 83, 6, 20, 27, 34):  # All of these compress, and the first three encrypt.
        counts += episode(seed, 80, faults=(*FAULTS, Simulation.erase_memory), fault_rate=0.1)
        if all(map(counts.get, happened)):
            break
    assert [name for name in happened if not counts[name]] == []
