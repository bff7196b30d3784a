"""A file is read once for all the processes and containers that can safely recognise it."""

import hashlib
import multiprocessing
import os
import signal
import time

import pytest

from tests.waiting import until
from ucm.cli import main
from ucm.connector.keys import file_digests, memos
from ucm.connector.keys.file_digests import digest_files, stamp
from ucm.connector.keys.hashing import field
from ucm.settings import Settings
from ucm.store.core.disk.files import ChunkFiles

SIZE = 1 << 20
UNSAMPLED = 30_000  # An offset between the pages that are read to recognise a file.


class Host:
    """Weight files, a volume for the disk tier, and processes that log each file they read."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self._log = folder, monkeypatch, folder / "reads"
        self.settings = Settings(disk_path=(str(folder / "volume"),))
        self.processes = []
        self.while_reading = lambda progress: None
        self._log.touch()
        read_whole = file_digests._read_whole

        def logged(file, progress):
            with self._log.open("a") as log:
                print(os.path.basename(file.path), file=log)
            self.while_reading(progress)
            return read_whole(file, progress)

        monkeypatch.setattr(file_digests, "_read_whole", logged)
        monkeypatch.setattr(file_digests, "SETTLE_NS", 0)
        self.new_container()

    def new_container(self):
        self._monkeypatch.setenv("XDG_CACHE_HOME", str(self.folder / os.urandom(8).hex()))

    def write(self, name="weights", data=None):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data or os.urandom(SIZE))
        while not stamp(path).changed_ns % 1_000_000:  # By chance, it looks like a coarse clock's.
            path.touch()
        return path

    def digest(self, *paths):
        return digest_files(
            [file_digests.stamp(path) for path in paths], memos.shared_folder(self.settings)
        )

    def start(self, *paths, while_reading=lambda progress: None):
        """Its exit code says whether it got the right digest."""

        def run():
            self.while_reading = while_reading
            os._exit(self.digest(*paths) != expected(*paths))

        self.processes.append(multiprocessing.get_context("fork").Process(target=run))
        self.processes[-1].start()
        return self.processes[-1]

    def report_stamps(self, **fields):
        """As another mount, or another host's file system, would."""
        self._monkeypatch.setattr(file_digests, "stamp", lambda p: stamp(p)._replace(**fields))

    @property
    def reads(self):
        return sorted(self._log.read_text().split())


@pytest.fixture
def host(tmp_path, monkeypatch):
    yield (host := Host(tmp_path, monkeypatch))
    for process in host.processes:
        process.kill()
        process.join()


def expected(*paths):
    named = [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in sorted(paths)]
    return hashlib.sha256(
        b"".join(field("name", n) + field("sha256", d) for n, d in named)
    ).hexdigest()


def succeeds(process):
    process.join(60)
    return process.exitcode == 0


