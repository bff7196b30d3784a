"""What an upgrade keeps, what it costs, and that it never takes an engine down.

Chunks that earlier releases have stored still hit. A store and a client whose protocols differ do
not work together: an engine then recomputes and says why, and a `Client` raises.
"""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

import psutil
import pytest

from tests import systems
from tests.engine.models import tokens
from tests.engine.serving import ask
from tests.fleet.chart import as_process, render
from tests.interop import cgroups
from tests.interop.conftest import ARGUMENTS
from tests.interop.prompts import cached, hits, new_prompt
from tests.store.clients import chunk_files, server_of
from tests.waiting import until
from ucm.bench import engine as engines
from ucm.bench.engine import ONE_CORE, Endpoint, VllmServer
from ucm.monitor import LOG_INTERVAL
from ucm.store import Client, StoreError, protocol

RELEASES = ["0367dd1", "2c03af9"]  # Both speak protocol 1. Only the second can hand its pool off.
# A new client says the first of these about a released store, and a released client the second.
OLD_STORE = f"it speaks protocol 1, and this UCM {protocol.VERSION}; install the same release"
NEW_STORE = f"it speaks protocol {protocol.VERSION}, and this UCM 1; install the same release"
# An editable install has an import hook, which would come before PYTHONPATH.
UNHOOK = (
    "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in repr(f)]\n"
)


def released(commit):
    """Return the environment variables under which Python imports that release."""

    def unpack(folder):
        folder.mkdir()
        archive = subprocess.check_output(
            ["git", "archive", commit, "ucm"], cwd=Path(__file__).parents[2]
        )
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        (folder / "sitecustomize.py").write_text(UNHOOK)

    return {"PYTHONPATH": str(systems.installed("ucm", commit, unpack)), "PYTHONSAFEPATH": "1"}


def run_released(commit, code, *arguments):
    """Run Python code with that release of UCM, and return the finished process."""
    command = [sys.executable, "-c", code, *arguments]
    environment = os.environ | released(commit)
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, timeout=120)


class ChartsEngine(VllmServer):
    """An engine that is started as the Helm chart would, and uses the store in `folder`."""

    def __init__(self, model, folder):
        arguments = [*ARGUMENTS, "--enforce-eager", "--enable-prompt-tokens-details"]
        values = {"engine": {"enabled": True, "model": model, "arguments": arguments}}
        command, variables = as_process(render(values)["Deployment"], folder)
        variables |= engines._CPU_DEFAULTS | engines._ENVIRONMENT | ONE_CORE
        Endpoint.__init__(self, command, variables, folder / "chart.log")


def socket_in(folder):
    return folder / "socket/ucm.sock"


@contextmanager
def store(folder, *flags, variables=(), before="", size="128MiB"):
    """Run `ucm serve` without a disk tier. Its process first runs the Python code `before`."""
    code = f"{before}\nfrom ucm.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", "--server", socket_in(folder)]
    command += ["--disk-size", "0", "--cpu-size", size, *flags]
    with subprocess.Popen(command, env=os.environ | dict(variables)) as server:
        try:
            yield server
        finally:
            server.kill()


def error_of_new_client(folder):
    """Return what a `Client` raises as it joins the store in `folder`, or "" if it can join."""
    try:
        Client(server=socket_in(folder)).close()
    except StoreError as error:
        return str(error)
    return ""


# This program prints why it cannot join a store, or else stores a value there.
JOINS = """
import sys
from ucm.store import Client, StoreError
try:
    with Client(server=sys.argv[1]) as store:
        print(store.put("old", b"value"))
except StoreError as error:
    print(error)
"""
# This program fills a folder, and then kills its server, whose note stays behind.
FILLS = """
import glob, os, signal, sys, time
from ucm.store import Client
store = Client(cpu_size="16MiB", disk_path=sys.argv[1])
assert all(store.put(str(n), bytes([n]) * 5000) for n in range(20)) and store.flush()
while not any(map(os.path.getsize, glob.glob(sys.argv[1] + "/v1/*.server"))):
    time.sleep(0.05)
os.kill(store._connection.wire._member.server_pid, signal.SIGKILL)
os._exit(0)
"""


