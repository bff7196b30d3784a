"""What the cache keeps, leases and evicts: a real service and real files, in simulated time."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.store.simulated import SLOT
from ucm.store import messages
from ucm.store.chunk import slot_size
from ucm.store.core.disk.scanner import RETRY_SECONDS
from ucm.store.core.memory.pool import LARGE_SLOT_BYTES
from ucm.store.protocol import NewChunk, Tier


@pytest.mark.parametrize("pool, at_once", [(12, 4), (400, 9)])
def test_reads_under_way_take_about_a_third_of_the_pool_at_most(store, pool, at_once):
    both = store(pool=pool, disk=20)
    both.save("a", 9)
    both.restart()
    assert both.tiers_of("a", 9) == "d" * 9
    jobs = both.cache.lower[Tier.DISK].jobs
    running = []
    lease = both.connection.lease(both.chain("a", 9), 10)
    both.world.run_for(1, lambda: running.append(sum(j.kind == "read" for j in jobs._running)))
    assert all(both.connection.wait(lease, 10)) and max(running) == at_once


def test_a_read_waits_for_room_that_only_the_gaps_between_large_slots_take(store):
    def reserve(name, count):
        chain = both.chain(name, count)
        new = [NewChunk(key, LARGE_SLOT_BYTES, b"\x80") for key in chain]
        call = both.connection.reserve(chain, new, False)
        assert len(both.connection.wait(call, 10).offsets) == count
        return call

    four_large = 4 * slot_size(LARGE_SLOT_BYTES) // SLOT
    both = store(pool=four_large, disk=four_large)
    both.connection.commit(reserve("read", 1))
    both.restart()
    assert both.tiers_of("read", 1) == "d"
    others = reserve("others", 3)
    lease = both.connection.lease(both.chain("read", 1), 10)
    both.world.run_for(1)
    both.connection.release(others)
    assert all(both.connection.wait(lease, 10))


def test_a_tier_too_small_for_two_prompts_keeps_the_head_of_the_older(store):
    memory = store(pool=10, disk=0)
    memory.save("a", 7)
    memory.save("b", 7)
    assert (memory.tiers_of("a", 7), memory.tiers_of("b", 7)) == ("mmm----", "mmmmmmm")
    memory.save("c", 12)
    assert memory.tiers_of("c", 12) == "m" * 10 + "--"


def test_the_disk_keeps_heads_too_and_remembers_their_order_across_a_restart(store):
    both = store(pool=3, disk=10)
    both.save("a", 7)
    both.restart()
    both.save("b", 7)
    both.restart()
    assert (both.tiers_of("a", 7), both.tiers_of("b", 7)) == ("ddd----", "ddddddd")
    both.save("c", 12)
    both.restart()
    assert both.tiers_of("c", 12) == "d" * 10 + "--"


def test_a_prefix_that_is_always_hit_above_stays_on_disk(store):
    both = store(pool=40, disk=8)
    for n in range(10):
        both.save("hot", 3)
        both.save(f"cold {n}", 3)
    both.restart()
    assert (both.tiers_of("hot", 3), both.tiers_of("cold 0", 3)) == ("ddd", "---")


def test_leases_get_their_room_whole_and_in_order_of_arrival(store):
    both = store(pool=8, disk=40)
    for name in "abc":
        both.save(name, 4)
    both.restart()
    connection = both.connection
    both.world.run_for(1)
    a, b = (connection.lease(both.chain(name, 4), 60) for name in "ab")
    c = connection.lease(both.chain("c", 1), 60)
    assert all(connection.wait(a, 10))
    both.world.run_for(1)
    connection.poll()
    assert not b.done and not c.done  # There is room for c, but it came after b.
    connection.release(a)
    assert all(connection.wait(b, 10)) and all(connection.wait(c, 10))


def test_a_find_leases_what_is_filled_in_memory_and_reads_nothing(store):
    both = store(pool=12, disk=20)
    both.save("old", 2)
    both.restart()
    both.save("a", 4)
    filling = both.chain("filling", 1)
    reservation = both.connection.reserve(filling, [NewChunk(filling[0], 8, b"")], False)
    keys = [*both.chain("old", 3), *filling, *both.chain("a", 4)]
    for limits, expected in [
        ({}, "dd-mMMMM"),
        ({"first": 5}, "dd-mmMMM"),
        ({"first": 99}, "dd-mmmmm"),
        ({"room": 3 * SLOT - 1}, "dd-mMMmm"),
    ]:
        call, letters = both.find_and_lease(keys, **limits)
        assert letters == expected
        assert both.cache.memory.leased_bytes == expected.count("M") * SLOT
        both.connection.release(call)
    call, _ = both.find_and_lease(both.chain("a", 4))
    lease = both.connection.lease(both.chain("a", 4), 10)
    assert call.result.slots == both.connection.wait(lease, 10)
    assert call.result.slots[0].tier is Tier.MEMORY
    for each in (reservation, call, lease):
        both.connection.release(each)
    both.world.settle()


def test_a_leasing_find_keeps_to_the_limit_on_leases_and_counts_as_a_use(store):
    memory = store(pool=8, disk=0)
    memory.save("a", 4)
    memory.save("b", 4)
    b, letters = memory.find_and_lease(memory.chain("b", 4))
    assert letters == "MMMM"
    a, letters = memory.find_and_lease(memory.chain("a", 4))
    assert letters == "MMmm"
    memory.connection.release(a)
    memory.connection.release(b)
    memory.save("c", 4)
    assert (memory.tiers_of("a", 4), memory.tiers_of("b", 4)) == ("mm--", "mm--")


def test_a_leasing_find_that_misses_or_is_paused_or_given_up_leaves_no_hold(store):
    both = store(pool=8, disk=8)
    both.connection.release(both.connection.find(both.chain("a", 2), 0, SLOT))  # The scan is on.
    both.save("a", 2)
    assert both.find_and_lease(both.chain("b", 2))[1] == "--"
    both.connection.ask(messages.Pause("loads", True))
    call, letters = both.find_and_lease(both.chain("a", 2))
    assert letters == "--" and call.result.paused
    both.world.settle()


def test_a_refused_find_costs_only_itself(store):
    memory = store(pool=8, disk=0)
    memory.save("a", 2)
    refused = memory.connection.find([b"short"], 0, SLOT)
    assert memory.find_and_lease(memory.chain("a", 2), room=SLOT)[1] == "Mm"
    assert "bad arguments to find" in refused.error


def test_flush_tells_of_chunks_that_were_evicted_while_the_disk_was_full(store):
    both = store(pool=4, disk=40)
    both.world.writes_fail_until = both.world.time + 20
    both.save("a", 4)
    both.save("b", 4)
    both.world.run_for(60)
    assert both.tiers_of("a", 4) == "----"
    assert [both.connection.wait(both.connection.flush(), 10) for _ in range(2)] == [False, True]


def test_a_full_disk_is_tried_with_one_chunk_at_a_time_and_then_gets_all(store):
    both = store(pool=40, disk=40)
    both.world.writes_fail_until = both.world.time + 100
    both.save("a", 30)
    faults = both.world.server.service.monitor.totals
    before = faults["faults", "write_errors"]
    both.world.run_for(60)
    assert 0 < faults["faults", "write_errors"] - before <= 60 / RETRY_SECONDS
    both.world.run_for(20)
    assert both.connection.wait(both.connection.flush(), 10)
    both.restart()
    assert both.tiers_of("a", 30) == "d" * 30


@pytest.mark.parametrize("writer, reader", [(5, 0), (0, -5), (-5, 5)])
def test_max_age_holds_on_a_folder_whose_hosts_have_wrong_clocks(
    store, monkeypatch, writer, reader
):
    def restart_with_clock(hours):
        clock = SimpleNamespace(time_ns=lambda: both.world.time_ns() + hours * 3600 * 10**9)
        for module in ("cache", "disk.tier", "disk.notes"):
            patch.setattr(f"ucm.store.core.{module}.time", clock)
        both.restart()
        both.world.run_for(1)

    both = store(pool=4, disk=4)
    both.tiers = replace(both.tiers, max_age=60)
    with monkeypatch.context() as patch:
        restart_with_clock(writer)
        both.save("a", 2)
        restart_with_clock(reader)
        both.world.run_for(40)
        lease = both.connection.lease(both.chain("a", 1), 10)
        assert all(both.connection.wait(lease, 10)) and both.tiers_of("a", 2) == "md"
        both.connection.release(lease)
        both.world.run_for(30)
        assert both.tiers_of("a", 2) == "--"
