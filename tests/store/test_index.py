"""The disk's index against a plain model of it, and against files that others delete."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.store.simulated import SLOT
from ucm.store import messages
from ucm.store.core.disk import index as indexes
from ucm.store.core.disk import scanner
from ucm.store.core.disk.files import ChunkFiles, Record
from ucm.store.core.disk.index import Index
from ucm.store.protocol import Tier


@pytest.mark.parametrize("seed", range(4))
def test_it_acts_as_a_sorted_dict_would(seed):
    choose = random.Random(seed)
    index = Index()
    model = {}  # This has the last use and the size of each key.
    keys = [choose.randbytes(32) for _ in range([40, 3000][seed % 2])]
    for used_ns in choose.sample(range(1 << 62), 8000):
        key = choose.choice(keys)
        roll = choose.random()
        if roll < 0.55:
            model[key] = (used_ns, choose.randrange(100))
            assert index.add(key, model[key][1], used_ns)
        elif roll < 0.7:
            assert index.remove(key) == model.pop(key, (0, 0))[1]
        elif roll < 0.97:
            assert index.mark_used([key], [used_ns]) == ({key: used_ns} if key in model else {})
            if key in model:
                model[key] = (used_ns, model[key][1])
        else:
            excess = choose.randrange(400)
            left = excess
            expected = []
            for each in sorted(model, key=model.get):
                if left > 0 and each[0] >= 64:
                    expected.append((each, model[each][1]))
                    left -= model[each][1]
            victims = index.evict(excess, lambda each: each[0] < 64)
            assert victims == (expected if left <= 0 else None)
            for each, _ in victims or ():
                del model[each]
        assert len(index) == len(model)
    assert index.total == sum(size for _, size in model.values())
    assert list(map(index.size, keys)) == [model.get(key, (0, None))[1] for key in keys]


def test_a_scan_that_failed_midway_loses_and_keeps_nothing_wrongly():
    index = Index()
    a, b, c = (bytes([n]) * 32 for n in range(3))
    for key in (a, b, c):
        index.add(key, 1, 0)
    for listed in ([a], [a, b]):
        index.begin_scan([])
        index.begin_batch([])
        index.end_batch([Record(key, 1, 0) for key in listed])
    assert index.sweep(9) and list(index.present([a, b, c])) == [a, b]


def test_a_folder_with_more_files_than_the_index_takes_is_cut_to_that(store, monkeypatch, tmp_path):
    both = store(pool=4, disk=100)
    both.save("a", 12)
    monkeypatch.setattr(indexes, "MAX_CHUNKS", 8)
    both.restart()
    both.save("b", 3)
    assert both.tiers_of("b", 3) == "mmm" and len(list(tmp_path.glob("*/*/*.ucm"))) == 8


@pytest.mark.parametrize("how", ["unlink", "move a folder", "too many to name"])
def test_files_deleted_by_hand_make_room_before_anything_is_evicted(store, tmp_path, how):
    both = store(pool=4, disk=10)
    both.save("old", 5)
    both.save("new", 5)
    shard = tmp_path / "v1" / b"n".hex()
    if how == "move a folder":
        shutil.move(shard, tmp_path / "elsewhere")
    else:
        if how == "too many to name":
            for n in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
                (shard / str(n)).touch()
                (shard / str(n)).unlink()
        for file in shard.iterdir():
            file.unlink()
    both.save("third", 5)
    stats = both.ask(messages.Stats())
    assert (stats["disk_used"], stats["disk_evictions"]) == (10 * SLOT, 0)
    both.restart()
    assert both.tiers_of("old", 5) == both.tiers_of("third", 5) == "ddddd"


def test_a_smaller_quota_deletes_the_oldest_while_saves_go_on(store):
    both = store(pool=4, disk=400)
    for name in "abc":
        both.save(name, 100)
    both.tiers = replace(both.tiers, disk_size=120 * SLOT)
    both.restart()
    both.save("d", 5)
    assert both.cache.lower[Tier.DISK].quota.used == 120 * SLOT
    assert (both.tiers_of("a", 100), both.tiers_of("c", 100)) == ("-" * 100, "d" * 100)
    assert both.tiers_of("b", 100) == "d" * 15 + "-" * 85


def test_a_scan_does_not_count_again_what_another_stores_note_has_told(store, monkeypatch):
    monkeypatch.setattr(scanner, "BATCH", 2)
    one = store(pool=8, disk=100)
    with one.world.on("other"):
        other = one.beside(one)
    one.world.run_for(3)
    quota = one.cache.lower[Tier.DISK].quota
    used = set()
    other.request("a", 20)  # This is too little to bring on a scan.
    one.world.run_for(3)
    one.world.run_for(2 * scanner.RESCAN_SECONDS, lambda: used.add(quota.used))
    assert all(map(one.cache.lower[Tier.DISK].keeps, one.chain("a", 20)))
    assert used == {20 * SLOT}


def test_a_full_index_of_protected_chunks_has_no_room(monkeypatch):
    monkeypatch.setattr(indexes, "MAX_CHUNKS", 2)
    index = Index()
    for number in range(2):
        assert index.add(bytes([number]) * 32, 1, number)
    assert index.evict(0, lambda _: True) is None
    assert index.evict(0, lambda _: False) == [(bytes(32), 1)]


def test_one_folder_under_two_paths_loses_no_file(store, tmp_path):
    """A bind mount does this, and unlike a link, it passes the check of the settings."""
    both = store(pool=8, disk=8)
    both.save("a", 6)
    (tmp_path / "again").symlink_to(tmp_path)
    files = ChunkFiles([str(tmp_path), str(tmp_path / "again")])
    assert sorted(record.key for record in files.scan()) == sorted(both.chain("a", 6))
    assert len(list((tmp_path / "v1").glob("*/*.ucm"))) == 6


def test_a_deletion_is_noticed_although_its_check_has_failed(store, tmp_path, monkeypatch):
    both = store(pool=8, disk=8)
    both.save("a", 2)
    both.restart()
    assert both.tiers_of("a", 2) == "dd"
    monkeypatch.setattr(ChunkFiles, "sizes", lambda *_: 1 / 0)
    Path(ChunkFiles([str(tmp_path)]).path(both.chain("a", 2)[1])).unlink()
    both.world.run_for(scanner.RETRY_SECONDS + 2)
    assert both.tiers_of("a", 2) == "d-"
