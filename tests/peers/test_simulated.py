"""Stores that are each other's peers, in simulated time."""

import errno
import pkgutil
import random
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.sim.store.peers import SETTINGS, Network, sharing
from tests.sim.world import World
from tests.store.key_files import NEW, OLD, write_keys
from tests.store.simulated import SLOT, Store
from ucm.store import StoreError, catalog, messages
from ucm.store.catalog import ChunkFilter, salt_label
from ucm.store.features.history.history import History
from ucm.store.features.peers import inventory
from ucm.store.features.peers.directory import LIVE_SECONDS
from ucm.store.features.peers.follower import RETRY_SECONDS
from ucm.store.protocol import Tier


class Fleet:
    def __init__(self, network, folder):
        self.network = network
        self.world = network.world
        self.folder = folder

    def add(self, pool=40, disk=0, folder=None, **others):
        self.world.server = None
        folder = folder or self.folder / str(len(self.world.servers))
        store = Store(self.world, folder, pool, disk, **SETTINGS, **others)
        store.server = self.world.server
        self.world.run_for(0.5)
        return store

    def load(self, store, name, length):
        """Lease a chain, and return a letter for the tier of each chunk that arrives."""
        call = store.connection.ask(messages.Lease(store.chain(name, length), 10, probe=True))
        slots = store.connection.wait(call, 20)
        store.connection.release(call)
        self.world.run_for(0.3)
        return "".join("-mdpr"[slot.tier if slot else 0] for slot in slots)

    def drain(self, store):
        status = store.ask(messages.Drain(start=True))
        while not status.done:
            self.world.run_for(0.2)
            status = store.ask(messages.Drain(start=False))
        assert status.given + status.shared + status.left == status.chunks
        return status

    def behind(self, store, order):
        self.world.run_for(3)
        return sum(peer.applied < order for peer in store.ask(messages.ListPeers()))


@pytest.fixture
def fleet(tmp_path):
    world = World(random.Random(0))
    world.jitter = False
    with world.patches(), Network(world) as network:
        yield Fleet(network, tmp_path)
        world.run_for(20)
        for server in world.servers:
            assert not server.service.monitor.faults["unexpected_errors"]
            transport = sharing(server).transport
            held = (
                server.service.cache.memory.held_bytes,
                transport.inbox.used,
                transport.outbox.used,
            )
            assert server.dead or held == (0, 0, 0)


def test_a_peer_serves_from_its_disk_and_its_pool_stays_as_it_was(fleet):
    holder, reader = fleet.add(pool=8, disk=40), fleet.add()
    for name in "abc":
        holder.request(name, 6)
    before = list(holder.cache.memory.chunks)
    assert holder.tiers_of("a", 6) == "dddddd" and fleet.load(reader, "a", 6) == "pppppp"
    assert list(holder.cache.memory.chunks) == before


def test_the_disk_goes_before_a_peer_and_a_peer_before_the_remote_tier(fleet):
    holder = fleet.add(remote_url="simulated://")
    reader = fleet.add(pool=8, disk=40, remote_url="simulated://")
    assert list(reader.cache.lower) == [Tier.DISK, Tier.PEER, Tier.REMOTE]
    holder.request("a", 3)
    assert fleet.load(reader, "a", 3) == "ppp"


def test_the_directory_has_just_what_the_stores_have(fleet):
    store = fleet.add(pool=8, disk=12)
    for name in "abcdef":
        store.request(name, 5)
    fleet.world.run_for(2)
    stored = {key for name in "abcdef" for key in store.chain(name, 5) if store.cache.tier_of(key)}
    assert {key for _, key in fleet.network.entries} == stored and len(stored) < 20


