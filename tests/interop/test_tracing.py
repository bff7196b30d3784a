"""What real engines tell of their requests: to a real collector, to one log, and when they end."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.fork_server import ENVIRONMENT
from tests.engine.models import tokens
from tests.engine.preloaded import PreloadedEngine
from tests.engine.serving import ask
from tests.interop.collector import Collector
from tests.interop.conftest import ARGUMENTS
from tests.waiting import until
from ucm.bench.engine import VllmServer, transfer_config

pytestmark = pytest.mark.engine

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
JOB = """
import json, sys
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1], kv_transfer_config=json.loads(sys.argv[2]), enforce_eager=True,
              max_model_len=2048, kv_cache_memory_bytes=128 << 20, gpu_memory_utilization=0.1)
    llm.generate({"prompt_token_ids": json.loads(sys.argv[3])}, SamplingParams(max_tokens=1))
"""


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_requests_trace_has_the_facts_of_its_line_in_the_log(model, tmp_path):
    log = tmp_path / "requests"
    settings = {"cpu_size": "64MiB", "disk_size": 0, "request_log": str(log)}
    prompt = tokens(513)
    with Collector() as collector:
        arguments = [*ARGUMENTS, "--otlp-traces-endpoint", collector.endpoint]
        environment = ENVIRONMENT | {"OTEL_BSP_SCHEDULE_DELAY": "100"}
        with VllmServer(model, settings, tmp_path / "log", arguments, environment) as engine:
            own = [engine.complete(prompt, 4) for _ in range(2)][1]
            until(lambda: len(lines_of(log)) == 2)
            for traceparent in (None, f"00-{TRACE_ID}-b7ad6b7169203331-01"):
                collector.clear()
                if traceparent:
                    engine.headers["traceparent"] = traceparent
                hit, loaded = ask(engine, prompt)
                assert loaded == {"memory": 512} and hit.same_as(own)
                assert (TRACE_ID in collector.open_trace()) == bool(traceparent)
                told = collector.attributes_of("ucm_request")
                line = lines_of(log)[-1]
                assert told["ucm.hit_tokens.memory"] == "512" and line["saved_prefill_seconds"] > 0
                for name in ("request_id", "model", "tenant", "ended", "prompt_tokens"):
                    assert told[f"ucm.{name}"] == str(line[name])
                for name in ("waited_seconds", "saved_prefill_seconds"):
                    assert float(told[f"ucm.{name}"]) == line[name]


def test_data_parallel_ranks_write_one_log(model, tmp_path):
    log = tmp_path / "requests"
    settings = {"cpu_size": "64MiB", "disk_size": 0, "request_log": str(log)}
    arguments = [*ARGUMENTS, "--data-parallel-size", "2", "--api-server-count", "1"]
    with PreloadedEngine(model, settings, tmp_path / "log", arguments) as engine:
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(lambda seed: engine.complete(tokens(300, seed), 4), range(40)))
        until(lambda: len(lines_of(log)) == 40)
    lines = lines_of(log)
    assert len({line["request_id"] for line in lines}) == 40
    assert len({line["engine"] for line in lines}) == 2


@pytest.mark.parametrize("multiprocessing", ["1", "0"])
def test_an_offline_job_that_just_exits_logs_what_it_has_saved(model, tmp_path, multiprocessing):
    (tmp_path / "job.py").write_text(JOB)
    log = tmp_path / "requests"
    settings = {"cpu_size": "64MiB", "disk_path": str(tmp_path / "kv"), "request_log": str(log)}
    command = [sys.executable, tmp_path / "job.py", model, json.dumps(transfer_config(settings))]
    environment = os.environ | ENVIRONMENT
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = multiprocessing
    totals = []
    for _ in range(2):
        job = subprocess.run(
            [*command, str(tokens(513))], env=environment, capture_output=True, text=True
        )
        assert job.returncode == 0, job.stderr
        totals += [
            line for line in (job.stdout + job.stderr).splitlines() if "UCM in total" in line
        ]
    cold, warm = totals
    assert "saved" not in cold and cold.endswith("UCM had 0.0% of the other 512.")
    assert "UCM has saved about" in warm and warm.endswith("UCM had 100.0% of the other 512.")
    assert [(line["miss"], line["hit_tokens"]) for line in lines_of(log)] == [
        ("new", {}),
        (None, {"disk": 512}),
    ]
