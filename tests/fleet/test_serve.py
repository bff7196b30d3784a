"""`ucm serve`: one store for the engines of a host."""

import grp
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet.servers import fetch, free_port
from tests.fleet.shared_store import command, serving
from tests.store.clients import chunk_files, value
from tests.waiting import until
from ucm.connector.local_store import LocalStore
from ucm.settings import Settings
from ucm.store import Client, StoreError, connection, protocol


def test_clients_share_one_copy_which_outlives_them(path):
    with serving(path) as server:
        with Client(server=path) as one, Client(server=f"unix://{path}") as other:
            assert one.put("a", value(1)) and other.put("a", value(1))
            assert other.stats()["memory_used"] < 1.1 * len(value(1))
        with Client(server=path) as later:
            assert later.find(["a"]) == ["memory"] and later.get("a") == value(1)
            assert later.put("b", value(2))
            server.terminate()
            assert server.wait(20) == 0
    assert len(chunk_files(path.parent.parent / "kv")) == 2
    assert {file.name for file in path.parent.iterdir()} == {"ucm.sock.lock", "ucm.sock.pool"}


def test_it_serves_its_own_metrics(path):
    port = free_port()
    with serving(path, "--metrics", str(port)), Client(server=path) as store:
        assert store.put("a", bytes(4096)) and store.flush()
        until(lambda: '{operation="write",tier="disk"} 8192.0' in fetch(port, "/metrics"))
        assert f'{path}",tier="memory"}} 6.7108864e+07' in fetch(port, "/metrics")
        # An engine must not get these metrics too, or they would count twice.
        engine = store._connection
        assert not engine.wait(engine.report({}), 10).readings


def test_a_client_that_dies_loses_its_leases(path):
    script = f"""
from ucm.store import Client
with (store := Client(server={str(path)!r})), store.lease(["a"]):
    print(flush=True), input()
"""
    with serving(path), Client(server=path) as store:
        assert store.put("a", value(1)) and store.flush()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
            holder.stdout.readline()
            assert store.stats()["memory_held"]
            holder.kill()
        until(lambda: not store.stats()["memory_held"])


def test_it_needs_only_the_sockets_folder_under_any_name(path):
    """The client has network and process namespaces of its own, as in another container."""
    mounted = path.parent.parent / "elsewhere"
    mounted.symlink_to("run")
    script = f"from ucm.store import Client; Client(server='{mounted}/ucm.sock').put('a', b'x')"
    with serving(path), Client(server=path) as store:
        apart = ["unshare", "-npif"]
        if os.geteuid() != 0:
            apart.append("--map-root-user")
        subprocess.run([*apart, sys.executable, "-c", script], check=True)
        assert store.get("a") == b"x"


@pytest.mark.parametrize("shared", [False, True], ids=["owner", "group"])
def test_who_may_reach_the_sockets(path, shared):
    group = grp.getgrgid(os.getegid() or 1)
    flags = ["--group", group.gr_name] if shared else []
    with serving(path, *flags):
        for status in (path.stat(), Path(f"{path}.calls").stat()):
            assert status.st_mode & 0o777 == (0o660 if shared else 0o600)
            assert status.st_gid == (group.gr_gid if shared else os.getegid())


def test_a_second_server_and_a_file_in_the_way_are_refused(path):
    def refusal():
        result = subprocess.run(command(path), capture_output=True, text=True, timeout=60)
        assert result.returncode == 2
        return result.stderr

    with serving(path):
        assert f"another store is running at {path}" in refusal()
    path.unlink()
    path.write_text("mine")
    assert "is no socket" in refusal() and path.read_text() == "mine"


def test_another_version_fails_the_connection_and_not_start_up(path, monkeypatch):
    with serving(path):
        refusal = f"speaks protocol {protocol.VERSION}, and this UCM 99; install"
        monkeypatch.setattr(protocol, "VERSION", 99)
        store = LocalStore(None, None, Settings(server=str(path)), "engine")
        with pytest.raises(StoreError, match=refusal):
            store.connect()


def test_a_client_never_ends_a_shared_server(path, monkeypatch):
    monkeypatch.setattr(connection, "KILL_SECONDS", 0.5)
    with serving(path) as server, Client(server=path) as store:
        server.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreError):
            store.get("a")
        server.send_signal(signal.SIGCONT)
        monkeypatch.undo()
        with Client(server=path) as again:
            assert again.put("a", b"x")