def test_a_store_announces_only_so_many_chunks_and_those_are_its_latest(fleet, monkeypatch):
    monkeypatch.setattr(inventory, "MAX_ANNOUNCED", 10)
    store = fleet.add(pool=8, disk=100)
    for name in "abcdef":
        store.request(name, 5)
    latest = {*store.chain("e", 5), *store.chain("f", 5)}
    assert {key for _, key in fleet.network.entries} == latest
    store.server.kill()
    fleet.network.restart_directory()
    fleet.add(pool=8, disk=100, folder=store.tiers.disk_path[0])
    announced = {key for _, key in fleet.network.entries}
    assert len(announced) == 10 and len(announced & latest) >= 9


def test_all_is_announced_again_after_a_restart_of_the_directory_or_the_store(fleet):
    holder = fleet.add(pool=8, disk=40)
    for name in "ab":
        holder.request(name, 6)
    fleet.network.restart_directory()
    fleet.world.run_for(2)
    reader = fleet.add(pool=8)
    assert fleet.load(reader, "a", 6) == fleet.load(reader, "b", 6) == "pppppp"
    reader.server.kill()
    holder.server.kill()
    fleet.add(pool=8, disk=40, folder=holder.tiers.disk_path[0])
    assert fleet.load(fleet.add(), "a", 6) == "pppppp"


def test_entries_are_renewed_before_they_expire(fleet, monkeypatch):
    monkeypatch.setattr(inventory, "RENEW_SECONDS", 5)
    fleet.add().request("a", 3)
    fleet.network.entries.clear()
    fleet.world.run_for(6)
    assert len(fleet.network.entries) == 3


def test_a_frozen_peer_costs_one_short_wait_and_the_next_holder_serves(fleet):
    first, second, reader = fleet.add(), fleet.add(), fleet.add()
    first.request("a", 20)
    second.request("a", 20)
    second.request("b", 3)
    second.server.stopped_until = fleet.world.time + 15
    began = fleet.world.time
    assert fleet.load(reader, "a", 20) == "p" * 20 and fleet.world.time - began < 3
    began = fleet.world.time
    assert fleet.load(reader, "b", 3) == "---" and fleet.world.time - began < 0.5
    fleet.world.run_for(15)
    assert fleet.load(reader, "b", 3) == "ppp"


def test_a_lost_directory_costs_only_the_peers_hits(fleet):
    holder, reader = fleet.add(), fleet.add()
    reader.request("own", 3)
    fleet.network.down_until = fleet.world.time + 10
    holder.request("a", 3)
    assert fleet.load(reader, "a", 3) == "---" and fleet.load(reader, "own", 3) == "mmm"
    assert not reader.status().tiers["peer"].readable
    fleet.world.run_for(12)
    assert fleet.load(reader, "a", 3) == "ppp" and reader.status().tiers["peer"].peers == 1


def test_a_chunk_that_is_damaged_on_its_way_is_never_served(fleet):
    holder, reader = fleet.add(), fleet.add()
    holder.request("a", 3)
    transport = sharing(holder.server).transport
    send = transport.send

    def send_damaged(to, message, after=None):
        if after:
            transport.outbox.memory[after.source + 4096] ^= 1
        send(to, message, after)

    transport.send = send_damaged
    assert fleet.load(reader, "a", 3) == "---"
    assert reader.service.monitor.totals["tier_errors", "peer", "damaged"] == 3


def test_only_a_store_with_the_key_reads_an_encrypted_peer(fleet):
    own, other = (write_keys(fleet.folder / name, key) for name, key in [("a", OLD), ("b", NEW)])
    fleet.add(key_file=str(own)).request("a", 3)
    stranger = fleet.add(key_file=str(other))
    assert fleet.load(stranger, "a", 3) == "---" and stranger.service.monitor.faults["unknown_keys"]
    assert fleet.load(fleet.add(), "a", 3) == "---"
    assert fleet.load(fleet.add(key_file=str(own)), "a", 3) == "ppp"


def test_a_paused_store_serves_no_peer(fleet):
    holder, reader = fleet.add(), fleet.add()
    holder.request("a", 3)
    holder.ask(messages.Pause("loads", True))
    assert fleet.load(reader, "a", 3) == "---"


