"""Real stores, a real Valkey and the real NIXL, on loopback. tests/interop has namespaces."""

import random
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import zmq
from valkey import Valkey as ValkeyClient

from tests.fleet.servers import PASSWORD, Valkey
from tests.peers.hosts import ask, joined, mover_of, peer_status, put, start
from tests.sim.store import peers as simulated
from tests.store.clients import MIB, server_of, value
from tests.store.key_files import OLD, write_keys
from tests.waiting import until
from ucm.settings import SettingError
from ucm.store import Client, messages
from ucm.store.catalog import ChunkFilter
from ucm.store.features.peers import wire
from ucm.store.features.peers.directory import PREFIX, Directory
from ucm.store.features.peers.interfaces import ucx_variables
from ucm.store.features.peers.mover import Mailbox


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A holder with a disk and a reader without, which the tests leave in working order."""
    folder = tmp_path_factory.mktemp("peers")
    with ExitStack() as stack:
        directory = stack.enter_context(Valkey(folder))
        holder = stack.enter_context(start(directory, disk_path=folder / "kv", disk_size="1GB"))
        reader = stack.enter_context(start(directory))
        joined(holder, reader)
        yield SimpleNamespace(directory=directory, holder=holder, reader=reader)


def save_and_fetch(pair, name, size=200_000):
    """Save a new value on the holder, and wait until the reader gets it from there."""
    put(pair.holder, {name: value(name, size)})
    until(lambda: pair.reader.find([name]) == ["peer"] and pair.reader.get(name) is not None)
    assert pair.reader.get(name) == value(name, size)


def test_values_come_from_a_peers_memory_and_from_its_disk(pair):
    values = {f"size {size}": value(size, size) for size in (0, 1, 4097, 3 * MIB, 40 * MIB)}
    for source in ("memory", "disk"):
        put(pair.holder, values)
        ask(pair.reader, messages.Erase(ChunkFilter(), pretend=False))
        if source == "disk":
            ask(pair.holder, messages.Erase(ChunkFilter(), pretend=False))
        until(lambda: pair.reader.find([*values, "absent"]) == ["peer"] * len(values) + [None])
        with pair.reader.lease(list(values)) as views:
            assert views == list(values.values())
        assert pair.holder.find(list(values)) == [source] * len(values)
    totals = ask(pair.reader, messages.Status()).totals
    assert totals["tier_bytes", "peer", "read"] > 86 * MIB
    status = peer_status(pair.reader)
    assert status.peers == 1 and PASSWORD not in status.url


def test_only_the_transport_listens_only_on_peer_address_and_it_has_no_pool(pair):
    server, mover = server_of(pair.holder), mover_of(pair.holder)

    def listening(process):
        sockets = process.net_connections("inet")
        return [each.laddr.ip for each in sockets if not each.raddr]

    def shared_memory_of(process):
        with open(f"/proc/{process.pid}/maps") as maps:
            return {line.split()[4] for line in maps if "ucm-pool" in line}

    assert listening(server) == [] and listening(mover) == ["127.0.0.1"] * 2
    (pool,) = shared_memory_of(psutil.Process()) & shared_memory_of(server)
    assert len(shared_memory_of(mover)) == 2 and pool not in shared_memory_of(mover)
    assert not any("torch" in each.path for p in (server, mover) for each in p.memory_maps())
    assert PASSWORD not in repr(mover.environ()) + repr(mover.cmdline())


def test_a_store_hears_only_those_who_have_its_key_from_the_directory(pair):
    stores = Directory(pair.directory.url, b"outsider", "v1").list_stores()
    contact = next(iter(stores.values())).card.contact
    wrong = wire.Contact(contact.address, contact.port, zmq.curve_keypair()[0])
    without_key, with_key = Mailbox("127.0.0.1"), Mailbox("127.0.0.1")
    with zmq.Context() as context, context.socket(zmq.PUSH) as plain:
        plain.linger = 0
        plain.connect(f"tcp://{contact.address}:{contact.port}")
        plain.send(msgspec.msgpack.encode(wire.Knock(without_key.contact)), zmq.NOBLOCK)
        without_key.send(wrong, wire.Knock(without_key.contact))
        with_key.send(contact, wire.Knock(with_key.contact))
        assert with_key.incoming.poll(30_000) and with_key.receive() == wire.Present(contact)
        assert not without_key.incoming.poll(300)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["holder", "reader"])
def test_a_crash_of_the_transport_costs_only_hits(pair, side):
    client = getattr(pair, side)
    put(client, {"own": b"value"})
    before = client.stats().get("peer_transport_errors", 0)
    mover_of(client).kill()
    until(lambda: client.stats().get("peer_transport_errors") == before + 1)
    assert client.get("own") == b"value"
    save_and_fetch(pair, f"after a crash of the {side}")


@pytest.mark.slow
def test_both_announce_themselves_again_to_a_new_directory(pair):
    put(pair.holder, {"before": value(1)})
    pair.directory.kill()
    until(lambda: not peer_status(pair.reader).readable)
    assert pair.reader.find(["before"]) == [None] and pair.holder.get("before") == value(1)
    pair.directory.start()
    until(lambda: pair.reader.find(["before"]) == ["peer"])
    assert pair.reader.get("before") == value(1)
    with ValkeyClient.from_url(pair.directory.url) as valkey:
        names = list(valkey.scan_iter(f"{PREFIX}*"))
        assert len(names) > 2 and all(valkey.ttl(name) > 0 for name in names)


@pytest.mark.slow
def test_with_a_key_file_only_ciphertext_reaches_the_transport(directory, tmp_path):
    keys = write_keys(tmp_path / "keys", OLD)
    secret = b"a prompt's KV " * 10_000
    with start(directory, key_file=keys) as holder, start(directory, key_file=keys) as reader:
        joined(holder, reader)
        put(holder, {"a": secret})
        assert reader.find(["a"]) == ["peer"] and reader.get("a") == secret
        for mover in (mover_of(holder), mover_of(reader)):
            buffers = b""
            for fd in mover.cmdline()[-2:]:
                with open(f"/proc/{mover.pid}/fd/{fd}", "rb") as buffer:
                    buffers += buffer.read(MIB)
            assert b"UCMCRYPT" in buffers and secret[:14] not in buffers
        mover = mover_of(holder)
        server_of(holder).send_signal(signal.SIGKILL)
        until(lambda: not mover.is_running() or mover.status() == psutil.STATUS_ZOMBIE)


def test_the_simulators_directory_answers_as_the_real_one(directory):
    choose = random.Random(0)
    world = SimpleNamespace(time=0, time_ns=lambda: 10**18)
    network = simulated.Network(world)
    ids = [bytes([number]) * wire.ID_BYTES for number in range(5)]
    twins = [
        (Directory(directory.url, each, "v1"), simulated.Directory(network, each, "v1"))
        for each in ids
    ]
    keys = [choose.randbytes(32) for _ in range(8)]
    for _ in range(300):
        number = choose.randrange(len(ids))
        card = wire.Card(str(number), wire.Contact("", number, b""), "v1", 0, 0, False, (0, 0))
        sizes = {key: choose.choice([0, 4096, 1 << 33]) for key in choose.sample(keys, 3)}
        leaves = choose.random() < 0.2
        for each in twins[number]:
            each.beat(card, (0, 0))
            each.update(sizes)
            if leaves:
                each.leave()
        real, stand_in = choose.choice(twins)
        assert real.look_up(keys) == stand_in.look_up(keys)
        assert real.list_stores().keys() == stand_in.list_stores().keys()
    orders = [wire.EraseOrder(ChunkFilter(salt="a")), wire.InvalidateOrder([(keys[0], 7)])]
    for each in twins[0]:
        first, second = map(each.publish, orders)
        assert each.beat(card, (0, 0)).orders == list(zip([first, second], orders, strict=True))
        assert each.beat(card, first).orders == [(second, orders[1])]


URL = "valkey://127.0.0.1:1"


@pytest.mark.parametrize(
    "given, cause",
    [
        ({"peer_directory": URL}, "needs peer_address"),
        ({"peer_address": "127.0.0.1"}, "needs peer_directory"),
        ({"peer_directory": "s3://bucket", "peer_address": "127.0.0.1"}, "scheme is none of"),
        ({"peer_directory": "127.0.0.1:1", "peer_address": "127.0.0.1"}, "must be a URL"),
        ({"peer_directory": URL, "peer_address": "0.0.0.0"}, "the one address"),
        ({"peer_directory": URL, "peer_address": "127.0.0.1:80"}, "without a port"),
        ({"peer_directory": URL, "peer_address": "localhost"}, "no IP address"),
        ({"peer_directory": URL, "peer_address": "127.0.0.2"}, "no interface"),
    ],
)
def test_a_bad_setting_is_named_with_its_cause(given, cause):
    with pytest.raises(SettingError, match=f"peer_.*{cause}"):
        Client(cpu_size="1MiB", disk_size=0, **given)


def test_of_the_engines_devices_for_ucx_only_rdma_ports_are_kept():
    for given, used in [("all", "lo"), ("eth0,mlx5_0:1", "lo,mlx5_0:1")]:
        assert ucx_variables("127.0.0.1", {"UCX_NET_DEVICES": given})["UCX_NET_DEVICES"] == used
