"""The Helm chart in a real cluster: installed, upgraded while it serves, and its store killed."""

import json
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from threading import Event

import pytest

from tests.engine.serving import ask
from tests.fleet.chart import DEPLOYMENT, helm_program
from tests.interop import image
from tests.interop.cluster import NODE, Cluster
from tests.interop.conftest import ARGUMENTS
from tests.interop.prompts import cached, hits
from tests.store.key_files import OLD
from tests.waiting import settles_at, until
from ucm.bench import engine as engines

STORES = "--selector=app.kubernetes.io/name=ucm"
_revisions = count()


class Forwarded(engines.VllmServer):
    """The chart's engine. It listens on its pod's loopback, so its probe does not pass."""

    def __init__(self, cluster):
        self.url = "http://127.0.0.1:8000"
        self.headers = {"Content-Type": "application/json"}
        until(lambda: "startup complete" in cluster.kubectl("logs", "deployment/ucm-vllm"), 400)
        cluster.start("kubectl", "port-forward", "deployment/ucm-vllm", "8000")
        until(lambda: self.complete([1], 1))


def apply(cluster, **store):
    """Install or upgrade the chart with these values. Each call changes the store's pod."""
    values = json.loads((cluster.folder / "values.json").read_text())
    values["store"] |= store
    values["store"]["settings"].setdefault("disk_size", f"{1000 + next(_revisions)}MB")
    command = [helm_program(), "upgrade", "--install", "ucm", DEPLOYMENT / "chart", "--values=-"]
    cluster.run(*command, text=json.dumps(values))


def stores(cluster):
    """Return the status of each pod's container, by the pod's name."""
    pods = cluster.get("pods", STORES)["items"]
    return {p["metadata"]["name"]: p["status"].get("containerStatuses", [{}])[0] for p in pods}


def roll(cluster, **store):
    """Upgrade the store, and return the new pod's name once it is ready and the only one."""
    old = stores(cluster)
    apply(cluster, **store)
    try:
        settles_at(
            lambda: [(n in old, s.get("ready")) for n, s in stores(cluster).items()],
            [(False, True)],
            90,
        )
    except AssertionError:
        print(cluster.kubectl("describe", "pods", STORES))
        print(cluster.kubectl("logs", STORES, "--all-containers", "--ignore-errors", "--tail=30"))
        raise
    ((name, status),) = stores(cluster).items()
    assert status["restartCount"] == 0
    return name


@pytest.fixture(scope="module")
def cluster(model):
    variables = {"PATH": f"{Path(sys.executable).parent}:/usr/bin", "HF_HUB_OFFLINE": "1"}
    variables |= engines._CPU_DEFAULTS | engines._ENVIRONMENT | engines.ONE_CORE
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for file in shutil.copytree(model, folder / "model").iterdir():
            file.chmod(0o644)
        (folder / "model").chmod(0o755)
        cluster = Cluster(folder, stack, variables, folder / "model")
        gpu = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})  # No GPU is there.
        for words in [
            ("label", "node", NODE, "nvidia.com/gpu.present=true"),
            ("taint", "node", NODE, "nvidia.com/gpu=present:NoSchedule"),
            ("patch", "node", NODE, "--subresource=status", "--patch", gpu),
            ("create", "quota", "memory", "--hard=limits.memory=20Gi"),
            ("create", "secret", "generic", "keys", f"--from-literal=keys={OLD.hex()}"),
            # Nothing listens there.
            (
                "create",
                "secret",
                "generic",
                "remote",
                "--from-literal=UCM_REMOTE_URL=valkey://127.0.0.1:1",
            ),
        ]:
            cluster.kubectl(*words)
        store = {"diskFolder": str(folder / "kv"), "keySecret": "keys", "remoteSecret": "remote"}
        store["settings"] = {"cpu_size": "400MiB"}  # It fits the limit once, and not twice.
        store["resources"] = {
            "requests": {"cpu": "100m", "memory": "600Mi"},
            "limits": {"memory": "600Mi"},
        }
        flags = ["--host=127.0.0.1", "--enforce-eager", "--enable-prompt-tokens-details"]
        engine = {"enabled": True, "model": str(folder / "model"), "arguments": ARGUMENTS + flags}
        engine["resources"] = {"limits": {"memory": "8Gi"}}
        values = {"image": image.NAME, "store": store, "engine": engine}
        (folder / "values.json").write_text(json.dumps(values))
        roll(cluster)
        yield cluster


