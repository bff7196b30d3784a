"""Each way to install, into a fresh environment outside the checkout, and then the main job."""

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

pytestmark = pytest.mark.engine

ROOT = Path(__file__).parents[1]
JOB = """
import json, sys
from pathlib import Path
from vllm import LLM, SamplingParams
import ucm

model, disk, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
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

hit, _, own = ask(number), ask(number + 1), ask(number + 1)
llm.llm_engine.engine_core.shutdown()
Path("answers").write_text(json.dumps([hit, own]))
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not result.returncode, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def test_a_wheel_a_source_archive_and_a_git_url_each_hit_on_what_the_last_one_saved(tmp_path):
    source, model = tmp_path / "source", save_model(tmp_path / "model")
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".git", *ignored))
    identity = ["-c", "user.name=UCM", "-c", "user.email=ucm@localhost"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *words, cwd=source)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # The wheel from the archive.
    (wheel,), (archive,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    no_compiler = {"CXX": "/bin/false"}
    ways = [(wheel, {}), (archive, no_compiler), (f"git+{source.as_uri()}", {})]
    before, in_one_process = None, os.environ | ENVIRONMENT
    for number, (package, environment) in enumerate(ways, 1):
        venv.create(home := tmp_path / f"environment {number}", symlinks=True)
        python = home / "bin/python"
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir"]
        run(*pip, package, env=os.environ | environment)
        assert "No chunks" in run(home / "bin/ucm", "ls", "--disk-path", model, cwd=home)
        # vLLM takes gigabytes, so the environment borrows it.
        (packages,) = home.glob("lib/*/site-packages")
        borrowed = [path for path in sys.path if path.endswith("site-packages")]
        (packages / "vllm.pth").write_text("\n".join([*site.getsitepackages(), *borrowed]))
        log = run(python, "-c", JOB, model, tmp_path / "kv", number, cwd=home, env=in_one_process)
        hit, own = json.loads((home / "answers").read_text())
        assert own[0] == 512 and (hit == before if before else not hit[0])  # Only disk has it.
        assert ("torch kernel" if environment else "native") in log
        if environment:
            assert "for want of a compiler" in run(home / "bin/ucm", "doctor", cwd=home)
        before = own