def test_what_a_peer_has_fetched_is_evicted_first_unless_it_is_in_use_here(fleet):
    holder, reader = fleet.add(pool=12), fleet.add()
    for name in ("old", "hot", "hot", "moved"):
        holder.request(name, 4)
    assert fleet.load(reader, "hot", 4) == fleet.load(reader, "moved", 4) == "pppp"
    holder.request("new", 4)
    in_memory = [holder.tiers_of(name, 4).count("m") for name in ("old", "hot", "moved")]
    assert in_memory == [4, 4, 0]


def test_an_erasure_reaches_a_peers_memory_and_disk_and_spares_other_tenants(fleet):
    holder, giver = fleet.add(pool=8, disk=40), fleet.add()
    for name, salt in [("a", "gone"), ("b", "kept"), ("c", "gone")]:
        holder.request(name, 5, salt)
    order = giver.ask(messages.ErasePeers(ChunkFilter(salt=salt_label("gone"))))
    assert not fleet.behind(giver, order)
    assert [holder.tiers_of(name, 5).count("-") for name in "abc"] == [5, 0, 5]
    assert len(list(fleet.folder.glob("*/v1/*/*.ucm"))) == 5
    holder.request("a", 5, "gone")  # The tenant may come back.
    assert fleet.load(giver, "a", 5) == "ppppp"


def test_a_peer_that_missed_an_erasure_is_named_is_not_believed_and_catches_up(fleet):
    holder, giver = fleet.add(pool=8, disk=40), fleet.add()
    holder.request("a", 5, "gone")
    membership = sharing(holder.server).membership
    membership._beat_at = fleet.world.time + 60  # It still serves, and hears of no order.
    order = giver.ask(messages.ErasePeers(ChunkFilter(salt=salt_label("gone"))))
    fleet.world.run_for(1.2)
    assert (
        fleet.load(giver, "a", 5) == "-----"
        and holder.service.monitor.totals["tier_bytes", "peer", "write"]
    )
    assert fleet.behind(giver, order) == 1
    holder.server.kill()
    giver.request("b", 3, "gone")
    restarted = fleet.add(pool=8, disk=40, folder=holder.tiers.disk_path[0])
    assert not list(fleet.folder.glob("*/v1/*/*.ucm"))
    assert fleet.load(restarted, "b", 3) == "ppp"  # The old order spares what was saved since.


def test_an_invalidation_reaches_all_peers_or_the_log_names_those_it_did_not(fleet, caplog):
    auditor, near, far = fleet.add(), fleet.add(pool=8, disk=40), fleet.add()
    near.request("a", 5)
    near.request("b", 8)
    far.request("a", 5)
    far.server.stopped_until = fleet.world.time + 15
    auditor.ask(messages.Invalidate(auditor.chain("a", 5)[:2]))
    fleet.world.run_for(12)
    assert fleet.load(near, "a", 5)[:2] == "--"
    assert auditor.service.monitor.faults["unreached_peers"] == 1
    assert caplog.text.count(" at simulated") == 1
    fleet.world.run_for(5)
    assert far.tiers_of("a", 5) == "--mmm"
    auditor.request("a", 5)
    assert fleet.load(far, "a", 5) == "ppmmm"


def test_no_order_is_promised_without_the_directory(fleet):
    store = fleet.add()
    fleet.network.down_until = fleet.world.time + 10
    for request in (messages.ErasePeers(ChunkFilter()), messages.ListPeers(), messages.Drain(True)):
        with pytest.raises(StoreError, match="does not answer"):
            store.ask(request)


def test_a_drained_hosts_chunks_survive_it_from_memory_and_disk(fleet):
    leaving, first = fleet.add(pool=12, disk=60), fleet.add()
    fleet.add(pool=12, disk=40)
    for name in "abcde":
        leaving.request(name, 8)
    first.request("a", 8)
    status = fleet.drain(leaving)
    assert (status.given, status.shared, status.left, status.peers) == (32, 8, 0, 2)
    leaving.server.kill()
    fleet.world.run_for(LIVE_SECONDS + 1)
    reader = fleet.add()
    assert [fleet.load(reader, name, 8) for name in "abcde"] == ["p" * 8] * 5


