"""The stand-in model reads each token where vLLM's slot mapping has put it."""

from dataclasses import replace

import pytest

from tests.sim.engine import Shape
from tests.sim.model import WrongBytes
from tests.sim.run import Simulation
from tests.sim.slot_mapping import dcp_rows
from ucm.connector.worker.kv_caches import KVCaches

SHAPES = [
    Shape(kv_heads=1, tp=2, dcp=2),
    Shape(kv_heads=2, tp=4, dcp=2, interleave=4),
    Shape(kv_heads=1, tp=4, dcp=2, interleave=16),
    Shape("mla", tp=4, dcp=4),
    Shape("mla", tp=4, dcp=2, interleave=8, pp=2),
    Shape("mla", tp=4, dcp=4, interleave=2, hosts=2),
    Shape("mla", tp=2, pcp=2, dcp=2),
    Shape("mla", tp=2, pcp=2, dcp=4, interleave=4, hosts=2),
    Shape("mla", pcp=2),
    Shape(tp=2, pcp=2, hosts=2),
]


def name_of(shape):
    sizes = ("tp", "pp", "pcp", "dcp", "interleave", "hosts")
    return "-".join(
        [shape.kind, *(f"{n}{getattr(shape, n)}" for n in sizes if getattr(shape, n) > 1)]
    )


def test_vllm_deals_the_tokens_out_in_runs():
    assert dcp_rows(2, 2, 4, 0).tolist() == [0, 1, -1, -1, 2, 3, -1, -1]
    assert dcp_rows(2, 2, 4, 1).tolist() == [-1, -1, 0, 1, -1, -1, 2, 3]


@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_a_prompt_hits_in_memory_and_after_a_restart(sim, shape):
    block = shape.block * shape.dcp
    tokens = 200 // block * block if shape.dcp > 1 else 200
    sim.start(shape)
    sim.ask(prompt := sim.text(200))
    assert sim.ask([*prompt, 1], 4)[0] == {"host": tokens}
    sim.start(shape)
    assert sim.ask([*prompt, 2], 4)[0] == {"disk": tokens}


def test_recurrent_state_is_not_spread_beside_attention_that_is(sim):
    sim.start(Shape("mamba", kv_heads=1, tp=2, dcp=2))
    sim.ask(prompt := sim.text(200))
    assert sim.ask([*prompt, 1], 4)[0] == {"host": 192}


def test_prefill_ranks_are_replicas_whose_chunks_any_engine_reads(sim):
    sim.start(Shape(tp=2, pcp=2))
    sim.ask(prompt := sim.text(200))
    sim.start(Shape())
    assert sim.ask([*prompt, 1])[0] == {"disk": 200}


@pytest.mark.parametrize("change", [{"dcp": 1}, {"dcp": 4}, {"interleave": 4}], ids=str)
def test_another_way_to_spread_the_tokens_misses(change):
    shape = Shape("mla", tp=4, dcp=2)
    with Simulation(chunk_tokens=64) as sim:
        sim.start(shape)
        sim.ask(prompt := sim.text(200))
        sim.start(replace(shape, **change))
        assert sim.ask(prompt)[0] == {}
        sim.start(replace(shape, tp=2))
        assert sim.ask(prompt)[0] == {"disk": 192}


def test_a_planted_bug_that_takes_decode_ranks_for_replicas_is_caught(sim, monkeypatch):
    share = KVCaches._own_slice
    monkeypatch.setattr(
        KVCaches, "_own_slice", lambda self, replicas, dcp: share(self, replicas, 1)
    )
    sim.start(Shape("mla", tp=2, dcp=2))
    sim.ask(prompt := sim.text(200))
    with pytest.raises(WrongBytes):
        sim.ask(prompt)
