"""What an operator does on purpose, beside a real engine, is counted as no fault."""

from functools import partial

import pytest

from tests.command_line import ucm
from tests.engine.models import tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import ask
from tests.fleet.shared_store import serving
from tests.fleet.test_handoff import taking_over
from tests.interop.conftest import ARGUMENTS
from tests.waiting import until

pytestmark = pytest.mark.engine


def test_a_take_over_and_a_clear_raise_no_fault(model, folder):
    def assert_hits_without_faults():
        hit, loaded = ask(engine, prompt)
        assert loaded == {"memory": 512} and hit.same_as(own)
        assert not engine.metric("ucm_faults_total") and not status("--json").json[0]["faults"]

    path = folder / "run/ucm.sock"
    status = partial(ucm, "status", "--store", path)
    prompt = tokens(513)
    with (
        serving(path),
        PreloadedEngine(model, {"server": str(path)}, folder / "log", ARGUMENTS) as engine,
    ):
        own = [engine.complete(prompt, 4) for _ in range(2)][1]
        assert_hits_without_faults()
        with taking_over(path):
            until(lambda: status("--json").json[0]["engines"])
            assert_hits_without_faults()
            assert "joins the store that has taken over" in engine.log.read_text()
            cleared = ucm("clear", "--yes", "--json", "--store", path).json
            assert cleared["disk"]["chunks"] == 2 and ask(engine, prompt)[1] == {}
            assert_hits_without_faults()