def differing_at(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


@pytest.mark.parametrize("sharing", ["home", "volume", "socket"])
def test_processes_that_start_together_read_each_file_once(host, sharing):
    paths = [host.write(f"shard-{n}") for n in range(9)]
    others = {"home": Settings(), "socket": Settings(server=str(host.folder / "ucm.sock"))}
    host.settings = others.get(sharing, host.settings)
    for _ in range(4):
        if sharing != "home":
            host.new_container()
        host.start(*paths, while_reading=lambda _: time.sleep(0.1))
    assert all(map(succeeds, host.processes))
    assert host.reads == [path.name for path in paths]


def test_the_lock_of_a_killed_reader_is_free_at_once(host, monkeypatch):
    monkeypatch.setattr(memos, "STALL_SECONDS", 3600)
    killed = host.start(path := host.write(), while_reading=lambda _: signal.pause())
    until(lambda: host.reads)
    waiter = host.start(path)
    killed.kill()
    assert succeeds(waiter)


def test_a_frozen_reader_is_left_behind_and_does_no_harm_when_it_thaws(host, monkeypatch):
    monkeypatch.setattr(memos, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(file_digests, "PROGRESS_SECONDS", 0)
    path = host.write()
    frozen = host.start(path, while_reading=lambda _: signal.raise_signal(signal.SIGSTOP))
    os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)
    assert succeeds(host.start(path))
    assert host.digest(path) == expected(path)
    os.kill(frozen.pid, signal.SIGCONT)
    assert succeeds(frozen)
    host.new_container()
    assert host.digest(path) == expected(path) and len(host.reads) == 2


def test_a_slow_reader_is_waited_for_while_it_makes_progress(host, monkeypatch):
    def slowly(progress):
        for size in range(60):
            progress(size)
            time.sleep(0.05)

    monkeypatch.setattr(memos, "STALL_SECONDS", 2)
    host.start(path := host.write(), while_reading=slowly)
    until(lambda: host.reads)
    assert host.digest(path) == expected(path) and len(host.reads) == 1


def test_a_reader_shows_its_progress(host, monkeypatch):
    monkeypatch.setattr(file_digests, "PROGRESS_SECONDS", 0)
    shown = []
    file_digests._read_whole(stamp(host.write(data=bytes(9 << 20))), shown.append)
    assert shown == [4 << 20, 8 << 20, 9 << 20]


def test_a_fresh_container_reads_nothing_wherever_it_mounts_the_volumes(host):
    digest = host.digest(host.write("models/weights"))
    host.new_container()
    (host.folder / "models").rename(host.folder / "mounted")
    host.settings = Settings(disk_path=(str((host.folder / "volume").rename(host.folder / "kv")),))
    host.report_stamps(device=12345)
    assert host.digest(host.folder / "mounted/weights") == digest and len(host.reads) == 1


def test_a_new_volume_learns_what_the_container_knows(host):
    digest = host.digest(path := host.write())
    host.settings = Settings(disk_path=(str(host.folder / "new volume"),))
    assert host.digest(path) == digest
    host.new_container()
    assert host.digest(path) == digest and len(host.reads) == 1


def test_an_edit_shows_though_size_and_modification_time_stay(host):
    digest, before = host.digest(path := host.write()), path.stat()
    time.sleep(0.02)  # A tick of the file system's clock.
    path.write_bytes(differing_at(path.read_bytes(), UNSAMPLED))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert host.digest(path) == expected(path) != digest


@pytest.mark.parametrize(
    ("changed_ns", "offset"),
    [
        pytest.param((1_000_000_001, 1_000_000_002), UNSAMPLED, id="another change time"),
        pytest.param((1_000_000_001, 1_000_000_001), SIZE - 1, id="another sampled page"),
        pytest.param((0, 0), UNSAMPLED, id="an image's one time"),
        pytest.param((7_000_000_000, 7_000_000_000), UNSAMPLED, id="a clock of whole seconds"),
    ],
)
@pytest.mark.parametrize("shares", ["volume", "home"])
def test_another_hosts_file_is_not_taken_for_this_one(
    host, monkeypatch, changed_ns, offset, shares
):
    """Both have the same path, device, inode, size and modification time."""
    data = os.urandom(SIZE)
    for number, content in enumerate([data, differing_at(data, offset)]):
        monkeypatch.setattr("socket.gethostname", lambda number=number: f"host {number}")
        if shares == "volume":
            host.new_container()
        host.report_stamps(inode=1, modified_ns=0, changed_ns=changed_ns[number])
        path = host.write(data=content)
        assert host.digest(path) == host.digest(path) == expected(path)
    assert len(host.reads) == 2


def test_a_damaged_memo_is_not_believed_and_is_written_again(host):
    digest = host.digest(path := host.write())
    for memo in host.folder.rglob("digests/*"):
        memo.write_bytes(b"\xff" + memo.read_bytes()[1:] + b"more")
    assert host.digest(path) == host.digest(path) == digest and len(host.reads) == 2


def test_a_file_that_has_just_been_written_is_not_remembered(host, monkeypatch):
    monkeypatch.setattr(file_digests, "SETTLE_NS", 60 * 10**9)
    assert host.digest(path := host.write()) == expected(path)
    assert not list(host.folder.rglob("digests"))


def test_a_folder_keeps_a_bounded_number_of_memos(host, monkeypatch):
    monkeypatch.setattr(memos, "MAX_MEMOS", 3)
    for number in range(5):
        host.digest(host.write(str(number)))
    assert len(list((host.folder / "volume/digests").iterdir())) == 3


def test_without_a_usable_volume_the_home_folder_keeps_the_digests(host):
    (host.folder / "volume").write_text("not a folder")
    assert host.digest(path := host.write()) == host.digest(path) == expected(path)
    assert len(host.reads) == 1


def test_a_volume_that_hangs_is_left_out(host, monkeypatch):
    monkeypatch.setattr(memos, "ANSWER_SECONDS", 0.2)
    host.digest(path := host.write())
    (memo,) = (host.folder / "volume/digests").iterdir()
    memo.unlink()
    os.mkfifo(memo)  # Opening it blocks, as on a mount that hangs.
    host.new_container()
    assert succeeds(host.start(path))


def test_another_users_folder_beside_the_socket_is_not_believed(host, monkeypatch):
    host.settings = Settings(server=str(host.folder / "ucm.sock"))
    host.digest(path := host.write())
    host.new_container()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert host.digest(path) == expected(path) and len(host.reads) == 2


def test_the_disk_tier_and_its_commands_leave_the_digests_alone(host, monkeypatch):
    monkeypatch.setattr("ucm.store.handshake.find_servers", list)  # No store of another test's.
    host.digest(path := host.write())
    (volume,) = host.settings.disk_path
    assert not list(ChunkFiles([volume]).scan())
    for command in (["ls"], ["verify"], ["clear", "--yes"]):
        assert not main([*command, "--disk-path", volume])
    host.new_container()
    assert host.digest(path) == expected(path) and len(host.reads) == 1
