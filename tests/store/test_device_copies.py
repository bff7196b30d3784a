"""The pool spends its room on what the engine's device lacks."""

import pytest

from ucm.store import messages
from ucm.store.core.eviction.order import EvictionOrder
from ucm.store.protocol import Tier


def engine_on(store, **sizes):
    """A store whose one client is an engine."""
    both = store(**sizes)
    both.connection.awaits([])
    return both


def run(both, name, on_device=True):
    both.request(name, 4)
    if on_device:
        both.connection.tell(messages.OnDevice(held=both.chain(name, 4)))
    both.world.run_for(1)


def tiers(both, *names):
    return [both.tiers_of(name, 4) for name in names]


def test_a_copy_goes_first_and_comes_back_when_the_device_evicts_it(store, monkeypatch):
    # A chunk that takes only a copy's place comes back however little the policy expects of it.
    monkeypatch.setattr(EvictionOrder, "outranks_victim", lambda *_: False)
    both = engine_on(store, pool=8, disk=40)
    run(both, "old", on_device=False)
    run(both, "copy")
    run(both, "next")
    assert tiers(both, "old", "copy", "next") == ["mmmm", "dddd", "mmmm"]
    both.connection.tell(messages.OnDevice(evicted=both.chain("copy", 4)))
    both.world.run_for(1)
    assert tiers(both, "old", "copy", "next") == ["mmmm", "mmmm", "dddd"]
    assert both.ask(messages.Stats())["chunks_read_back"] == 4
    both.restart()
    assert tiers(both, "old", "copy", "next") == ["dddd"] * 3


@pytest.mark.parametrize("disk", [0, 7], ids=["no disk", "a small disk"])
def test_a_copy_stays_unless_the_disk_can_be_relied_on(store, disk):
    both = engine_on(store, pool=8, disk=disk)
    run(both, "old", on_device=False)
    run(both, "copy")
    run(both, "next")
    assert tiers(both, "copy", "next") == ["mmmm", "mmmm"]


@pytest.mark.parametrize("event", ["emptied", "another engine", "file deleted"])
def test_a_copy_is_an_ordinary_chunk_once_it_could_add_a_hit(store, event):
    both = engine_on(store, pool=8, disk=40)
    run(both, "old", on_device=False)
    run(both, "copy")
    if event == "emptied":
        both.connection.tell(messages.OnDevice(emptied=True))
    elif event == "another engine":
        both.world.server.service.open_session(b"other", lambda _: None)
        both.world.server.service.sessions[b"other"].is_engine = True
    else:
        both.ask(messages.Forget(both.chain("copy", 4)))
    run(both, "next")
    assert tiers(both, "old", "copy") == ["dddd", "mmmm"]
    both.world.server.service.sessions.pop(b"other", None)


def test_a_copy_stays_while_a_lower_tier_waits_for_it(store, monkeypatch):
    both = engine_on(store, pool=8, disk=40)
    run(both, "old", on_device=False)
    run(both, "copy")
    waiting = both.chain("copy", 4)
    monkeypatch.setattr(both.cache.lower[Tier.DISK], "still_needs", waiting.__contains__)
    run(both, "next")
    assert tiers(both, "old", "copy") == ["dddd", "mmmm"]


def test_nothing_is_read_back_while_clients_hold_half_of_the_pool(store):
    both = engine_on(store, pool=8, disk=40)
    for name in ("copy", "next", "last"):
        run(both, name)
    lease = both.connection.lease(both.chain("next", 4), 10)
    assert all(both.connection.wait(lease, 10))
    both.connection.tell(messages.OnDevice(evicted=both.chain("copy", 4)))
    both.world.run_for(1)
    assert tiers(both, "copy") == ["dddd"] and not both.world.server.service.leaser.wants_room
    both.connection.release(lease)
    both.world.run_for(1)
    assert tiers(both, "copy") == ["mmmm"]
