"""The benchmarks run and report. Their figures are not judged here."""

import json
import re

import pytest

from ucm import cli
from ucm.bench.results import Comparison


@pytest.mark.parametrize(
    "arguments, ours",
    [
        (["kernels", "--mib", "1"], "gather"),
        (["store", "--mib", "2", "--chunk-kib", "64", "--concurrency", "1,3"], "UCM, 3 at a time"),
        (["store", "--memory", "--mib", "2", "--chunk-kib", "3,64"], "UCM"),
    ],
    ids=["kernels", "disk", "memory"],
)
def test_a_benchmark_writes_its_table_json_and_plot_and_nothing_else(
    arguments, ours, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    outputs = ["--json", "a.json", "--plot", "a.svg"]
    assert cli.main(["bench", *arguments, "--rounds", "2", *outputs]) == 0
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    assert {len(row["samples"]) for row in rows} == {2} and ours in {row["name"] for row in rows}
    assert f"  {ours} " in capsys.readouterr().out
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.json", "a.svg"]


def test_the_p99_of_a_rate_is_its_slow_side():
    samples = {"first": [1.0, 2.0, 4.0], "second": [4.0]}
    rate = Comparison("", "GB/s", samples)
    time = Comparison("", "s", samples)
    assert rate.summary("first") == {"median": 2, "p99": 1, "spread": 1.5, "ratio": 1}
    assert time.summary("first")["p99"] == 4 and time.summary("second")["ratio"] == 2


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--json", "nowhere/a.json"], "there is no folder nowhere"),
        (["--plot", "a.txt"], "ends in .svg"),
        (["--disk-path", "/nowhere"], "No such file"),
        (["--remote-url", "ftp://host"], "its scheme is none of"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, cause, capsys):
    assert cli.main(["bench", "store", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_the_stores_benchmark_shows_what_compression_saves_and_costs(tmp_path, capsys):
    flags = ["--mib", "4", "--chunk-kib", "1024", "--read-percent", "50", "--rounds", "1"]
    flags += ["--disk-path", str(tmp_path), "--json", str(tmp_path / "a.json")]
    assert cli.main(["bench", "store", *flags]) == 0
    fractions = dict(re.findall(r"compression (\w+): .* stored in (\S+)", capsys.readouterr().out))
    assert 0.67 < float(fractions["on"]) < 0.71 and 1 < float(fractions["off"]) < 1.01
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    medians = {row["unit"]: row["median"] for row in rows if row["name"] == "UCM, compression on"}
    assert medians.keys() == {"GB/s", "CPU seconds a GiB"} and all(medians.values())
