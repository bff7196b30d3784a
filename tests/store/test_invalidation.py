"""A chunk that an audit has invalidated is never served again, and its correct copy is accepted."""

import os
import shutil
from dataclasses import replace

import pytest

from tests.mounts import remount, volume
from tests.sim.store.invalidation import read_only
from tests.store.clients import chunk_files
from tests.store.simulated import TIERS, delay_storage
from tests.waiting import until
from ucm.store import Client, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.features import invalidation
from ucm.store.protocol import STORED, NewChunk

KEY = bytes(range(32))
WRONG = b"wrong..."
RIGHT = b"right..."


def put(store, payload):
    """Save the chunk, and return whether the store took the bytes."""
    connection = store.connection
    call = connection.reserve([KEY], [NewChunk(KEY, len(payload), b"\x80")], False)
    (offset,), _ = connection.wait(call, 10)
    if offset != STORED:
        connection.wire.pool[offset : offset + len(payload)] = payload
    connection.commit(call)
    store.ask(messages.Ping())
    return offset != STORED


def get(store):
    store.ask(messages.Find([KEY], 1))
    return answer_to(store, store.connection.lease([KEY], 5))


def answer_to(store, lease):
    (slot,) = store.connection.wait(lease, 10)
    payload = slot and bytes(store.connection.wire.pool[slot.offset :][: slot.length])
    store.connection.release(lease)
    return payload


def invalidate(store):
    store.ask(messages.Invalidate([KEY]))


def assert_replaced(store):
    assert get(store) is None
    assert put(store, RIGHT) and get(store) == RIGHT
    store.world.run_for(30)
    store.restart()
    assert get(store) == RIGHT


@pytest.fixture(params=TIERS)
def empty(request, store):
    empty = store(pool=8, **TIERS[request.param])
    empty.world.run_for(1)
    return empty


@pytest.fixture
def stored(empty):
    """A store that has the wrong chunk in its lower tier alone."""
    put(empty, WRONG)
    empty.restart()
    assert get(empty) == WRONG
    empty.ask(messages.Erase(ChunkFilter(), False))
    return empty


def test_while_it_is_being_read(stored):
    delay_storage(stored, 2)
    lease = stored.connection.lease([KEY], 5)
    stored.world.run_for(0.5)
    invalidate(stored)
    assert answer_to(stored, lease) is None
    assert_replaced(stored)


def test_while_a_waiting_request_has_leased_it(stored):
    lease = stored.connection.lease([KEY], 5)
    assert all(stored.connection.wait(lease, 10))
    stored.ask(messages.Idle([lease.id]))
    invalidate(stored)
    assert not stored.ask(messages.Use([lease.id]))


@pytest.mark.parametrize("seconds", [2, 8], ids=["slow", "given up"])
def test_while_it_is_being_written(empty, seconds):
    delay_storage(empty, seconds)
    put(empty, WRONG)
    empty.world.run_for(0.5)
    invalidate(empty)
    assert put(empty, RIGHT) and get(empty) == RIGHT
    empty.world.run_for(30)
    empty.restart()
    assert get(empty) == RIGHT


def test_while_its_tier_is_down_and_then_for_the_next_store_too(stored):
    delay_storage(stored, 10)
    assert get(stored) is None
    assert all(tier.down for tier in stored.cache.lower.values())
    invalidate(stored)
    stored.world.run_for(30)
    assert get(stored) is None
    stored.restart()
    assert_replaced(stored)


def test_when_another_host_writes_it_back(stored, tmp_path):
    files = {file: file.read_bytes() for file in chunk_files(tmp_path)}
    values = dict(stored.world.remote.values)
    invalidate(stored)
    stored.world.run_for(5)
    assert not chunk_files(tmp_path) and not stored.world.remote.values
    stored.world.remote.values |= values
    for file, data in files.items():
        file.write_bytes(data)
    stored.world.run_for(70)
    assert_replaced(stored)


@pytest.mark.parametrize("restarts", [False, True])
def test_through_rescans_of_a_read_only_disk(store, tmp_path, restarts):
    both = store(pool=8, disk=20, invalidation_folders=(str(tmp_path / "spare"),))
    put(both, WRONG)
    both.world.run_for(1)
    with read_only(both.world, 150):
        invalidate(both)
        if restarts:
            both.restart()
        both.world.run_for(70)
        assert get(both) is None
        both.world.run_for(70)
        assert put(both, RIGHT)
        both.world.run_for(20)
    both.tiers = replace(both.tiers, invalidation_folders=())
    both.restart()
    assert get(both) == RIGHT


def test_another_store_on_the_folder_drops_its_copy_in_memory(store):
    one = store(pool=8, disk=20)
    put(one, WRONG)
    with one.world.on("other"):
        other = one.beside(one)
    one.world.run_for(3)
    assert get(other) == WRONG
    invalidate(one)
    one.world.run_for(3)
    assert get(other) is None
    assert put(other, RIGHT)
    one.world.run_for(3)
    assert get(one) == RIGHT


def test_invalidations_are_limited_and_another_users_folder_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(invalidation, "MAX_INVALIDATIONS", 4)
    (tmp_path / "notes").touch()
    keys = [bytes([number]) * 32 for number in range(6)]
    for time_ns, key in enumerate(keys):
        invalidations = invalidation.Invalidations(spare_folders=[str(tmp_path)])
        invalidations.add(key, time_ns)
        (write,) = invalidations.writers()
        write()
    invalidations = invalidation.Invalidations(spare_folders=[str(tmp_path)])
    assert [key for key in keys if key in invalidations] == keys[2:]
    assert len(os.listdir(tmp_path)) == 5
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert keys[-1] not in invalidation.Invalidations(spare_folders=[str(tmp_path)])


def test_a_real_store_that_restarts_while_the_default_folder_is_read_only(tmp_path, monkeypatch):
    with volume(tmp_path / "home") as home:
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        settings = {"cpu_size": "8MiB", "disk_path": home / "ucm"}
        with Client(**settings) as store:
            assert store.put("a", WRONG) and store.put("b", RIGHT)
        until(lambda: remount(home, "ro") or True)  # The store must close its files first.
        with Client(**settings) as store:
            assert store.get("a") == WRONG
            store._ask(messages.Invalidate([store._key("a")]))
            assert store.get("a") is None
            until(lambda: list(tmp_path.glob("ucm-*-condemned/*")))
        with Client(**settings) as store:
            assert store.get("a") is None and store.get("b") == RIGHT
            assert store.put("a", RIGHT) and store.get("a") == RIGHT
            remount(home, "rw")
            until(store.flush)
        shutil.rmtree(next(tmp_path.glob("ucm-*-condemned")))
        with Client(**settings) as store:
            assert store.get("a") == RIGHT
