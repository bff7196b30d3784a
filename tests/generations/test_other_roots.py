"""An engine reads chunks under other roots than its own, and a miss hardly pays for that."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.connector.scheduler.test_lookup import Rig, finish
from tests.sim.engine import Shape
from tests.sim.helpers import faults, keys_of, start_on_a_used_store
from tests.sim.run import Simulation
from tests.sim.versions import KINDS
from ucm.connector.features import older_roots
from ucm.connector.keys.hashing import root_of
from ucm.connector.keys.identity import describe_engine
from ucm.connector.keys.manager import OtherRoot
from ucm.connector.scheduler.load.room import slot_bytes
from ucm.store import messages
from ucm.store.connection import Connection
from ucm.store.protocol import Tier


def start_as_released(sim, shape):
    """Start an engine whose root hashes its whole configuration, as an earlier release's did."""
    sim.start(shape)
    keys = keys_of(sim)
    whole = describe_engine(keys._config, keys._layout.groups, keys._layout.chunk, "ucm")
    released = root_of(whole, keys.weights.name())
    assert released != keys.root
    keys.root, keys.other_roots = released, []


@contextmanager
def searches():
    """Yield a list that gets the number of keys in each message that looks for chunks."""
    sizes, ask = [], Connection.ask

    def counted(connection, request):
        if isinstance(request, messages.Find | messages.Lease):
            sizes.append(len(request.keys))
        return ask(connection, request)

    with patch.object(Connection, "ask", counted):
        yield sizes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tier", ["disk", "remote"])
def test_what_the_released_version_stored_hits_and_moves_to_the_engines_own_keys(kind, tier):
    with Simulation(disk_slots=4000 * (tier == "disk"), remote=tier == "remote") as sim:
        start_as_released(sim, Shape(kind=kind))
        prompts = [sim.text(length) for length in (20 if kind == "full" else 40, 200)]
        for prompt in prompts:
            sim.ask(prompt)
        expected = [sim.ask(prompt)[0]["host"] for prompt in prompts]
        sim.start(Shape(kind=kind))
        assert [sim.ask(prompt)[0] for prompt in prompts] == [{tier: n} for n in expected]
        keys_of(sim).other_roots = []
        assert [sim.ask(prompt)[0] for prompt in prompts] == [{"host": n} for n in expected]


def test_a_hit_goes_on_under_another_root_where_the_engines_own_chunks_end(sim):
    start_as_released(sim, Shape())
    _, turn = sim.ask(prompt := sim.text(200), reply=10)
    sim.start(Shape())
    assert sim.ask(prompt[:64] + sim.text(20))[0] == {"disk": 64}
    assert sim.ask(turn + sim.text(30))[0] == {"host": 64, "disk": 209 - 64}


@pytest.mark.parametrize("remote", [False, True])
def test_other_roots_cost_a_miss_no_message_and_in_the_end_one_key(remote, monkeypatch):
    def cost():
        with searches() as sizes:
            assert sim.ask(sim.text(300))[0] == {}
        return len(sizes), sum(sizes)

    monkeypatch.setattr(older_roots, "MAX_FRUITLESS", 3)
    with Simulation(remote=remote) as sim:
        start_on_a_used_store(sim, Shape())
        sim.settle()  # Start-up has a probe of its own.
        sim.world.jitter = False
        (_,) = keys_of(sim).other_roots
        costs = [cost() for _ in range(5)]
        keys_of(sim).other_roots = []
        count, keys = cost()
    assert {each for each, _ in costs} == {count} and costs[-1][1] == keys + 1 + remote


def test_a_root_that_has_long_given_nothing_is_still_read(sim, monkeypatch):
    start_as_released(sim, Shape())
    (_, turn), short, long = sim.ask(sim.text(18)), sim.text(20), sim.text(100)
    sim.ask(short), sim.ask(long)
    sim.start(Shape())
    monkeypatch.setattr(older_roots, "MAX_FRUITLESS", 2)
    for prompt in (short, long):
        assert not any(sim.ask(sim.text(40))[0] for _ in range(3))
        assert sim.ask(prompt)[0] == {"disk": len(prompt) - 1}
    assert sim.ask(turn + sim.text(40))[0] == {"disk": 18}  # After a hit, tails count again.


def test_a_hit_in_memory_under_another_root_runs_in_the_first_step(sim):
    start_on_a_used_store(sim, Shape())
    sim.world.jitter = False
    keys = keys_of(sim)
    own, keys.root = keys.root, keys.other_roots[0].root
    sim.ask(prompt := sim.text(200))
    keys.root = own
    assert sim.engine.reset()
    sequence, before = sim.engine.sequences[sim.submit(prompt, reply=3)], sim.counts["host"]
    sim.step()
    assert sequence.computed == 200
    sim.settle()
    assert sim.counts["host"] - before == 199


