"""A `Client` among other programs: in the default folder, in a forked child, and when killed."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.command_line import ucm
from tests.store.clients import MIB, chunk_files, server_of, size_on_disk, value
from tests.store.key_files import OLD, write_keys
from tests.waiting import until
from ucm.bench.private_store import await_exit
from ucm.store import Client, StoreError

POOL = {"cpu_size": "16MiB"}


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ucm"


def fill(store, name):
    assert all(store.put(f"{name} {n}", value(n)) and store.flush() for n in range(20))


def test_a_clients_limits_delete_nothing_of_others_in_the_default_folder(default_folder, tmp_path):
    # With a disk_path, the chunks go into the default folder itself, as an engine's do.
    for key_file in (None, write_keys(tmp_path / "keys", OLD)):
        with Client(**POOL, disk_path=default_folder, key_file=key_file) as store:
            fill(store, "earlier")
    with Client(**POOL) as store:
        fill(store, "unlimited")
    theirs = set(default_folder.rglob("*.ucm"))

    with Client(**POOL, disk_size="2MiB") as store:
        assert store.get("earlier 3") == store.get("unlimited 3") == value(3)
        fill(store, "small")
        assert 1.5 * MIB < size_on_disk(default_folder / f"clients/{2 * MIB}B") <= 2 * MIB
    with Client(**POOL, max_age="1s") as store:
        assert store.put("brief", b"x") and store.flush()
        store.get("earlier 4")
        until(lambda: not chunk_files(default_folder / "clients/1s"))
    assert len(theirs) == 60 and theirs < set(default_folder.rglob("*.ucm"))
    assert {path.stat().st_mode & 0o077 for path in default_folder.glob("clients/**/")} == {0}

    with Client(**POOL) as store:
        assert store.get("earlier 4") == value(4) and store.get("small 19") == value(19)
        ucm("clear", "--yes", "--disk-path", default_folder)
        assert not list(default_folder.rglob("*.ucm")) and store.get("earlier 4") is None


def test_max_age_spares_the_chunks_that_a_store_cannot_read(tmp_path):
    with Client(**POOL, disk_path=tmp_path, key_file=write_keys(tmp_path / "keys", OLD)) as store:
        assert store.put("encrypted", b"x")
    with Client(**POOL, disk_path=tmp_path, max_age="100ms") as store:
        assert store.put("plain", b"x") and store.flush()
        until(lambda: not store.stats()["disk_used"])
    assert len(list(tmp_path.glob("v1-encrypted/*/*.ucm"))) == 1


FORKS = """
import os
from ucm.store import Client, StoreError
with Client(cpu_size="8MiB", disk_size=0) as store:
    assert store.put("a", b"x")
    with store.lease(["a"]) as (view,):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            assert store.stats()["memory_held"] and store.get("a") == view
        else:
            for call in (store.flush, lambda: store.get("a"), lambda: store.put("b", b"")):
                try:
                    call()
                except StoreError as error:
                    print(error)
            with Client(cpu_size="8MiB", disk_size=0) as own:
                assert own.put("b", b"y") and own.get("b") == b"y"
"""


def test_a_forked_child_gets_an_error_and_leaves_its_parents_session_alone():
    output = subprocess.check_output([sys.executable, "-c", FORKS], text=True, timeout=60)
    assert output.count("cannot be used in a forked child") == 3


def test_a_client_of_a_shared_store_refuses_a_max_age_that_would_have_no_effect():
    with pytest.raises(ValueError, match="max_age: with `server`, give it to `ucm serve`"):
        Client(server="absent.sock", max_age="1h")


def test_a_closed_client_raises():
    with Client(**POOL, disk_size=0) as store:
        server = server_of(store)
    await_exit(server)
    with pytest.raises(StoreError):
        store.get("a")
    store.close()


PUTS = """
import sys
from ucm.store import Client
store = Client(cpu_size="64MiB", disk_path=sys.argv[1])
assert all(store.put(str(n), bytes([n]) * 100_000) for n in range(100))
print(store._connection.wire._member.server_pid, flush=True)
input()
"""
SLOW_DISK = """
import os, time
pwrite = os.pwrite
os.pwrite = lambda *arguments: time.sleep(0.05) or pwrite(*arguments)
"""


def test_a_private_store_outlives_the_kill_of_its_programs_whole_tree(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    options["env"] = os.environ | {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", PUTS, tmp_path], **options) as program:
        server = psutil.Process(int(program.stdout.readline()))
        root = psutil.Process(program.pid)
        for process in (*root.children(recursive=True), root):  # vLLM kills its whole tree too.
            process.kill()
    await_exit(server)
    assert len(chunk_files(tmp_path)) == 100