@pytest.mark.parametrize("commit", RELEASES)
def test_a_client_hits_the_folder_of_a_released_store_that_was_killed(tmp_path, commit):
    assert run_released(commit, FILLS, tmp_path).returncode == 0
    (stale_note,) = tmp_path.glob("v1/*.server")
    with Client(cpu_size="16MiB", disk_path=tmp_path) as client:
        keys = [str(n) for n in range(20)]
        until(lambda: client.find(keys) == ["disk"] * 20)
        assert [client.get(key) for key in keys] == [bytes([n]) * 5000 for n in range(20)]
        until(lambda: not stale_note.exists())


@pytest.mark.parametrize("commit", RELEASES)
def test_a_client_and_a_store_of_different_protocols_give_a_clear_error(folder, commit):
    with store(folder, variables=released(commit)) as old:
        until(lambda: OLD_STORE in error_of_new_client(folder))
        assert old.poll() is None
    with store(folder):
        until(lambda: not error_of_new_client(folder))
        assert NEW_STORE in run_released(commit, JOINS, socket_in(folder)).stdout
        assert not error_of_new_client(folder)


def test_a_take_over_of_a_released_store_starts_empty(folder, capfd):
    commit = RELEASES[-1]
    with store(folder, variables=released(commit)) as old:
        until(lambda: run_released(commit, JOINS, socket_in(folder)).stdout == "True\n")
        with store(folder, "--take-over"):
            assert old.wait(60) == 0
            with until(lambda: Client(server=socket_in(folder))) as client:
                assert client.get("old") is None and client.stats()["memory_used"] == 0
                assert client.put("new", b"value") and client.get("new") == b"value"
    assert "UCM begins with an empty pool" in capfd.readouterr().err


@pytest.mark.parametrize("commit", RELEASES)
def test_an_engine_hits_the_chunks_that_a_released_engine_has_stored(model, tmp_path, commit):
    settings = {"cpu_size": "128MiB", "disk_path": str(tmp_path / "kv"), "disk_size": "1GiB"}
    # Without this flag, the private store of a 0.1.0 engine is killed along with it.
    flags = [*ARGUMENTS, "--shutdown-timeout", "20"]
    with VllmServer(model, settings, tmp_path / "old", flags, released(commit) | ONE_CORE) as old:
        prompt, own = cached(old)
    # The old store writes all that it has before it ends, and then removes its note.
    until(lambda: chunk_files(tmp_path / "kv") and not list(tmp_path.glob("kv/v1/*.server")))
    with VllmServer(model, settings, tmp_path / "new", ARGUMENTS, ONE_CORE) as new:
        cached(new)  # This waits until hits work.
        answer, loaded = ask(new, prompt)
        assert loaded == {"disk": 512} and answer.same_as(own)


def assert_recomputes_and_logs(engine, line):
    def has_logged():
        engine.complete([1], 1)  # An idle engine may not look for its store.
        return line in engine.log.read_text()

    # The engine logs a failure to join only once a minute, and may just have logged another.
    until(has_logged, 2 * LOG_INTERVAL)
    prompt = new_prompt()
    first, _ = ask(engine, prompt)
    second, loaded = ask(engine, prompt)
    assert not loaded and len(second.tokens) == 4 and second.tokens == first.tokens


@pytest.fixture(scope="module")
def engine(model, folder):
    """An engine that has started beside a store that it cannot talk to."""
    with store(folder, before="from ucm.store import protocol; protocol.VERSION = 99"):
        engine = ChartsEngine(model, folder)
        engine.first = (engine.complete(tokens(513), 4), engine.metric("ucm_ready"))
    with engine:
        yield engine
    assert "unexpected error" not in engine.log.read_text()


