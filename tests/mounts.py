"""Real volumes, which can fill and turn read-only."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def volume(folder, options="size=64m"):
    """Mounts a tmpfs on `folder` meanwhile. It skips the test if this user may not mount."""
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "ucm-test", folder]).returncode:
        pytest.skip("it needs the right to mount")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def remount(folder, options):
    subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)
