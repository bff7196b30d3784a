"""Installs UCM in each way into a fresh environment outside the checkout, and makes a hit there."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.engine.models import save_model
from tests.engine.offline import ENVIRONMENT

pytestmark = [pytest.mark.engine, pytest.mark.extended]

ROOT = Path(__file__).parents[1]
STORE_JOB = """
from ucm.store import Client

with Client(cpu_size="8MiB", disk_path="values", namespace="packaged") as store:
    assert store.put("a", b"x") and store.flush()
"""
# It asks the prompt that the environment before has saved, and then saves one for the next.
ENGINE_JOB = """
import json, sys
from pathlib import Path
from vllm import LLM, SamplingParams
import ucm

model, disk = sys.argv[1:3]
number = int(sys.argv[3])
assert Path(ucm.__file__).is_relative_to(sys.prefix)
assert Path(ucm.__file__).with_name("py.typed").exists()
config = {"kv_connector": "UCMConnector", "kv_role": "kv_both"}
config["kv_connector_extra_config"] = {"cpu_size": "64MiB", "disk_path": disk}
sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.1}
llm = LLM(model, skip_tokenizer_init=True, enforce_eager=True, kv_transfer_config=config, **sizes)

def ask(seed):
    prompt = {"prompt_token_ids": [3 + seed * n % 900 for n in range(513)]}
    (reply,) = llm.generate(prompt, SamplingParams(temperature=0, logprobs=1, detokenize=False))
    (output,) = reply.outputs
    return [reply.num_cached_tokens, list(output.token_ids), output.cumulative_logprob]

hit = ask(number)
ask(number + 1)
own = ask(number + 1)
llm.llm_engine.engine_core.shutdown()
Path("answers").write_text(json.dumps([hit, own]))
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not result.returncode, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def assert_works_without_vllm(home):
    """The environment has only UCM's declared dependencies, and not yet vLLM's, which overlap.

    The store needs cachetools and inotify_simple, and the table of `ucm ls` needs rich.
    """
    assert "No chunks" in run(home / "bin/ucm", "ls", "--disk-path", home, cwd=home)
    run(home / "bin/python", "-c", STORE_JOB, cwd=home)
    assert "packaged" in run(home / "bin/ucm", "ls", "--disk-path", "values", cwd=home)


def test_a_wheel_a_source_archive_and_a_git_url_each_hit_on_what_the_last_one_saved(tmp_path):
    source = tmp_path / "source"
    model = save_model(tmp_path / "model")
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".git", *ignored))
    identity = ["-c", "user.name=UCM", "-c", "user.email=ucm@localhost"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *words, cwd=source)
    # This builds the archive, and then the wheel from the archive.
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    (archive,) = tmp_path.glob("*.tar.gz")
    no_compiler = {"CXX": "/bin/false"}
    ways = [(wheel, {}), (archive, no_compiler), (f"git+{source.as_uri()}", {})]
    in_one_process = os.environ | ENVIRONMENT
    before = None
    for number, (package, environment) in enumerate(ways, 1):
        home = tmp_path / f"environment {number}"
        venv.create(home, symlinks=True)
        python = home / "bin/python"
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir"]
        run(*pip, package, env=os.environ | environment)
        assert_works_without_vllm(home)
        # vLLM takes gigabytes, so the environment borrows it.
        (packages,) = home.glob("lib/*/site-packages")
        borrowed = [path for path in sys.path if path.endswith("site-packages")]
        (packages / "vllm.pth").write_text("\n".join([*site.getsitepackages(), *borrowed]))
        job = [python, "-c", ENGINE_JOB, model, tmp_path / "kv", number]
        log = run(*job, cwd=home, env=in_one_process)
        hit, own = json.loads((home / "answers").read_text())
        assert own[0] == 512
        if before:
            assert hit == before  # It can only have come from the disk.
        else:
            assert not hit[0]
        assert ("torch kernel" if environment else "native") in log
        if environment:
            assert "for want of a compiler" in run(home / "bin/ucm", "doctor", cwd=home)
        before = own