def test_full_peers_take_the_most_valuable_chunks_and_give_up_only_their_share(fleet):
    leaving, full = fleet.add(), fleet.add(pool=12)
    for number in range(20):  # One prompt keeps returning, and the latest never has.
        leaving.request("hot", 6)
        leaving.request(f"cold {number}", 6)
    for name in "xy":
        full.request(name, 6)
    status = fleet.drain(leaving)
    assert (status.given_bytes, status.left) == (6 * SLOT, 34)
    assert full.tiers_of("hot", 6) == "mmmmmm"


def test_a_drain_passes_over_a_frozen_peer_and_one_that_leaves_too(fleet):
    leaving, also_leaving, frozen, sound = fleet.add(), fleet.add(), fleet.add(pool=80), fleet.add()
    fleet.drain(also_leaving)
    leaving.request("a", 20)
    also_leaving.request("a", 20)
    frozen.server.stopped_until = fleet.world.time + 17
    status = fleet.drain(leaving)
    assert (status.given, len(status.failed_peers)) == (20, 1)
    assert sound.tiers_of("a", 20) == "m" * 20


def test_a_store_without_peers_ignores_a_hint_and_has_no_such_tier(fleet):
    store = fleet.add()
    store.tiers = replace(store.tiers, peer_directory="")
    fleet.world.server = None
    store.restart()
    store.connection.tell(messages.PreferPeer(store.chain("a", 1), "10.0.0.1"))
    assert list(store.status().tiers) == ["memory"] and not store.service.monitor.faults
    fleet.world.servers.pop().kill()


def test_a_restart_reads_no_header_for_an_erasure_that_its_disk_has_seen(fleet, monkeypatch):
    store = fleet.add(pool=8, disk=40)
    store.request("a", 5, "kept")
    order = store.ask(messages.ErasePeers(ChunkFilter(salt=salt_label("gone"))))
    assert not fleet.behind(store, order)
    store.server.kill()
    monkeypatch.setattr(catalog, "entries", None)
    restarted = fleet.add(pool=8, disk=40, folder=store.tiers.disk_path[0])
    assert sharing(restarted.server).membership.applied == order
    assert restarted.tiers_of("a", 5) == "ddddd"


def test_what_a_store_has_read_before_it_reached_the_directory_is_erased_too(fleet):
    holder, giver = fleet.add(pool=8, disk=40), fleet.add()
    holder.request("a", 5, "gone")
    holder.server.kill()
    giver.ask(messages.ErasePeers(ChunkFilter(salt=salt_label("gone"))))
    fleet.network.down_until = fleet.world.time + 4
    restarted = fleet.add(pool=8, disk=40, folder=holder.tiers.disk_path[0])
    assert fleet.load(restarted, "a", 5) == "ddddd"
    fleet.world.run_for(5)
    assert restarted.tiers_of("a", 5) == "-----"


def test_a_restarted_store_reads_nothing_before_it_has_the_orders_that_it_missed(fleet):
    holder, auditor = fleet.add(pool=8, disk=40), fleet.add()
    holder.request("a", 5)
    holder.server.kill()
    auditor.ask(messages.Invalidate(auditor.chain("a", 5)[2:]))
    fleet.world.run_for(1)
    fleet.world.server = None
    fleet.network.start_seconds = 30  # Orders do not wait for NIXL.
    fleet.world.delay = lambda: 0.1
    holder.restart()
    assert fleet.load(holder, "a", 5) == "dd---"


