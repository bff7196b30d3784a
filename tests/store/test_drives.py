"""The number of reads and writes under way follows the drives."""

import os
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.waiting import until
from ucm.settings import Settings
from ucm.store.config import Tiers, size_tiers
from ucm.store.core.disk import drives
from ucm.store.core.disk.files import DEPTH
from ucm.store.server.service import Service

# Each device has its number, its folder in /sys/devices, and the devices that it is made of.
DEVICES = {
    "nvme0": ((259, 0), "pci/nvme0n1", []),
    "nvme0 part 1": ((259, 1), "pci/nvme0n1/nvme0n1p1", []),
    "nvme0 part 2": ((259, 2), "pci/nvme0n1/nvme0n1p2", []),
    "nvme1": ((259, 3), "pci/nvme1n1", []),
    "nvme2": ((259, 4), "pci/nvme2n1", []),
    "raid": ((9, 0), "virtual/md0", ["nvme0 part 2", "nvme1"]),
    "raid part 1": ((259, 5), "virtual/md0/md0p1", []),
    "volume": ((253, 0), "virtual/dm-0", ["raid", "nvme2"]),
}
NUMBERS = {name: number for name, (number, _, _) in DEVICES.items()} | {"nfs": (0, 52)}


@pytest.mark.parametrize(
    "folders, count",
    [
        (["nvme0 part 1"], 1),
        (["nvme0 part 1", "nvme0 part 2", "nvme0 part 2"], 1),
        (["nvme0 part 1", "nvme1", "nvme2"], 3),
        (["raid"], 2),
        (["raid part 1"], 2),
        (["volume", "nvme0 part 1"], 3),
        (["nfs", "nfs", "nvme1"], 2),
    ],
)
def test_each_drive_under_the_folders_counts_once(folders, count, tmp_path, monkeypatch):
    """The tree is laid out as Linux lays out /sys."""
    (tmp_path / "block").mkdir()
    for name, ((major, minor), path, members) in DEVICES.items():
        device = tmp_path / path
        device.mkdir(parents=True)
        (tmp_path / f"block/{major}:{minor}").symlink_to(device)
        if "part" in name:
            (device / "partition").write_text("1\n")
        else:
            (device / "slaves").mkdir()
        for member in members:
            target = tmp_path / DEVICES[member][1]
            (device / "slaves" / target.name).symlink_to(target)

    def stat(folder):
        return SimpleNamespace(st_dev=os.makedev(*NUMBERS[folder]))

    monkeypatch.setattr(drives, "BLOCK_DEVICES", tmp_path / "block")
    monkeypatch.setattr(drives, "os", SimpleNamespace(stat=stat, major=os.major, minor=os.minor))
    assert drives.count_drives(folders) == count


def test_two_folders_on_one_volume_have_the_drives_of_one(tmp_path):
    folders = (str(tmp_path / "a"), str(tmp_path / "b"))
    tiers = size_tiers(Settings(cpu_size=1 << 20, disk_path=folders))
    assert tiers.drives == drives.count_drives([tmp_path]) >= 1
    assert drives.count_drives([*folders, "/dev/shm"]) == tiers.drives + 1


@pytest.mark.parametrize("count", [1, 8])
def test_each_drive_gets_its_reads_at_the_same_time(count, tmp_path, monkeypatch):
    def transfer(*arguments, **options):
        began.append(True)
        assert thaw.wait(60)

    began = []
    thaw = threading.Event()
    monkeypatch.setattr("ucm.store.core.disk.files.TURN_SECONDS", None)
    disk = Service(Tiers(64 << 20, (str(tmp_path),), 1 << 30, drives=count), lambda: None).disk
    disk.files._transfer = transfer  # Threads of an earlier test's store may still be reading.
    key = bytes(32)
    file = Path(disk.files.path(key))
    file.parent.mkdir(parents=True)
    file.write_bytes(bytes(8192))
    try:
        for _ in range(200):
            disk.read(key, memoryview(bytearray(8192)), lambda header: None, lambda: None)
        until(lambda: len(began) >= count * DEPTH)
        assert len(began) == count * DEPTH and disk.jobs.writes_beside_reads == count
    finally:
        thaw.set()


def test_more_drives_take_no_longer_to_count_as_hanging(tmp_path):
    def seconds_for_full_queues(count):
        tiers = Tiers(64 << 20, (str(tmp_path),), 1 << 30, drives=count)
        jobs = Service(tiers, lambda: None).disk.jobs
        return jobs.threads["write"] * (32 << 20) / jobs.slowest_rate

    assert seconds_for_full_queues(16) <= seconds_for_full_queues(1)
