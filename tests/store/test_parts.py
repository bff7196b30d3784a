"""The chunk format, the pool, the files and the protocol, without a process."""

import errno
import os
import random
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.store.samples import CREATED_NS, DESCRIPTION, KEY, PAYLOAD, sample
from tests.waiting import until
from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import chunk, protocol
from ucm.store.config import Tiers
from ucm.store.core.disk.files import TURN_SECONDS, ChunkFiles
from ucm.store.core.disk.tier import Disk
from ucm.store.core.memory.pool import Pool
from ucm.store.core.memory.tier import Memory
from ucm.store.core.session import Session
from ucm.store.messages import _BY_NAME
from ucm.store.server.service import Service

fuzz = settings(max_examples=400, derandomize=True, database=None, deadline=None)

GOLDEN = Path(__file__).parents[1] / "golden/chunk-v1.ucm"


def test_format_1_is_written_and_read_as_the_golden_file(tmp_path):
    ChunkFiles([str(tmp_path)]).write(KEY, sample())
    assert (tmp_path / f"v1/00/{KEY.hex()}.ucm").read_bytes() == GOLDEN.read_bytes()
    assert chunk.verify(memoryview(GOLDEN.read_bytes()), KEY) == (KEY, 768, CREATED_NS, DESCRIPTION)
    assert GOLDEN.read_bytes()[4096:] == PAYLOAD.ljust(4096, b"\0")


def test_any_flipped_byte_is_damage():
    data = bytearray(GOLDEN.read_bytes())
    for at in range(len(data)):
        data[at] ^= 1 << at % 8
        with pytest.raises(chunk.Damaged):
            chunk.verify(memoryview(data), KEY)
        data[at] ^= 1 << at % 8


@fuzz
@given(
    st.integers(0, 140), st.binary(min_size=1, max_size=12), st.sampled_from([0, 70, 4096, 8192])
)
def test_a_forged_header_is_damage_or_stays_within_its_slot(at, forged, size):
    data = bytearray(GOLDEN.read_bytes())
    data[at : at + len(forged)] = forged
    chunk.seal(memoryview(data))
    try:
        header = chunk.verify(memoryview(data[:size]), KEY)
    except chunk.Damaged:
        return
    assert header.key == KEY and chunk.HEADER_BYTES + header.length <= size


