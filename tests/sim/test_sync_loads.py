"""Synchronous loads beside vLLM's own copies, and their failure where vLLM cannot handle one."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
from vllm.v1.core.kv_cache_utils import get_group_id
from vllm.v1.core.sched.scheduler import Scheduler

from tests.sim.engine import Shape
from tests.sim.helpers import break_next_load, loads, scheduling
from tests.sim.model import WrongBytes
from tests.sim.versions import MINOR
from ucm.connector.patches import rollback
from ucm.connector.scheduler.load import choice
from ucm.connector.scheduler.load.synchronous import SyncLoads

SHAPES = {
    "window": Shape("window"),
    "only window": Shape("only window"),
    "state": Shape("mamba"),
    "recompute": Shape(recomputes=True),
    "two ranks": Shape("mamba", tp=2),
    "two stages": Shape("window", pp=2),
    "two connectors": Shape("window", connectors=("first", "second")),
}
planting = pytest.mark.parametrize("planted", [False, True], ids=["as it is", "planted bug"])


def start_with_a_hit(sim, shape, tokens=128):
    """Returns a prefix that only UCM has. No block holds its bytes any more."""
    sim.world.jitter = False
    sim.start(replace(shape, batch_tokens=400, blocks=200))
    sim.ask(prompt := sim.text(tokens + 1))
    assert sim.engine.reset()
    for worker in sim.engine.workers:
        for layer in worker.layers:
            layer.cache[:] = 0
    return prompt[:tokens]


def overlook_copies(monkeypatch):
    monkeypatch.setattr(SyncLoads, "_with_copies", lambda self, moves, targets: moves)


@planting
@pytest.mark.parametrize("rest", [1, 16, 70])
def test_a_state_is_loaded_into_the_block_that_the_step_reads(sim, rest, planted, monkeypatch):
    known = start_with_a_hit(sim, Shape("mamba"))
    if planted:
        overlook_copies(monkeypatch)
    with pytest.raises(WrongBytes) if planted else nullcontext():
        assert sim.ask(known + sim.text(rest), 3)[0] == {"host": 128}
    assert loads(sim) == {"sync": 1}


def test_a_block_that_another_request_copies_in_the_same_step_is_loaded_twice(sim, monkeypatch):
    """vLLM keeps a state within a block, and has lost the attention's blocks. A longer request
    loads those, and a shorter one then hits that state and must copy the block that it ends in."""
    known = start_with_a_hit(sim, Shape("mamba", match_unit=4))
    sim.submit([*known[:104], 1], 3)
    sim.settle()
    manager = sim.engine.scheduler.kv_cache_manager
    (attention,) = sim.engine.connectors[0]._scheduler.layout.full
    for block in manager.block_pool.blocks:
        if block.block_hash and get_group_id(block.block_hash) == attention:
            manager.evict_blocks({block.block_id})
    copies, with_copies = [], SyncLoads._with_copies

    def noted(self, moves, targets):
        more = list(with_copies(self, moves, targets))
        copies.extend(move.group for move in more if move not in moves)
        return more

    monkeypatch.setattr(SyncLoads, "_with_copies", noted)
    before = sim.counts["host"]
    for prompt in ([*known, 1], known[:115]):
        sim.submit(prompt, 3)
    sim.settle()
    assert sim.counts["host"] - before == 128
    assert (attention in copies) == (MINOR < 36)  # From then on, vLLM has the request wait a step.


@pytest.mark.parametrize("shape", [Shape(), Shape("mamba", tp=2)], ids=["full", "state"])
def test_a_load_that_fails_once_is_repeated_before_the_step(sim, shape):
    known = start_with_a_hit(sim, shape)
    sim.engine.workers[-1].links[0].faults = 1
    assert sim.ask(known + sim.text(70), 5)[0] == {"host": 128} and loads(sim) == {"sync": 1}
    assert sim.engine.workers[-1].connectors[0].monitor.faults == {"repeated_loads": 1}
    assert not sim.counts["rollbacks"]


@scheduling
@pytest.mark.parametrize("name", SHAPES)
def test_a_load_that_fails_twice_costs_no_request_and_gives_no_wrong_token(sim, name, asynchronous):
    shape = SHAPES[name]
    known = start_with_a_hit(sim, replace(shape, asynchronous=asynchronous and shape.pp == 1))
    sim.submit(sim.text(20), 30)
    for _ in range(4):
        sim.step()
    break_next_load(sim)
    prompts = [known + sim.text(70) for _ in range(3)]
    names = [sim.submit(prompt, 5) for prompt in prompts]
    sim.engine.core.aborts_queue.put(names[-1:])  # As when a client leaves during the step.
    del sim.replies[names[-1]]
    sim.settle()
    assert sim.counts["rollbacks"] == 1 and not sim.counts["failed requests"]
    sim.engine.workers[-1].connectors[0].monitor.totals.pop(("faults", "failed_loads"))
    sim.engine.has_failed_loads = False  # From here on, any wrong byte that is read raises.
    for prompt in prompts:
        sim.submit(prompt, 5)
    sim.settle()
    assert sim.ask(prompts[0])[0]["host"] >= 192


@planting
def test_a_request_that_loads_behind_the_unfilled_blocks_starts_over(sim, planted, monkeypatch):
    sim.settings["sync_load_budget"] = "0.5ms"  # This is enough for 190 tokens.
    known = start_with_a_hit(sim, Shape(recomputes=True), 384)
    if planted:
        monkeypatch.setattr(rollback, "restart_loading_requests", lambda *_: None)
    monkeypatch.setattr(choice, "FULL_QUEUE", -1)  # No hit is recomputed.
    break_next_load(sim)
    for tokens in (128, 384):
        sim.submit([*known[:tokens], 1], 3)
    sim.step()
    assert loads(sim) == {"sync": 1, "async": 1} and sim.counts["host"] == 384
    with pytest.raises(WrongBytes) if planted else nullcontext():
        sim.settle()


@pytest.mark.parametrize(
    "broken",
    [
        "ucm.connector.scheduler.load.request_load.RequestLoad.leased_moves",
        "ucm.connector.scheduler.load.synchronous.SyncLoads._with_copies",
        "ucm.connector.worker.worker.Worker._rank_slices",
    ],
    ids=["planning", "completing", "no pool"],
)
def test_a_load_that_never_reaches_the_device_does_not_end_the_engine(sim, broken, monkeypatch):
    known = start_with_a_hit(sim, Shape("mamba"))
    sim.engine.has_failed_loads = True
    name = sim.submit(known + sim.text(70), 5)
    with monkeypatch.context() as patch:
        patch.setattr("ucm.monitor.Monitor.note", lambda *_, **__: None)  # As in production.
        patch.setattr(broken, lambda *_: 1 / 0)
        sim.step()
    sim.drain()
    assert name not in sim.replies
    assert sim.counts["rollbacks"] == 1 and not sim.counts["failed requests"]


def test_a_scheduler_that_cannot_be_patched_gets_asynchronous_loads(sim, monkeypatch):
    update = Scheduler.update_from_output
    monkeypatch.setattr(Scheduler, "update_from_output", lambda *arguments: update(*arguments))
    known = start_with_a_hit(sim, Shape("window"))
    assert sim.ask([*known, 1])[0] == {"host": 128} and loads(sim) == {"async": 1}


def test_a_lasting_fault_undoes_ever_fewer_steps(sim):
    known = start_with_a_hit(sim, Shape("window", recomputes=True))
    sim.engine.workers[0].links[0].faults, sim.engine.has_failed_loads = 10**6, True
    for _ in range(20):
        assert sim.engine.reset()
        sim.submit(known + sim.text(5))
        sim.settle()
        sim.world.run_for(choice.FIRST_PAUSE_SECONDS / 2)
    assert 2 <= sim.counts["rollbacks"] <= 5 and not sim.counts["failed requests"]
