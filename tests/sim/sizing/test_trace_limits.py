"""Traces that are too large, or that hold control characters, are refused without harm."""

import gzip
import json
import subprocess
import sys

import pytest

from ucm import cli
from ucm.simulation import jsonl, trace_size
from ucm.simulation.trace import TraceError, read

ESCAPE = "\x1b]0;title\x07\x9b2J"


def request(**fields):
    return json.dumps({"input_length": 512, "hash_ids": [1], **fields}) + "\n"


def recorded(**fields):
    return request(block_tokens=512, **fields)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "trace.jsonl"


# Each has some text, how often the trace repeats that, and the limit that it passes.
BOMBS = {
    "80 million ids": (
        request(input_length=5_120_000, hash_ids=[1] * 10_000),
        8000,
        "ids in hash_ids",
    ),
    "60 million requests": (request() * 10_000, 6000, "10,000,000 lines"),
    "100 million tails": (recorded(tails=[[1, 1]] * 10_000), 10_000, "entries in tails"),
    "10 GiB of newlines": ("\n" * (1 << 20), 10 << 10, "10,000,000 lines"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOMBS)
def test_a_gzipped_trace_past_the_limits_is_refused_within_1_gib(file, name):
    text, repeats, cause = BOMBS[name]
    file.write_bytes(gzip.compress(text.encode()) * repeats)
    command = ["prlimit", f"--data={1 << 30}", sys.executable, "-m", "ucm", "simulate", file]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and cause in result.stderr, result.stderr


@pytest.mark.parametrize(
    "limit, count",
    [("MAX_LINES", 1), ("MAX_IDS", 3), ("MAX_TAILS", 3), ("MAX_CHARACTERS", None)],
)
# Other fields count for nothing. Only Python's own JSON reader takes the last two of these.
@pytest.mark.parametrize("other", ['"tails": [1, 2]', [[1, 2], []], float("nan"), "\ud800"])
def test_a_trace_may_reach_each_limit_and_not_pass_it(file, monkeypatch, limit, count, other):
    lines = 1000  # More than one batch.
    line = recorded(reply_ids=[2, 3], tails=[[9, 4]], passed=[[7, 5], [8, 6]], other=other)
    file.write_text(line * lines)
    total = lines * (count or len(line))
    monkeypatch.setattr(trace_size, limit, total)
    assert len(read(file).requests) == lines
    monkeypatch.setattr(trace_size, limit, total - 1)
    with pytest.raises(TraceError, match=f"by line 1,000, has more than the {total - 1:,} "):
        read(file)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("input_length,hash_ids", "each line must be one request"),
        ('{"hash_ids": ' + "[" * 100_000, "its lists and objects are nested too deeply"),
        (" " * trace_size.MAX_LINE, "it is longer than"),
    ],
    ids=["not JSON", "deep", "long"],
)
def test_a_bad_line_far_into_a_trace_is_named(file, line, cause):
    file.write_text(request() * 5000 + line + "\n" + request())
    with pytest.raises(TraceError, match=f"line 5001: {cause}"):
        read(file)


def test_lines_that_an_engine_adds_after_the_count_are_left_out(file, monkeypatch):
    def count_and_append(*arguments):
        line_count = trace_size.check_size(*arguments)
        with file.open("a") as end:
            end.write(request())
        return line_count

    file.write_text(request() * 2)
    monkeypatch.setattr(jsonl, "check_size", count_and_append)
    assert len(read(file).requests) == 2


@pytest.mark.parametrize(
    "content",
    [
        ESCAPE.encode(),
        request(input_length=ESCAPE).encode(),
        request(hash_ids=[ESCAPE]).encode(),
        recorded(tails=[[{ESCAPE: ESCAPE}, 1]]).encode(),
        gzip.compress(request().encode()) + ESCAPE.encode(),
        None,
    ],
    ids=["line", "length", "id", "tail", "after gzip", "no file"],
)
def test_no_error_prints_a_control_character_of_the_trace_or_its_name(tmp_path, capsys, content):
    file = tmp_path / f"trace{ESCAPE}"
    if content:
        file.write_bytes(content)
    assert cli.main(["simulate", str(file)]) == 2
    error = capsys.readouterr().err.strip()
    assert error.isprintable() and r"trace\x1b]0;title" in error
