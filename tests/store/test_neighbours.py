"""What one client's freeze, or a slow disk, costs the others, in simulated time."""

import pytest

from tests.sim.world import Wire
from tests.store.simulated import SLOT
from ucm.store import messages
from ucm.store.connection import KILL_SECONDS, Connection
from ucm.store.core.stalled_clients import UNRESPONSIVE_SECONDS
from ucm.store.protocol import STORED, NewChunk

SOON = UNRESPONSIVE_SECONDS + 0.6  # This leaves time for a ping and a tick.


@pytest.fixture
def shared(store):
    def start(pool, disk):
        both = store(pool, disk)
        both.world.jitter = False
        return both

    return start


def another(both):
    """Return a further client, which is frozen whenever the test does not poll it."""
    return Connection(Wire(both.world, both.tiers))


def fill(connection, keys, byte):
    call = connection.reserve(keys, [NewChunk(key, 8, b"\x80") for key in keys], False)
    offsets, _ = connection.wait(call, 10)
    for offset in offsets:
        assert offset != STORED
        connection.wire.pool[offset : offset + 8] = byte * 8
    return call


def read(connection, slots):
    return b"".join(bytes(connection.wire.pool[s.offset :][:1]) if s else b"-" for s in slots)


def get(both, keys, seconds=SOON):
    lease = both.connection.lease(keys, 10)
    first_bytes = read(both.connection, both.connection.wait(lease, seconds))
    both.connection.release(lease)
    return first_bytes


def put(both, name, length):
    both.connection.commit(fill(both.connection, both.chain(name, length), name.encode()))
    both.world.run_for(0.5)


def hold(both, name, length, idle):
    frozen = another(both)
    lease = frozen.lease(both.chain(name, length), 10)
    frozen.wait(lease, 10)
    if idle:
        frozen.wait(frozen.ask(messages.Idle([lease.id])), 10)
    return frozen, lease


def uses(frozen, lease):
    return frozen.wait(frozen.ask(messages.Use([lease.id])), 10)


def test_a_lease_in_use_keeps_its_room_and_the_others_use_the_rest(shared):
    both = shared(pool=16, disk=60)
    for name in "bcdea":
        put(both, name, 12 if name == "a" else 4)
    frozen, lease = hold(both, "a", 12, idle=False)
    assert get(both, both.chain("b", 3)) == b"bbb"
    assert get(both, both.chain("c", 4), 0.1) == b"ccc-"
    assert get(both, both.chain("a", 12), 0.1) == b"a" * 12
    assert both.find_and_lease(both.chain("c", 3))[1] == "MMM"
    assert read(frozen, lease.result) == b"a" * 12
    both.connection.close()
    frozen.close()
    both.world.settle()


def test_no_save_waits_for_room_that_a_frozen_client_holds(shared):
    memory = shared(pool=4, disk=0)
    fill(another(memory), memory.chain("a", 4), b"a")
    memory.world.run_for(SOON)
    new = [NewChunk(memory.chain("b", 1)[0], 8, b"")]
    replies = [
        memory.connection.wait(memory.connection.reserve([], new, False), 1) for _ in range(2)
    ]
    assert replies[-1] == ([], False)


def test_an_idle_lease_expires_and_its_owner_learns_of_it(shared):
    both = shared(pool=16, disk=60)
    put(both, "b", 12)
    put(both, "a", 12)
    frozen, lease = hold(both, "a", 12, idle=True)
    assert get(both, both.chain("b", 12)) == b"b" * 12
    assert read(frozen, lease.result) != b"a" * 12 and not uses(frozen, lease)
    frozen.release(lease)
    both.world.settle()


@pytest.mark.parametrize("moved", [False, True])
def test_an_expired_lease_holds_again_if_its_chunks_are_where_they_were(shared, moved):
    memory = shared(pool=8, disk=0)
    put(memory, "a", 2)
    frozen, lease = hold(memory, "a", 2, idle=True)
    memory.world.run_for(SOON)
    assert memory.cache.memory.leased_bytes == 2 * SLOT  # Nobody else has asked for anything.
    memory.tiers_of("b", 1)
    assert not memory.cache.memory.held_bytes
    if moved:
        chunk = memory.cache.memory.chunks[memory.chain("a", 1)[0]]
        pool = memory.cache.memory.pool
        pool.free(memory.cache.memory.compactor.move(chunk, pool.allocate(SLOT)), SLOT)
    assert uses(frozen, lease) != moved
    for name in "bcd":
        put(memory, name, 6)
    assert (read(frozen, lease.result) == b"aa") != moved
    frozen.release(lease)
    assert not uses(frozen, lease)
    memory.world.settle()


