"""The setting `compression`, with real stores and files."""

import os
from pathlib import Path

import msgspec
import pytest

from tests.command_line import ucm
from tests.store.clients import DAMAGE, chunk_files, size_on_disk, value
from tests.store.key_files import OLD, write_keys
from tests.store.simulated import SLOT
from ucm import runtime
from ucm.bench.limits import kv_like
from ucm.settings import SettingError, read_settings
from ucm.store import Client, chunk, messages
from ucm.store.catalog import ChunkFilter, salt_label
from ucm.store.compression import choice, pieces
from ucm.store.core.disk.files import PART_BYTES, ChunkFiles, read_start
from ucm.store.features.write_budget.feature import WriteBudget
from ucm.store.protocol import NewChunk

MIB = 1 << 20


def is_compressed(file):
    return chunk.is_compressed(read_start(file))


@pytest.mark.parametrize(
    "typed, mode",
    [("", "auto"), (" Auto", "auto"), ("ON", "on"), (True, "on"), ("off", "off"), (False, "off")],
)
def test_the_setting_is_read_as_people_write_it(typed, mode):
    assert read_settings({"compression": typed}, {}).compression == mode


def test_the_name_of_a_method_is_refused():
    with pytest.raises(SettingError, match="compression: 'zstd' is none of auto, on and off"):
        read_settings({"compression": "zstd"}, {})


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_store_that_does_not_compress_reads_both_kinds_and_rewrites_neither(
    tmp_path, is_encrypted
):
    settings = {"cpu_size": "64MiB", "disk_path": tmp_path / "kv"}
    if is_encrypted:
        settings["key_file"] = write_keys(tmp_path / "keys", OLD)
    values = {"kv": kv_like(2 * PART_BYTES + 5, 1), "noise": value(1, PART_BYTES + 5), "none": b""}
    with Client(compression="on", **settings) as store:
        assert all(store.put(key, data) for key, data in values.items()) and store.flush()
        files = {file: file.stat() for file in tmp_path.rglob("*.ucm")}
        assert sorted(map(is_compressed, files)) == [False, False, True]
        assert store.stats()["disk_used"] == sum(each.st_size for each in files.values())
    with Client(compression="off", **settings) as store:
        assert store.find(list(values)) == ["disk"] * 3
        assert all(store.put(key, data) for key, data in values.items())
        assert store.find(list(values)) == ["disk"] * 3
        assert {key: store.get(key) for key in values} == values
        assert all(store.put(key, data) for key, data in values.items()) and store.flush()
    assert all(file.stat().st_ino == before.st_ino for file, before in files.items())


def test_each_kind_of_damage_is_a_miss_and_the_next_save_mends_it(tmp_path):
    settings = {"cpu_size": "16MiB", "disk_path": tmp_path, "compression": "on"}
    values = {name: kv_like(200_000, seed) for seed, name in enumerate([*DAMAGE, "other"])}
    with Client(**settings) as store:
        assert all(store.put(name, data) for name, data in values.items())
        paths = {name: Path(ChunkFiles([tmp_path]).path(store._key(name))) for name in values}
    for name, damage in DAMAGE.items():
        if damage:
            paths[name].write_bytes(damage(paths[name].read_bytes(), paths["other"].read_bytes()))
        else:
            paths[name].unlink()
    with Client(**settings) as store:
        assert [name for name in values if store.get(name)] == ["other"]
        assert store.stats()["damaged_chunks"] == len(DAMAGE) - 1
        assert all(store.put(name, data) for name, data in values.items())
    with Client(**settings) as store:
        assert {name: store.get(name) for name in values} == values


def test_the_commands_list_verify_and_clear_compressed_files(tmp_path):
    for namespace in ("leaves", "stays"):
        with Client(
            disk_path=tmp_path, namespace=namespace, compression="on", cpu_size=8 * MIB
        ) as store:
            assert store.put("a", kv_like(MIB, 1))
    size = size_on_disk(tmp_path)
    flags = ["--disk-path", str(tmp_path)]
    assert size < 1.4 * MIB and f'"bytes": {size // 2}' in ucm("ls", *flags, "--json").stdout
    assert not ucm("verify", *flags, "--json").json["damaged"]
    ucm("clear", *flags, "--namespace", "leaves", "--yes")
    (file,) = chunk_files(tmp_path)
    assert chunk.header_or_none(read_start(file)).description["namespace"] == "stays"
    file.write_bytes(DAMAGE["flipped"](file.read_bytes(), None))
    (damaged,) = ucm("verify", *flags, "--json", exits=1).json["damaged"]
    assert damaged == {"path": str(file), "cause": "its checksum does not match"}


