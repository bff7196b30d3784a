"""`ucm status`, `ucm clear` and `ucm drain` on two `ucm serve` that are peers."""

import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

from tests.command_line import ucm
from tests.fleet.servers import PASSWORD
from tests.fleet.shared_store import serving
from tests.peers.hosts import joined, put
from tests.store.clients import chunk_files, value
from ucm.cli.peers import check_peers
from ucm.settings import Settings
from ucm.store import Client
from ucm.store.catalog import salt_label

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(directory):
    """Yields the socket, the process and a client of each of two stores."""
    with ExitStack() as stack:
        found = []
        for _ in range(2):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run", "ucm.sock")
            flags = ["--peer-directory", directory.url, "--peer-address", "127.0.0.1"]
            server = stack.enter_context(serving(path, *flags))
            found.append((path, server, stack.enter_context(Client(server=path))))
        joined(*(client for _, _, client in found))
        yield found


def put_as(client, salt, values):
    client._description = msgspec.msgpack.encode({"salt": salt_label(salt)})
    put(client, values)


def test_an_operator_erases_a_tenant_everywhere_and_drains_a_host(hosts):
    (here, _, own), (there, other_server, other) = hosts
    put_as(other, "gone", {"a": value(1)})
    put_as(other, "kept", {"b": value(2)})
    put_as(own, "kept", {"c": value(3)})
    shown = ucm("status", "--store", here).stdout
    assert "peer" in shown and "valkey://127.0.0.1" in shown and PASSWORD not in shown

    result = ucm("clear", "--store", here, "--model", "none", "--yes", exits=1)
    assert "keep their copies; add --peers" in result.stdout
    ucm("clear", "--store", here, "--salt", "gone", "--dry-run")
    assert other.find(["a"]) == ["memory"]
    result = ucm("clear", "--store", here, "--salt", "gone", "--yes", "--json")
    assert result.json["confirmed_by_stores"] == 2
    assert other.find(["a", "b"]) == [None, "memory"]
    assert len(chunk_files(there.parents[1] / "kv")) == 1

    (drained,) = ucm("drain", "--store", here, "--json").json["stores"]
    assert (drained["given"], drained["left"]) == (1, 0)
    assert other.find(["c"]) == ["memory"] and other.get("c") == value(3) and other.flush()
    assert len(chunk_files(there.parents[1] / "kv")) == 2

    other_server.send_signal(signal.SIGSTOP)
    result = ucm("clear", "--store", here, "--salt", "kept", "--yes", exits=1)
    assert f"{there} at 127.0.0.1 does not answer" in result.stdout


def test_a_drain_without_peers_says_so():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run", "ucm.sock")
        with serving(path):
            assert "peer_directory" in ucm("drain", "--store", path, exits=2).stderr
    assert "--timeout" in ucm("drain", "--timeout", "soon", exits=2).stderr


def test_the_doctor_checks_the_directory_and_the_address(directory):
    def verdict(url, address):
        settings = Settings(peer_directory=url, peer_address=address)
        ((_, verdict, found, _),) = check_peers(settings)
        return f"{verdict}: {found}"

    assert verdict(directory.url, "127.0.0.1").endswith("lists 0 live stores")
    assert "problem: UCM setting peer_address" in verdict(directory.url, "127.0.0.2")
    refused = verdict(directory.url.replace(PASSWORD, "wrong-secret"), "127.0.0.1")
    assert refused.startswith("problem: valkey://127.0.0.1") and "wrong-secret" not in refused
