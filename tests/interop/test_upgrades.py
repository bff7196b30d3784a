"""Engines and stores of different releases, a store that is replaced, and one that is killed."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from tests import systems
from tests.engine.models import tokens
from tests.engine.test_serve import ask
from tests.fleet.chart import as_process, render
from tests.interop import cgroups
from tests.interop.conftest import ARGUMENTS
from tests.store.clients import server_of
from tests.waiting import until
from ucm.bench import engine as engines
from ucm.bench.engine import ONE_CORE, Endpoint, Engine
from ucm.store import Client

RELEASES = ["0367dd1"]
# An editable install has an import hook, which would come before PYTHONPATH.
UNHOOK = (
    "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if 'ScikitBuild' not in repr(f)]\n"
)
_seeds = count()


def released(commit):
    """The variables under which Python imports that release."""

    def unpack(folder):
        folder.mkdir()
        archive = subprocess.check_output(
            ["git", "archive", commit, "ucm"], cwd=Path(__file__).parents[2]
        )
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        (folder / "sitecustomize.py").write_text(UNHOOK)

    return {"PYTHONPATH": str(systems.installed("ucm", commit, unpack)), "PYTHONSAFEPATH": "1"}


class ChartsEngine(Engine):
    def __init__(self, model, folder):
        arguments = [*ARGUMENTS, "--enforce-eager", "--enable-prompt-tokens-details"]
        values = {"engine": {"enabled": True, "model": model, "arguments": arguments}}
        command, variables = as_process(render(values)["Deployment"], folder)
        variables |= engines._DEFAULTS | engines._ENVIRONMENT | ONE_CORE
        Endpoint.__init__(self, command, variables, folder / "chart.log")


@contextmanager
def store(folder, *flags, variables=(), before="", size="128MiB"):
    code, path = f"{before}\nfrom ucm.cli import main; main()", folder / "socket/ucm.sock"
    command = [sys.executable, "-c", code, "serve", "--server", path, "--disk-size", "0"]
    environment = {**os.environ, **dict(variables)}
    with subprocess.Popen([*command, "--cpu-size", size, *flags], env=environment) as server:
        try:
            yield server
        finally:
            server.kill()


def cached(engine):
    """A prompt that UCM's memory now has, with the answer of vLLM's own hit."""

    def attempt():
        prompt = tokens(513, next(_seeds))
        _, own = (engine.complete(prompt, 4) for _ in range(2))
        return ask(engine, prompt)[1] == {"memory": 512} and (prompt, own)

    return until(attempt)


def hits(engine, prompt, own):
    engine.forget()
    before, answer = engine.hits()["memory"], engine.complete(prompt, 4)
    return engine.hits()["memory"] - before == 512 and answer.same_as(own)


@pytest.fixture(scope="module")
def engine(model, folder):
    """It starts beside a store that it cannot talk to."""
    with store(folder, before="from ucm.store import protocol; protocol.VERSION = 99"):
        engine = ChartsEngine(model, folder)
        engine.first = (engine.complete(tokens(513), 4), engine.metric("ucm_ready"))
    with engine:
        yield engine
    assert "unexpected error" not in engine.log.read_text()


def test_a_store_of_an_unknown_protocol_means_misses_and_a_line_in_the_log(engine):
    answer, ready = engine.first
    assert len(answer.tokens) == 4 and ready == 0
    assert "it speaks protocol 99, and this UCM 1" in engine.log.read_text()


@pytest.mark.parametrize("commit", RELEASES)
def test_a_new_engine_hits_on_a_released_store(engine, folder, commit):
    with store(folder, variables=released(commit)):
        assert hits(engine, *cached(engine))
        assert engine.complete(tokens(513), 4, session_id="a").tokens == engine.first[0].tokens
        with Client(server=folder / "socket/ucm.sock") as client:
            assert client.stats()["refused_calls"]  # So it is an older one.


def upgrade_under_load(engine, folder):
    with store(folder) as old, ExitStack() as stack, ThreadPoolExecutor(2) as clients:
        prompt, own = cached(engine)

        def traffic():
            while old.poll() is None:
                assert (
                    engine.complete(prompt, 4, cache_salt=str(next(_seeds) % 3)).tokens
                    == own.tokens
                )

        running = [clients.submit(traffic) for _ in range(2)]
        stack.enter_context(store(folder, "--take-over"))
        assert [each.result() for each in running] == [None, None] and old.returncode == 0
        with Client(server=folder / "socket/ucm.sock") as client:
            assert client.stats()["memory_used"] > 2 << 20
            assert hits(engine, prompt, own) and hits(engine, *cached(engine))
            until(lambda: engine.complete([1], 1) and client.stats()["memory_held"] == 0)


def test_an_engine_serves_through_an_upgrade_and_then_hits_the_old_pool(engine, folder):
    upgrade_under_load(engine, folder)


@pytest.fixture
def cgroup():
    """A memory cgroup of 600 MiB, within this process's own."""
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
            with Client(server=folder / "socket/ucm.sock") as client:
                assert server_of(client).pid == server.pid
            if frozen:  # It cannot let go of the pool.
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
def test_a_released_engine_hits_on_a_new_store_and_through_its_upgrade(model, folder, commit):
    (folder := folder / commit).mkdir()
    settings, variables = {"server": str(folder / "socket/ucm.sock")}, released(commit) | ONE_CORE
    with Engine(model, settings, folder / "log", ARGUMENTS, variables) as engine:
        with store(folder, "--tenant-share", "50%"):
            assert hits(engine, *cached(engine))
        upgrade_under_load(engine, folder)
    log = engine.log.read_text()
    assert "UCM is on" in log and "synchronous loads" not in log and "unexpected error" not in log