@pytest.fixture(scope="module")
def engine(cluster):
    yield Forwarded(cluster)
    assert "unexpected error" not in cluster.kubectl("logs", "deployment/ucm-vllm")
    (pod,) = cluster.get("pods", "--selector=app.kubernetes.io/name=vllm")["items"]
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


def hits_the_disk(engine, prompt, own):
    until(lambda: engine.complete([1], 1) and engine.metric("ucm_ready"))
    cached(engine)
    answer, loaded = ask(engine, prompt)
    return loaded == {"disk": 512} and answer.same_as(own)


def test_an_engine_hits_the_store_in_another_pod_while_its_remote_tier_is_down(cluster, engine):
    assert hits(engine, *cached(engine))
    files = until(lambda: list(cluster.folder.glob("kv/v1-encrypted/*/*.ucm")))
    assert {file.stat().st_uid for file in files} == {10001}
    assert "leaves out valkey://127.0.0.1:1" in cluster.kubectl("logs", "daemonset/ucm-store")
    assert [(s["ready"], s["restartCount"]) for s in stores(cluster).values()] == [(True, 0)]


def test_a_plain_upgrade_keeps_the_disk(cluster, engine):
    prompt, own = cached(engine)
    roll(cluster)
    assert hits_the_disk(engine, prompt, own)


def test_an_upgrade_that_takes_over_keeps_the_pool_while_the_engine_serves(cluster, engine):
    prompt, own = cached(engine)
    done = Event()

    def traffic():
        while not done.is_set():
            assert engine.complete(prompt, 4, cache_salt="other").tokens == own.tokens

    with ThreadPoolExecutor(1) as client:
        running = client.submit(traffic)
        try:
            for _ in range(2):  # The first store does not linger, and the second does.
                roll(cluster, takeOver=True)
        finally:
            done.set()
        running.result()
    assert hits(engine, prompt, own)


def test_an_upgrade_with_a_bad_setting_leaves_the_old_store_serving(cluster, engine):
    old = roll(cluster, takeOver=True)
    prompt, own = cached(engine)
    apply(cluster, takeOver=True, settings={"cpu_size": "plenty"})
    (new,) = until(lambda: [n for n, s in stores(cluster).items() if s.get("restartCount")])
    assert new != old and until(lambda: "plenty" in cluster.kubectl("logs", new))
    assert stores(cluster)[old]["ready"] and hits(engine, prompt, own)
    roll(cluster, takeOver=True)
    assert hits(engine, prompt, own)


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_dead_or_frozen_store_is_restarted_within_its_limit(cluster, engine, signal):
    name = roll(cluster)
    prompt, own = cached(engine)
    flush = "from ucm.store import Client; Client().flush()"
    cluster.kubectl("exec", name, "--", "env", "-u", "UCM_KEY_FILE", "python", "-c", flush)
    container = stores(cluster)[name]["containerID"].removeprefix("containerd://")
    cluster.run("ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal={signal}", container)
    assert engine.complete(prompt, 4, cache_salt=signal).tokens == own.tokens
    settles_at(
        lambda: [stores(cluster)[name][key] for key in ("restartCount", "ready")], [1, True], 150
    )
    assert stores(cluster)[name]["lastState"]["terminated"]["reason"] != "OOMKilled"
    assert hits_the_disk(engine, prompt, own)


def test_the_doctor_works_in_the_stores_pod(cluster):
    name = roll(
        cluster,
        remoteSecret="",
        resources={"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"memory": "4Gi"}},
    )
    assert "/run/ucm/ucm.sock answers" in cluster.kubectl("exec", name, "--", "ucm", "doctor")
