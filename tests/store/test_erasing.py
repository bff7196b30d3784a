"""What `ucm clear` has erased does not come back from work that was under way."""

import msgspec
import pytest

from tests.store.clients import chunk_files
from tests.store.simulated import TIERS, delay_storage
from ucm.store import messages
from ucm.store.catalog import ChunkFilter, salt_label
from ucm.store.protocol import NewChunk


def erase(store, salt):
    return store.ask(messages.Erase(ChunkFilter(salt=salt_label(salt)), False)).chunks


def save(store, name, length, salt):
    """Reserve slots for a chain, and return the reservation, which is not committed yet."""
    chain = store.chain(name, length)
    labels = msgspec.msgpack.encode({"salt": salt_label(salt)})
    call = store.connection.reserve(chain, [NewChunk(key, 8, labels) for key in chain], False)
    store.connection.wait(call, 10)
    return call


@pytest.fixture(params=TIERS)
def both(request, store):
    """A store with memory and one lower tier, which is the disk or a remote one."""
    disk = 600 if request.param == "disk" else 0
    both = store(pool=600, **TIERS[request.param] | {"disk": disk})
    both.world.run_for(1)
    return both


def stored_below(store, folder):
    return len(chunk_files(folder)) + len(store.world.remote.values)


def test_a_tenants_queued_writes_are_cancelled_and_the_others_go_on(both, tmp_path):
    delay_storage(both, 2)
    both.connection.commit(save(both, "gone", 500, "leaving"))
    both.connection.commit(save(both, "kept", 20, "staying"))
    assert erase(both, "leaving") == 500
    both.connection.commit(save(both, "gone", 2, "leaving"))  # The tenant is back.
    both.world.run_for(20)
    assert stored_below(both, tmp_path) == 22
    assert both.tiers_of("gone", 500) == "mm" + "-" * 498
    both.world.settle()


def test_a_save_that_is_under_way_is_not_published(both, tmp_path):
    reservation = save(both, "gone", 3, "leaving")
    assert erase(both, "leaving") == 3
    both.connection.commit(reservation)
    both.world.settle()
    assert both.tiers_of("gone", 3) == "---" and not stored_below(both, tmp_path)


def test_a_read_that_is_under_way_does_not_reach_memory(both):
    both.request("gone", 1, "leaving")
    both.request("kept", 1, "staying")
    both.restart()
    keys = both.chain("gone", 1) + both.chain("kept", 1)
    both.ask(messages.Find(keys, 1))
    delay_storage(both, 2)
    lease = both.connection.lease(keys, 5)
    both.world.run_for(0.5)
    erase(both, "leaving")
    assert [bool(slot) for slot in both.connection.wait(lease, 10)] == [False, True]
    assert list(both.cache.memory.chunks) == keys[1:]
