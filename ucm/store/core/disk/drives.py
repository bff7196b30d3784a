"""Counts the drives under the disk tier's folders, from what Linux says in /sys."""

import os
from collections.abc import Iterable
from pathlib import Path

BLOCK_DEVICES = Path("/sys/dev/block")  # It has a link for each device, named `MAJOR:MINOR`.


def count_drives(folders: Iterable[str]) -> int:
    """Return how many drives hold these folders. This blocks, and may hang with a mount.

    A RAID array or a logical volume counts as the drives under it. A file system that names no
    block device, such as NFS, ZFS or Btrfs, counts as one drive.
    """
    drives: set[Path] = set()
    for folder in folders:
        device = os.stat(folder).st_dev
        drives |= _drives_under(BLOCK_DEVICES / f"{os.major(device)}:{os.minor(device)}")
    return len(drives)


def _drives_under(link: Path) -> set[Path]:
    """Return the folders in /sys of the drives that make up a block device."""
    device = link.resolve()
    if (device / "partition").exists():
        device = device.parent
    members = list(device.glob("slaves/*"))
    if not members:
        return {device}
    return {drive for member in members for drive in _drives_under(member)}
