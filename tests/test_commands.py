"""The `ucm` command, as a process, on real stores and files."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import PathDistribution, version
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from tests.store.clients import DAMAGE, chunk_files, server_of, value
from tests.waiting import until
from ucm import cli
from ucm.bench.private_store import await_exit
from ucm.settings import read_settings
from ucm.store import Client
from ucm.store.config import size_tiers
from ucm.store.running import Store

COMMAND = [sys.executable, "-m", "ucm"]
ODD = "tëam \x1b[31m,\n" + "x" * 600


def ucm(*arguments, exits=0, stdin=subprocess.DEVNULL):
    """Run the command, and check that it ends with the code `exits` and without a traceback."""
    result = subprocess.run([*COMMAND, *arguments], stdin=stdin, capture_output=True, text=True)
    assert result.returncode == exits and "Traceback" not in result.stderr, result
    result.json = json.loads(result.stdout) if "--json" in arguments else None
    return result


@pytest.fixture
def folder(tmp_path):
    """A disk tier with two chunks in each of three namespaces, and files that are not UCM's."""
    folder = tmp_path / "kv é"
    name = f"00/{'0' * 63}"
    for namespace in ("", "team", ODD):
        with Client(cpu_size="8MiB", disk_path=folder, namespace=namespace) as store:
            assert store.put("a", value(1)) and store.put("b", value(2))
    theirs = [folder / path for path in ("notes", "v1/00/thesis.ucm", f"v2/{name}0.ucm")]
    theirs += [tmp_path / "linked", folder / f"v1/{name}1.ucm/inside"]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    link = folder / f"v1/{name}2.ucm"
    link.symlink_to(tmp_path / "linked")
    yield folder
    assert {file.read_text() for file in (*theirs, link)} == {"mine"}


def listed(folder, *flags):
    rows = ucm("ls", "--json", "--disk-path", folder, *flags).json
    return {row["namespace"][:4]: row["chunks"] for row in rows}


def ours(folder):
    """The real chunks in the `folder` fixture, without the small files that only look like them."""
    return [file for file in chunk_files(folder) if file.stat().st_size > 100_000]


def test_the_version_is_that_of_the_installed_package():
    assert ucm("--version").stdout == f"ucm {version('unified-cache-manager')}\n"


def test_the_chart_has_the_version_of_the_project():
    root = Path(__file__).parents[1]
    (project,) = re.findall(r'(?m)^version = "(.*)"$', (root / "pyproject.toml").read_text())
    chart = (root / "examples/deployment/chart/Chart.yaml").read_text().splitlines()
    assert {f"version: {project}", f"appVersion: {project}"} <= set(chart)