def test_a_file_system_without_o_direct_is_used_through_the_page_cache(tmp_path, monkeypatch):
    import fcntl

    def fake_fcntl(fd, command, flags, real=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        real(fd, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", fake_fcntl)
    files = ChunkFiles([str(tmp_path)])
    slot = memoryview(bytearray(8192))
    files.write(KEY, sample())
    assert files.read(KEY, slot).length == 768 and slot == GOLDEN.read_bytes()


def test_a_transfer_waits_for_its_turn_but_not_for_one_that_hangs(tmp_path, monkeypatch):
    def transfer(*arguments, real=ChunkFiles._transfer, **options):
        began.append(time.monotonic())
        if len(began) == 1:
            assert thaw.wait(60)
        real(*arguments, **options)

    files = ChunkFiles([str(tmp_path)], depth=1)
    began = []
    thaw = threading.Event()
    monkeypatch.setattr(ChunkFiles, "_transfer", transfer)
    hanging = runtime.spawn(lambda: files.write(KEY, sample()))
    until(lambda: began)
    files.write(KEY, sample())
    assert not hanging.done() and began[1] - began[0] >= TURN_SECONDS
    monkeypatch.setattr("ucm.store.core.disk.files.TURN_SECONDS", None)  # The turn is back.
    runtime.spawn(lambda: files.write(KEY, sample())).result(30)
    thaw.set()
    hanging.result(60)
    assert files.read(KEY, sample()).length == 768


def test_a_scan_does_not_undo_a_write_and_an_eviction_that_it_overtook(tmp_path, monkeypatch):
    def delete(key):
        assert listed.wait(60)
        return ChunkFiles.delete(files, key)

    def scan():
        found = list(ChunkFiles.scan(files))
        listed.set()
        assert written.wait(60)
        yield from found

    files = ChunkFiles([str(tmp_path)])
    listed = threading.Event()
    written = threading.Event()
    victim = bytes(32)
    files.write(victim, sample())
    monitor = Monitor(None)
    memory = Memory(Pool(8192), monitor)
    disk = Disk(files, 8192, memory, lambda: None, monitor)
    until(lambda: disk.tick() or disk.indexed)
    monkeypatch.setattr(files, "delete", delete)
    monkeypatch.setattr(files, "scan", scan)
    memory.add(KEY, 8192, is_protected=bool).length = len(PAYLOAD)
    disk.write_back([KEY], urgent=False)
    disk.scanner.scan_within(0)
    until(lambda: disk.tick() or disk.flushed())
    written.set()
    until(lambda: disk.tick() or not disk.jobs.count("scan"))
    assert disk.size_of(KEY) == disk.quota.used == 8192
    assert not disk.keeps(victim) and monitor.totals["evictions", "disk"] == 1


def test_slots_never_overlap_and_holes_merge_again():
    choose = random.Random(0)
    pool = Pool(200 * 4096)
    slots = {}
    for _ in range(3000):
        if slots and choose.random() < 0.48:
            start = choose.choice(list(slots))
            pool.free(start, slots.pop(start))
        else:
            size = 4096 * choose.choice([1, 2, 7, 20])
            start = pool.allocate(size)
            if start is not None:
                assert start + size <= pool.size
                assert all(start + size <= at or at + taken <= start for at, taken in slots.items())
                slots[start] = size
        assert pool.used == sum(slots.values())
    for start, size in slots.items():
        pool.free(start, size)
    assert pool.allocate(pool.size) == 0


keys = st.sampled_from([bytes([n]) * 32 for n in range(4)])
anything = st.recursive(
    st.none() | st.integers(-3, 1 << 63) | st.floats() | st.binary(max_size=4) | keys,
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=8,
)
new_chunks = st.lists(st.tuples(keys, st.integers(-1, 1 << 21), st.binary(max_size=3)), max_size=3)
turn_ends = st.tuples(keys, st.lists(keys, max_size=2))
calls = st.one_of(
    st.tuples(st.sampled_from(list(_BY_NAME)), anything),
    st.tuples(st.just("reserve"), st.lists(keys, max_size=3), new_chunks, st.booleans()),
    st.tuples(st.just("find"), st.lists(keys, max_size=3), anything),
    st.tuples(st.just("finish"), st.lists(keys, max_size=3), st.lists(keys, max_size=3), anything),
    st.tuples(st.just("lease"), st.lists(keys, max_size=3), anything),
    st.tuples(st.just("find"), st.lists(keys, max_size=3), st.none(), st.integers(-1, 4), anything),
    st.tuples(st.just("awaits"), st.lists(st.text(max_size=3), max_size=2) | anything),
    st.tuples(st.sampled_from(["idle", "use"]), st.lists(st.integers(0, 4), max_size=3)),
    st.tuples(st.just("turn"), keys, st.lists(keys, max_size=3), st.lists(turn_ends, max_size=2)),
    st.tuples(st.just("pin"), st.lists(keys, max_size=3), anything),
    st.tuples(st.just("erase"), st.lists(anything, min_size=4, max_size=4), st.booleans()),
    st.just(("erase", [None] * 4, False)),
    st.tuples(st.just("pause"), st.sampled_from(protocol.PAUSABLE) | anything, st.booleans()),
    st.tuples(st.just("report"), st.dictionaries(st.text(max_size=3), anything, max_size=2)),
    st.sampled_from([("status",), ("stats",), ("flush",)]),
    st.tuples(st.sampled_from(["commit", "release"]), st.integers(0, 4)),
    st.lists(anything, max_size=3),
)
messages = st.builds(lambda n, call: protocol.encode(n, *call), st.integers(0, 4), calls)


@fuzz
@given(st.lists(messages | st.binary(max_size=12), max_size=12))
def test_no_message_breaks_the_server_or_leaks(sent):
    service = Service(Tiers(1 << 20, (), 0), lambda: None)
    replies = []
    os.close(service.cache.memory.pool.fd)
    service.open_session(b"token", replies.append)
    session = service.sessions[b"token"]
    for message in [*sent, protocol.encode(99, "ping")]:
        service.handle(session, message)
        service.tick()
    assert [99, None, None] in map(protocol.decode, replies)
    service.close_session(b"token")
    assert service.cache.memory.held_bytes == 0 and not service.monitor.faults["unexpected_errors"]


def test_a_session_has_a_limit_of_open_calls_and_a_message_of_keys():
    service = Service(Tiers(1 << 20, (), 0), lambda: None)
    replies = []
    session = Session(replies.append)
    service.handle(session, protocol.encode(1, "find", [KEY] * (protocol.MAX_KEYS + 1)))
    assert "bad arguments to find" in protocol.decode(replies[-1])[1]
    for number in range(protocol.MAX_HOLDS + 1):
        service.handle(session, protocol.encode(number, "reserve", [], [], False))
    assert [protocol.decode(reply)[1] is None for reply in replies[-2:]] == [True, False]
