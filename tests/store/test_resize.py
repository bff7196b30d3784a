"""`ucm resize` changes a running store, which keeps what still fits."""

from pathlib import Path

import pytest

from tests.command_line import ucm
from tests.store.clients import MIB, server_of, size_on_disk, value
from tests.store.simulated import SLOT
from tests.waiting import until
from ucm.store import Client, handshake, messages


def test_a_pool_shrinks_to_its_best_chunks_and_waits_for_those_that_are_leased(store):
    memory = store(pool=20, disk=0)
    for name in "abcde":
        memory.request(name, 4)
    lease = memory.connection.lease(memory.chain("e", 4), 10)
    slots = memory.connection.wait(lease, 10)
    pool = memory.cache.memory.pool
    before = [bytes(pool.memory[slot.offset - 4096 :][:SLOT]) for slot in slots]
    assert not memory.resize(cpu_size=12 * SLOT)
    memory.world.run_for(5)
    assert [bytes(pool.memory[slot.offset - 4096 :][:SLOT]) for slot in slots] == before
    assert memory.resize(cpu_size=20 * SLOT) == "its pool is still shrinking"
    memory.connection.release(lease)
    memory.world.run_for(5)
    assert [memory.tiers_of(name, 4) for name in "bcde"] == ["----", "mmmm", "mmmm", "mmmm"]
    assert pool.used == 12 * SLOT and not any(pool.memory[12 * SLOT :])
    moved = map(memory.cache.memory.chunks.get, memory.chain("e", 4))
    assert [bytes(memory.cache.memory.slot(chunk)) for chunk in moved] == before


def test_a_pool_grows_back_only_for_engines_that_never_saw_its_old_pages(store):
    memory = store(pool=20, disk=0)
    memory.request("a", 4)
    assert not memory.resize(cpu_size=8 * SLOT)
    memory.world.run_for(1)
    assert "engines from before" in memory.resize(cpu_size=20 * SLOT)
    memory.reconnect()
    memory.request("b", 4)
    assert "cannot grow past" in memory.resize(cpu_size=21 * SLOT)
    assert not memory.resize(cpu_size=20 * SLOT)
    memory.request("c", 12)
    assert memory.tiers_of("a", 4) + memory.tiers_of("c", 12) == "m" * 16


def test_a_refusal_changes_nothing(store):
    memory = store(pool=20, disk=0, pin_size=4 * SLOT)
    assert "pin_size" in memory.resize(cpu_size=10 * SLOT, tenant_share=0.5)
    assert "no disk tier" in memory.resize(disk_size=SLOT, tenant_share=0.5)
    assert not memory.status().tenant_share


def test_a_share_that_is_set_later_counts_what_is_stored(store):
    both = store(pool=20, disk=30)
    both.request("quiet", 8, "quiet")
    assert not both.resize(tenant_share=0.5)
    for number in range(20):
        both.request(str(number), 5, "loud")
    assert both.tiers_of("quiet", 8) == "m" * 8
    both.restart()
    assert both.tiers_of("quiet", 8) == "d" * 8


def shared_memory(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssShmem"))


@pytest.mark.slow
def test_the_command_changes_a_real_store_which_keeps_its_values(tmp_path):
    with Client(cpu_size="64MiB", disk_path=tmp_path, disk_size="100MiB") as store:
        name = ["--store", handshake.name_of(store._connection.wire.ticket.address)]
        assert all(store.put(str(n), value(n, MIB - 4096)) for n in range(60))
        until(store.flush)
        sizes = ["--cpu-size", "16MiB", "--disk-size", "30 MiB", "--tenant-share", "50%"]
        changed = ucm("resize", "--json", *name, *sizes, "--disk-writes-per-day", "24GB").json
        assert changed["changed"]["cpu_size"] == 16 * MIB and not changed["refusal"]
        until(lambda: shared_memory(server_of(store)) <= 17 * MIB)
        until(lambda: size_on_disk(tmp_path) == 30 * MIB)
        assert all(store.get(str(n)) == value(n, MIB - 4096) for n in range(30, 60))

        (status,) = ucm("status", "--json", *name).json
        assert status["tenants"]["disk"] == {"unsalted": 30 * MIB}
        budget = status["disk_writes"]["budget"]
        assert budget["bytes_per_day"] == 24 * 10**9 and budget["drive_writes_per_day"] > 0
        text = ucm("status", *name).stdout
        assert "drive writes" in text and "share of a full tier is 50%" in text

        assert "cannot grow past" in ucm("resize", *name, "--cpu-size", "1GiB", exits=1).stdout
        for flags in ([], ["--disk-size", "0"], ["--tenant-share", "50"], ["--cpu-size", "big"]):
            assert ucm("resize", *name, *flags, exits=2).stderr.count("\n") == 1
        ucm("resize", *name, "--cpu-size", "64MiB", "--disk-writes-per-day", "0")
        assert all(store.put(f"new {n}", value(n, MIB - 4096)) for n in range(40))
        assert store.find([f"new {n}" for n in range(40)]) == ["memory"] * 40
        assert store._ask(messages.Status()).tiers["disk"].write_budget is None


def test_a_shared_folder_is_trimmed_when_the_last_of_its_stores_has_been_resized(store):
    one = store(pool=8, disk=40)
    one.request("a", 30)
    with one.world.on("other"):
        other = one.beside(one)
    for each in (one, other):
        one.world.run_for(8)
        assert one.status().tiers["disk"].used == 30 * SLOT
        each.resize(disk_size=10 * SLOT)
    one.world.run_for(8)
    assert one.status().tiers["disk"].used <= 10 * SLOT


def test_clients_learn_the_new_size_of_the_pool(store):
    memory = store(pool=20, disk=0)
    assert not memory.resize(cpu_size=8 * SLOT)
    memory.status()
    assert memory.connection.pool_size == 8 * SLOT
    memory.reconnect()
    memory.status()
    assert memory.connection.pool_size == 8 * SLOT
    assert not memory.resize(cpu_size=20 * SLOT)
    memory.status()
    assert memory.connection.pool_size == 20 * SLOT


def test_the_command_says_that_another_stores_larger_quota_holds(tmp_path):
    settings = {"cpu_size": "8MiB", "disk_path": tmp_path, "disk_size": "100MiB"}
    with Client(**settings) as one, Client(**settings):
        name = ["--store", handshake.name_of(one._connection.wire.ticket.address)]
        until(lambda: one._ask(messages.Find([])).probes)  # It has noticed the other.
        text = ucm("resize", *name, "--disk-size", "8MiB").stdout
        assert "the quota stays 100 MiB" in text and "is now" not in text
        result = ucm("resize", "--json", *name, "--disk-size", "8MiB").json
        assert result["in_effect"] == {"disk_size": 100 * MIB}
