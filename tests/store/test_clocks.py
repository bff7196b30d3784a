"""`max_age` between hosts whose clocks disagree, and which share only a remote tier."""

from dataclasses import replace
from types import SimpleNamespace

import pytest


@pytest.fixture
def hosts(store, monkeypatch):
    def move(seconds):
        """Restart the store as if on a new host, whose clock is `seconds` ahead."""
        clock = SimpleNamespace(time_ns=lambda: hosts.world.time_ns() + seconds * 10**9)
        for module in ("core.cache", "core.remote.clock"):
            patch.setattr(f"ucm.store.{module}.time", clock)
        hosts.restart()
        hosts.world.run_for(1)

    hosts = store(pool=4, disk=0)
    hosts.tiers = replace(hosts.tiers, max_age=60, remote_url="simulated://")
    hosts.world.remote.read_clock = lambda: hosts.world.time + 1e9
    hosts.move = move
    with monkeypatch.context() as patch:
        yield hosts


def reads(hosts):
    """Return whether the chunk "a" can be leased, from whichever tier."""
    connection = hosts.connection
    chain = hosts.chain("a", 1)
    connection.wait(connection.probe(chain, 1), 10)
    lease = connection.lease(chain, 10)
    (slot,) = connection.wait(lease, 10)
    connection.release(lease)
    return bool(slot)


@pytest.mark.parametrize("writer, reader", [(30, 0), (0, -30), (-3600, 3600)])
def test_max_age_goes_by_the_remote_tiers_clock(hosts, writer, reader):
    hosts.move(writer)
    hosts.save("a", 1)
    hosts.move(reader)
    hosts.world.run_for(45)
    assert reads(hosts)
    hosts.world.run_for(20)
    assert hosts.tiers_of("a", 1) != "m" and not reads(hosts)


def test_a_clock_that_is_set_meanwhile_changes_no_age(hosts, monkeypatch):
    hosts.move(0)
    hosts.save("a", 1)
    clock = SimpleNamespace(time_ns=lambda: hosts.world.time_ns() - 30 * 10**9)
    with monkeypatch.context() as patch:
        for module in ("core.cache", "core.remote.clock"):
            patch.setattr(f"ucm.store.{module}.time", clock)
        hosts.world.run_for(50)
        assert hosts.tiers_of("a", 1) == "m"
        hosts.world.run_for(15)
        assert not reads(hosts)


def test_a_tier_that_refuses_to_tell_its_time_still_serves(hosts):
    def refuse():
        raise PermissionError

    hosts.world.remote.read_clock = refuse
    hosts.move(0)
    hosts.save("a", 1)
    hosts.move(0)
    assert reads(hosts) and hosts.world.server.service.monitor.faults == {"clock_errors": 1}