def test_an_invalidation_is_published_after_a_restart_if_it_was_not_before(fleet):
    folders = {"invalidation_folders": (str(fleet.folder / "invalidations"),)}
    auditor, other = fleet.add(**folders), fleet.add()
    other.request("a", 3)
    fleet.network.down_until = fleet.world.time + 5
    auditor.ask(messages.Invalidate(auditor.chain("a", 3)[1:]))
    fleet.world.run_for(3)
    for _ in range(2):
        auditor.server.kill()
        auditor = fleet.add(**folders)
        fleet.world.run_for(5)
        assert other.tiers_of("a", 3) == "m--" and len(fleet.network.orders) == 1


@pytest.mark.parametrize("failing", ["ucm.store.catalog.read_start", "os.unlink"])
def test_a_bad_file_keeps_an_erasure_unconfirmed_and_stops_nothing_else(fleet, failing):
    holder, giver = fleet.add(pool=8, disk=40), fleet.add()
    holder.request("a", 5, "gone")
    holder.request("other", 8)
    bad = holder.chain("a", 5)[0].hex()
    real = pkgutil.resolve_name(failing)

    def fail_for_one(path, **options):
        if bad in str(path):
            raise OSError(errno.EIO, "the drive fails")
        return real(path, **options)

    with patch(failing, fail_for_one):
        order = giver.ask(messages.ErasePeers(ChunkFilter(salt=salt_label("gone"))))
        assert fleet.behind(giver, order) == 1 and holder.service.monitor.faults["erase_errors"]
        assert len(list(fleet.folder.glob("*/v1/*/*.ucm"))) == 8 + 1
        assert fleet.load(holder, "a", 5) == "-----"
        holder.request("b", 5, "gone")
        holder.request("third", 8)
        assert fleet.load(holder, "b", 5) == "ddddd"
    fleet.world.run_for(RETRY_SECONDS)
    assert not fleet.behind(giver, order)
    assert len(list(fleet.folder.glob("*/v1/*/*.ucm"))) == 8 + 5 + 8


def test_the_outbox_of_an_encrypted_store_never_holds_plain_text(fleet, monkeypatch):
    key_file = str(write_keys(fleet.folder / "keys", OLD))
    holder, reader = fleet.add(pool=8, disk=40, key_file=key_file), fleet.add(key_file=key_file)
    for name in "ab":
        holder.request(name, 8)
    outbox = sharing(holder.server).transport.outbox.memory
    read = holder.service.disk.read
    places = []

    def note_place(key, place, *callbacks):
        places.append(place.obj)
        read(key, place, *callbacks)

    monkeypatch.setattr(holder.service.disk, "read", note_place)
    assert fleet.load(reader, "a", 8) == "p" * 8
    assert len(places) == 8 and all(place is not outbox.obj for place in places)


def test_a_drain_waits_for_a_transport_that_is_restarting(fleet):
    leaving, _ = fleet.add(), fleet.add()
    leaving.request("a", 5)
    sharing(leaving.server).transport.crash()
    assert fleet.drain(leaving).given == 5


def test_a_store_that_has_announced_all_again_still_withdraws_its_oldest_first(fleet, monkeypatch):
    monkeypatch.setattr(inventory, "MAX_ANNOUNCED", 10)
    store = fleet.add()
    for name in "ab":
        store.request(name, 5)
    sharing(store.server).inventory.announced.clear()
    fleet.network.restart_directory()
    fleet.world.run_for(2)
    store.request("c", 5)
    assert {key for _, key in fleet.network.entries} == {*store.chain("b", 5), *store.chain("c", 5)}


def test_a_missed_erasure_also_takes_the_digests_of_prompts_but_only_once(fleet, monkeypatch):
    erased = []
    monkeypatch.setattr(History, "erase", lambda history: erased.append(history))
    holder, giver = fleet.add(pool=8, disk=40), fleet.add()
    holder.request("a", 5, "gone")
    holder.server.kill()
    giver.ask(messages.ErasePeers(ChunkFilter(salt=salt_label("gone"))))
    fleet.world.run_for(3)
    erased.clear()
    for _ in range(2):
        fleet.add(pool=8, disk=40, folder=holder.tiers.disk_path[0]).server.kill()
        assert len(erased) == 1