@pytest.mark.parametrize("disk_slots", [0, 4000])
def test_a_fresh_install_sends_no_keys_for_older_roots(disk_slots):
    def keys_of_a_miss():
        with searches() as sizes:
            assert sim.ask(sim.text(300))[0] == {}
        return sum(sizes)

    with Simulation(disk_slots=disk_slots) as sim:
        sim.start(Shape())
        sim.ask(sim.text(100))  # What the engine itself stores changes nothing.
        assert keys_of(sim).other_roots
        sent = keys_of_a_miss()
        keys_of(sim).other_roots = []
        assert sent == keys_of_a_miss()


def test_older_chunks_hit_on_a_disk_that_was_not_scanned_yet_when_the_engine_started(sim):
    start_as_released(sim, Shape())
    sim.ask(prompt := sim.text(200))
    sim.stop()
    sim.world.mount_hangs_until = sim.world.time + 1
    sim.start(Shape())
    sim.settle()
    assert sim.ask(prompt)[0] == {"disk": 199}


def test_a_stream_goes_on_from_the_engines_own_chunks_into_those_of_an_older_root():
    with Simulation(pool_slots=8) as sim:
        start_as_released(sim, Shape(recomputes=True, batch_tokens=64))
        sim.ask(prompt := sim.text(385))
        sim.start(Shape(recomputes=True))
        assert sim.ask(prompt[:32] + sim.text(5))[0] == {"disk": 32}
        assert sim.ask(prompt)[0] == {"host": 32, "disk": 352}


@pytest.mark.parametrize(
    "pool_slots, own_tokens", [(8, 176), (8, 192), (8, 256), (8, 272), (2, 20)]
)
def test_a_stream_goes_on_under_an_older_root_once_the_room_is_full(pool_slots, own_tokens):
    with Simulation(pool_slots=pool_slots) as sim:  # With 8 slots, leases may hold 6 chunks.
        shape = Shape(recomputes=True, batch_tokens=64)
        start_as_released(sim, shape)
        sim.ask(prompt := sim.text(385))
        sim.start(shape)
        with patch.object(keys_of(sim), "other_roots", []):
            sim.ask(prompt[:own_tokens])
        assert sum(sim.ask(prompt)[0].values()) == 384
        assert not faults(sim)["shortened_hits"]


@pytest.mark.skipif("window" not in KINDS, reason="This vLLM has no hybrid models.")
def test_with_a_window_the_own_hit_leaves_its_room_to_a_longer_one_under_an_older_root():
    with Simulation(pool_slots=24) as sim:
        shape = Shape(kind="window", batch_tokens=64)
        start_as_released(sim, shape)
        sim.ask(prompt := sim.text(320))
        sim.start(shape)
        with patch.object(keys_of(sim), "other_roots", []):
            sim.ask(prompt[:256])
        assert sum(sim.ask(prompt + sim.text(5))[0].values()) == 320
        assert not faults(sim)["shortened_hits"]


@pytest.mark.parametrize("kind", ["window", "state"])
@pytest.mark.parametrize("damaged, end", [("", 192), ("older", 128), ("both", 0)])
def test_a_hit_that_gives_up_its_room_is_leased_again_if_the_longer_one_fails(kind, damaged, end):
    def damage_older():
        rig.store.damaged.update(map(older.key, spans))
        if damaged == "both":
            rig.store.damaged.update(map(rig.chain.key, rig.layout.spans(128)))
        yield from ()

    rig = Rig("full", kind)
    root = OtherRoot(bytes(32))
    older = rig.chain.under(root.root)
    spans = rig.layout.spans(192)
    rig.put(128)
    rig.store.put(older, spans, Tier.DISK)
    search = rig.begin(room=slot_bytes(rig.layout, spans))
    if damaged:
        search.after.append(damage_older())
    keys = SimpleNamespace(other_roots=[root])
    older_roots.OlderRoots(rig.layout, keys, None, None).searching(None, search)
    hit = finish(search).hit
    assert hit.end == end and list(hit.slots) == rig.layout.spans(end)
    leased = [key for keys in rig.store.leases.values() for key in keys]
    assert sorted(leased) == sorted(search.keys(hit.slots))
    assert not rig.monitor.faults["shortened_hits"] and not rig.monitor.faults["unexpected_errors"]
