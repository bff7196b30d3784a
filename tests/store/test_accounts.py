"""The hits and the bytes of each model and tenant, without `tenant_share`."""

import pytest

from tests.store.simulated import SLOT
from ucm.store import messages
from ucm.store.accounts import OTHERS, UNSALTED, Traffic
from ucm.store.catalog import ChunkFilter, salt_label
from ucm.store.features.accounts import census, feature


def stored(store, tenant=None):
    """Return each tenant's slots, in memory and on disk."""
    tenants = store.ask(messages.ListAccounts(tenant)).tenants
    return {
        name: [size // SLOT for size in account.stored_bytes.values()]
        for name, account in tenants.items()
    }


@pytest.fixture
def headers_read(monkeypatch):
    paths = []
    read_start = census.read_start
    monkeypatch.setattr(census, "read_start", lambda path: paths.append(path) or read_start(path))
    return paths


def test_the_bytes_follow_saves_evictions_and_a_restart(store, monkeypatch, headers_read):
    monkeypatch.setattr(census, "ROWS", 4)  # This acts like a disk of many more chunks.
    monkeypatch.setattr(census, "HEADERS", 3)
    both = store(pool=8, disk=12)
    both.world.jitter = False
    a, b = salt_label("a"), salt_label("b")
    both.request("one", 5, "a")
    both.request("two", 2)
    assert not headers_read
    assert stored(both) == stored(both) == {a: [5, 5], UNSALTED: [2, 2]}
    assert len(headers_read) == 7
    for name in ("three", "four"):  # These take over the rows of the earlier chunks.
        both.request(name, 6, "b", finish=False)
    assert stored(both) == {b: [8, 12]}
    both.restart()
    both.world.run_for(1)
    assert stored(both) == {b: [0, 12]} and stored(both, a) == {a: [0, 0]}


def test_a_disk_that_hangs_delays_the_answer_only_briefly(store):
    both = store(pool=8, disk=12)
    both.request("one", 5, "a")
    began = both.world.time
    both.world.mount_hangs_until = began + 2.8
    accounts = both.ask(messages.ListAccounts())
    assert both.world.time - began < 2.8 and accounts.uncounted_bytes == 5 * SLOT
    assert accounts.tenants[salt_label("a")].stored_bytes == {"memory": 5 * SLOT, "disk": 0}
    both.world.run_for(2)
    assert stored(both) == {salt_label("a"): [5, 5]}


def test_a_slow_count_is_reused_but_not_after_an_erasure(store):
    both = store(pool=8, disk=12)
    salt = salt_label("a")
    both.request("one", 5, "a")
    both.world.mount_hangs_until = both.world.time + 2.8
    stored(both)
    both.world.run_for(2)
    both.request("two", 1, "a")
    assert stored(both, salt) == {salt: [5, 5]}
    both.ask(messages.Erase(ChunkFilter(salt=salt), pretend=False))
    both.ask(messages.Forget(both.chain("one", 5) + both.chain("two", 1)))
    assert stored(both, salt) == {salt: [0, 0]}


def test_the_largest_tenants_are_listed_and_any_can_be_picked(store):
    memory = store(pool=8, disk=0)
    sums = {f"t{number}": Traffic(1, 0, 100, number, 0) for number in range(50)}
    for model in ("llama", "llama", "qwen"):
        memory.connection.tell(messages.Served(model, sums))
    accounts = memory.ask(messages.ListAccounts())
    assert list(accounts.tenants) == [f"t{number}" for number in range(49, 39, -1)]
    assert {name: each.traffic.requests for name, each in accounts.models.items()} == {
        "llama": 100,
        "qwen": 50,
    }
    (picked,) = memory.ask(messages.ListAccounts("t2")).tenants.values()
    assert picked.traffic == Traffic(3, 0, 300, 6, 0)


def test_what_is_kept_is_bounded_however_many_salts_come(store, monkeypatch):
    monkeypatch.setattr(feature, "MAX_TENANTS", 16)
    monkeypatch.setattr(census, "MAX_OWNERS", 5)
    memory = store(pool=20, disk=0)
    memory.connection.tell(messages.Served("m", {"large": Traffic(1, 0, 9000, 9000, 0)}))
    for number in range(200):
        memory.connection.tell(messages.Served("m", {f"t{number}": Traffic(1, 0, 10, 1, 0)}))
    for number in range(10):
        memory.request(str(number), 1, str(number))
    accounts = memory.ask(messages.ListAccounts())
    kept = memory.service.feature(feature.Accounting)._tenants.by_name
    assert len(kept) <= 16 and sum(each.hit_tokens for each in kept.values()) == 9200
    assert accounts.tenants["large"].traffic.hit_tokens == 9000
    assert accounts.tenants[OTHERS].stored_bytes == {"memory": 6 * SLOT}
