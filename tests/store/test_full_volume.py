"""A volume that fills before `disk_size` is reached."""

import pytest

from tests.mounts import volume
from tests.store.clients import MIB, chunk_files, size_on_disk, value
from ucm.store import Client
from ucm.store.core.disk.scanner import RETRY_SECONDS


@pytest.mark.parametrize("options", ["size=6m", "nr_inodes=300"], ids=["bytes", "inodes"])
def test_old_chunks_make_way_and_room_that_comes_back_is_used(tmp_path, options):
    with volume(tmp_path / "small", options) as folder:
        for shard in range(256):
            (folder / f"v1/{shard:02x}").mkdir(parents=True)
        others = [folder / f"other {number}" for number in range(15)]
        for file in others:
            file.write_bytes(bytes(200_000))
        settings = {"cpu_size": "32MiB", "disk_path": folder, "disk_size": "1GiB"}
        with Client(**settings) as store:
            for number in range(60):
                assert store.put(str(number), value(number))
                if number % 5 == 0:
                    assert store.flush()
            assert store.flush() and store.stats()["full_volumes"]
        with Client(**settings) as store:
            assert store.find(["0", "59"]) == [None, "disk"] and size_on_disk(folder) > 1.5 * MIB
            assert all(store.put(f"new {n}", value(n)) and store.flush() for n in range(10))
            before = set(chunk_files(folder))
            for file in others:
                file.unlink()
            assert all(store.put(f"last {n}", value(n)) for n in range(10)) and store.flush()
            assert before < set(chunk_files(folder))


def test_where_evicting_frees_nothing_each_try_costs_one_chunk(store, tmp_path):
    both = store(pool=40, disk=400)
    for name in "abcde":
        both.request(name, 20)
    both.world.writes_fail_until = both.world.time + 20
    both.request("new", 10)
    both.world.run_for(30)
    assert both.connection.wait(both.connection.flush(), 10)
    # The first round evicts a chunk for each write that has failed, and a hundredth of the tier.
    first_round = 10 + 1
    tries = 20 / RETRY_SECONDS + 1
    assert len(chunk_files(tmp_path)) >= 110 - first_round - tries
