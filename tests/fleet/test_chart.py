"""The Helm chart and the systemd unit pass their systems' own checks, and the store runs."""

import subprocess
import sys
import tempfile
from pathlib import Path

import kubernetes_validate
import pytest

from tests import systems
from tests.fleet.chart import DEPLOYMENT, as_process, helm, render
from tests.fleet.servers import Valkey, fetch, free_port
from tests.peers.hosts import joined, peer_status, start
from tests.store.clients import value
from tests.store.key_files import OLD, write_keys
from tests.waiting import until
from ucm.store import Client
from ucm.store.server.loop import FLUSH_SECONDS

pytestmark = pytest.mark.slow

FULL = {"remoteSecret": "remote", "keySecret": "keys", "takeOver": True, "podMonitor": True}
FULL["peerSecret"] = "peers"


@pytest.mark.parametrize("values", [{}, {"store": FULL, "engine": {"enabled": True}}])
def test_it_passes_helms_lint_and_kubernetes_own_schema(values):
    result = helm("lint", values, "--strict")
    assert not result.returncode, result.stdout
    objects = render(values)
    assert len(objects) == (4 if values else 1)
    # The schema of a PodMonitor is the Prometheus Operator's, and not Kubernetes' own.
    for kind in objects.keys() - {"PodMonitor"}:
        assert kubernetes_validate.validate(objects[kind], "1.33", strict=True)
    for kind in objects.keys() & {"DaemonSet", "Deployment"}:
        assert objects[kind]["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"]
    pod = objects["DaemonSet"]["spec"]["template"]["spec"]
    assert pod["terminationGracePeriodSeconds"] > FLUSH_SECONDS + 5


def test_no_container_of_the_stores_pod_gets_a_gpu_and_the_engine_keeps_its_own():
    def visible_devices(workload):
        pod = workload["spec"]["template"]["spec"]
        return [
            [each["value"] for each in container.get("env", ()) if each["name"] == variable]
            for container in [*pod.get("initContainers", ()), *pod["containers"]]
        ]

    variable = "NVIDIA_VISIBLE_DEVICES"
    objects = render({"store": FULL, "engine": {"enabled": True}})
    assert visible_devices(objects["DaemonSet"]) == [["void"], ["void"]]
    # NVIDIA's device plugin sets it for the engine, and a value in the pod would override that.
    assert visible_devices(objects["Deployment"]) == [[]]


def test_a_misspelt_value_is_refused():
    assert "diskfolder" in helm("template", {"store": {"diskfolder": "/kv"}}).stderr


def test_its_store_runs_with_all_secrets_and_upgrades_in_place(tmp_path):
    port = free_port()
    pods = []
    values = FULL | {"port": port, "settings": {"cpu_size": "32MiB", "disk_size": "1GB"}}
    store = render({"store": values})["DaemonSet"]
    (container,) = store["spec"]["template"]["spec"]["containers"]
    paths = [container[f"{each}Probe"]["httpGet"]["path"] for each in ("liveness", "readiness")]
    with tempfile.TemporaryDirectory() as folder, Valkey(tmp_path) as valkey:
        secrets = {"remote": {"UCM_REMOTE_URL": valkey.url}}
        secrets["peers"] = {"UCM_PEER_DIRECTORY": valkey.url}
        command, variables = as_process(store, Path(folder), secrets)
        write_keys(Path(variables["UCM_KEY_FILE"]), OLD).chmod(0o440)
        try:
            pods.append(subprocess.Popen(command, env=variables))
            until(lambda: [fetch(port, path).strip() for path in paths] == ["ok", "ok"])
            with Client(server=variables["UCM_SERVER"]) as client:
                assert client.put("a", value(1)) and client.flush()
                assert client.stats()["chunks_sent"] == 1
                pods.append(subprocess.Popen(command, env=variables))
                until(client._connection.wire.broken)
            with Client(server=variables["UCM_SERVER"]) as client:
                assert client.find(["a"]) == ["memory"] and client.get("a") == value(1)
                joined(client)
                keys = variables["UCM_KEY_FILE"]
                with start(valkey, key_file=keys) as peer:  # The new pod has announced the pool.
                    until(lambda: peer.find(["a"]) == ["peer"])
                    assert peer.get("a") == value(1) and peer_status(peer).peers == 1
            until(lambda: fetch(port, paths[1]).strip() == "ok")
            assert len(list(Path(folder).glob("cache/v1-encrypted/*/*.ucm"))) == 1
            assert [pod.poll() for pod in pods] == [None, None]
        finally:
            for pod in pods:
                pod.kill()
                pod.wait()


def test_systemd_takes_the_unit(tmp_path):
    text = (DEPLOYMENT / "ucm.service").read_text()
    unit = tmp_path / "ucm.service"
    unit.write_text(text.replace("/opt/ucm/bin/ucm", sys.executable))
    command = [systems.debian("systemd-analyze", "systemd"), "verify", "--man=no", unit]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode and "ucm.service" not in result.stderr, result.stderr