@pytest.mark.parametrize("saved_meanwhile", [False, True])
def test_nobody_waits_for_a_frozen_save_and_it_counts_when_it_ends(shared, saved_meanwhile):
    both = shared(pool=8, disk=20)
    keys = both.chain("a", 3)
    frozen = another(both)
    reservation = fill(frozen, keys, b"?")
    assert get(both, keys) == b"---" and both.tiers_of("a", 3) == "---"
    if saved_meanwhile:
        put(both, "a", 3)
    for offset in reservation.result.offsets:  # The frozen client's worker goes on first.
        frozen.wire.pool[offset : offset + 8] = b"a" * 8
    frozen.commit(reservation)
    assert get(both, keys) == b"aaa"
    both.world.settle()
    both.restart()
    assert both.tiers_of("a", 3) == "ddd" and get(both, keys) == b"aaa"


def test_a_frozen_clients_queued_lease_stands_back(shared):
    both = shared(pool=8, disk=40)
    for name in "abc":
        put(both, name, 4)
    both.restart()
    both.world.run_for(1)
    first = both.connection.lease(both.chain("a", 4), 10)
    frozen = another(both)
    both.connection.wait(first, 10)
    queued = frozen.lease(both.chain("b", 4), 60)
    both.world.run_for(0.1)
    assert len(get(both, both.chain("c", 2)).strip(b"-")) == 2
    both.connection.release(first)
    both.world.run_for(1)
    assert not both.cache.memory.held_bytes
    assert read(frozen, frozen.wait(queued, 10)) == b"bbbb"


def test_a_client_that_was_frozen_does_not_blame_the_server(shared):
    """The client's ping has stayed in its own queue all the while."""
    memory = shared(pool=8, disk=0)
    world = memory.world
    frozen = another(memory)
    send = frozen.wire.send
    unsent = []
    frozen.wire.send = lambda message: not unsent.append(message)
    call = frozen.find([])
    while len(unsent) < 2:
        frozen.poll(0.05)
    world.run_for(2 * KILL_SECONDS)
    frozen.poll()
    assert all(map(send, unsent)) and frozen.wait(call, 1) and not world.server.dead


@pytest.mark.parametrize("how", ["find", "lease"])
def test_memory_hits_and_misses_do_not_wait_for_a_disk_that_is_held(shared, how):
    both = shared(pool=16, disk=60)
    for name in "abc":
        put(both, name, 12)
    put(both, "m", 4)
    both.world.mount_hangs_until = both.world.time + 2.5
    reader = another(both)
    reads = [reader.lease(both.chain(name, 12), 10) for name in "ab"]
    both.world.run_for(0.01)
    assert both.cache.memory.leased_bytes == 12 * SLOT
    assert both.tiers_of("missing", 2) == "--"
    if how == "find":
        assert both.find_and_lease(both.chain("m", 4))[1] == "MMMM"
    else:
        assert get(both, both.chain("m", 4)) == b"mmmm"
    reader.poll()
    assert not any(call.done for call in reads) and both.world.time < both.world.mount_hangs_until
    assert read(reader, reader.wait(reads[0], 10)) == b"a" * 12


@pytest.mark.parametrize("seconds, hangs", [(10, 0), (25, 1)])
def test_a_slow_note_leaves_the_disk_in_until_it_is_plainly_hung(store, seconds, hangs):
    both = store(pool=4, disk=10, disk_writes_per_day=1 << 40)
    both.request("a", 2)
    both.world.run_for(3)
    both.world.mount_hangs_until = both.world.time + seconds
    both.world.run_for(seconds + 5)
    assert both.ask(messages.Stats()).get("disk_hangs", 0) == hangs
