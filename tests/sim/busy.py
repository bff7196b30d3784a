"""A simulated engine with Llama-sized hits beside other requests, for counting steps."""

from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from tests.sim.engine import Shape
from tests.sim.run import Simulation

STEP_TOKENS = 8192


class Outcome(NamedTuple):
    """What one request has cost."""

    steps: int  # The steps from the request's arrival up to its own first, that one included.
    seconds: float  # The time to its first token.
    loaded: int  # The tokens that UCM has loaded for it.


@contextmanager
def engine_for(tokens, shape=Shape(), **settings):  # noqa: B008
    """Yields a simulation, and a prompt whose first `tokens` UCM has in memory."""
    longest = max(tokens, 4 * STEP_TOKENS) + 512
    shape = replace(shape, max_tokens=longest, batch_tokens=STEP_TOKENS, blocks=longest // 4)
    with Simulation(0, longest // 16, 0, chunk_tokens=256, **settings) as sim:
        sim.world.jitter = False
        sim.start(shape)
        sim.ask(sim.text(2000), 8)  # This shows UCM how long steps and prefills take.
        sim.ask(prompt := sim.text(tokens + 1))
        yield sim, prompt


def beside_decoding(sim, prompt, own_hit=False, running=0, queued=0, **options):
    """Run one request while two others decode, and return its `Outcome`.

    With `own_hit`, vLLM's own prefix cache has the prompt. A prompt of `running` tokens is being
    prefilled by then, and one of `queued` tokens arrives right behind.
    """
    assert sim.engine.reset()
    if own_hit:
        sim.submit(prompt)
        sim.settle()
    unsaved = {"wishes": {"max_offload_tokens": 0}}
    others = [sim.submit(sim.text(10), 400, **unsaved) for _ in range(2)]
    for _ in range(8):
        sim.step()
    if running:
        others.append(sim.submit(sim.text(running), **unsaved))
        sim.step()
    name = sim.submit(prompt, **options or unsaved)
    if queued:
        others.append(sim.submit(sim.text(queued), **unsaved))
    sequence = sim.engine.sequences[name]
    step = sim.engine.device.steps
    began = sim.world.time
    before = sim.counts["host"]
    while name in sim.replies:
        sim.step()
    outcome = Outcome(
        sequence.first_step - step, sim.world.time - began, sim.counts["host"] - before
    )
    for other in others:
        if other in sim.replies:
            sim.abort(other)
    sim.settle()
    return outcome


def recomputed(sim, prompt, **neighbours):
    """Return the request's `Outcome` if it may load nothing."""
    wishes = {"max_load_tokens": 0, "max_offload_tokens": 0}
    return beside_decoding(sim, prompt, **neighbours, wishes=wishes)