# The tests that follow run a real service on real files, in simulated time.


def request(store, name, length=1, size=63 * 4096, salt=None):
    """Save a chain of KV-like chunks, one after another, and tell of the request's end."""
    chain = store.chain(name, length)
    labels = msgspec.msgpack.encode({"salt": salt_label(salt)} if salt else {})
    for end, key in enumerate(chain, 1):
        call = store.connection.reserve(chain[:end], [NewChunk(key, size, labels)], False)
        (offset,), _ = store.connection.wait(call, 10)
        store.cache.memory.pool.memory[offset : offset + size] = kv_like(size, 1)
        store.connection.commit(call)
        store.world.run_for(1)
    store.connection.finish(chain, [], 1)
    store.world.run_for(1)


@pytest.mark.parametrize("mode, count", [("off", 20), ("on", 28)])
def test_the_quota_counts_stored_bytes(store, tmp_path, mode, count):
    both = store(pool=4 * 32, disk=20 * 32, compression=mode)
    for number in range(40):
        request(both, str(number))
        assert both.status().tiers["disk"].used == size_on_disk(tmp_path) <= 20 * 32 * SLOT
    assert len(chunk_files(tmp_path)) == count
    both.restart()
    assert both.tiers_of("39", 1) == "d"
    both.world.run_for(1)
    assert both.status().tiers["disk"].used == size_on_disk(tmp_path)


def test_the_budget_the_shares_and_the_metrics_count_stored_bytes(store, tmp_path, monkeypatch):
    monkeypatch.setattr("ucm.store.features.write_budget.budget.DAY", 1e15)  # It never refills.
    limits = {"tenant_share": 0.5, "disk_writes_per_day": 24 * 100 * MIB}
    both = store(pool=400, disk=4000, compression="on", **limits)
    request(both, "a", 4, salt="one")
    size = size_on_disk(tmp_path)
    assert 0 < size < 0.72 * MIB
    budget = both.service.feature(WriteBudget).rule.ledger.budget
    assert budget.burst - budget.left == pytest.approx(size, abs=10)
    assert both.status().tenants["disk"] == {salt_label("one"): size}
    both.ask(messages.Erase(ChunkFilter(), pretend=False))
    assert all(both.connection.wait(both.connection.lease(both.chain("a", 4), 5), 10))
    totals = both.service.monitor.totals
    assert totals["tier_bytes", "disk", "write"] == totals["tier_bytes", "disk", "read"] == size


@pytest.mark.parametrize("mode, rate", [("off", 0), ("on", 0.5)])
def test_the_estimates_count_stored_bytes(store, mode, rate):
    """Twelve chunks are asked for twice, in turn. Ten fit on the disk unless they shrink."""
    both = store(pool=2 * 32, disk=10 * 32, compression=mode)
    for number in range(12):
        both.ask(messages.Demand(both.chain(str(number), 1), 1, 1))
        request(both, str(number))
    for number in range(12):
        both.ask(messages.Demand(both.chain(str(number), 1), 1, 1))
    rates = both.status().estimated_hit_rates["disk"]
    assert (rates["1"] == rates["2"]) == bool(rate) and rates["2"] == pytest.approx(0.5, abs=0.01)


