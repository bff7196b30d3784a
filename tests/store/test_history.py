"""What a real store remembers of prompts, and for how long."""

import random
import zlib

import pytest

from tests.command_line import ucm
from tests.store.clients import server_of
from tests.waiting import until
from ucm.bench.private_store import await_exit
from ucm.store import Client, messages
from ucm.store.features.history import divergences, history, table
from ucm.store.features.history.divergences import Divergences
from ucm.store.features.history.table import DigestTable
from ucm.store.protocol import Divergence


def digests(count, seed=0):
    choose = random.Random(seed)
    return [choose.randbytes(8) for _ in range(count)]


def test_marks_add_up_and_a_question_leaves_none():
    marked = DigestTable()
    one, other = digests(2)
    assert list(marked.mark([one, other, one, one], [1, 0, 4, 0])) == [0, 0, 1, 5]
    assert list(marked.mark([other, one], [0, 0])) == [0, 5]


def test_a_full_table_forgets_what_it_has_not_met_for_longest(monkeypatch):
    monkeypatch.setattr(table, "BUCKETS", 64)
    marked = DigestTable()
    hot, *others = digests(5000)
    for digest in others:
        marked.mark([hot, digest], [2, 1])
    known = marked.mark(others, bytes(len(others)))
    assert marked.mark([hot], [0]) == b"\2" and sum(known) == 64 * table.WAYS - 1
    assert all(known[-100:]) and not any(known[:3000])


def test_only_a_whole_packed_table_is_read():
    marked = DigestTable()
    some = digests(1000)
    marked.mark(some, [3] * 1000)
    packed = marked.pack()
    assert len(packed) < 50_000
    unpacked = DigestTable.unpack(packed)
    assert unpacked.mark(some + digests(9, 1), bytes(1009)) == b"\3" * 1000 + bytes(9)
    flipped = packed[:500] + bytes([packed[500] ^ 1]) + packed[501:]
    for junk in (
        b"",
        packed[:-1],
        flipped,
        zlib.compress(b"short"),
        zlib.compress(bytes(21 << 20)),
    ):
        with pytest.raises(zlib.error):
            DigestTable.unpack(junk)


def test_the_commonest_and_the_costliest_positions_outlast_many_rare_ones():
    sums = Divergences()
    template = Divergence("m", 0, 1, 90, 80)
    sums.add(template)
    for position in range(16, 16 * 5 * divergences.MAX_POSITIONS, 16):
        sums.add(Divergence("m", position, 1, 100, 0))
        sums.add(Divergence("m", 8, 1, 10, 0))
    listed = sums.listed()
    first, *_, last = listed
    assert first == ("m", 8, 5119, 51190, 0) and last == template and len(listed) == 6
    assert len(sums._sums) <= divergences.MAX_POSITIONS


def recall(client, marks):
    """Add these marks to the digests of one prompt, and return the marks that those had."""
    connection = client._connection
    text = b"".join(digests(len(marks)))
    return connection.wait(connection.ask(messages.Recall([], [], text, marks)), 10).marks


def test_the_history_outlasts_its_store_in_a_private_file_until_a_tenant_is_cleared(tmp_path):
    settings = {"cpu_size": "8MiB", "disk_path": tmp_path}
    file = tmp_path / history.FILE
    clear = ("clear", "--yes", "--disk-path", tmp_path)
    with Client(**settings) as store:
        assert store.put("a", b"value") and store.flush()
        assert recall(store, b"\1\3") == b"\0\0"
        server = server_of(store)
    await_exit(server)
    assert file.stat().st_mode & 0o777 == 0o600 and file.stat().st_size < 50_000
    with Client(**settings) as store:
        until(lambda: recall(store, b"\0\0") == b"\1\3")
        ucm(*clear, "--older-than", "1h")
        ucm(*clear, "--salt", "leaves", "--dry-run")
        assert recall(store, b"\0\0") == b"\1\3" and file.exists()
        ucm(*clear, "--salt", "leaves")
        assert recall(store, b"\0\0") == b"\0\0" and not file.exists()
