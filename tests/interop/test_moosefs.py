"""Stores on two client mounts of a real network file system, on loopback."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import systems
from tests.engine.models import tokens
from tests.engine.serving import close, prefill
from tests.fleet.servers import Server, free_port
from tests.interop.conftest import ARGUMENTS
from tests.store.clients import MIB, size_on_disk, value
from tests.waiting import until
from ucm.bench.engine import ONE_CORE, VllmServer
from ucm.store import Client

HOST = "192.0.2.1"  # MooseFS takes no address in 127/8. This one is on a namespace's own loopback.


class MooseFS(Server):
    """MooseFS's master and one chunk server, in the network namespace `network`."""

    def __init__(self, folder, network):
        super().__init__(folder)
        self._enter = ["nsenter", f"--net=/run/netns/{network}"]
        systems.debian(
            "mfsmaster", "moosefs-master", "moosefs-chunkserver", "moosefs-client", "fuse3"
        )
        self._data_port = free_port()
        inner = free_port()
        for name in ("master", "server", "data"):
            (folder / name).mkdir()
        (folder / "master/metadata.mfs").write_text("MFSM NEW")
        (folder / "exports").write_text(f"{HOST} / rw,alldirs,admin,maproot=0:0\n")
        (folder / "drives").write_text(f"{folder}/data\n")
        master = {"DATA_PATH": folder / "master", "EXPORTS_FILENAME": folder / "exports"}
        for role, port in (("MATOCL", self.port), ("MATOCS", inner), ("MATOML", free_port())):
            master |= {f"{role}_LISTEN_HOST": HOST, f"{role}_LISTEN_PORT": port}
        server = {"DATA_PATH": folder / "server", "HDD_CONF_FILENAME": folder / "drives"}
        server |= {"MASTER_HOST": HOST, "MASTER_PORT": inner, "MASTER_RECONNECTION_DELAY": 1}
        server |= {"CSSERV_LISTEN_HOST": HOST, "CSSERV_LISTEN_PORT": self._data_port}
        for name, settings in (("master", master), ("server", server)):
            lines = settings | {"WORKING_USER": "root", "WORKING_GROUP": "root", "NICE_LEVEL": 0}
            (folder / f"{name}.cfg").write_text("".join(f"{k} = {v}\n" for k, v in lines.items()))

    def start(self):
        for command, port in [
            (["mfsmaster", "-a", "-c", self.folder / "master.cfg"], self.port),
            (["mfschunkserver", "-c", self.folder / "server.cfg"], self._data_port),
        ]:
            self.run(*self._enter, *command, "-f")
            listening = [*self._enter, "ss", "-Hltn", f"sport = {port}"]
            until(lambda listening=listening: subprocess.check_output(listening))

    def mount(self, place, stack):
        place.mkdir()
        command = [*self._enter, "mfsmount", "-f", place, "-H", HOST, "-P", str(self.port)]
        process = subprocess.Popen([*command, "-L", HOST])
        stack.callback(subprocess.run, ["fusermount3", "-uz", place])
        stack.callback(lambda: process.kill() or process.wait())
        until(place.is_mount)
        return place


@pytest.fixture(scope="module")
def cluster(folder):
    ip = systems.debian("ip", "iproute2")
    network = f"ucm-test-{os.getpid()}"
    with ExitStack() as stack:
        subprocess.run([ip, "netns", "add", network], check=True)
        stack.callback(subprocess.run, [ip, "netns", "delete", network])
        for command in (["link", "set", "lo", "up"], ["address", "add", HOST, "dev", "lo"]):
            subprocess.run([ip, "-n", network, *command], check=True)
        server = stack.enter_context(MooseFS(folder, network))
        server.mounts = [server.mount(folder / name, stack) for name in ("one", "two")]
        yield server


@pytest.fixture
def paths(cluster, request):
    paths = [mount / request.node.name[-30:] for mount in cluster.mounts]
    yield paths
    shutil.rmtree(paths[0], ignore_errors=True)


@pytest.fixture
def stores(paths):
    with ExitStack() as stack:
        settings = {"cpu_size": "16MiB", "disk_size": "40MiB"}
        stores = [stack.enter_context(Client(disk_path=path, **settings)) for path in paths]
        for number, (store, other) in enumerate(zip(stores, reversed(stores), strict=True)):
            assert store.put(f"hello {number}", b"x") and until(store.flush)
            until(lambda other=other, number=number: other.get(f"hello {number}"))
        yield stores


def test_each_reads_at_once_what_the_other_has_written_also_after_a_miss(stores):
    for number in range(20):
        writer, reader = stores[:: 1 if number % 2 else -1]
        assert reader.find([str(number)]) == [None]
        assert writer.put(str(number), value(number)) and writer.flush()
        assert reader.find([str(number)]) == ["disk"] and reader.get(str(number)) == value(number)


def test_they_keep_to_one_quota(stores, paths):
    for number in range(150):
        store = stores[number % 2]
        assert store.put(str(number), value(number, MIB - 4096))
        store.flush()
    until(lambda: 30 * MIB < size_on_disk(paths[0]) <= 44 * MIB)
    assert stores[0].get("149") == value(149, MIB - 4096)


def test_a_prefiller_hands_over_to_a_decoder_on_the_other_mount(model, paths, folder):
    def start(role, path):
        settings = {"cpu_size": "128MiB", "disk_path": str(path), "disk_size": "1GiB"}
        return stack.enter_context(
            VllmServer(model, settings, folder / role, ARGUMENTS, ONE_CORE, role)
        )

    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        prefiller, decoder = threads.map(start, ["kv_producer", "kv_consumer"], paths)
        for seed in range(6):
            prompt = tokens(1500, seed)
            params = prefill(prefiller, prompt)
            answer = decoder.complete(prompt, 6, kv_transfer_params=params)
            assert decoder.hits()["disk"] == 1408 * (seed + 1)
            assert close(answer, decoder.complete(prompt, 6, cache_salt="alone"))


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_without_its_file_server_a_store_serves_from_memory_and_then_recovers(
    cluster, stores, fault
):
    one, two = stores
    assert one.put("before", value(1)) and one.flush()
    if fault == "frozen":
        cluster.signal(signal.SIGSTOP)
    else:
        cluster.kill()
    try:
        assert two.get("before") is None and one.get("before") == value(1)
        assert two.put("meanwhile", value(2)) and two.get("meanwhile") == value(2)
        until(lambda: two.stats().get("disk_hangs"))
    finally:
        if fault == "frozen":
            cluster.signal(signal.SIGCONT)
        else:
            cluster.start()
    until(lambda: two.get("before") == value(1), 120)
    until(lambda: one.get("meanwhile") == value(2), 120)
