"""The examples that start engines of their own. The others run in their features' tests."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.models import save_model, save_tokenizer
from tests.engine.preloaded import as_a_script

pytestmark = [pytest.mark.engine, pytest.mark.extended]

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_disaggregated_prefill(tmp_path):
    save_tokenizer(save_model(tmp_path))
    script = EXAMPLES / "disaggregated_prefill/prefill_decode.py"
    with as_a_script([script, "--model", tmp_path]) as output, pytest.raises(SystemExit) as ending:
        runpy.run_path(str(script), run_name="__main__")
    assert ending.value.code == 0
    assert "The decoder took 768 prompt tokens" in output.getvalue()


def test_the_demo():
    """It runs just as it does for a user, so its engines use every core."""
    command = [sys.executable, EXAMPLES / "restart_demo.py", "--tokens", "513"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split()[-2] for line in lines if line.startswith("from ")] == ["512", "512"]
