"""The store as a program meets it: a real server process, real sockets and real files."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import zmq

from tests import systems
from tests.hanging import hang
from tests.store.clients import DAMAGE, MIB, chunk_files, server_of, size_on_disk, value
from tests.waiting import until
from ucm.bench.private_store import await_exit
from ucm.store import Client, StoreError, connection, handshake, messages, protocol
from ucm.store.config import Tiers
from ucm.store.connection import Connection, Wire


@pytest.fixture
def start(tmp_path):
    """Starts a `Client` on the folder `start.folder`. With `scanned`, it awaits the first scan."""

    def start(scanned=False, **settings):
        store = Client(**{"cpu_size": "8MiB", "disk_path": str(tmp_path / "kv é"), **settings})
        if scanned:
            until(lambda: store._ask(messages.Locate([])) is not None)
        return store

    start.folder = tmp_path / "kv é"
    return start


def test_values_come_from_memory_and_after_a_restart_from_disk(start):
    values = {"empty": b"", "odd": value(1, 4097), b"\xff/../bytes": value(2)}
    with start() as store:
        assert all(store.put(key, data) for key, data in values.items())
        assert store.find([*values, "other"]) == ["memory"] * 3 + [None]
        assert {key: store.get(key) for key in values} == values
    with start() as store:
        assert store.find([*values, "other"]) == ["disk"] * 3 + [None]
        with store.lease(["other", *values]) as views:
            assert views == [None, *values.values()]
    with start(namespace="another") as store:
        assert store.find(list(values)) == [None] * 3


def test_saves_reach_the_disk_unasked_and_only_their_owner_can_read_them(start):
    with start() as store:
        store.put("key", value(1))
        until(lambda: chunk_files(start.folder))
        # Check while the server runs, because it may remove its note as it ends.
        paths = [start.folder, *start.folder.rglob("*")]
        assert {path.stat().st_mode & 0o077 for path in paths} == {0}


def test_a_leased_value_outlasts_a_flood_and_the_rest_is_evicted(start):
    with start(disk_size=0) as store:
        store.put("leased", value(0))
        store.put("idle", value(1))
        with store.lease(["leased"]) as (view,):
            assert all(store.put(str(n), value(n)) for n in range(100))
            assert view == value(0)
        assert store.find(["idle", "99"]) == [None, "memory"]
        assert not store.put("larger than the pool", bytes(9 * MIB))
        assert store.stats()["memory_held"] == 0


def test_put_refuses_what_get_could_not_return(start):
    with start(cpu_size="16MiB", disk_size=0) as store:
        largest = value(1, 12 * MIB - 4096)
        assert not store.put("too large", largest + b"x") and store.find(["too large"]) == [None]
        assert store.put("largest", largest) and store.get("largest") == largest


def test_flush_tells_of_a_value_that_the_quota_has_no_room_for(start):
    with start(disk_size="1MiB") as store:
        assert store.put("fits", value(1)) and store.flush()
        assert store.put("too large", value(2, 2 * MIB)) and not store.flush()
        assert store.put("fits too", value(3)) and store.flush()
    assert len(chunk_files(start.folder)) == 2


def test_a_lease_larger_than_the_pool_is_shortened(start):
    keys = [str(n) for n in range(12)]
    with start(scanned=True) as store:
        assert all(store.put(key, value(int(key), MIB - 4096)) for key in keys)
        store.flush()
        with store.lease(keys) as views:
            assert views == [value(n, MIB - 4096) for n in range(6)] + [None] * 6


@pytest.mark.parametrize("when", ["stopped", "running"])
@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(how, when, start, capfd):
    def damage():
        files = chunk_files(start.folder)
        contents = [file.read_bytes() for file in files]
        for file, data, other in zip(files, contents, reversed(contents), strict=True):
            if DAMAGE[how]:
                file.write_bytes(DAMAGE[how](data, other))
            else:
                file.unlink()

    with start() as store:
        assert store.put("a", value(1)) and store.put("b", value(2))
    if when == "stopped":
        damage()
    with start(scanned=True) as store:
        if when == "running":
            assert store.find(["a", "b"]) == ["disk", "disk"]
            damage()
        assert (store.get("a"), store.get("b")) == (None, None)
        if (how, when) != ("deleted", "stopped"):
            assert store.stats()["read_errors" if how == "deleted" else "damaged_chunks"] == 2
            assert capfd.readouterr().err.count("UCM recomputes") == 1
        assert store.put("a", value(1)) and store.put("b", value(2))
    with start() as store:
        assert (store.get("a"), store.get("b")) == (value(1), value(2))


@pytest.mark.slow
def test_the_quota_holds_in_a_burst_and_across_restarts_and_spares_other_files(start):
    size = partial(size_on_disk, start.folder)
    theirs = [start.folder / name for name in ("notes.txt", "v1/00/thesis.ucm", "v1/00/a.tmp")]
    theirs[1].parent.mkdir(parents=True)
    for file in theirs:
        file.write_text("mine")
    for life in range(2):
        with start(disk_size="10MiB") as store:
            for n in range(150):
                assert store.put(f"{life} {n}", value(n))
                assert size() <= 11 * MIB
        assert 9 * MIB < size() <= 10 * MIB + 4
    with start(disk_size="2MiB") as store:
        until(lambda: size() <= 2 * MIB)
        assert store.find(["1 149", "1 110"]) == ["disk", None]
    assert [file.read_text() for file in theirs] == ["mine"] * 3


def test_chunks_stripe_over_folders_and_survive_a_change_of_the_list(start, tmp_path):
    first, second, third = (str(tmp_path / name) for name in "abc")
    keys = [str(n) for n in range(30)]
    with start(disk_path=[first, second]) as store:
        assert all(store.put(key, key.encode()) for key in keys)
    assert chunk_files(first) and chunk_files(second)
    with start(disk_path=[third, second, first]) as store:
        until(lambda: store.stats()["disk_used"] == 30 * 8192)
        assert [store.get(key) for key in keys] == [key.encode() for key in keys]


def test_a_removed_folder_comes_back(start):
    with start() as store:
        assert store.put("a", value(1)) and store.flush()
        start.folder.rename(start.folder.with_name("gone"))
        assert store.put("b", value(2)) and store.flush()
    with start() as store:
        assert store.get("b") == value(2)


def test_a_folder_that_takes_no_writes_costs_no_memory_hit_and_catches_up(start, capfd):
    with start() as store:
        (start.folder / "v1").mkdir(exist_ok=True)
        shards = [start.folder / f"v1/{n:02x}" for n in range(256)]
        for shard in shards:
            shard.touch()  # Unlike permissions, a file in a folder's place stops root too.
        assert store.put("a", value(1))
        until(lambda: store.stats().get("write_errors"))
        assert not store.flush() and store.get("a") == value(1)
        for shard in shards:
            shard.unlink()
        until(store.flush)
    assert capfd.readouterr().err.count("cannot save to disk") == 1
    with start() as store:
        assert store.find(["a"]) == ["disk"]


@pytest.mark.slow
def test_a_read_that_hangs_is_a_miss_and_the_disk_comes_back(start, capfd):
    with start() as store:
        assert store.put("hangs", b"") and store.flush()
        (file,) = chunk_files(start.folder)
        assert store.put("fine", value(1))
    with start(load_timeout=60) as store:
        until(lambda: store.stats()["disk_used"] > 200_000)
        hang(file)
        assert store.get("hangs") is None
        assert store.stats()["disk_hangs"] == 1 and store.find(["fine"]) == [None]
        assert store.put("meanwhile", b"x") and store.get("meanwhile") == b"x"
        until(lambda: store.get("fine") == value(1))
        os.close(os.open(file, os.O_WRONLY))
        until(lambda: store.stats()["memory_held"] == 0)
    assert capfd.readouterr().err.count("leaves the disk out") == 1


def test_a_frozen_server_is_an_error_until_it_goes_on(start, monkeypatch):
    monkeypatch.setattr(connection, "KILL_SECONDS", 600)
    with start() as store:
        store.put("a", b"x")
        server_of(store).suspend()
        with pytest.raises(StoreError, match="does not answer"):
            store.get("a")
        server_of(store).resume()
        until(lambda: store._connection.poll() or not store._connection.silent)
        assert store.get("a") == b"x"


def test_a_server_that_stays_frozen_is_killed(start, monkeypatch):
    monkeypatch.setattr(connection, "KILL_SECONDS", 0.5)
    with start() as store:
        server = server_of(store)
        server.suspend()
        with pytest.raises(StoreError):
            store.get("a")
        await_exit(server)


WRITER = """
import os, sys
from ucm.store import Client
store = Client(cpu_size="64MiB", disk_path=sys.argv[1], disk_size="200MiB")
print(store._connection.wire._member.server_pid, flush=True)
for n in range(100_000):
    store.put(str(n), n.to_bytes(4, "big") * 1_000_000)
