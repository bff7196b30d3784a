"""Cgroups that a test makes within the cgroups of its own process."""

import os
from pathlib import Path

from tests.waiting import until

CGROUPS = Path("/sys/fs/cgroup")


def places():
    """Return where to make a cgroup, by controller. Version 2 has one place, with the key ""."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return {c: Path(f"{CGROUPS}/{c}{own}", f"ucm-test-{os.getpid()}") for _, c, own in lines}


def remove(group):
    """Remove a cgroup and those within it, as soon as their processes have ended."""

    def attempt():
        for folder, _, _ in os.walk(group, topdown=False):
            os.rmdir(folder)
        return True

    until(attempt)
