"""Groups that vLLM does not cache, or not whole: rings, replayed windows and a drafter's window."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import pytest

from tests.sim.engine import Shape
from tests.sim.model import WrongBytes
from tests.sim.run import episode
from tests.sim.versions import MINOR, PARTIAL_KINDS
from ucm.connector.layout.chunks import ChunkLayout
from ucm.store import chunk


def stored_groups(sim):
    files = sim.disk.glob("*/*/*.ucm")
    headers = [chunk.verify(memoryview(f.read_bytes()), bytes.fromhex(f.stem)) for f in files]
    return {header.description["group"] for header in headers}


@pytest.mark.parametrize("changes", [{}, {"asynchronous": True, "tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("kind", PARTIAL_KINDS)
def test_a_prompt_and_its_reply_hit_from_memory_and_after_a_restart(sim, kind, changes):
    sim.start(shape := Shape(kind, blocks=200, **changes))
    loaded, whole = sim.ask(prompt := sim.text(205), 60)
    assert loaded == {}
    assert sim.ask(prompt)[0] == {"host": 192}
    sim.start(shape)
    assert sim.ask(whole + sim.text(5))[0] == {"disk": 256}


@pytest.mark.parametrize("kind", ["ring", "replay"])
def test_a_skipped_group_is_not_stored_and_a_hit_ends_with_a_block(sim, kind):
    sim.start(Shape(kind))
    sim.ask(prompt := sim.text(192))
    assert sim.ask(prompt)[0] == {"host": 176}
    assert sim.ask([*prompt, 1])[0] == {"host": 192}
    assert sim.ask(prompt[:150] + sim.text(20))[0] == {"host": 128}
    groups = sim.engine.scheduler.kv_cache_config.prefix_cacheable_group_ids
    assert stored_groups(sim) == set(groups) and len(groups) == 1


def test_the_stand_in_notices_a_hit_that_ends_within_a_ring(sim, monkeypatch):
    monkeypatch.setattr(ChunkLayout, "reach", lambda self, tokens, keyable: tokens)
    sim.start(Shape("ring"))
    sim.ask(prompt := sim.text(192))
    with pytest.raises(WrongBytes):
        sim.ask(prompt)


def test_a_hit_that_would_be_replayed_whole_is_not_loaded(sim):
    sim.start(Shape("replay"))
    sim.ask(prompt := sim.text(100))
    assert sim.ask(prompt[:40])[0] == {}
    assert sim.ask(prompt[:70])[0] == {"host": 64}


def test_a_replay_does_not_hide_that_a_request_rests_on_stale_blocks(sim):
    sim.start(Shape("replay"))
    prompt = sim.text(300)
    sim.engine.core.collective_rpc("reload_weights", args=(1,))
    sim.ask(prompt[:200])
    sim.engine.core.collective_rpc("reload_weights", args=(0,))
    sim.ask(prompt[:17])  # This leaves one block of other weights on the device.
    sim.engine.core.collective_rpc("reload_weights", args=(1,))
    sim.engine.lenient = True
    sim.submit(prompt)
    sim.settle()
    sim.engine.lenient = False
    assert sim.counts["host"] == 192 - 16
    assert sim.ask(prompt)[0] == {"host": 192}


if MINOR >= 35:

    def test_a_hit_before_the_drafters_window_needs_none_of_it(sim):
        sim.start(Shape("draft window", batch_tokens=400))
        sim.ask(prompt := sim.text(380))
        assert sim.ask(prompt[:200] + sim.text(100))[0] == {"host": 192}
        # Here the window begins at 146, and the first request kept none of that.
        assert sim.ask(prompt[:200] + sim.text(9))[0] == {"host": 128}

    @pytest.mark.parametrize("trims", [True, False], ids=["as it is", "planted bug"])
    def test_no_unfilled_block_of_a_drafter_is_left_in_the_table(sim, trims):
        sim.start(Shape("draft window", batch_tokens=400))
        sim.ask(prompt := sim.text(200))
        if trims:
            assert sim.ask(prompt + sim.text(40))[0] == {"host": 192}
            return
        sim.engine.connectors[0]._scheduler.loads._draft_windows = []
        with pytest.raises(WrongBytes):
            sim.ask(prompt + sim.text(40))

    @pytest.mark.parametrize("evicts", [True, False], ids=["as it is", "planted bug"])
    def test_no_unfilled_block_of_a_drafter_is_left_in_the_prefix_cache(sim, evicts, monkeypatch):
        """A synchronous load's step ends long before the prompt does, so that vLLM allocates and
        caches a window which the request never reads. A shorter request would read it."""
        sim.world.jitter = False
        sim.start(Shape("draft window", batch_tokens=16))
        manager = sim.engine.scheduler.kv_cache_manager
        manager.coordinator.retention_interval = None  # vLLM then caches every block of a window.
        sim.ask(prompt := sim.text(200))
        for layer in sim.engine.workers[0].layers:
            layer.cache[:] = 0
        if not evicts:
            monkeypatch.setattr(manager.block_pool, "evict_blocks", lambda _: None)
        assert sim.ask(prompt + sim.text(150))[0] == {"host": 192}
        sim.submit(prompt)
        with nullcontext() if evicts else pytest.raises(WrongBytes):
            sim.settle()

    def test_a_decoder_does_not_wait_for_what_a_drafter_never_kept(sim):
        shape = Shape("draft window", batch_tokens=400, role="kv_producer")
        sim.start(shape)
        name = sim.submit(prompt := sim.text(300), wishes={"do_remote_decode": True})
        sim.start(replace(shape, role="kv_consumer"))
        assert sim.ask(prompt, wishes=sim.promises[name])[0] == {"disk": 288}
        assert not sim.engine.connectors[0].monitor.faults["late_handovers"]


@pytest.mark.extended
@pytest.mark.slow
@pytest.mark.parametrize("kind", PARTIAL_KINDS)
def test_random_traffic_and_faults(kind):
    counts, wanted = Counter(), {"host", "preemptions", "aborts"}
    # Which seeds make a cache small enough to preempt depends on the kind, and on vLLM's version.
    for seed, drafts in enumerate([None, "ngram", None] * 4):
        counts += episode(seed, 160, Shape(kind, drafts=drafts), fault_rate=0.02)
        if seed >= 2 and wanted <= counts.keys():
            break
    assert wanted <= counts.keys()
