"""`ucm simulate`: what it reads, and what it counts."""

import gzip
import json
import subprocess
import sys

import pytest

from ucm import cli
from ucm.simulation import traffic
from ucm.simulation.policies import POLICIES
from ucm.simulation.replay import replay
from ucm.simulation.requests import Trace, TraceRequest
from ucm.simulation.trace import read

LINES = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 1, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 2, "input_length": 1896, "hash_ids": [0, 3, 4, 5]},
]
TWO_PROMPTS = [
    {"input_length": 64, "hash_ids": [n % 2 * 4 + k for k in range(4)]} for n in range(10)
]


def text(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "trace.jsonl"


def simulate(file, *flags):
    out = file.with_name("rows.json")
    assert cli.main(["simulate", str(file), "--json", str(out), *flags]) == 0
    return json.loads(out.read_text())


@pytest.mark.parametrize(
    "encoding, end", [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")]
)
def test_the_command_counts_leading_whole_blocks(file, encoding, end):
    file.write_bytes(end.join(map(json.dumps, LINES)).encode(encoding))
    assert simulate(file, "--blocks", "9, 1") == [
        {"blocks": blocks, "policy": name, "hit_rate": rate}
        for blocks, rate in ((1, 2 / 8), (9, 3 / 8))
        for name in ("ucm", "lru", "s3fifo", "arc", "belady")
    ]


@pytest.mark.parametrize("name, pack", [("-", gzip.compress), ("/dev/stdin", bytes)])
def test_it_reads_a_pipe(file, name, pack):
    command = [sys.executable, "-m", "ucm", "simulate", name, "--blocks", "8", "--json", file]
    subprocess.run(command, input=pack(text(TWO_PROMPTS).encode()), check=True)
    assert {row["hit_rate"] for row in json.loads(file.read_text())} == {0.8}


def test_it_reads_a_gzipped_file_and_names_a_cut_one(file, capsys):
    file.write_bytes(packed := gzip.compress(text(TWO_PROMPTS).encode()))
    assert simulate(file, "--blocks", "8", "--policy", "ucm")[0]["hit_rate"] == 0.8
    assert "blocks of 16 tokens" in capsys.readouterr().out
    file.write_bytes(packed[:-12])
    assert cli.main(["simulate", str(file)]) == 2
    assert "cannot be unpacked" in capsys.readouterr().err


@pytest.mark.parametrize("size", [1, 16, 48, 64, 256, 512, 1000])
@pytest.mark.parametrize("partial_id", [True, False])
def test_the_lengths_settle_the_size_of_a_block(file, size, partial_id):
    lengths = [size * 1100 + extra for extra in (0, 1, size - 1)] + [size // 2]
    counts = [-(-n // size) if partial_id else n // size for n in lengths]
    pairs = zip(lengths, counts, strict=True)
    file.write_text(text({"input_length": n, "hash_ids": [*range(ids)]} for n, ids in pairs))
    assert read(file).block_tokens == size


@pytest.mark.parametrize("tokens, ids", [(600, 2), (1024, 3), (512, 1)])
def test_a_trace_that_fits_mooncakes_size_has_it(file, tokens, ids):
    file.write_text(text([{"input_length": tokens, "hash_ids": [*range(ids)]}]))
    assert read(file).block_tokens == 512


@pytest.mark.parametrize("tokens, ids", [(96, 2), (64, 1), (1000, 4)])
def test_it_asks_where_the_lengths_leave_doubt(file, capsys, tokens, ids):
    file.write_text(text([{"input_length": tokens, "hash_ids": [*range(ids)]}] * 2))
    assert cli.main(["simulate", str(file)]) == 2
    assert "--block-tokens" in capsys.readouterr().err
    rows = simulate(file, "--blocks", "9", "--block-tokens", str(tokens // ids))
    assert rows[0]["hit_rate"] == 0.5


def test_a_block_hits_only_after_the_same_blocks(file):
    prompts = [[1, 2], [3, 4], [1, 4]]
    file.write_text(text({"input_length": 1024, "hash_ids": ids} for ids in prompts))
    assert simulate(file, "--blocks", "9")[0]["hit_rate"] == 1 / 6


def test_a_disk_serves_what_memory_has_lost(file):
    file.write_text(text(TWO_PROMPTS))
    plot = file.with_name("plot.svg")
    flags = ["--blocks", "6", "--disk-blocks", "1,8", "--policy", "lru", "--plot", str(plot)]
    small, large = simulate(file, *flags)
    assert (small["hit_rate"], small["memory_hit_rate"]) == (0.4, 0.4)
    assert (large["hit_rate"], large["memory_hit_rate"], large["disk_writes"]) == (0.8, 0.4, 8)
    assert "lru, 6 blocks in memory" in plot.read_text()


@pytest.mark.parametrize(
    "line, cause",
    [
        ('{"input_length": 600', "line 2: each line must be one request"),
        ("[1]", "line 2: each line must be one request"),
        ("[" * 100_000, "line 2"),
        ('{"input_length": -1, "hash_ids": []}', "input_length must be a whole number"),
        ('{"input_length": 9, "hash_ids": [true]}', "each of hash_ids must be a whole number"),
        ('{"input_length": 32, "hash_ids": [1, 2, 3]}', "line 2: hash_ids must have one id for"),
        ('{"input_length": 8, "hash_ids": [1], "block_tokens": 8}', "line 1: hash_ids must have"),
        ('{"input_length": 9, "hash_ids": [], "block_tokens": 512, "tails": [[9]]}', "pairs"),
    ],
    ids=range(8),
)
def test_a_bad_trace_is_refused_with_its_line(file, capsys, line, cause):
    file.write_text(f"{json.dumps(LINES[0])}\n{line}")
    assert cli.main(["simulate", str(file)]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("policy, hits", [("lru", 10), ("s3fifo", 20), ("arc", 20), ("belady", 20)])
def test_only_lru_lets_a_scan_flush_what_was_used_twice(policy, hits):
    keys = [*range(10), *range(10), *range(100, 200), *range(10)]
    trace = Trace([TraceRequest([key], 1, 1) for key in keys], 1)
    assert replay(trace, policy, 20).hit_rate == hits / len(keys)


@pytest.mark.parametrize("kind", traffic.KINDS)
def test_no_policy_passes_the_bound_and_all_reach_it_with_room_for_everything(kind):
    trace = traffic.generate(kind, requests=300)
    assert trace == traffic.generate(kind, requests=300) != traffic.generate(kind, 1, 300)
    rates = {name: replay(trace, name, 200, 500).hit_rate for name in POLICIES}
    assert 0 < min(rates.values()) < max(rates.values()) == rates["belady"]
    assert len({replay(trace, name, 10**6).hit_rate for name in POLICIES}) == 1


def test_requests_are_replayed_at_their_timestamps(file, capsys):
    lines = [
        line | {"timestamp": time} for line, time in zip(LINES, (9000, "250", 1.5), strict=True)
    ]
    file.write_text(text(lines))
    assert [(each.time, each.tokens) for each in read(file).requests] == [
        (0.0015, 1896),
        (0.25, 1100),
        (9, 1100),
    ]
    file.write_text(text([*lines, LINES[0] | {"timestamp": "noon"}]))
    assert [(each.time, each.tokens) for each in read(file).requests[:2]] == [(None, 1100)] * 2
    simulate(file, "--blocks", "1")
    assert "one comes each second" in capsys.readouterr().err


def test_memory_spends_its_room_on_what_the_device_lacks(file):
    """Three prompts take turns. The device holds one of them, and memory two."""
    prompts = [[4 * (turn % 3) + k for k in range(4)] for turn in range(30)]
    file.write_text(text({"input_length": 64, "hash_ids": ids} for ids in prompts))
    rows = simulate(file, "--blocks", "8", "--device-blocks", "4")
    rates = {row["policy"]: row["hit_rate"] for row in rows}
    assert rates["ucm"] == rates["belady"] == 0.9 > rates["ucm-copies"] >= rates["lru"] == 0
    assert {(row["device_blocks"], row["device_hit_rate"]) for row in rows} == {(4, 0)}
    (row,) = simulate(file, "--blocks", "1", "--device-blocks", "12", "--policy", "lru")
    assert row["hit_rate"] == row["device_hit_rate"] == 0.9
