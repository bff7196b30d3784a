"""Small helpers that several of the simulator's tests use."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.sim.engine import Shape
from tests.sim.run import SLOT, Simulation
from ucm.metrics import MISS_REASONS
from ucm.monitor import labelled

scheduling = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


def side(sim):
    """Return the scheduler side of the engine's first connector."""
    return sim.engine.connectors[0]._scheduler


def loads(sim):
    """Return how many loads were "sync", and how many "async"."""
    return Counter(labelled(sim.engine.connectors[0].monitor.totals, "loads"))


def break_next_load(sim, rank=-1):
    sim.engine.has_failed_loads = True
    sim.engine.workers[rank].links[0].faults = 2  # The plain copies fail too.


def keys_of(sim):
    return side(sim).keys


def faults(sim):
    """Return the faults of the first connector's scheduler side and of all stores, by kind."""
    counts = sim.engine.connectors[0].monitor.faults
    return sum((server.service.monitor.faults for server in sim.world.servers), counts)


def seconds_to_answer(sim, prompt):
    assert sim.engine.core.reset_prefix_cache()
    began = sim.world.time
    sim.submit(prompt)
    while sim.replies:
        sim.step()
    return sim.world.time - began


def misses(sim, prompt, **options):
    """Run one request, and return its missed tokens by reason."""
    totals = sim.engine.connectors[0].monitor.totals
    before = totals.copy()
    sim.ask(prompt, **options)
    found = labelled(totals - before, "missed_tokens")
    assert found.keys() <= set(MISS_REASONS)
    return found


@contextmanager
def pinning(slots, **options):
    """Yield a running simulation with a small pool, in which this many chunks may be pinned."""
    with Simulation(pool_slots=40, **options) as sim:
        sim.tiers = replace(sim.tiers, pin_size=slots * SLOT, max_pin_time=600)
        sim.start(Shape())
        yield sim


def after_a_flood(sim, prompt, **options):
    """Return the prompt's hit by tier, after other prompts have filled the pool several times."""
    for _ in range(12):
        sim.ask(sim.text(380))
    return sim.ask(prompt, wishes={"max_offload_tokens": 0}, **options)[0]


def start_on_a_used_store(sim, shape):
    """Start an engine whose store is not empty, so that it looks under older roots too."""
    sim.start(shape)
    sim.ask(sim.text(40))
    sim.start(shape)
