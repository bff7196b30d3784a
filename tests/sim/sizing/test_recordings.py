"""`ucm simulate` reads agents' recordings as they are published."""

import gzip
import json

import pytest

from ucm import cli
from ucm.simulation import recordings
from ucm.simulation.trace import TraceError, read


def request(t, ids, extra=10):
    return {"t": t, "type": "n", "in": 64 * len(ids) + extra, "out": 7, "hash_ids": ids}


def recording(*requests, **fields):
    return {"id": "x", "block_size": 64, "hash_id_scope": "local", "requests": requests} | fields


SUB_AGENT = {
    "t": 20.5,
    "type": "subagent",
    "requests": [request(0, [8, 9]), request(4, [8, 9, 10])],
}
CONVERSATION = recording(
    request(0, [1, 2, 3, 4]), SUB_AGENT, request(22, [1, 2, 3, 5]), request(30, [1, 2, 3, 4, 6])
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "trace_0001.json"


@pytest.mark.parametrize(
    "save",
    [
        lambda value: json.dumps(value).encode(),
        lambda value: json.dumps(value, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda value: json.dumps(value, indent=2, sort_keys=True).encode("utf-16"),
        lambda value: gzip.compress(json.dumps(value).encode()),
    ],
    ids=["as published", "from Notepad", "UTF-16", "gzipped"],
)
def test_a_sub_agents_requests_come_at_their_own_times(file, save):
    file.write_bytes(save(CONVERSATION))
    trace = read(file)
    assert trace.block_tokens == 64
    assert [each.time for each in trace.requests] == [0, 20.5, 22, 24.5, 30]
    first, sub_first, edited, sub_second, last = (each.blocks for each in trace.requests)
    assert edited[:3] == first[:3] and edited[3] != first[3]
    assert last[:4] == first and sub_second[:2] == sub_first and not {*sub_second} & {*last}


def test_ids_count_only_within_each_file_of_a_folder(file, tmp_path, capsys):
    for name in ("trace_0001.json", "trace_0002.JSON"):
        (tmp_path / name).write_text(json.dumps(CONVERSATION))
    (tmp_path / "README.md").write_text("These are recordings.")
    (tmp_path / "._trace_0001.json").write_bytes(b"\0\5\x16\7")
    requests = read(tmp_path).requests
    assert [each.time for each in requests[::5]] == [0, recordings.START_SECONDS]
    assert not {*requests[0].blocks} & {*requests[5].blocks}
    out = tmp_path / "rows.txt"
    assert cli.main(["simulate", str(tmp_path), "--blocks", "99", "--json", str(out)]) == 0
    assert {row["hit_rate"] for row in json.loads(out.read_text())} == {9 * 64 / (18 * 64 + 50)}
    assert "5 of 5: belady, 99 blocks" in capsys.readouterr().err


def test_blocks_can_be_joined_to_the_size_of_a_chunk(file):
    file.write_text(json.dumps(CONVERSATION))
    first, _, edited, _, last = (each.blocks for each in read(file, 128).requests)
    assert len(first) == 2 and last == first and edited[0] == first[0] and edited != first
    with pytest.raises(TraceError, match="do not add up to 100"):
        read(file, 100)


def nested(depth):
    return {"t": 0, "requests": [nested(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    "text, cause",
    [
        (json.dumps(CONVERSATION)[:-20], "is no recording of an agent: .*truncated"),
        (json.dumps(recording({"in": 5})), r"missing required field `t` - at `\$.requests\[0\]`"),
        (json.dumps(recording(request(3, [1], extra=640))), "t = 3: hash_ids must have one id"),
        (json.dumps(recording(request(0, [1]), block_size=0)), "block_size"),
        (json.dumps(recording()), "holds no request with a prompt"),
        (json.dumps(recording(nested(20))), "more than 16 deep"),
        ('{"requests": [' * 100_000, "is no recording of an agent"),
    ],
    ids=range(7),
)
def test_a_bad_recording_is_refused_with_its_name_and_the_cause(file, text, cause):
    file.write_text(text)
    with pytest.raises(TraceError, match=f"trace_0001.json, .*{cause}"):
        read(file)


def test_an_empty_folder_and_recordings_past_the_limits_are_refused(file, tmp_path, monkeypatch):
    with pytest.raises(TraceError, match="holds no recording"):
        read(tmp_path)
    file.write_text(json.dumps(CONVERSATION))
    monkeypatch.setattr(recordings, "MAX_BLOCKS", 17)
    with pytest.raises(TraceError, match="past 17 blocks"):
        read(tmp_path)
    monkeypatch.setattr(recordings, "MAX_CHARACTERS", 100)
    with pytest.raises(TraceError, match="more than the 100 characters"):
        read(tmp_path)
