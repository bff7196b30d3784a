"""Runs `ucm serve` as a process."""

import subprocess
import sys
from contextlib import contextmanager

from tests.waiting import until
from ucm.store import Client


def command(path, *arguments):
    """The command for a small store with its socket at `path`, and its disk two folders above."""
    sizes = ["--cpu-size", "64MiB", "--disk-path", path.parent.parent / "kv"]
    return [sys.executable, "-m", "ucm", "serve", "--server", path, *sizes, *arguments]


@contextmanager
def serving(path, *arguments):
    """Yields the store's process once a client can connect to it, and kills it afterwards."""

    def accepts_a_client():
        Client(server=path).close()
        return True

    with subprocess.Popen(command(path, *arguments)) as server:
        try:
            until(accepts_a_client)
            yield server
        finally:
            server.kill()
