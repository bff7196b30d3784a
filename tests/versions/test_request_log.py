"""`request_log`, on every version of vLLM."""

import json
from collections import Counter
from concurrent.futures import Future

import pytest

from tests.sim.engine import Shape
from tests.sim.helpers import faults, side
from tests.sim.run import Simulation
from ucm import runtime
from ucm.connector.features.outcomes import request_log
from ucm.connector.features.outcomes.reporter import OutcomeReporter
from ucm.connector.scheduler.state import KVStatus
from ucm.monitor import labelled
from ucm.settings import SettingError
from ucm.store.catalog import salt_label


@pytest.fixture
def path(tmp_path):
    return tmp_path / "requests.jsonl"


@pytest.fixture
def logged(path):
    with Simulation(request_log=str(path), sync_load_budget=0) as sim:
        yield sim


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_line_tells_of_the_hit_and_the_miss_and_holds_no_text_or_salt(logged, path):
    logged.start(Shape())
    logged.ask(prompt := logged.text(200), salt="secret")
    changed = prompt[:100] + logged.text(100)
    assert logged.ask(changed, salt="secret")[0] == {"host": 96}
    first, second = lines_of(path)
    assert (first["miss"], first["missed_tokens"]) == ("new", {"new": 199})
    assert second.pop("time").endswith("Z") and second.pop("engine") and second.pop("model")
    assert second.pop("waited_seconds") > 0
    assert second == {
        "request_id": "r1",
        "adapter": None,
        "tenant": salt_label("secret"),
        "ended": "finished",
        "prompt_tokens": 200,
        "device_tokens": 0,
        "hit_tokens": {"memory": 96},
        "missed_tokens": {"changed_prefix": 103},
        "miss": "changed_prefix",
        "diverged_at": 96,
        "preemptions": 0,
        "resumed_tokens": 0,
        "saved_prefill_seconds": None,
    }
    assert path.stat().st_mode & 0o777 == 0o600 and not any(logged.promises.values())


@pytest.mark.parametrize(
    "shape", [Shape(blocks=45), Shape(connectors=("a", "b"))], ids=["one", "two"]
)
def test_each_request_has_one_line_and_the_lines_add_up_to_the_metrics(logged, path, shape):
    logged.start(shape)
    logged.traffic(120, faults=())
    for _ in range(6):  # In the smaller cache, these preempt each other.
        logged.submit(logged.text(65), 120)
    logged.settle()
    lines = lines_of(path)
    names = [f"r{number}" for number in range(logged.counts["requests"])]
    assert sorted(line["request_id"] for line in lines) == sorted(names)
    assert sum(line["ended"] == "aborted" for line in lines) == logged.counts["aborts"] > 0
    totals = sum((each.monitor.totals for each in logged.engine.connectors), Counter())
    hits = sum((Counter(line["hit_tokens"]) for line in lines), Counter())
    missed = sum((Counter(line["missed_tokens"]) for line in lines), Counter())
    assert hits == labelled(totals, "hit_tokens") and "absent" not in missed
    assert missed.total() == sum(labelled(totals, "missed_tokens").values())
    if len(shape.connectors) == 1:
        assert sum(line["preemptions"] for line in lines) >= logged.counts["preemptions"] > 0
        assert sum(line["resumed_tokens"] for line in lines) == totals["resumed_tokens", "hit"] > 0


def test_a_request_that_is_aborted_while_it_loads_has_a_line(logged, path):
    logged.start(Shape())
    logged.ask(prompt := logged.text(193))
    assert logged.engine.reset()
    logged.world.jitter = False
    logged.world.engine_frozen_until = logged.world.time + 0.5  # Its copies wait for so long.
    name = logged.submit(prompt)
    for _ in range(5):
        logged.step()
    assert side(logged).status_counts[KVStatus.LOADING]
    logged.abort(name)
    logged.settle()
    line = lines_of(path)[-1]
    assert (line["ended"], line["hit_tokens"]) == ("aborted", {"memory": 192})


def test_a_disk_that_hangs_costs_lines_and_no_request(logged, path, monkeypatch):
    def hang_the_log(work, spawn=runtime.spawn):
        is_log = getattr(work, "func", work).__module__ == request_log.__name__
        return Future() if is_log else spawn(work)

    monkeypatch.setattr(request_log, "MAX_WAITING", 3)
    logged.start(Shape())
    with monkeypatch.context() as hanging:
        hanging.setattr(runtime, "spawn", hang_the_log)
        prompt = logged.text(97)
        assert [logged.ask(prompt)[0] for _ in range(6)] == [{}] + [{"host": 96}] * 5
    assert faults(logged)["unlogged_requests"] == 2 and not path.read_text()


def test_the_log_goes_on_once_its_folder_is_back(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    with Simulation(request_log=str(folder / "log")) as sim:
        sim.start(Shape())
        folder.rename(tmp_path / "moved")
        sim.ask(sim.text(20))
        folder.mkdir()
        sim.ask(sim.text(20))
        assert [line["request_id"] for line in lines_of(folder / "log")] == ["r1"]
        assert faults(sim)["unlogged_requests"] == 1


def test_a_path_that_cannot_be_written_stops_the_start(tmp_path):
    with (
        Simulation(request_log=str(tmp_path / "no/such")) as sim,
        pytest.raises(SettingError, match=r"request_log: .*No such file"),
    ):
        sim.start(Shape())


def test_without_the_setting_nothing_follows_the_requests(sim):
    sim.start(Shape())
    sim.ask(sim.text(20))
    assert not side(sim).observers.of_kind(OutcomeReporter)
