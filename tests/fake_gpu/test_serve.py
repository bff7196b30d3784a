"""vLLM's real GPU worker hits through the native engine, on the fake card."""

import json

import pytest

from tests.engine.models import tokens
from tests.fake_gpu.serving import LENGTH, FakeCardEngine, tiny_model

pytestmark = pytest.mark.engine


def test_hits_of_each_kind_equal_vllms_own(tmp_path):
    model, prompt = tiny_model(tmp_path / "model"), tokens(LENGTH)
    disk = {"disk_path": str(tmp_path / "kv"), "disk_size": "1GiB"}

    with FakeCardEngine(model, disk | {"sync_load_budget": "1s"}) as engine:
        with engine.open("/server_info?config_format=json") as response:
            assert json.load(response)["vllm_config"]["scheduler_config"]["async_scheduling"]
        for sign in ("[model_runner.py:", "Capturing CUDA graphs", "Extended KV cache"):
            assert sign in engine.log.read_text()  # The first is the V2 runner's file.
        own = engine.prefill(prompt)
        assert engine.ask_afresh(prompt, own) == {"memory": LENGTH - 1, "sync": 1}
        engine.assert_healthy()

    with FakeCardEngine(model, disk | {"sync_load_budget": 0}) as engine:
        assert engine.ask_afresh(prompt, own) == {"disk": LENGTH - 1, "async": 1}
        assert engine.ask_afresh(prompt, own) == {"memory": LENGTH - 1, "async": 1}
        engine.assert_healthy()
