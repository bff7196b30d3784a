"""What a chat of short turns leaves on disk, and what still hits."""

import pytest

from tests.sim.engine import Shape
from tests.sim.run import Simulation
from ucm.store.catalog import entries

WHOLE_BLOCKS = Shape(backend="CPU_ATTN", block=32, max_tokens=2400, blocks=200)
ANY_TOKEN = Shape(block=32, max_tokens=2400, blocks=200)


@pytest.fixture
def sim():
    with Simulation(pool_slots=2000, chunk_tokens=256) as simulation:
        simulation.world.jitter = False
        yield simulation


def tokens_on_disk(sim):
    return sum(entry.header.description["tokens"] for entry in entries([str(sim.disk)]))


def hit(sim, prompt):
    """Return how many tokens of the prompt hit, without saving any."""
    return sum(sim.ask([*prompt, 1], wishes={"max_offload_tokens": 0})[0].values())


def chat_on(sim, chat, turns):
    """Return each turn's prompt, and its prompt with the reply."""
    history = []
    for _ in range(turns):
        prompt = chat + sim.text(12)
        history.append((prompt, chat := sim.ask(prompt, 4)[1]))
    return history


@pytest.mark.parametrize("device_hits", [False, True])
@pytest.mark.parametrize("shape, alignment", [(WHOLE_BLOCKS, 32), (ANY_TOKEN, 1)])
def test_sixty_short_turns_take_little_more_than_the_chat(sim, shape, alignment, device_hits):
    sim.start(shape)
    chat = []
    for _ in range(60):
        prompt, reply = chat + sim.text(sim.random.randint(8, 48)), sim.random.randint(1, 5)
        if device_hits:
            whole = sim.engine.sequences[sim.submit(prompt, reply)].tokens.tolist()
            sim.settle()
        else:
            loaded, whole = sim.ask(prompt, reply)
            saved = max(len(chat) - 1, 0) // alignment * alignment
            assert sum(loaded.values()) == (saved if saved >= 16 else 0)
        before, chat = chat, whole[: len(prompt) + reply]
    assert len(chat) - alignment <= tokens_on_disk(sim) <= 1.5 * len(chat)
    sim.start(shape)
    next_turn, edited = chat + sim.text(20), before + sim.text(20)
    assert sim.ask(next_turn, wishes={"max_offload_tokens": 0})[0] == {
        "disk": (len(chat) - 1) // alignment * alignment
    }
    assert hit(sim, prompt) == len(prompt) // alignment * alignment
    assert hit(sim, edited) >= (len(before) - 1) // alignment * alignment


def test_tails_that_chats_share_stay(sim):
    sim.start(ANY_TOKEN)
    sim.ask(document := sim.text(40))
    turns = chat_on(sim, document, 3)
    branch = chat_on(sim, turns[1][1], 3)  # It branches off at the turn before the last.
    turns += chat_on(sim, turns[-1][1], 2)
    sim.ask(turns[-1][0], 4)  # This is the same prompt again.
    turns += chat_on(sim, turns[-1][1], 4)
    assert hit(sim, document) == 40
    assert hit(sim, turns[1][1]) == len(turns[1][1]) - 1
    assert hit(sim, branch[-1][1]) == len(branch[-1][1]) - 1
    assert hit(sim, turns[4][0]) == len(turns[4][0])
    assert hit(sim, turns[6][1]) == len(turns[4][1]) - 1  # Nobody else has wanted those since.


def test_a_chat_that_leaves_out_its_replies_leaves_none_of_their_tails(sim):
    sim.start(ANY_TOKEN)
    prompt = sim.text(20)
    for _ in range(12):
        sim.ask(prompt := prompt + sim.text(17), 5)
    assert len(list(sim.disk.glob("*/*/*.ucm"))) == 5  # The first turn's two, and the last three.
    assert hit(sim, prompt) == len(prompt)


def test_a_tail_that_is_still_being_written_is_deleted_afterwards(sim):
    sim.start(ANY_TOKEN)
    sim.ask(prompt := sim.text(20))
    sim.world.mount_hangs_until = sim.world.time + 2.5
    for _ in range(6):
        name = sim.submit(prompt := prompt + sim.text(17))
        while name in sim.replies or sim._schedulers()[0].saves.busy():
            sim.step()
    assert sim.world.time < sim.world.mount_hangs_until
    sim.settle()
    assert tokens_on_disk(sim) == 20 + 2 * len(prompt) - 17
