"""The examples that start engines of their own. The others run beside what they show."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.engine.models import save_model, save_tokenizer

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_disaggregated_prefill(tmp_path):
    save_tokenizer(save_model(tmp_path))
    script = EXAMPLES / "disaggregated_prefill/prefill_decode.py"
    output = subprocess.check_output([sys.executable, script, "--model", tmp_path], text=True)
    assert "The decoder took 768 prompt tokens" in output


def test_the_demo():
    command = [sys.executable, EXAMPLES / "restart_demo.py", "--tokens", "513"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split()[-2] for line in lines if line.startswith("from ")] == ["512", "512"]
