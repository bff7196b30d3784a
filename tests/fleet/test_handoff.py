"""`ucm serve --take-over`, the probes, and a pool that outlasts its store: real processes."""

import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from tests.fleet.probing import probe
from tests.fleet.servers import fetch, free_port
from tests.fleet.shared_store import command, serving
from tests.mounts import volume
from tests.store.clients import MIB, chunk_files, server_of, value
from tests.store.key_files import OLD, write_keys
from tests.waiting import until
from ucm.store import Client, StoreError
from ucm.store.features import handoff
from ucm.store.protocol import NewChunk
from ucm.store.server import probes

SIZE = MIB - 4096


@contextmanager
def taking_over(path, *arguments):
    """Start a store with `--take-over`, and wait until it serves."""
    with subprocess.Popen(command(path, "--take-over", *arguments)) as server:

        def serves():
            with Client(server=path) as store:
                return server_of(store).pid == server.pid

        try:
            until(serves)
            yield server
        finally:
            server.kill()


def flood(store):
    for number in range(80):
        assert store.put(f"flood {number}", bytes([number + 1]) * SIZE)


def test_the_pool_passes_through_two_upgrades_and_old_sessions_keep_their_slots(path):
    flags = ["--disk-size", "0", "--metrics", str(free_port())]
    with serving(path, *flags, "--linger") as first, Client(server=path) as old:
        assert all(old.put(str(n), value(n, SIZE)) for n in range(40))
        link = old._connection
        key = old._key("unfinished")
        (offset,), _ = link.wait(link.reserve([key], [NewChunk(key, SIZE, b"\x80")], False), 10)
        with (
            old.lease(["0"]) as (view,),
            taking_over(path, *flags) as second,
            taking_over(path, *flags),
            Client(server=path) as store,
        ):
            assert second.wait(60) == 0 and first.poll() is None
            assert store.find(["39", "unfinished"]) == ["memory", None]
            assert all(store.get(str(n)) == value(n, SIZE) for n in range(40))
            flood(store)
            link.wire.pool[offset : offset + SIZE] = bytes(SIZE)  # A late worker would do this.
            assert view == value(0, SIZE) and store.stats()["memory_held"] == 2 * MIB
            kept = {n: store.get(f"flood {n}") for n in range(25, 80)}
            assert kept == {n: bytes([n + 1]) * SIZE for n in kept}
            assert old.get("flood 79") == kept[79]  # It has joined the new store.
            assert view == value(0, SIZE) and store.stats()["memory_held"] == 2 * MIB
            link.close()
            until(lambda: store.stats()["memory_held"] == 0)
        first.terminate()
        assert first.wait(60) == 0


@pytest.mark.parametrize("change", ["size", "key"])
def test_a_store_with_another_pool_takes_over_without_it(path, change, tmp_path, capfd):
    flags = {
        "size": ["--cpu-size", "32MiB"],
        "key": ["--key-file", write_keys(tmp_path / "k", OLD)],
    }
    with serving(path):
        with Client(server=path) as store:
            assert store.put("a", value(1))
        with taking_over(path, *flags[change]), Client(server=path) as store:
            assert store.find(["a"]) == [{"size": "disk", "key": None}[change]]
    assert "begins with an empty pool" in capfd.readouterr().err


# Each of these functions turns the fields of a snapshot into what another release might send.
OTHER_SNAPSHOTS = {
    "protocol 1": "lambda _, *fields: dict(zip(Snapshot.__struct_fields__, [1, *fields[:-1]]))",
    "a later protocol": "lambda version, *fields: Snapshot(version + 1, *fields)",
    "another shape": "lambda *fields: ['something', 'else']",
}


@pytest.mark.parametrize("snapshot", OTHER_SNAPSHOTS)
def test_a_store_that_cannot_read_the_old_pool_starts_empty_and_apart_from_it(
    path, snapshot, capfd
):
    code = "from ucm.store.features import handoff; Snapshot = handoff.Snapshot\n"
    code += "from ucm.cli import main\n"
    code += f"take = handoff._take_snapshot; change = {OTHER_SNAPSHOTS[snapshot]}\n"
    code += "from msgspec.structs import astuple\n"
    code += "handoff._take_snapshot = lambda *a: change(*astuple(take(*a))); main()"
    with subprocess.Popen([sys.executable, "-c", code, *command(path)[3:]]) as old_server:
        try:
            with until(lambda: Client(server=path)) as old:
                assert old.put("a", value(1, SIZE))
                old_pool = old._connection.wire.pool
                with (
                    old.lease(["a"]) as (view,),
                    taking_over(path),
                    Client(server=path) as store,
                ):
                    assert old_server.wait(60) == 0
                    assert store.find(["a"]) == ["disk"] and not store.stats()["memory_used"]
                    flood(store)
                    assert view == value(1, SIZE)
                    old_pool[:] = bytes(len(old_pool))  # A late worker may write anywhere.
                    assert store.find(["flood 79"]) == ["memory"]
                    assert store.get("flood 79") == bytes([80]) * SIZE
        finally:
            old_server.kill()
    assert "begins with an empty pool: it cannot read the old store's" in capfd.readouterr().err


