"""A bug, a crowd of clients or many pins cost little, and never the store."""

import resource
import subprocess
from contextlib import ExitStack

import pytest

from tests.fleet.shared_store import command
from tests.store.simulated import SLOT
from tests.waiting import until
from ucm.store import Client, StoreError, messages
from ucm.store.core.memory.chunk import Chunk
from ucm.store.protocol import NewChunk, Tier


def bug(*_):
    raise KeyError("planted")


def test_an_exception_in_a_call_fails_that_call_and_leaves_nothing_held(store, monkeypatch):
    memory = store(pool=8, disk=0)
    memory.save("a", 2)
    keys = memory.chain("b", 2)
    new = [NewChunk(key, 8, b"\x80") for key in keys]
    with monkeypatch.context() as patch:
        patch.setattr("ucm.store.core.saver.write_header", bug)
        patch.setattr(memory.service.finder, "_tiers_of", bug)
        for request in (messages.Reserve(keys, new, False), messages.Find(keys, None, 0, SLOT)):
            with pytest.raises(StoreError, match="unexpected error"):
                memory.ask(request)
    assert memory.take_errors() == 2
    assert memory.tiers_of("a", 2) + memory.tiers_of("b", 2) == "mm--"
    assert [session.holds for session in memory.service.sessions.values()] == [{}]
    memory.world.settle()


def test_an_exception_in_one_lease_is_a_miss_for_it_alone(store, monkeypatch):
    memory = store(pool=8, disk=0)
    memory.save("a", 2)
    leaser = memory.service.leaser
    grant = leaser._grant
    monkeypatch.setattr(leaser, "_grant", lambda lease: grant(lease) if lease.keys[1:] else bug())
    failing, other = (memory.connection.lease(memory.chain("a", n), 10) for n in (1, 2))
    assert memory.connection.wait(failing, 1) == [None] and all(memory.connection.wait(other, 1))
    assert memory.take_errors() == 1


@pytest.mark.parametrize("failing", ["features", "stalled clients", "remote", "disk's rule"])
def test_a_tick_that_always_raises_stops_no_other(store, failing):
    both = store(pool=4, disk=20, remote_url="simulated://", max_age=1000, pin_size=SLOT)
    service = both.service
    if failing == "features":
        service.hooks.tick._observers[:] = [bug for _ in service.hooks.tick]
    else:
        tickers = {
            "stalled clients": service._stalled_clients,
            "remote": both.cache.lower[Tier.REMOTE],
            "disk's rule": service.disk.admission,
        }
        tickers[failing].tick = bug
    both.save("a", 2)
    both.save("b", 4)
    assert both.tiers_of("a", 2) == "dd"
    assert all(both.ask(messages.Lease(both.chain("a", 2), 5)))
    assert both.take_errors()


def test_a_store_that_is_short_of_descriptors_refuses_clients_and_says_why(tmp_path_factory):
    def limit_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (255, 255))

    path = tmp_path_factory.mktemp("s") / "run/s"
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command(path), preexec_fn=limit_descriptors))
        stack.callback(server.kill)
        clients = [stack.enter_context(until(lambda: Client(server=path)))]
        with pytest.raises(StoreError, match="limit of 255 open files allows 64 processes"):
            for number in range(130):
                assert clients[-1].put(str(number), b"x")
                clients.append(stack.enter_context(Client(server=path)))
        assert len(clients) == 64 and clients[0].flush()
        assert clients[0].stats()["refused_clients"] == 1
        clients.pop().close()
        assert stack.enter_context(until(lambda: Client(server=path))).get("0") == b"x"


@pytest.mark.parametrize("tenant_share", [0, 0.5])
def test_an_eviction_looks_at_as_few_chunks_however_many_are_pinned(
    store, monkeypatch, tenant_share
):
    memory = store(5000, 0, pin_size=1000 * SLOT, max_pin_time=100, tenant_share=tenant_share)
    memory.request("pinned", 500)
    memory.connection.pin(memory.chain("pinned", 500), 100)
    memory.request("rest", 3000, finish=False)
    memory.request("more", 1600, finish=False)
    assert memory.status().pinned_bytes == 500 * SLOT

    looks = []
    slot = Chunk.ref_count
    counted = property(lambda chunk: looks.append(1) or slot.__get__(chunk), slot.__set__)
    with monkeypatch.context() as patch:
        patch.setattr(Chunk, "ref_count", counted)
        memory.save("new", 10)
    assert len(looks) < 10 * 30
    assert memory.tiers_of("pinned", 500) + memory.tiers_of("new", 10) == "m" * 510

    memory.world.run_for(100)  # The pins end, and their chunks are the oldest again.
    memory.request("last", 500, finish=False)
    assert memory.tiers_of("pinned", 500) == "-" * 500
