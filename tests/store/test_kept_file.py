"""The files that keep the history and the eviction policy across a restart."""

import errno
import os

import pytest

from tests.waiting import until
from ucm.store import kept_file
from ucm.store.features.history import history
from ucm.store.kept_file import KeptFile

LEFTOVER = ".0123456789abcdef.tmp"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "kv [1]" / history.FILE
    path.parent.mkdir(parents=True)
    path.write_bytes(b"old")
    return path


def open_kept(path):
    """Return a `KeptFile` that has read the old bytes, and has new ones to write."""
    adopted = []
    file = KeptFile(str(path), 100, lambda: b"new", bytes, adopted.append)
    until(lambda: file.tick() or adopted == [b"old"])
    file.changed = True
    return file


def test_a_reader_never_sees_half_a_file(path):
    file = open_kept(path)
    with path.open("rb") as reader:
        file.write()
        assert reader.read() == b"old"
    assert path.read_bytes() == b"new" and os.listdir(path.parent) == [path.name]


def test_a_write_that_fails_leaves_the_old_file(path, monkeypatch):
    def fail(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = open_kept(path)
    monkeypatch.setattr(kept_file, "write_atomically", fail)
    file.write()
    assert path.read_bytes() == b"old"


def test_a_write_that_is_under_way_does_not_bring_back_an_erased_file(path, monkeypatch):
    def erase_and_write(*arguments, write=kept_file.write_atomically):
        file.abandon()
        path.unlink()
        write(*arguments)

    file = open_kept(path)
    monkeypatch.setattr(kept_file, "write_atomically", erase_and_write)
    file.write()
    assert os.listdir(path.parent) == []


def test_what_a_killed_writer_has_left_goes_at_the_next_start_and_with_the_history(path):
    leftover = path.with_name(path.name + LEFTOVER)
    theirs = path.with_name(path.name + ".mine.tmp")
    theirs.touch()
    leftover.touch()
    open_kept(path)
    assert set(path.parent.iterdir()) == {path, theirs}
    leftover.touch()
    history.delete_file(str(path.parents[1]))
    assert list(path.parent.iterdir()) == [theirs]