def test_a_store_of_an_unknown_protocol_means_misses_and_a_line_in_the_log(engine):
    answer, ready = engine.first
    assert len(answer.tokens) == 4 and ready == 0
    assert f"it speaks protocol 99, and this UCM {protocol.VERSION}" in engine.log.read_text()


@pytest.mark.parametrize("commit", RELEASES)
def test_an_engine_misses_on_a_released_store_and_hits_once_it_is_upgraded(engine, folder, commit):
    with store(folder, variables=released(commit)):
        until(lambda: OLD_STORE in error_of_new_client(folder))
        assert_recomputes_and_logs(engine, OLD_STORE)
        assert engine.metric("ucm_ready") == 0
        assert engine.complete(tokens(513), 4, session_id="a").tokens == engine.first[0].tokens
    with store(folder):
        assert hits(engine, *cached(engine))


def test_an_engine_serves_through_an_upgrade_and_then_hits_the_old_pool(engine, folder):
    with store(folder) as old, ExitStack() as stack, ThreadPoolExecutor(2) as clients:
        prompt, own = cached(engine)
        salts = cycle("012")

        def traffic():
            while old.poll() is None:
                assert engine.complete(prompt, 4, cache_salt=next(salts)).tokens == own.tokens

        running = [clients.submit(traffic) for _ in range(2)]
        stack.enter_context(store(folder, "--take-over"))
        assert [each.result() for each in running] == [None, None] and old.returncode == 0
        with Client(server=socket_in(folder)) as client:
            assert client.stats()["memory_used"] > 2 << 20
            assert hits(engine, prompt, own) and hits(engine, *cached(engine))
            until(lambda: engine.complete([1], 1) and client.stats()["memory_held"] == 0)


@pytest.fixture
def cgroup():
    """A memory cgroup of 600 MiB, within the cgroup of this process."""
    places = cgroups.places()
    root, limit = ("memory", "memory.limit_in_bytes") if "memory" in places else ("", "memory.max")
    group = places[root]
    try:
        group.mkdir()
        (group / limit).write_text(str(600 << 20))
    except OSError as error:
        with suppress(OSError):
            group.rmdir()
        pytest.skip(f"this machine allows no cgroup: {error}")
    yield group
    cgroups.remove(group)


def test_a_store_that_restarts_stays_within_its_cgroup(engine, folder, cgroup):
    enter = f"open('{cgroup}/cgroup.procs', 'w').write('0')"
    for frozen in (False, False, True, False):
        with store(folder, before=enter, size="400MiB") as server:
            assert hits(engine, *cached(engine)) and server.poll() is None
            with Client(server=socket_in(folder)) as client:
                assert server_of(client).pid == server.pid
            if frozen:  # A frozen engine cannot let go of the pool.
                os.killpg(engine.process.pid, signal.SIGSTOP)
        if frozen:
            with store(folder, before=enter, size="400MiB") as waiting:
                with pytest.raises(subprocess.TimeoutExpired):
                    waiting.wait(5)
                assert psutil.Process(waiting.pid).memory_info().rss < 100 << 20
                os.killpg(engine.process.pid, signal.SIGCONT)
                assert hits(engine, *cached(engine))
    events = next(filter(Path.exists, [cgroup / "memory.oom_control", cgroup / "memory.events"]))
    assert "oom_kill 0" in events.read_text()


@pytest.mark.parametrize("commit", RELEASES)
def test_a_released_engine_goes_on_with_misses_when_its_store_is_upgraded(model, folder, commit):
    folder = folder / commit
    folder.mkdir()
    settings = {"server": str(socket_in(folder))}
    with VllmServer(
        model, settings, folder / "log", ARGUMENTS, released(commit) | ONE_CORE
    ) as engine:
        with store(folder, variables=released(commit)):
            assert hits(engine, *cached(engine))
        with store(folder):
            until(lambda: not error_of_new_client(folder))
            assert_recomputes_and_logs(engine, NEW_STORE)
    log = engine.log.read_text()
    assert "UCM is on" in log and "unexpected error" not in log
