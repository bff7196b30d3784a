"""Cgroups for a test, within this process's own."""

import os
from pathlib import Path

from tests.waiting import until

CGROUPS = Path("/sys/fs/cgroup")


def places():
    """Where to make one, by controller. Version 2 has one place, under ""."""
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return {c: Path(f"{CGROUPS}/{c}{own}", f"ucm-test-{os.getpid()}") for _, c, own in lines}


def remove(group):
    """With those within it, once their processes have ended."""

    def attempt():
        for folder, _, _ in os.walk(group, topdown=False):
            os.rmdir(folder)
        return True

    until(attempt)
