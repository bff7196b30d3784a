"""Several servers on one folder, as on several hosts."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.store.clients import MIB, chunk_files, server_of, size_on_disk, value
from tests.store.samples import KEY, sample
from tests.waiting import until
from ucm.bench.private_store import await_exit
from ucm.store import Client
from ucm.store.core.disk import notes, peers
from ucm.store.core.disk.files import ChunkFiles
from ucm.store.messages import Find


@pytest.fixture
def hosts(tmp_path):
    """Starts `count` stores on one folder, and returns them once they know of each other."""
    with ExitStack() as stack:

        def start(count, quota="1GiB"):
            settings = {"cpu_size": "8MiB", "disk_path": tmp_path, "disk_size": quota}
            stores = [stack.enter_context(Client(**settings)) for _ in range(count)]
            until(lambda: all(store._ask(Find([])).probes for store in stores))
            return stores

        yield start


def test_each_sees_at_once_what_another_has_written(hosts):
    one, other = hosts(2)
    for n in range(20):
        assert other.get(str(n)) is None
        assert one.put(str(n), value(n)) and one.flush()
        assert other.find([str(n)]) == ["disk"] and other.get(str(n)) == value(n)
        one, other = other, one


@pytest.mark.slow
@pytest.mark.parametrize("writers", [1, 3])
def test_they_keep_one_quota_between_them(hosts, tmp_path, writers):
    stores = hosts(3, "60MiB")

    def write(number):
        most = 0
        for n in range(900 // writers):
            assert stores[number].put(f"{number} {n}", value(1)) and stores[number].flush()
            if n % 10 == 0:
                most = max(most, size_on_disk(tmp_path))
        return most

    with ThreadPoolExecutor() as threads:
        assert max(threads.map(write, range(writers))) <= 66 * MIB
    if writers == 1:
        assert write(2) <= 66 * MIB  # This store has none of the files in its index.
    assert size_on_disk(tmp_path) > 50 * MIB
    assert not any("read_errors" in store.stats() for store in stores)


def test_the_largest_quota_among_live_stores_holds(tmp_path, capfd):
    with Client(cpu_size="8MiB", disk_path=tmp_path, disk_size="1GiB") as large:
        assert all(large.put(str(n), value(n)) for n in range(100)) and large.flush()
        small = Client(cpu_size="8MiB", disk_path=tmp_path, disk_size="5MiB")
        assert small.put("one more", value(1)) and small.flush()
        assert len(chunk_files(tmp_path)) == 101
        assert "differ in disk_size, 5 MiB, 1 GiB" in capfd.readouterr().err
        quotas = [notes.read(str(path)).quota for path in tmp_path.glob("v1/*.server")]
        assert sorted(quotas) == [5 * MIB, 1024 * MIB]
    with small:
        until(lambda: small.stats()["disk_size"] == 5 * MIB)


def test_two_that_write_one_chunk_leave_one_whole_file(hosts, tmp_path):
    stores = hosts(2)
    with ThreadPoolExecutor() as threads:
        for n in range(30):
            assert all(threads.map(lambda store, n=n: store.put(str(n), value(n)), stores))
    assert all(store.flush() for store in stores) and len(chunk_files(tmp_path)) == 30
    (reader,) = hosts(1)
    assert [reader.get(str(n)) for n in range(30)] == [value(n) for n in range(30)]


def test_the_last_server_takes_its_note_away(tmp_path):
    with Client(cpu_size="8MiB", disk_path=tmp_path):
        until(lambda: list(tmp_path.glob("v1/*.server")))
    until(lambda: not list(tmp_path.glob("v1/*.server")))


def test_a_killed_server_is_no_peer_and_its_note_is_removed(tmp_path):
    killed = Client(cpu_size="8MiB", disk_path=tmp_path)
    (note,) = until(lambda: [note for note in tmp_path.glob("v1/*.server") if note.read_text()])
    server = server_of(killed)
    server.kill()
    await_exit(server)
    with Client(cpu_size="8MiB", disk_path=tmp_path) as store:
        until(lambda: not note.exists())
        assert not store._ask(Find([])).probes
    killed.close()


@pytest.mark.parametrize("has_quota", [False, True], ids=["one line", "two padded lines"])
def test_a_note_that_an_earlier_release_has_left_is_removed(tmp_path, has_quota):
    text = f"{8192:21} {time.time_ns() - 3600 * 10**9:21} {7:10} 1"
    if has_quota:
        text = f"{text:99}\n{MIB:21}"
    stale = tmp_path / "0123456789abcdef.server"
    stale.write_text(text + "\n")
    assert notes.read(str(stale)).quota == (MIB if has_quota else None)
    assert not list(notes.live_servers([str(tmp_path)]))
    assert not peers.Peers([str(tmp_path)], MIB).exchange(0).present and not stale.exists()


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_host_with_a_wrong_clock_goes_by_the_file_systems(tmp_path, monkeypatch, hours):
    right = peers.Peers([str(tmp_path)], MIB)
    wrong = peers.Peers([str(tmp_path)], MIB)
    right.exchange(0)
    with monkeypatch.context() as patch:
        clock = SimpleNamespace(time_ns=lambda: time.time_ns() + hours * 3600 * 10**9)
        patch.setattr(notes, "time", clock)
        news = wrong.exchange(7)
    assert news.present and news.skew_ns / 3.6e12 == pytest.approx(-hours, abs=0.01)
    assert right.exchange(0)[:3] == (0, True, True)


class FakeNfs:
    """Stands in for an NFS client. It remembers "no such file" until the folder is opened, and
    the first use of each file finds its handle stale."""

    def __init__(self, patch):
        self.absent = set()  # The paths that are remembered as missing.
        self.used = set()  # The inodes that have been read.
        self.stat = os.stat
        self.open = os.open
        patch.setattr(os, "stat", self._stat)
        patch.setattr(os, "open", self._open)
        patch.setattr(os, "preadv", self._preadv(os.preadv))

    def _stat(self, path, **options):
        if not str(path).endswith(".ucm"):
            return self.stat(path, **options)
        if path in self.absent or not os.access(path, os.F_OK):
            self.absent.add(path)
            raise FileNotFoundError(errno.ENOENT, path)
        return self.stat(path, **options)

    def _open(self, path, *args):
        self.absent = {name for name in self.absent if os.path.dirname(name) != path}
        return self.open(path, *args)

    def _preadv(self, preadv):
        def read(fd, *args):
            inode = os.fstat(fd).st_ino
            if inode not in self.used:
                self.used.add(inode)
                raise OSError(errno.ESTALE, "Stale file handle")
            return preadv(fd, *args)

        return read


def test_a_remembered_absence_and_a_stale_handle_cost_no_hit(tmp_path, monkeypatch):
    reader = ChunkFiles([str(tmp_path)])
    writer = ChunkFiles([str(tmp_path)])
    slot = sample()
    with monkeypatch.context() as patch:
        FakeNfs(patch)
        assert not reader.sizes([KEY])
        writer.write(KEY, slot)
        assert not reader.sizes([KEY]) and reader.look([KEY]) == {KEY: len(slot)}
        assert reader.read(KEY, slot).key == KEY


FAKE_SLOW_FOLDER = """
import os, time
def slowed(call):
    def slow(path, *arguments, **options):
        time.sleep(0.03 if "/v1" in str(path) else 0)
        return call(path, *arguments, **options)
    return slow
for name in ("stat", "utime", "scandir", "listdir"):
    setattr(os, name, slowed(getattr(os, name)))
"""


@pytest.mark.slow
def test_a_folder_that_is_slow_to_list_and_stat_hits_and_is_not_left_out(tmp_path, monkeypatch):
    keys = [str(n) for n in range(200)]
    settings = {"cpu_size": "8MiB", "disk_path": tmp_path}
    with Client(**settings) as store:
        assert all(store.put(key, key.encode()) for key in keys)
    (tmp_path / "sitecustomize.py").write_text(FAKE_SLOW_FOLDER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with Client(**settings, load_timeout=60) as store:
        with store.lease(keys) as views:  # The first scan takes 8 s, and dating these files 6 s.
            assert views == [key.encode() for key in keys]
        assert store.put("meanwhile", b"x") and store.get("meanwhile") == b"x"
        assert store.flush() and "disk_hangs" not in store.stats()
