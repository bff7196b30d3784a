"""The request log's file: bounded, and shared by several engines."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ucm.connector.features.outcomes.request_log import LogFile
from ucm.settings import SettingError, Settings


def log_file(path, size=1 << 20, **others):
    return LogFile(Settings(request_log=str(path), request_log_size=size, **others))


def line(writer, number):
    return json.dumps({"writer": writer, "number": number, "padding": "x" * 50}).encode() + b"\n"


@pytest.mark.parametrize("size, keeps_all", [(400_000, True), (20_000, False)])
def test_writers_that_share_a_file_keep_to_its_size_and_lose_only_the_oldest(
    tmp_path, size, keeps_all
):
    def write(writer):
        file = log_file(tmp_path / "log", size)  # Each opens the file itself, as an engine does.
        for start in range(0, 700, 7):
            file.append([line(writer, number) for number in range(start, start + 7)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert sorted(os.listdir(tmp_path)) == ["log", "log.1"]
    data = (tmp_path / "log.1").read_bytes() + (tmp_path / "log").read_bytes()
    assert size / 2 - 100 < len(data) <= size
    lines = [json.loads(each) for each in data.splitlines()]
    for writer in range(4):
        numbers = [each["number"] for each in lines if each["writer"] == writer]
        assert numbers == list(range(0 if keeps_all else 700 - len(numbers), 700))


def test_a_line_that_a_killed_writer_left_unfinished_spoils_no_other(tmp_path):
    (tmp_path / "log").write_bytes(b'{"half')
    log_file(tmp_path / "log").append([line(0, 0)])
    assert (tmp_path / "log").read_bytes() == b'{"half\n' + line(0, 0)


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "log")
    log_file(tmp_path / "link", 400).append([line(0, number) for number in range(3)])
    assert (tmp_path / "link").is_symlink() and (tmp_path / "link").read_bytes() == line(0, 2)


def test_what_cannot_be_a_log_is_refused_with_its_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for arguments, cause in [
        ({"path": tmp_path / "pipe"}, "no regular file"),
        ({"path": tmp_path}, "Is a directory"),
        ({"path": tmp_path / "log", "size": 0}, "cannot be 0"),
        ({"path": tmp_path / "log", "trace_path": str(tmp_path / "log")}, "the same file"),
    ]:
        with pytest.raises(SettingError, match=cause):
            log_file(**arguments)
