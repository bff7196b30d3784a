"""Real Valkey, SeaweedFS, Mooncake and Prometheus servers, on loopback."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
from contextlib import suppress
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import psutil

from tests.waiting import until
from ucm.bench.engine import LOOPBACK
from ucm.store import Client
from ucm.store.core.remote import backends

PASSWORD = "made-up-p4ssword"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_EC2_METADATA_DISABLED": "true",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "GLOG_minloglevel": "2",
}
_ports = cycle(random.SystemRandom().sample(range(20000, 22500), 2500))  # No port repeats.


def free_port():
    """Return a free port. The port 10,000 above it is free too, for a cluster bus or gRPC."""
    while True:
        port = next(_ports)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            socket.create_server(("127.0.0.1", port + 10000)).close()
            return port


def host(url, **settings):
    """Start the store of one more host, with the remote tier at `url` and no disk tier."""
    return Client(remote_url=url, **{"cpu_size": "64MiB", "disk_size": 0} | settings)


class Server:
    """A context manager for a server's processes, which keep their files and log in `folder`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.port = free_port()
        self.processes = []

    def run(self, *command, port=None):
        """Start one more process. With `port`, wait until that port takes connections."""
        with (self.folder / "log").open("ab") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.folder}
            self.processes.append(subprocess.Popen(list(map(str, command)), **options))
        if port:
            until(lambda: not socket.create_connection(("127.0.0.1", port)).close())

    def signal(self, number):
        for process in self.processes:
            process.send_signal(number)

    def freeze(self):
        """Return once every process has been stopped. SIGCONT lets them go on."""
        self.signal(signal.SIGSTOP)
        processes = [psutil.Process(process.pid) for process in self.processes]
        until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes))

    def kill(self):
        self.signal(signal.SIGKILL)
        while self.processes:
            self.processes.pop().wait()

    def tier(self):
        """Return UCM's backend for this server."""
        return backends.find_tier(self.url).load()(self.url, 5)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


class Valkey(Server):
    """One Valkey server. Its URL's user lacks the dangerous commands, as on hosted services."""

    @property
    def url(self):
        return f"valkey://ucm:{PASSWORD}@127.0.0.1:{self.port}"

    def start(self):
        self.node(self.port, "--port", self.port)

    def node(self, port, *options):
        common = ["--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD]
        common += ["--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0]
        common += ["--user", "ucm", "on", f">{PASSWORD}", "~ucm/*", "+@all", "-@dangerous"]
        self.run("valkey-server", *common, *options, port=port)

    def cli(self, *words, port=None):
        command = ["valkey-cli", "-p", port or self.port, "-a", PASSWORD, "--no-auth-warning"]
        return subprocess.check_output(list(map(str, [*command, *words])), text=True)


class ValkeyWithTls(Valkey):
    @property
    def url(self):
        return f"rediss://:{PASSWORD}@localhost:{self.port}?ssl_ca_certs={self.folder}/tls.crt"

    def start(self):
        command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt "
        command += "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
        if not (self.folder / "tls.crt").exists():
            subprocess.run(command.split(), cwd=self.folder, check=True, capture_output=True)
        files = ["--tls-cert-file", "tls.crt", "--tls-key-file", "tls.key"]
        self.node(
            self.port, "--port", 0, "--tls-port", self.port, *files, "--tls-auth-clients", "no"
        )


class ValkeyCluster(Valkey):
    def __init__(self, folder):
        super().__init__(folder)
        self.ports = [self.port, free_port(), free_port()]

    def start(self):
        is_new = not list(self.folder.glob("*.conf"))
        for port in self.ports:
            cluster = ["--cluster-enabled", "yes", "--cluster-config-file", f"{port}.conf"]
            self.node(port, "--port", port, *cluster)
        if is_new:
            nodes = [f"127.0.0.1:{port}" for port in self.ports]
            self.cli("--cluster", "create", *nodes, "--cluster-yes")
        until(lambda: all("state:ok" in self.cli("cluster", "info", port=p) for p in self.ports))


class SeaweedFS(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.ports = {part: free_port() for part in ("master", "volume", "filer")}

    @property
    def url(self):
        return f"s3://cache/a prefix?endpoint=http://127.0.0.1:{self.port}&region=us-east-1"

    def start(self):
        keys = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": PASSWORD}
        user = {"name": "ucm", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        options = [f"-{part}.port={port}" for part, port in self.ports.items()]
        options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-master.telemetry=false"]
        options += ["-s3", f"-s3.port={self.port}", "-s3.config=s3.json", "-s3.port.iceberg=0"]
        options += ["-master.volumeSizeLimitMB=1024", "-volume.max=0", "-master.electionTimeout=1s"]
        options += [f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")]
        self.run("weed", "server", *options, port=self.port)
        shell = ["weed", "shell", f"-master=127.0.0.1:{self.ports['master']}"]
        subprocess.run(
            shell, input=b"s3.bucket.create -name cache", capture_output=True, timeout=60
        )
        until(self._writes_promptly)

    def _writes_promptly(self):
        """SeaweedFS is slow until its first volumes have appeared, which takes some seconds."""
        began = time.monotonic()
        tier = self.tier()
        for number in range(20):
            tier.write(f"ready {number}", memoryview(bytes(10_000)))
        return time.monotonic() - began < 1


class Mooncake(Server):
    """Mooncake's master, and a second process that lends it memory."""

    LENDER = """
import sys, time
from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
master, size, ssd = sys.argv[1:]
offload = {"enable_ssd_offload": bool(ssd), "ssd_offload_path": ssd}
assert not store.setup("127.0.0.1", "P2PHANDSHAKE", int(size), 0, "tcp", "", master, **offload)
open("lending", "w").close()
time.sleep(1e6)
"""
    size = 256 << 20
    ssd = ""  # A test may name a folder, to which Mooncake moves what its memory cannot keep.

    @property
    def url(self):
        return f"mooncake://127.0.0.1:{self.port}?buffer_mib=512"

    def start(self):
        master = Path(find_spec("mooncake").submodule_search_locations[0], "mooncake_master")
        os.chmod(master, 0o755)
        options = ["-rpc_address=127.0.0.1", f"-rpc_port={self.port}", "-metrics_host=127.0.0.1"]
        if self.ssd:
            options += ["-enable_offload=true", "-default_kv_lease_ttl=500"]
        self.run(master, *options, f"-metrics_port={self.port + 10000}", port=self.port)
        (self.folder / "lending").unlink(missing_ok=True)
        self.run(sys.executable, "-c", self.LENDER, f"127.0.0.1:{self.port}", self.size, self.ssd)
        until((self.folder / "lending").exists)


class Prometheus(Server):
    def __init__(self, folder, target, rules):
        super().__init__(folder)
        job = {"job_name": "vllm", "static_configs": [{"targets": [target]}]}
        config = {"global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"}}
        config |= {"rule_files": [str(rules)], "scrape_configs": [job]}
        (self.folder / "prometheus.yml").write_text(json.dumps(config))

    def start(self):
        self.run("prometheus", f"--web.listen-address=127.0.0.1:{self.port}")
        until(lambda: self.query("up == 1"))

    def query(self, expression):
        query = urllib.parse.urlencode({"query": expression})
        return json.loads(fetch(self.port, f"/api/v1/query?{query}"))["data"]["result"]


def fetch(port, path):
    with LOOPBACK.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()
