"""What inotify tells the disk tier about files that somebody else removes."""

import errno
import threading
from contextlib import closing
from pathlib import Path

from ucm.store.core.disk import watch
from ucm.store.core.disk.watch import Watch


def test_a_removal_in_any_of_many_folders_is_known_at_once_and_needs_no_thread(tmp_path):
    threads = set(threading.enumerate())
    with closing(Watch()) as watcher:
        for number in range(2000):
            (tmp_path / str(number)).mkdir()
            watcher.add(str(tmp_path / str(number)))
        (tmp_path / "0/deleted").touch()
        (tmp_path / "1999/moved").touch()
        assert watcher.read() == ([], False, False)
        (tmp_path / "0/deleted").unlink()
        (tmp_path / "1999/moved").rename(tmp_path / "elsewhere")
        assert watcher.read() == (["deleted", "moved"], False, False)
        assert set(threading.enumerate()) <= threads


def test_a_flood_is_read_in_batches_and_its_overflow_is_reported(tmp_path):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    with closing(Watch()) as watcher:
        watcher.add(str(tmp_path))
        for number in range(limit + 1):
            (tmp_path / str(number)).touch()
            (tmp_path / str(number)).unlink()
        batches = [watcher.read()]
        while batches[-1].more:
            batches.append(watcher.read())
    assert max(len(batch.names) for batch in batches) < 1000
    assert [batch.unnamed for batch in batches] == [False] * (len(batches) - 1) + [True]


def test_a_host_that_has_no_inotify_to_spare_gets_a_warning(tmp_path, monkeypatch, caplog):
    def refuse(**_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(watch, "INotify", refuse)
    with closing(Watch()) as watcher:
        watcher.add(str(tmp_path))
        assert watcher.read() == ([], False, False)
    assert "fs.inotify.max_user_instances" in caplog.text
