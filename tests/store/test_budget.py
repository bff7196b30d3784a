"""`disk_writes_per_day`: a real service and real files, in simulated time."""

import random

import pytest

from tests.store.simulated import SLOT, Store
from ucm.store import messages
from ucm.store.catalog import ChunkFilter
from ucm.store.features.erase import Eraser
from ucm.store.features.write_budget import budget
from ucm.store.features.write_budget.budget import Budget
from ucm.store.protocol import Tier

BURST = 10  # The budget can save up this many slots.
PER_DAY = 24 * BURST * SLOT


@pytest.fixture(autouse=True)
def _short_day(monkeypatch):
    monkeypatch.setattr(budget, "DAY", 2300.0)  # The budget then gains a slot every ten seconds.


def files(folder):
    return len(list(folder.glob("v1/*/*.ucm")))


def test_writes_keep_to_the_rate_and_a_restart_gives_none_back(store, tmp_path):
    both = store(pool=40, disk=400, disk_writes_per_day=PER_DAY)
    began = both.world.time
    for life in range(6):
        for number in range(10):
            both.request(f"{life} {number}", 2)
            allowed = BURST + (both.world.time - began) / 10
            assert files(tmp_path) <= allowed
        assert files(tmp_path) > allowed - 2
        both.restart()
    assert both.status().tiers["disk"].write_budget == PER_DAY


def test_it_writes_a_chains_head_first_and_the_rest_when_that_comes_back(store):
    both = store(pool=40, disk=400, disk_writes_per_day=PER_DAY)
    both.request("a", 14)
    assert not both.connection.wait(both.connection.flush(), 10)
    assert both.ask(messages.Stats())["chunks_declined"] in (3, 4)
    both.world.run_for(60)
    both.request("a", 14)
    both.restart()
    assert both.tiers_of("a", 14) == "d" * 14


def test_nothing_is_spent_on_chunks_after_one_that_has_gone(store, tmp_path):
    both = store(pool=40, disk=400, disk_writes_per_day=PER_DAY)
    both.connection.ask(messages.Report({}))
    both.save("a", 6)
    both.cache.memory.drop(both.cache.memory.chunks[both.chain("a", 6)[2]])
    both.connection.finish(both.chain("a", 6), [], 1)
    both.world.run_for(1)
    assert files(tmp_path) == 2


def test_a_program_that_tells_of_no_end_still_gets_its_writes(store, tmp_path):
    both = store(pool=40, disk=400, disk_writes_per_day=PER_DAY)
    both.save("a", 4)
    assert both.connection.wait(both.connection.flush(), 10) and files(tmp_path) == 4


def test_an_urgent_save_is_never_refused_and_others_pay_for_it(store, tmp_path):
    both = store(pool=80, disk=400, disk_writes_per_day=PER_DAY)
    both.request("spent", 10)
    both.request("declined", 5)
    before = files(tmp_path)
    both.request("declined", 5, urgent=True, finish=False)  # All of it is in memory already.
    both.request("urgent", 20, urgent=True, finish=False)
    assert files(tmp_path) == 35 > before + 20
    both.world.run_for(100)
    both.request("later", 1)
    assert files(tmp_path) == 35


def test_stores_on_one_folder_spend_one_budget(store, tmp_path):
    one = store(pool=40, disk=400, disk_writes_per_day=PER_DAY)
    with one.world.on("other"):
        other = Store.beside(one)
    began = one.world.time
    for number in range(20):
        (one, other)[number % 2].request(str(number), 2)
    assert BURST <= files(tmp_path) <= BURST + (one.world.time - began) / 10 + 2


@pytest.mark.parametrize("content", [b"", b"junk", b"9" * 21 + b" 0", b"5 " + b"9" * 30])
def test_a_damaged_ledger_allows_no_more_than_a_burst(store, tmp_path, content):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/writes").write_bytes(content)
    both = store(pool=40, disk=400, disk_writes_per_day=PER_DAY)
    both.request("a", 30)
    both.world.run_for(20)
    both.request("a", 30)
    assert 1 <= files(tmp_path) <= BURST + 3


def test_the_budget_goes_to_the_best_grades():
    limit = Budget(per_day=3000)
    choose = random.Random(0)
    admitted = [0] * 10
    for _ in range(10_000):
        limit.left = limit.refilled(limit.left, budget.DAY / 10_000)
        grade = choose.randrange(10)
        if limit.wants(grade, 1) and limit.affords(1):
            limit.left -= 1
            admitted[grade] += 1
    assert 2900 < sum(admitted) <= 3000 and sum(admitted[7:]) > 0.9 * sum(admitted)


def test_only_what_is_written_is_paid_for_and_only_an_urgent_save_mends_a_lost_file(
    store, tmp_path
):
    both = store(pool=8, disk=400, disk_writes_per_day=PER_DAY)
    both.request("a", 4)
    disk = both.cache.lower[Tier.DISK]
    disk.quota.shared = True
    left = disk.admission.ledger.budget.left
    for _ in range(3):
        both.service.feature(Eraser).erase(ChunkFilter(), pretend=False)
        both.request("a", 4, urgent=True, finish=False)
    assert disk.admission.ledger.budget.left >= left
    for urgent, mended in ((True, 4), (False, 0)):
        for file in tmp_path.glob("v1/*/*.ucm"):
            file.unlink()
        both.request("a", 4, urgent=urgent, finish=False)
        assert files(tmp_path) == mended
