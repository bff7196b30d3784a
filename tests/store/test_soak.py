"""A short form of `benchmarks.soak`."""

import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from benchmarks.soak.__main__ import soak
from benchmarks.soak.rig import Rig
from benchmarks.soak.traffic import Count
from tests.waiting import settles_at, until
from ucm.store import chunk
from ucm.store.core.disk.files import read_start

pytestmark = pytest.mark.slow


def pools_of(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:" in line}


def sockets_of(pid):
    return len(psutil.Process(pid).net_connections("unix"))


@pytest.mark.extended
def test_every_byte_is_right_and_nothing_is_left_behind():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Rig(Path(folder), seed=1, protected=True)) as rig,
    ):
        rig.store.stats()  # Its own sockets are open by now.
        sockets = sockets_of(rig.server.pid)
        rig.start_clients()
        until(lambda: rig.count(Count.DISK))
        soak(rig, rounds=2, seconds=1.5)
        with rig.full_disk():
            until(lambda: rig.store.stats().get("write_errors"))
        hits = rig.count(Count.DISK), rig.count(Count.MEMORY)
        until(lambda: rig.count(Count.DISK) > hits[0] and rig.count(Count.MEMORY) > hits[1])
        assert len(pools_of(rig.clients[0].pid)) == 1

        rig.stop_clients()
        assert not rig.count(Count.WRONG)
        # No lease or reservation of a dead client is left, or this would find no room.
        until(lambda: rig.store.put("large", bytes(47 << 20)))
        until(rig.store.flush)
        assert not list(Path(folder).rglob("*.tmp"))
        assert any(chunk.is_compressed(read_start(file)) for file in Path(folder).rglob("*.ucm"))
        settles_at(lambda: sockets_of(rig.server.pid), sockets)
