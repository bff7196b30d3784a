"""`tenant_share`: a real service and real files, in simulated time."""

import random

import pytest

from tests.store.simulated import SLOT
from ucm.store import messages
from ucm.store.catalog import salt_label
from ucm.store.chunk import Header
from ucm.store.features.tenants import disk as disk_shares
from ucm.store.features.tenants import usage as tenant_usage
from ucm.store.protocol import Tier


def flood(store, prompts, finish, salt="loud", length=5):
    for number in range(prompts):
        for name in (f"{salt} {number}", f"{salt} {number // 2}"):  # The tenant reuses its prompts.
            store.request(name, length, salt, finish=finish)


@pytest.mark.parametrize("finish", [True, False], ids=["engine", "client"])
@pytest.mark.parametrize("share, left", [(0.5, "m" * 8), (0, "-" * 8)])
def test_a_quiet_tenant_outlasts_a_flood_in_memory(store, share, left, finish):
    memory = store(pool=20, disk=0, tenant_share=share)
    memory.request("quiet", 8, "quiet", finish=finish)
    flood(memory, 40, finish)
    assert memory.tiers_of("quiet", 8) == left and memory.tiers_of("loud 39", 5) == "m" * 5
    memory.world.settle()


def test_idle_room_is_anybodys_until_another_needs_it(store):
    both = store(pool=20, disk=40, tenant_share=0.25)
    flood(both, 10, finish=True)
    loud, quiet = salt_label("loud"), salt_label("quiet")
    assert both.status().tenants == {"memory": {loud: 20 * SLOT}, "disk": {loud: 40 * SLOT}}
    both.request("quiet", 4, "quiet")
    both.request("none", 1)
    assert both.status().tenants == {
        "memory": {loud: 15 * SLOT, quiet: 4 * SLOT, "unsalted": SLOT},
        "disk": {loud: 35 * SLOT, quiet: 4 * SLOT, "unsalted": SLOT},
    }


@pytest.mark.parametrize("restart", [False, True])
def test_a_quiet_tenant_outlasts_a_flood_on_disk(store, restart, monkeypatch):
    monkeypatch.setattr(disk_shares, "ROWS", 8)  # This acts like a disk of many more chunks.
    monkeypatch.setattr(disk_shares, "HEADERS", 3)
    both = store(pool=8, disk=40, tenant_share=0.5)
    both.request("quiet", 15, "quiet")
    flood(both, 10, finish=True)
    if restart:
        both.restart()
    flood(both, 30, finish=True)
    both.restart()
    assert both.tiers_of("quiet", 15) == "d" * 15 and both.tiers_of("loud 29", 5) == "d" * 5


@pytest.mark.parametrize("lower", [{"disk": 200}, {"disk": 0, "remote_url": "simulated://"}])
def test_a_long_hit_from_below_takes_no_room_from_a_quiet_tenant(store, lower):
    both = store(pool=20, tenant_share=0.5, **lower)
    both.request("long", 15, "loud")
    both.restart()
    both.request("quiet", 8, "quiet")
    flood(both, 10, finish=True)
    both.connection.wait(both.connection.probe(both.chain("long", 15), 5), 10)
    lease = both.connection.lease(both.chain("long", 15), 10)
    assert sum(map(bool, both.connection.wait(lease, 20))) == 12
    assert both.tiers_of("quiet", 8) == "m" * 8
    both.connection.release(lease)
    both.world.settle()


def test_a_tenant_that_is_alone_keeps_the_learned_order(store):
    def hits(share):
        memory = store(pool=12, disk=0, tenant_share=share)
        count = 0
        for number in range(150):  # LRU would never hit in this loop.
            count += memory.tiers_of(f"{number % 5}", 4).count("m")
            memory.request(f"{number % 5}", 4, "alone")
        return count

    assert hits(0.5) >= 0.9 * hits(0) > 50


def test_a_tenant_pins_only_its_share(store):
    memory = store(pool=40, disk=0, tenant_share=0.5, pin_size=8 * SLOT, max_pin_time=100)
    for salt in ("greedy", "other"):
        memory.request(salt, 6, salt)
        memory.connection.tell(messages.Pin(memory.chain(salt, 6), 50, salt.encode().ljust(32)))
        assert memory.status().pinned_bytes <= {"greedy": 4, "other": 8}[salt] * SLOT
    memory.world.run_for(1)
    assert memory.status().pinned_bytes == 8 * SLOT
    memory.world.run_for(60)
    assert memory.status().pinned_bytes == 0


def test_the_books_stay_right_under_random_traffic_and_resizing(store):
    both = store(pool=24, disk=60)
    choose = random.Random(1)
    for _ in range(250):
        salt = choose.choice(["a", "a", "b", "c", None])
        roll = choose.random()
        both.request(f"{salt} {choose.randrange(9)}", choose.randint(1, 6), salt)
        if roll < 0.1:
            both.resize(tenant_share=choose.choice([0, 0.1, 0.3, 0.6]))
        elif roll < 0.15:
            both.resize(
                cpu_size=choose.randint(10, 24) * SLOT, disk_size=choose.randint(9, 60) * SLOT
            )
        both.world.settle()  # This compares the tenants' sums with the tiers'.
    assert both.cache.lower[Tier.DISK].chunks_written > 200


def test_what_is_kept_for_tenants_is_bounded_however_many_salts_come():
    known = tenant_usage.Tenants(0.01)
    usage = tenant_usage.Usage(known)
    for salt in range(4 * tenant_usage.NUMBERS):
        usage.add(known.number(Header(b"", 0, 0, {"salt": salt_label(str(salt))})), 1)
    assert len(known._labels) <= tenant_usage.NUMBERS and len(usage._sizes) < tenant_usage.NUMBERS
    assert not usage.over(4 * tenant_usage.NUMBERS) and len(usage.largest()) == tenant_usage.LISTED


def test_a_write_reads_no_headers_and_a_full_index_is_taken_in(store, monkeypatch):
    monkeypatch.setattr("ucm.store.core.disk.index.MAX_CHUNKS", 10)
    both = store(pool=4, disk=12, tenant_share=0.5)
    both.world.run_for(1)
    searches = []
    both.service.disk.evictor._search = lambda: searches.append(1)
    flood(both, 6, finish=True, length=3)
    assert not searches and both.status().tenants["disk"] == {salt_label("loud"): 10 * SLOT}


def test_a_name_that_is_renewed_lets_go_of_what_it_no_longer_names(store):
    memory = store(pool=40, disk=0, pin_size=8 * SLOT, max_pin_time=100)
    for turn in "abcde":
        memory.request(turn, 3)
        memory.connection.tell(messages.Pin(memory.chain(turn, 3), 15, bytes(32)))
        memory.world.run_for(10)
    assert memory.status().pinned_bytes == 3 * SLOT and not memory.status().totals.get(
        ("faults", "refused_pins")
    )