"""


@pytest.mark.parametrize("victim", ["client", "server"])
def test_kill_9_leaves_nothing_behind_and_no_half_chunk(victim, start):
    def traces():
        sockets = [line for line in Path("/proc/net/unix").read_text().split() if "@ucm-" in line]
        return {*sockets, *(name for name in os.listdir("/dev/shm") if "ucm" in name)}

    before = traces()
    command = [sys.executable, "-c", WRITER, start.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as writer:
        server = psutil.Process(int(writer.stdout.readline()))
        until(lambda: len(chunk_files(start.folder)) > 3)
        os.kill(writer.pid if victim == "client" else server.pid, signal.SIGKILL)
        await_exit(server)
    assert traces() <= before
    Path(f"{chunk_files(start.folder)[0]}.0123456789abcdef.tmp").write_bytes(b"half")
    with start() as store:
        until(lambda: not list(start.folder.rglob("*.tmp")))
        found = [n for n, tier in enumerate(store.find([str(n) for n in range(2000)])) if tier]
        assert len(found) == len(chunk_files(start.folder))
        assert all(store.get(str(n)) == n.to_bytes(4, "big") * 1_000_000 for n in found)


def test_clients_at_one_address_share_a_server_and_holds_end_with_their_session():
    address, tiers = handshake.address_of(f"test-{os.getpid()}"), Tiers(MIB, (), 0)
    first = Connection(Wire(address, tiers))
    second = Connection(Wire(address, tiers))
    assert first.wire.ticket.endpoint == second.wire.ticket.endpoint

    def held():
        return second.wait(second.ask(messages.Stats()), 10)["memory_held"]

    def members():
        """Count the processes' sockets that the server has open. One more is its listener."""
        sockets = psutil.Process(second.wire._member.server_pid).net_connections("unix")
        return sum(each.type == socket.SOCK_SEQPACKET for each in sockets) - 1

    first.wait(first.reserve([], [(bytes(32), 100, b"")], False), 10)
    worker = handshake.join(address, first.wire.ticket.token)
    assert members() == 3
    first.close()
    until(lambda: members() == 2)  # The server has seen the first client go.
    assert held() == 8192  # The worker may still be writing.
    worker.close()
    until(lambda: held() == 0)
    assert second.wait(second.find([bytes(32)]), 10).tiers == bytes([protocol.Tier.ABSENT])
    second.close()