def test_ls_shows_how_many_chunks_there_are_to_read_only_on_a_terminal(folder, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    assert cli.main(["ls", "--disk-path", str(folder)]) == 0
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert cli.main(["ls", "--json", "--disk-path", str(folder)]) == 0
    printed = capsys.readouterr()
    assert "0/6" in printed.err and len(json.loads(printed.out)) == 3


def test_status_gives_the_estimated_hit_rates_with_their_sizes(monkeypatch, capsys):
    def ask(found, request, ask=Store.ask):
        rates = {"memory": {"0.5": 0.33, "2": 0.54}}
        answer = ask(found, request)
        if hasattr(answer, "estimated_hit_rates"):
            return msgspec.structs.replace(answer, estimated_hit_rates=rates)
        return answer

    with Client(cpu_size="8MiB", disk_size=0) as store:
        name = Store(store._connection.wire.ticket.address).name
        monkeypatch.setattr(Store, "ask", ask)
        assert cli.main(["status", "--store", name]) == 0
    assert "would be about 33% with 4 MiB, 54% with 16 MiB" in capsys.readouterr().out


def test_ls_groups_and_selects(folder):
    assert listed(folder) == {"": 2, "team": 2, "tëam": 2}
    assert listed(folder, "--namespace", ODD) == {"tëam": 2}
    assert listed(folder, "--namespace", "") == {"": 2} and not listed(folder, "--model", "other")
    text = ucm("ls", "--disk-path", folder).stdout
    assert len(text.splitlines()) == 4 and "\x1b" not in text and "400 KiB" in text


@pytest.mark.parametrize("how", [how for how in DAMAGE if DAMAGE[how]])
def test_verify_finds_damage_and_repair_deletes_only_that(folder, how):
    victim, other, *_ = ours(folder)
    victim.write_bytes(DAMAGE[how](victim.read_bytes(), other.read_bytes()))
    found = ucm("verify", "--json", "--disk-path", folder, exits=1).json
    assert found["chunks"] == 6 and [file["path"] for file in found["damaged"]] == [str(victim)]
    assert victim.exists()
    assert "1 damaged" in ucm("verify", "--repair", "--disk-path", folder).stdout
    assert "5 chunks, 1000 KiB: 0 damaged" in ucm("verify", "--disk-path", folder).stdout


def test_clear_deletes_only_when_told_to(folder):
    assert "add --yes" in ucm("clear", "--disk-path", folder, exits=2).stderr
    assert "Would delete 6 chunks" in ucm("clear", "--dry-run", "--disk-path", folder).stdout
    for answer, exits, left in ((b"\n", 2, 6), (b"y\n", 0, 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        assert "Delete 6" in ucm("clear", "--disk-path", folder, exits=exits, stdin=terminal).stderr
        assert len(ours(folder)) == left


def test_clear_offers_to_erase_the_history_of_a_tenant_without_chunks(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: "y"))
    history = folder / "v1/history"
    history.touch()
    for flag, is_erased in (("--namespace", False), ("--salt", True)):
        assert cli.main(["clear", "--disk-path", str(folder), flag, "gone"]) == 0
        assert ("history of misses" in capsys.readouterr().err) is is_erased
        assert history.exists() is not is_erased and len(ours(folder)) == 6


def test_clear_by_age_goes_by_when_a_chunk_was_saved_and_not_used(folder, monkeypatch):
    an_hour_later = time.time_ns() + 3600 * 10**9
    with Client(cpu_size="8MiB", disk_path=folder, namespace="team") as store:
        assert store.get("a") and store.put("new", value(3))
    monkeypatch.setattr("ucm.cli.choice.time", SimpleNamespace(time_ns=lambda: an_hour_later))
    assert cli.main(["clear", "--yes", "--older-than", "1h", "--disk-path", str(folder)]) == 0
    assert listed(folder) == {"team": 1}


@pytest.mark.parametrize("call", ["status", "erase", "forget"])
def test_a_store_that_ends_meanwhile_does_not_stop_clear(folder, monkeypatch, call):
    def ask(found, request, ask=Store.ask):
        if type(request).__name__.lower() == call and not killed:
            server.kill()
            await_exit(server)
            killed.append(server)
        return ask(found, request)

    with Client(cpu_size="8MiB", disk_path=folder) as store:
        server = server_of(store)
        killed = []
        monkeypatch.setattr(Store, "ask", ask)
        assert cli.main(["clear", "--yes", "--disk-path", str(folder)]) == 0
        assert killed and not ours(folder)


def test_clear_reaches_the_memory_of_a_live_store_and_spares_a_reader(folder, tmp_path):
    with (
        Client(cpu_size="8MiB", disk_path=folder, namespace="team") as store,
        Client(cpu_size="8MiB", disk_path=tmp_path / "other", namespace="team") as other,
    ):
        assert other.put("a", value(1))
        with store.lease(["a"]) as (view,):
            ucm("clear", "--yes", "--namespace", "team", "--disk-path", folder)
            assert store.find(["a", "b"]) == [None, None] and other.find(["a"]) == ["memory"]
            assert store.put("c", value(3)) and view == value(1)
        assert store.flush() and listed(folder) == {"": 2, "team": 1, "tëam": 2}
        assert store.stats()["disk_used"] == 5 * 204_800


def test_without_a_folder_it_takes_those_of_all_running_stores(folder):
    namespace = str(folder)
    options = {"cpu_size": "8MiB", "namespace": namespace}
    with Client(disk_size=0, **options) as one, Client(disk_path=folder, **options) as other:
        assert one.put("a", value(1)) and other.put("a", value(1))
        assert ucm("clear", "--yes", "--json", "--namespace", namespace).json["disk"]["chunks"] == 1
        assert one.find(["a"]) == other.find(["a"]) == [None]


def test_clear_says_what_it_has_left_out(folder, tmp_path):
    with Client(cpu_size="8MiB", disk_path=[folder, tmp_path / "second"]):
        assert "second" in ucm("clear", "--yes", "--disk-path", folder, exits=1).stdout


IN_A_CONTAINER = """
import sys
from ucm.store import Client
with Client(cpu_size="8MiB", disk_path=sys.argv[1:]) as store:
    assert store.put("a", b"x") and store.flush()
    print(store._connection.wire._member.server_pid, flush=True)
    input()
"""


def test_clear_names_a_store_that_it_cannot_reach(tmp_path, monkeypatch, capsys):
    def clear(folder):
        return cli.main(["clear", "--yes", "--disk-path", str(folder)])

    monkeypatch.setattr("ucm.cli.target.ENDING_SECONDS", 0)
    folders = [tmp_path / "first", tmp_path / "second"]
    apart = ["unshare", "--net"]
    if os.geteuid():
        apart.append("--map-root-user")
    command = [*apart, sys.executable, "-c", IN_A_CONTAINER, *folders]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        server = psutil.Process(int(program.stdout.readline()))
        for folder in folders:
            assert clear(folder) == 1 and f"(pid {server.pid}, user" in capsys.readouterr().out
        server.kill()
        await_exit(server)
        program.communicate(b"\n")
    assert [clear(folder) for folder in folders] == [0, 0]


@pytest.mark.parametrize(
    "arguments",
    [
        ["\x1b[2J"],
        ["status", "--\x1b[2J"],
        ["status", "--store", "private-\x1b[2J"],
        ["resize", "--store", "/nowhere/\x1b[2J", "--disk-size", "1GB"],
        ["ls", "--disk-path", "/nowhere/\x1b[2J"],
        ["ls", "--config-file", "/nowhere/\x1b[2J"],
    ],
)
def test_no_error_prints_a_terminal_escape(arguments, capsys):
    with suppress(SystemExit):
        cli.main(arguments)
    printed = capsys.readouterr().err
    assert "\\x1b[2J" in printed and "\x1b" not in printed


def test_no_line_of_a_stores_log_has_a_terminal_escape(tmp_path, capfd):
    with Client(cpu_size="8MiB", disk_path=tmp_path / "\x1b[2J") as store:
        assert store.put("a", b"x") and store.flush()
        chunk_files(tmp_path / "\x1b[2J")[0].unlink()
        until(lambda: store.stats().get("read_errors"))
    printed = capfd.readouterr().err
    assert "\\x1b[2J" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["verify", "--disk-path", "/nowhere"], "there is no folder /nowhere"),
        (["clear", "--yes", "--salt", ""], "--salt is empty"),
        (["clear", "--yes", "--label", " "], "--label: a label must have"),
        (["clear", "--yes", "--label", "a", "--label", "b"], "give it once"),
        (["clear", "--yes", "--older-than", "3 moons"], "no unit of time"),
        (["pause", "--store", "private-nobody"], "no store named private-nobody"),
        (["doctor", "--cpu-size", "8"], "add a unit"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, cause):
    assert cause in ucm(*arguments, exits=2).stderr


@pytest.mark.slow
def test_status_finds_a_private_store_and_tells_its_health(tmp_path):
    def mine(*flags, exits=0):
        return [s for s in ucm("status", "--json", *flags, exits=exits).json if s.get("pid") == pid]

    with Client(cpu_size="8MiB", disk_path=tmp_path) as store:
        pid = server_of(store).pid
        assert store.put("a", value(1)) and store.flush()
        (status,) = mine()
        assert status["healthy"] and status["tiers"]["disk"]["used"] == 204_800
        only = ["--store", status["store"]]
        ucm("pause", "saves", *only)
        assert not store.put("b", b"") and "paused  saves" in ucm("status", *only).stdout
        ucm("resume", *only)
        for shard in (tmp_path / f"v1/{n:02x}" for n in range(256)):
            shard.touch()
        assert store.put("b", b"")
        until(lambda: store.stats().get("write_errors"))
        assert "disk    takes no writes" in ucm("status", *only, exits=1).stdout
        server_of(store).suspend()
        assert "cannot reach" in ucm("status", *only, exits=1).stdout
        server_of(store).resume()
        watch = [*COMMAND, "status", "--watch", "--json", *only]
        with subprocess.Popen(watch, stdout=subprocess.PIPE) as watcher:
            assert [json.loads(watcher.stdout.readline())[0]["pid"] for _ in "12"] == [pid, pid]
            watcher.send_signal(signal.SIGINT)


def test_max_age_empties_an_idle_store(tmp_path):
    with Client(cpu_size="8MiB", disk_path=tmp_path, max_age="2s") as store:
        assert store.put("a", value(1)) and store.flush() and chunk_files(tmp_path)
        until(lambda: not store.stats()["disk_used"] + store.stats()["memory_used"])
        assert not chunk_files(tmp_path)


def test_no_command_but_a_benchmark_imports_a_tensor_library(folder):
    script = "import sys, ucm.cli; ucm.cli.main(sys.argv[1:]); assert 'numpy' not in sys.modules"
    for arguments in (["status"], ["verify", "--disk-path", folder]):
        subprocess.run([sys.executable, "-c", script, *arguments], check=True)


@pytest.mark.slow
def test_doctor_passes_here_and_suggests_settings_that_work(tmp_path):
    text = ucm("doctor", "--disk-path", tmp_path / "it's").stdout
    assert "weight updates" in text and "native" in text and "problem" not in text
    _, config = shlex.split(text.splitlines()[-1])
    tiers = size_tiers(read_settings(json.loads(config)["kv_connector_extra_config"]))
    assert tiers.disk_path == (str(tmp_path / "it's"),)


def test_doctor_names_each_problem_with_its_fix(tmp_path, monkeypatch, capsys):
    clash = tmp_path / "uc_manager-1.dist-info"
    clash.mkdir()
    (clash / "METADATA").write_text("Name: uc-manager\nVersion: 1\n")
    (clash / "RECORD").write_text("ucm/__init__.py,,\n")
    monkeypatch.setattr("importlib.metadata.distributions", lambda: [PathDistribution(clash)])
    monkeypatch.setattr("ucm.cli.doctor.find_spec", lambda name: None)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    flags = ["--cpu-size", "1PiB", "--disk-path", str(clash / "RECORD")]
    flags += ["--peer-address", "127.0.0.1"]
    assert cli.main(["doctor", "--json", *flags]) == 1
    checks = json.loads(capsys.readouterr().out)["checks"]
    fixes = {check["topic"]: check["fix"] for check in checks if check["verdict"] == "problem"}
    assert fixes.keys() == {"package", "vLLM", "allocator", "peers", "memory", "disk"}
    assert all(fixes.values())
    assert "pip uninstall uc-manager" in fixes["package"]


def test_status_tells_what_each_engine_waits_for():
    with Client(cpu_size="8MiB", disk_size=0) as store:
        only = ["--store", Store(store._connection.wire.ticket.address).name]
        store._connection.awaits(["the hash of the weights", "\x1b[31m\udc80" + "x" * 999])
        store.stats()
        (status,) = ucm("status", "--json", *only).json
        assert status["awaited"] == ["the hash of the weights", "\x1b[31m?" + "x" * 194]
        assert "waits for the hash of the weights, and \\x1b[31m?x" in ucm("status", *only).stdout
        store._connection.awaits([])
        store.stats()
        assert ucm("status", "--json", *only).json[0]["awaited"] == []
        assert "waits" not in ucm("status", *only).stdout


def test_a_store_without_a_disk_is_listed_verified_and_cleared():
    with Client(cpu_size="8MiB", disk_size=0) as store:
        only = ["--store", Store(store._connection.wire.ticket.address).name]
        assert store.put("a", b"x")
        assert ucm("ls", *only).stdout == "No chunks in a store without a disk tier.\n"
        assert ucm("verify", "--json", *only).json["chunks"] == 0
        assert ucm("clear", "--yes", "--json", *only).json["memory"] == {"chunks": 1, "bytes": 8192}
        assert store.get("a") is None


@pytest.mark.parametrize("how", ["--yes", "--dry-run"])
def test_clear_says_when_nothing_matches_without_repeating_a_secret(folder, how, capsys):
    flags = ["clear", how, "--disk-path", str(folder)]
    assert cli.main([*flags, "--salt", "secret", "--label", "secret"]) == 0
    printed = capsys.readouterr().out
    assert "matches --salt and --label. None was deleted." in printed and "secret" not in printed
    for namespace, matched in (("nobody", False), ("team", True)):
        assert cli.main([*flags, "--json", "--namespace", namespace]) == 0
        assert json.loads(capsys.readouterr().out)["matched"] is matched
