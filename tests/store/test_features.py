"""How a feature joins the store, and that its bugs cost only its own work."""

from contextlib import suppress

import pytest

from tests.sim.store.peers import SETTINGS, Network
from ucm.store import StoreError, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.memory.evictor import DefaultMemoryEvictor
from ucm.store.protocol import Tier
from ucm.store.server import service


def bug(*_):
    raise KeyError("planted")


def test_every_call_has_a_handler(store):
    alone = store(pool=4, disk=0)
    alone.world.server = None
    with Network(alone.world):
        handlers = store(pool=4, disk=0, **SETTINGS).service._handlers
    assert set(handlers) == set(messages._BY_NAME.values())
    with pytest.raises(StoreError):  # Only a store with peers knows this call.
        alone.ask(messages.ListPeers())


def test_a_feature_is_one_class_and_one_line(store, monkeypatch):
    class CommitCounter:
        def __init__(self, store):
            self._commits = 0
            store.hooks.commit.add(self._count)
            store.hooks.stats.add(self._report)

        def _count(self, session, reservation):
            self._commits += 1

        def _report(self, stats):
            stats["commits"] = self._commits

    monkeypatch.setattr(service, "FEATURES", [*service.FEATURES, CommitCounter])
    memory = store(pool=4, disk=0)
    memory.save("a", 3)
    assert memory.ask(messages.Stats())["commits"] == 3


def test_the_core_saves_evicts_and_loads_without_any_feature(store):
    both = store(pool=4, disk=20)
    core = both.service
    core.cache.checks.clear()
    for hook in vars(core.hooks).values():
        hook._observers.clear()
    both.request("a", 2)
    both.request("b", 4)
    assert both.tiers_of("a", 2) == "dd"
    assert all(both.ask(messages.Lease(both.chain("a", 2), 5)))


def test_features_that_are_off_wrap_nothing(store):
    both = store(pool=4, disk=20, tenant_share=0.5, disk_writes_per_day=1 << 40)
    assert not both.resize(tenant_share=0, disk_writes_per_day=0)
    disk = both.service.disk
    assert isinstance(both.cache.memory.evictor, DefaultMemoryEvictor)
    assert disk.evictor is disk.default_evictor and not disk.index.observer
    assert type(disk.admission) is type(both.cache.memory.admission)


@pytest.mark.parametrize(
    "tier, expected", [(Tier.MEMORY, "----"), (Tier.DISK, "--dd"), (Tier.REMOTE, "--rr")]
)
def test_each_tier_asks_its_admission_rule(store, tier, expected):
    if tier == Tier.REMOTE:
        both = store(pool=8, disk=0, remote_url="simulated://")
    else:
        both = store(pool=8, disk=20)
    rule = both.cache.lower.get(tier, both.cache.memory).admission
    rule.admits = lambda key, size, urgent: tier != Tier.MEMORY and key.startswith(b"b")
    both.save("a", 2)
    both.save("b", 2)
    both.ask(messages.Erase(ChunkFilter(), False))
    assert both.tiers_of("a", 2) + both.tiers_of("b", 2) == expected


def test_a_malformed_recall_fails_at_most_that_call(store):
    memory = store(pool=4, disk=0)
    memory.save("a", 2)
    with suppress(StoreError):
        memory.ask(messages.Recall([], [], b"abc", b"\x01"))
    memory.take_errors()
    assert all(memory.ask(messages.Lease(memory.chain("a", 2), 5)))


def test_a_handler_that_raises_fails_only_its_call(store):
    memory = store(pool=4, disk=0)
    memory.service.register(messages.Recall, bug)
    with pytest.raises(StoreError, match="unexpected error"):
        memory.ask(messages.Recall([], [], b"", b""))
    assert memory.take_errors() == 1
    memory.save("a", 2)
    assert memory.tiers_of("a", 2) == "mm"


@pytest.mark.parametrize(
    "event", ["tick", "commit", "finish", "erase", "resize", "status", "stats", "gauges"]
)
def test_an_observer_that_raises_stops_neither_the_call_nor_the_next_observer(store, event):
    both = store(pool=4, disk=20)
    seen = []
    hook = getattr(both.service.hooks, event)
    hook.add(bug)
    hook.add(lambda *_: seen.append(event))
    both.request("a", 2)
    assert both.ask(messages.Erase(ChunkFilter(), False)).chunks == 2
    assert not both.resize(tenant_share=0.5)
    assert both.status().engines == 1 and both.ask(messages.Stats())["chunks_written"] == 2
    assert both.ask(messages.Report({})).readings
    assert all(both.ask(messages.Lease(both.chain("a", 2), 5)))
    assert both.take_errors() == len(seen) > 0


@pytest.mark.parametrize("method, left", [("accepts_read", "--"), ("accepts_commit", "mm")])
def test_a_check_that_raises_rejects_the_chunk_and_leaks_nothing(store, method, left):
    both = store(pool=4, disk=20)
    both.save("a", 2)
    both.restart()
    check = ChunkCheck()
    setattr(check, method, bug)
    both.cache.checks.append(check)
    both.save("b", 1)
    lease = both.connection.lease(both.chain("a", 2), 5)
    slots = both.connection.wait(lease, 1)
    both.connection.release(lease)
    assert "".join("m" if slot else "-" for slot in slots) == left
    assert both.tiers_of("b", 1) == ("-" if method == "accepts_commit" else "m")
    assert both.take_errors()
    both.world.settle()