def test_the_new_store_writes_what_a_full_disk_kept_from_the_old_one(path):
    with volume(path.parent.parent / "kv", "size=4m") as folder:
        (folder / "filler").write_bytes(bytes(4 * MIB))
        with serving(path, "--disk-size", "1GB"), Client(server=path) as store:
            assert all(store.put(str(n), value(n)) for n in range(5)) and not store.flush()
            with taking_over(path, "--disk-size", "1GB"):
                assert not store.flush()
                (folder / "filler").unlink()
                until(store.flush)
                assert len(chunk_files(folder)) == 5


def test_a_client_joins_the_next_store_and_tells_of_values_that_the_last_one_lost(path):
    with serving(path, "--disk-size", "0") as server, Client(server=path) as store:
        assert store.put("a", value(1))
        server.kill()
        server.wait()
        with pytest.raises(StoreError, match="cannot reach"):
            store.get("a")
        with serving(path, "--disk-size", "0"):
            assert [store.flush(), store.flush()] == [False, True]
            assert store.put("a", value(1)) and store.get("a") == value(1)


def test_a_new_server_that_dies_first_leaves_the_store_serving(path):
    with serving(path) as server, Client(server=path) as store:
        assert store.put("a", value(1))
        server.send_signal(signal.SIGSTOP)
        until(lambda: server_of(store).status() == "stopped")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as new:
            new.connect(handoff.address_of(str(path)))
        server.send_signal(signal.SIGCONT)
        until(lambda: store.stats().get("failed_successions"))
        assert store.get("a") == value(1)


def test_a_new_server_that_dies_with_the_pool_costs_only_the_hits_in_memory(path):
    code = "import sys, ucm.store.features.handoff as s; assert s.request(sys.argv[1]).snapshot"
    with serving(path) as server:
        with Client(server=path) as store:
            assert store.put("a", value(1))
        subprocess.run([sys.executable, "-c", code, path], check=True)
        assert server.wait(60) == 0
    with taking_over(path), Client(server=path) as store:
        assert store.find(["a"]) == ["disk"] and store.get("a") == value(1)


def test_a_port_that_is_taken_does_not_cost_the_pool(path):
    with (
        serving(path, "--disk-size", "0"),
        socket.create_server(("127.0.0.1", free_port())) as other,
    ):
        with Client(server=path) as store:
            assert store.put("a", value(1))
        port = other.getsockname()[1]
        with (
            taking_over(path, "--disk-size", "0", "--metrics", str(port)),
            Client(server=path) as store,
        ):
            assert store.get("a") == value(1)
            other.close()
            until(lambda: probe(port, "/readyz") == "ok")


def test_without_room_for_two_pools_a_store_is_alive_and_waits_until_the_old_one_goes(path):
    limited = "from ucm.store import host; host.memory_limit = lambda: 100 << 20\n"
    limited += "from ucm.cli import main; main()"
    port = free_port()
    with serving(path) as server, closing(Client(server=path)) as old:
        server.kill()
        server.wait()
        arguments = command(path, "--metrics", str(port), "--cpu-size", "32MiB")[3:]
        with subprocess.Popen(
            [sys.executable, "-c", limited, *arguments], stderr=subprocess.PIPE
        ) as new:
            try:
                assert any(b"no room for its pool" in line for line in new.stderr)
                assert (probe(port, "/healthz"), probe(port, "/readyz")) == (
                    "starting",
                    "503 starting",
                )
                old.close()
                until(lambda: probe(port, "/readyz") == "ok")
            finally:
                new.kill()


def test_a_lower_tier_that_is_down_fails_no_probe(path):
    port = free_port()
    url = f"valkey://127.0.0.1:{free_port()}"
    with serving(path, "--metrics", str(port), "--remote-url", url):
        until(lambda: 'tier="remote"} 0.0' in fetch(port, "/metrics").split("ucm_tier_up{", 1)[1])
        with Client(server=path) as store:
            until(lambda: store.stats().get("remote_outages"))
        assert probe(port, "/healthz") == probe(port, "/readyz") == "ok"


def test_a_loop_that_has_stopped_turning_fails_both():
    answers = []
    own = probes.Probes.__new__(probes.Probes)
    own.server = SimpleNamespace(stepped_at=-probes.STUCK_SECONDS, stopping=False)
    for name in ("/healthz", "/readyz"):
        assert own._answer({"PATH_INFO": name}, lambda status, _: answers.append(status)) == [
            b"stuck\n"
        ]
    assert answers == ["503 Service Unavailable"] * 2
