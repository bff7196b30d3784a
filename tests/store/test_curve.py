"""The store's estimates of other sizes, from a sample of keys."""

import random

import pytest

from benchmarks.curve import errors
from ucm.simulation import traffic
from ucm.store.features import estimates as estimates_module


@pytest.mark.extended
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["agents", "documents"])
def test_each_estimate_is_within_three_points_of_a_replay(kind):
    rows = list(errors(traffic.generate(kind, requests=3000), 2000, 8000))
    assert max(abs(error) for *_, error in rows) < 0.03
    assert max(rate for _, rate, _ in rows) > min(rate for _, rate, _ in rows) + 0.1


def test_it_keeps_only_a_sample_and_forgets_old_requests(monkeypatch):
    monkeypatch.setattr("ucm.runtime.now", lambda: now)
    now = 0
    estimates = estimates_module.Curve(50_000, 4_000_000)
    keys = [(n * 0x9E3779B97F4A7C15 % 2**64).to_bytes(32, "little") for n in range(20_000)]
    keys = [key[7::-1] + key[8:] for key in keys]
    for wait, rate in ((0, 0), (0, 0.5), (20 * estimates_module.HALF_LIFE, 1)):
        now += wait
        estimates.ask(keys, len(keys), len(keys))
        estimates.use(keys, [], 1, lambda _: 1, now)
        if rate:
            assert estimates.rates()["memory"]["1"] == pytest.approx(rate, abs=0.001)
    assert len(estimates._tiers["memory"].by_times[4].kept) < 300


@pytest.mark.parametrize("seed", range(8))
def test_more_room_is_never_estimated_to_hit_less(seed):
    choose = random.Random(seed)
    curve = estimates_module.Curve(1_000, 200_000)  # The disk's sample is far sparser.
    prompts = [[choose.randbytes(32) for _ in range(20)] for _ in range(15)]
    for now in range(60):
        keys = choose.choice(prompts)
        curve.ask(keys, len(keys), len(keys))
        curve.use(keys, [], 1, lambda _: 1, now)
    rates = curve.rates()
    by_size = [*rates["memory"].values(), *rates["disk"].values()]
    assert by_size == sorted(by_size) and by_size[0] > 0.5