class Speeds:
    """Makes the tiers and the codec take simulated time. All speeds are in GB/s."""

    def __init__(self, world, monkeypatch, read, write, codec=2):
        self.read = read
        self.write = write
        self.bytes_read = 0
        self._world = world
        transfer = ChunkFiles._transfer
        remote = type(world.remote)

        def timed(work, seconds):
            def run(*arguments, **options):
                world.time += seconds(*arguments, **options)
                return work(*arguments, **options)

            return run

        for owner, name, work, seconds in [
            (
                ChunkFiles,
                "_transfer",
                transfer,
                lambda _, fd, data, writing, **__: self._seconds(data, writing),
            ),
            (remote, "write", remote.write, lambda _, name, data: self._seconds(data, True)),
            (remote, "read", remote.read, lambda it, name: self._seconds(it.values[name], False)),
            (pieces, "split", pieces.split, lambda piece, *_: len(piece) / codec / 1e9),
            (pieces, "merge", pieces.merge, lambda piece, *_: len(piece) / codec / 1e9),
        ]:
            monkeypatch.setattr(owner, name, timed(work, seconds))

    def _seconds(self, data, writing):
        if not writing:
            self.bytes_read += len(data)
        return len(data) / (self.write if writing else self.read) / 1e9


def store_with(store, tier, **others):
    if tier == "disk":
        return store(pool=1024, disk=20_000, **others)
    return store(pool=1024, disk=0, remote_url="simulated://", **others)


def last_is_compressed(both, tier, count, size=2 * MIB):
    """Save so many large chunks, and return whether the last was compressed."""
    for _ in range(count):
        name = os.urandom(8).hex()
        request(both, name, size=size)
    if tier == "disk":
        last = read_start(both.service.disk.files.path(both.chain(name, 1)[0]))
    else:
        *_, last = both.world.remote.values.values()
    assert both.status().tiers[tier].compresses == chunk.is_compressed(last)
    return chunk.is_compressed(last)


@pytest.mark.parametrize("tier", ["disk", "remote"])
@pytest.mark.parametrize(
    "read, write, compresses", [(0.5, 0.5, True), (0.8, 0.5, False), (0.5, 0.8, False)]
)
def test_auto_compresses_only_where_neither_hits_nor_saves_get_slower(
    store, tier, read, write, compresses
):
    """The codec saves 0.31 of the bytes at 2 GB/s, which pays below 0.62 GB/s."""
    both = store_with(store, tier)
    with pytest.MonkeyPatch.context() as patch:
        speeds = Speeds(both.world, patch, read, write)
        assert last_is_compressed(both, tier, 2 * choice.MIN_SAMPLES + 2) == compresses
    # It reads back just enough to know, and nothing if the writes have decided already.
    assert speeds.bytes_read // (2 * MIB) == (choice.MIN_SAMPLES if write == 0.5 else 0)


@pytest.mark.parametrize("size", [MIB, 2 * MIB])
def test_auto_stops_when_the_tier_gets_faster(store, size):
    both = store_with(store, "disk")
    with pytest.MonkeyPatch.context() as patch:
        speeds = Speeds(both.world, patch, read=0.1, write=0.1)
        assert last_is_compressed(both, "disk", 18, size)
        speeds.write = 3
        assert not last_is_compressed(both, "disk", 21, size)


def test_writes_that_end_together_read_back_only_one_chunk(store):
    both = store_with(store, "disk")
    with pytest.MonkeyPatch.context() as patch:
        Speeds(both.world, patch, read=0.1, write=0.1)
        assert last_is_compressed(both, "disk", 18)
    both.world.time += choice.READ_BACK_SECONDS + 1
    wants_read_back = both.service.disk.files.compression.wants_read_back
    assert [wants_read_back(2 * MIB) for _ in range(3)] == [True, False, False]


def test_with_a_key_auto_means_off(store, tmp_path):
    both = store_with(store, "disk", key_file=str(write_keys(tmp_path / "keys", OLD)))
    with pytest.MonkeyPatch.context() as patch:
        Speeds(both.world, patch, read=0.1, write=0.1)
        assert not last_is_compressed(both, "disk", 18)


def test_transfers_that_run_together_add_up_to_the_tiers_rate(monkeypatch):
    monkeypatch.setattr(runtime, "now", lambda: now)
    now = 0
    meter = choice.TransferMeter()
    for _ in range(choice.MIN_SAMPLES // 4):
        assert meter.rate is None
        with meter.timing(MIB), meter.timing(MIB), meter.timing(MIB), meter.timing(MIB):
            now += 2
        now += 100
    assert meter.rate == 2 * MIB
