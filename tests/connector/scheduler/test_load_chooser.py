"""When a hit is loaded synchronously, asynchronously, or not at all."""

from collections import Counter

import pytest

from tests.connector.scheduler.fakes import make_state, start_running
from ucm import runtime
from ucm.connector.scheduler.load.choice import FULL_QUEUE, ChooserOptions, LoadChooser, Mode
from ucm.connector.scheduler.load.speeds import Speeds

TOKEN_BYTES = 1000


class Rig:
    """An engine that loads 1,000 tokens in 1 ms, prefills them in 100 ms, and decodes in 20 ms."""

    def __init__(self, sync_budget=0.005, max_num_seqs=8):
        self.speeds = Speeds()
        self.speeds.link_rate = 1e6 * TOKEN_BYTES
        self.speeds.prefill_rate = 1e4
        self.speeds.decode_seconds = 0.02
        self._states = {}
        self._counts = Counter()
        options = ChooserOptions(sync_budget, async_steps=1, max_num_seqs=max_num_seqs)
        self.chooser = LoadChooser(options, self.speeds, self._states, self._counts)
        self._asking = self.add(10_000)
        self._asking.look_up()

    def add(self, tokens):
        state = make_state(tokens, self._counts)
        self._states[str(len(self._states))] = state
        return state

    def add_decoding(self):
        start_running(self.add(10), start=10)

    def choose(self, tokens, may_sync=True, must_load=False):
        return self.chooser.choose(self._asking, tokens, tokens * TOKEN_BYTES, may_sync, must_load)


def test_a_load_is_synchronous_if_it_fits_the_budget_and_may_be():
    rig = Rig()
    assert [rig.choose(4900), rig.choose(5100)] == [Mode.SYNC, Mode.ASYNC]
    assert rig.choose(4900, may_sync=False) is Mode.ASYNC
    assert Rig(sync_budget=0).choose(100) is Mode.ASYNC


def test_the_loads_of_one_step_have_one_budget():
    rig = Rig()
    rig.chooser.admitted(3000, 3000, 3000 * TOKEN_BYTES)
    assert [rig.choose(1900), rig.choose(2100)] == [Mode.SYNC, Mode.ASYNC]
    rig.chooser.end_step()
    assert rig.choose(2100) is Mode.SYNC


def test_an_asynchronous_load_under_way_halves_what_fits_the_budget():
    rig = Rig()
    loading = rig.add(10)
    loading.look_up()
    loading.allocate({}, is_async=True)
    assert [rig.choose(2400), rig.choose(2600)] == [Mode.SYNC, Mode.ASYNC]


def test_a_request_that_must_wait_for_another_ones_end_loads_meanwhile():
    rig = Rig(max_num_seqs=1)
    rig.add_decoding()
    assert rig.choose(20) is Mode.ASYNC


def test_a_hit_is_recomputed_if_that_is_faster_than_the_step_that_a_load_would_cost():
    rig = Rig(sync_budget=0)
    rig.add_decoding()
    assert [rig.choose(190), rig.choose(210)] == [Mode.RECOMPUTE, Mode.ASYNC]
    assert rig.choose(190, must_load=True) is Mode.ASYNC
    rig.speeds.prefill_rate = 0.0  # It has not been measured.
    assert rig.choose(190) is Mode.ASYNC


def test_the_prefill_of_a_request_that_would_overtake_counts_as_far_as_requests_miss():
    rig = Rig(sync_budget=0)
    rig.add(4000)
    assert [rig.choose(1900), rig.choose(2100)] == [Mode.RECOMPUTE, Mode.ASYNC]
    for _ in range(20):
        rig.chooser.admitted(1000, 1000, 0)
    assert rig.choose(100) is Mode.ASYNC


def test_with_a_full_queue_every_hit_is_loaded():
    rig = Rig(sync_budget=0)
    for _ in range(FULL_QUEUE - 1):
        rig.add(4000)
    assert rig.choose(100) is Mode.RECOMPUTE
    rig.add(4000)
    assert rig.choose(100) is Mode.ASYNC


@pytest.mark.parametrize(
    "failures, apart, seconds", [(1, 100, 1), (2, 100, 2), (3, 100, 4), (3, 3500, 4), (3, 3700, 1)]
)
def test_each_failed_synchronous_load_doubles_the_pause_unless_failures_are_rare(
    failures, apart, seconds, monkeypatch
):
    now = 0.0
    monkeypatch.setattr(runtime, "now", lambda: now)
    rig = Rig()
    for _ in range(failures):
        now += apart
        rig.chooser.pause_sync_loads()
        rig.chooser.pause_sync_loads()  # Two loads that fail together count once.
    now += seconds - 0.01
    assert rig.choose(100) is Mode.ASYNC
    now += 0.02
    assert rig.choose(100) is Mode.SYNC
