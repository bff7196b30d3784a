"""Real stores on hosts of their own, over a network with delay, loss and partitions."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.command_line import ucm
from tests.interop.namespaces import Switch
from tests.peers.hosts import ask, joined, mover_of, peer_status, put
from tests.store.clients import MIB, value
from tests.store.key_files import OLD, write_keys
from tests.waiting import until
from ucm.store import Client, messages
from ucm.store.catalog import ChunkFilter

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")

_names = count()


class Fleet:
    """A directory and three stores, each on a host of its own."""

    def __init__(self, stack, encrypts=False):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.switch = stack.enter_context(Switch(4))
        self.directory, *hosts = self.switch.hosts
        self._stack = stack
        flags = ["--bind", self.directory.address, "--protected-mode", "no", "--save", ""]
        self._run(self.directory, "valkey-server", *flags, stdout=subprocess.DEVNULL)
        keys = ["--key-file", write_keys(self.folder / "keys", OLD)] if encrypts else []
        self.stores = [self._start_store(host, keys) for host in hosts]
        for store in self.stores:
            store.client = stack.enter_context(until(lambda store=store: Client(server=store.path)))
        self.mend()

    def mend(self):
        self.switch.mend()
        joined(*(store.client for store in self.stores))
        for holder in self.stores:
            for reader in self.stores:
                if reader is not holder:
                    until(lambda pair=(holder, reader): self.passes(*pair, chunks=1))

    def save(self, holder, chunks=8, size=MIB):
        values = {f"value {number}": value(number, size) for number in islice(_names, chunks)}
        put(holder.client, values)
        return values

    def passes(self, holder, reader, chunks=8):
        """Whether all of some new values get from one store to the other."""
        return hits(reader, self.save(holder, chunks)) == chunks

    def _start_store(self, host, keys):
        path = self.folder / f"{host.address}.sock"
        flags = ["--server", path, "--cpu-size", "128MiB", "--disk-size", "0", *keys]
        flags += ["--peer-directory", f"valkey://{self.directory.address}"]
        flags += ["--peer-address", host.address]
        process = self._run(host, sys.executable, "-m", "ucm", "serve", *flags)
        return SimpleNamespace(host=host, path=path, process=process)

    def _run(self, host, *command, **options):
        process = host.start(*command, **options)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


def hits(store, values):
    """Return how many of the values a store gets. Each one that it gets must be right."""
    with store.client.lease(list(values)) as views:
        assert all(view in (None, data) for view, data in zip(views, values.values(), strict=True))
        return sum(view is not None for view in views)


@pytest.fixture(scope="module")
def running():
    with ExitStack() as stack:
        yield Fleet(stack)


@pytest.fixture
def fleet(running):
    yield running
    running.mend()
    assert not any(store.client.stats().get("unexpected_errors") for store in running.stores)


def test_a_store_listens_only_on_its_peer_address(fleet):
    for store in fleet.stores:
        rows = store.host.output_of("ss", "-Hltun").splitlines()
        assert [row.split()[4].partition(":")[0] for row in rows] == [store.host.address] * 2


def test_a_second_address_of_an_interface_is_refused_because_nixl_would_take_the_first(fleet):
    host = fleet.stores[0].host
    host.output_of("ip", "address", "add", "10.78.0.99/24", "dev", "eth1")
    flags = ["--server", fleet.folder / "other.sock", "--cpu-size", "8MiB", "--disk-size", "0"]
    flags += ["--peer-directory", f"valkey://{fleet.directory.address}"]
    flags += ["--peer-address", "10.78.0.99"]
    server = host.start(sys.executable, "-m", "ucm", "serve", *flags, stderr=subprocess.PIPE)
    assert f"first address of eth1, {host.other_address}" in server.communicate()[1].decode()


@pytest.mark.parametrize("delay, loss", [(0.025, 0), (0, 0.01), (0.005, 0.005)])
def test_hits_survive_delay_and_loss(fleet, delay, loss):
    holder, reader, _ = fleet.stores
    lost = fleet.switch.lost
    fleet.switch.delay, fleet.switch.loss = delay, loss
    until(lambda: fleet.passes(holder, reader))
    assert not loss or fleet.switch.lost > lost


def test_a_miss_takes_one_round_trip_and_holds_up_no_other_request(fleet):
    _, reader, _ = fleet.stores
    own = fleet.save(reader)
    fleet.switch.delay = 0.2
    connection = reader.client._connection
    fleet.switch.recording = frames = []
    keys = [b"absent!!" + os.urandom(24) for _ in range(20)]
    miss = connection.probe(keys, 5)
    assert hits(reader, own) == len(own) and not miss.done
    assert connection.wait(miss, 10).tiers == bytes(20)
    fleet.switch.recording = None
    # TCP may send a segment again, with the same ports and sequence number.
    assert len({frame[34:42] for frame in frames if b"absent!!" in frame}) == 1


def test_under_heavy_loss_every_load_ends_in_time_and_none_is_wrong(fleet):
    holder, reader, _ = fleet.stores
    batches = [fleet.save(holder) for _ in range(3)]
    fleet.switch.loss = 0.25
    for values in batches:
        hits(reader, values)  # It raises for a wrong value, or if the store is late.
    assert fleet.switch.lost


def test_a_partition_between_two_peers_costs_only_their_hits_and_the_next_holder_serves(fleet):
    holder, reader, third = fleet.stores
    alone = fleet.save(holder)
    shared = fleet.save(third)
    assert hits(holder, shared) == len(shared) and holder.client.flush()
    fleet.switch.cut(holder.host, reader.host)
    assert hits(reader, shared) == len(shared) and reader.client.stats()["peer_outages"]
    assert hits(reader, alone) == 0 and hits(third, alone) == len(alone)


def test_a_transfer_that_was_given_up_touches_no_slot_when_the_network_is_back(fleet):
    holder, reader, _ = fleet.stores
    late = fleet.save(holder, chunks=8, size=4 * MIB)
    fleet.switch.delay = 0.02
    fleet.switch.recording = frames = []
    connection = reader.client._connection
    lease = connection.ask(messages.Lease(list(map(reader.client._key, late)), 20, probe=True))
    while sum(map(len, frames[:])) < 2 * MIB:
        time.sleep(0.001)
    fleet.switch.cut(holder.host, reader.host)
    assert None in connection.wait(lease, 30)
    connection.release(lease)
    ask(reader.client, messages.Erase(ChunkFilter(), pretend=False))
    own = fleet.save(reader, chunks=16, size=4 * MIB)  # These take the same slots.
    frames.clear()
    fleet.switch.mend()
    until(lambda: sum(map(len, frames[:])) > 100_000)  # The rest of the transfer is arriving.
    time.sleep(2)
    fleet.switch.recording = None
    assert hits(reader, own) == len(own)


@pytest.mark.parametrize("part", ["store", "transport"])
def test_a_frozen_peer_costs_only_its_hits(fleet, part):
    holder, reader, third = fleet.stores
    values = fleet.save(holder)
    mover = mover_of(holder.client)
    frozen = holder.process if part == "store" else mover
    frozen.send_signal(signal.SIGSTOP)
    assert hits(reader, values) == 0 and fleet.passes(third, reader)
    if part == "store":
        frozen.send_signal(signal.SIGCONT)
    else:
        until(lambda: not mover.is_running())  # Its store has replaced it.
    until(lambda: hits(reader, values) == len(values))


def test_a_host_that_is_cut_off_is_named_by_an_erasure_and_erases_when_it_is_back(fleet):
    holder, giver, _ = fleet.stores
    values = fleet.save(holder)
    fleet.switch.cut(holder.host, *fleet.switch.hosts)
    until(lambda: not peer_status(holder.client).readable)
    result = ucm("clear", "--store", giver.path, "--peers", "--yes", "--json", exits=1)
    (warning,) = result.json["warnings"]
    assert f"at {holder.host.address} does not answer" in warning
    assert hits(holder, values) == len(values)
    fleet.switch.mend()
    until(lambda: not any(holder.client.find(list(values))))


@pytest.mark.parametrize("encrypts", [False, True])
def test_with_a_key_file_no_byte_of_a_value_crosses_the_network_in_the_clear(encrypts):
    secret = b"a prompt's KV " * 100_000
    with ExitStack() as stack:
        fleet = Fleet(stack, encrypts)
        holder, reader, _ = fleet.stores
        put(holder.client, {"a": secret})
        fleet.switch.recording = frames = []
        assert hits(reader, {"a": secret}) == 1
        assert sum(map(len, frames)) > len(secret)
        assert any(secret[:14] in frame for frame in frames) == (not encrypts)