def test_the_server_opens_no_port_and_ignores_who_has_no_token(start):
    with start() as store, zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.setsockopt(zmq.LINGER, 0)
        stranger.connect(handshake.calls_address("\0", store._connection.wire.ticket.endpoint))
        stranger.send(protocol.encode(1, "stats"))
        assert not stranger.poll(500)
        assert store.put("a", b"x")
        assert server_of(store).net_connections("inet") == []


def test_the_example_runs_without_torch_or_vllm(tmp_path):
    example = Path(__file__).parents[2] / "examples/store_client.py"
    block = "import runpy, sys; sys.modules.update(torch=None, vllm=None, numpy=None); "
    command = [sys.executable, "-c", block + f"runpy.run_path({str(example)!r})", tmp_path]
    outputs = [subprocess.check_output(command, text=True) for _ in range(2)]
    assert outputs == ["stored\n", "from disk: b'hello'\n"]


PUT_AND_GET = """
from ucm.store import Client
with Client(cpu_size="8MiB", disk_size=0) as store:
    assert store.put("a", b"x") and store.get("a") == b"x"
"""
FAKE_OLD_C_LIBRARY = """
import fcntl, os, re
for module in (os, fcntl):
    for name in re.findall(r"\\w*(?:SEAL|MFD|memfd)\\w*", " ".join(vars(module))):
        delattr(module, name)
"""


def test_it_starts_on_a_python_that_was_built_without_memfd(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAKE_OLD_C_LIBRARY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    check = "import os; assert not hasattr(os, 'memfd_create')"
    subprocess.run([sys.executable, "-c", check + PUT_AND_GET], check=True)


@pytest.mark.slow
def test_it_starts_on_conda_forges_python():
    libraries = ["cachetools", "inotify_simple", "msgspec", "pyzmq", "python-xxhash", "zstandard"]
    python = systems.conda("python", "python=3.12", *libraries) / "python"
    subprocess.run([python, "-c", PUT_AND_GET], cwd=Path(__file__).parents[2], check=True)


def test_the_working_folder_shadows_no_module(start, tmp_path, monkeypatch):
    for name in ("secrets", "runpy", "zmq", "ucm"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    with start() as store:
        assert store.put("a", b"x") and store.get("a") == b"x"
