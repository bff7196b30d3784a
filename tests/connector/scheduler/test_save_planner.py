"""Which blocks the planner holds, when it hands them on, and that it gives every one back."""

from types import SimpleNamespace

import pytest

from tests.connector.scheduler.fakes import (
    BLOCK,
    make_layout,
    make_monitor,
    make_state,
    start_running,
)
from ucm.connector.keys.extra_keys import ExtraKeys
from ucm.connector.layout.chunks import Span
from ucm.connector.scheduler.observer import Observers
from ucm.connector.scheduler.save.planner import SavePlanner

NULL_BLOCK = SimpleNamespace(block_id=-1, is_null=True)


class CountedRefs:
    """Stands in for BlockRefs."""

    def __init__(self):
        self.held = []  # A block's id is here once for each reference.

    def add(self, pieces):
        self.held += [block.block_id for blocks in pieces.values() for block in blocks]

    def remove(self, pieces):
        for blocks in pieces.values():
            for block in blocks:
                self.held.remove(block.block_id)


class Rig:
    """One running request. Its saves end at once, and are listed in `saved`."""

    def __init__(self, kinds, prompt, has_drafts=False, **options):
        self.layout = make_layout(*kinds)
        self.state = start_running(make_state(prompt, **options))
        self.state.chain = "any"
        self.refs = CountedRefs()
        self.saved = []
        blocks = [SimpleNamespace(block_id=n, is_null=False) for n in range(100 * len(kinds))]
        self.table = [blocks[100 * group : 100 * (group + 1)] for group in range(len(kinds))]
        manager = SimpleNamespace(
            coordinator=SimpleNamespace(get_blocks=lambda _: self.table),
            block_pool=SimpleNamespace(blocks=blocks),
        )
        saves = SimpleNamespace(add=self._save)
        observers = Observers(make_monitor())
        self.planner = SavePlanner(self.layout, manager, self.refs, saves, observers, has_drafts)

    def schedule(self, tokens, offers=()):
        request = self.state.request
        start = request.num_computed_tokens
        self.planner.hold(self.state, 0, start, start + tokens, offers)
        request.num_computed_tokens += tokens
        request.num_in_flight_tokens += tokens

    def land(self):
        """End the steps in flight. After its prompt, the request has sampled one more token."""
        request = self.state.request
        request.num_in_flight_tokens = 0
        if request.num_computed_tokens >= request.num_tokens:
            request.num_tokens = request.num_computed_tokens + 1
        self.planner.save_computed()

    def step(self, tokens, offers=()):
        self.schedule(tokens, offers)
        self.land()

    def finish(self):
        self.planner.finish(self.state)
        self.planner.drop(self.state)
        assert not self.refs.held

    def ends(self, group):
        """Return where the saved chunks of one group end."""
        return sorted({span.stop for span in self.saved if span.group == group})

    def _save(self, state, pieces):
        self.saved += pieces
        self.refs.remove(pieces)


def test_blocks_are_held_when_scheduled_and_saved_only_when_computed():
    rig = Rig(["full"], 100)
    rig.schedule(70)
    rig.planner.save_computed()
    assert rig.refs.held == [0, 1, 2, 3] and not rig.saved
    rig.land()
    assert rig.saved == [Span(0, 0, 32), Span(0, 32, 64)] and not rig.refs.held


def test_the_tails_of_the_prompt_and_of_the_reply_are_saved():
    rig = Rig(["full"], 70)
    rig.step(70)
    for _ in range(30):
        rig.step(1)
    rig.finish()
    # The last sampled token was never computed.
    assert rig.ends(0) == [32, 64, 70, 96, 100] and len(rig.saved) == 5


def test_chunks_that_the_store_has_are_not_held():
    rig = Rig(["full"], 96)
    rig.state.saves.skip_stored(64)
    rig.step(96)
    assert rig.saved == [Span(0, 64, 96)]


def test_nothing_is_saved_beyond_max_offload_tokens():
    rig = Rig(["full"], 200, max_offload_tokens=70)
    rig.step(200)
    rig.finish()
    assert rig.ends(0) == [32, 64, 70]


def test_no_tail_ends_within_tokens_that_must_stay_together():
    rig = Rig(["full"], 70, extra_keys=ExtraKeys(unbroken=[range(65, 80)]))
    rig.step(70)
    rig.finish()
    assert rig.ends(0) == [32, 64]


def test_a_request_that_ends_with_its_first_step_in_flight_saves_nothing():
    rig = Rig(["full"], 100)
    rig.schedule(100)
    rig.finish()
    assert not rig.saved


def test_what_was_dropped_is_held_again_when_it_is_computed_again():
    rig = Rig(["full"], 96)
    rig.step(32)
    rig.schedule(64)
    rig.planner.drop(rig.state)
    assert not rig.refs.held
    rig.state.request.num_computed_tokens = 0
    rig.step(96)
    assert rig.ends(0) == [32, 64, 96] and len(rig.saved) == 3


def test_a_window_is_saved_at_checkpoints_and_at_the_prompts_last_block():
    rig = Rig(["full", "window"], 300)
    rig.step(300)
    expected = [span for end in (128, 256, 288) for span in rig.layout.spans(end, [1])]
    assert {span for span in rig.saved if span.group == 1} == set(expected)


def test_a_window_that_has_lost_a_block_is_not_saved():
    rig = Rig(["full", "window"], 100)
    rig.table[1][4] = NULL_BLOCK
    rig.step(100)
    assert rig.ends(0) == [32, 64, 96] and not rig.ends(1) and not rig.refs.held


@pytest.mark.parametrize("is_shed", [False, True])
def test_a_replys_last_window_is_saved_only_at_its_end_unless_vllm_needs_the_blocks(is_shed):
    rig = Rig(["full", "window"], 40)
    rig.step(40)
    for _ in range(60):
        rig.step(1)
    assert rig.ends(1) == [32] and len(rig.refs.held) == 1
    # vLLM frees the window's oldest block, which the planner has kept.
    rig.table[1][rig.refs.held[0] - 100] = NULL_BLOCK
    if is_shed:
        rig.planner.shed()
    rig.finish()
    assert rig.ends(1)[-1] == (32 if is_shed else 96)


@pytest.mark.parametrize("has_drafts, ends", [(False, [96]), (True, [])])
def test_a_state_is_saved_where_a_step_ends_unless_it_may_hold_rejected_drafts(has_drafts, ends):
    rig = Rig(["full", "state"], 100, has_drafts)
    rig.step(96)
    assert rig.ends(1) == ends


def test_a_state_within_a_step_is_saved_from_the_block_that_vllm_offers():
    rig = Rig(["full", "state"], 100)
    rig.schedule(100, offers=[(1, 177, 96)])
    assert [block for block in rig.refs.held if block >= 100] == [177]
    rig.land()
    assert Span(1, 96 - BLOCK, 96) in rig.saved
