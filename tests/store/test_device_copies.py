"""The pool spends its room on what the engine's device lacks."""

import pytest

from ucm.store import messages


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


def test_a_copy_goes_first_and_comes_back_when_the_device_evicts_it(store):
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
