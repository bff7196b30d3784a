"""A real Kubernetes cluster of one node, in namespaces of its own, with no route out of them.

It has no GPU, and no registry. Its image is a stand-in: an empty one, into which containerd mounts
this machine's /usr, this Python and this checkout, all read-only. None of them may lie under /tmp,
because the store's pod has a /tmp of its own.
"""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests import systems
from tests.interop import cgroups, image
from tests.interop.cgroups import CGROUPS
from tests.waiting import until

NODE, ADDRESS, TOKEN = "node", "10.77.0.1", "made-up"
CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids")
# The kubelet would set these for the whole machine. It is shown files that have its values.
SYSCTLS = {"vm/overcommit_memory": 1, "vm/panic_on_oom": 0, "kernel/panic": 10}
SYSCTLS |= {"kernel/panic_on_oops": 1, "kernel/keys/root_maxkeys": 1_000_000}
SYSCTLS |= {"kernel/keys/root_maxbytes": 25_000_000}
_CLONE_NEWNET = 0x40000000

CONTAINERD = """
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "{plugins}", conf_dir = "{folder}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/container.json"
"""


class Cluster:
    def __init__(self, folder, stack, variables, files):
        """Start the cluster, which keeps its files in `folder` and ends with the ExitStack `stack`.

        Its image has the environment `variables`, and the folder `files` mounted.
        """
        parts = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
        programs = systems.conda("kubernetes", *parts, "etcd", "cni-plugins")
        systems.debian("containerd", "--no-install-recommends", "containerd")
        systems.debian("ip", "iproute2")
        self.folder = folder
        self._stack = stack
        self.variables = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(folder)}
        self.variables["KUBECONFIG"] = str(folder / "kubeconfig")
        stack.enter_context(_own_network())
        self._enter = stack.enter_context(_own_host(folder))
        self._start_control_plane()
        self._start_containerd(programs.parent / "lib/cni", variables, files)
        self._start_kubelet()

    def kubectl(self, *words, text=None):
        return self.run("kubectl", *words, text=text)

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json"))

    def run(self, *command, text=None):
        """Run a command on the node, and return its output."""
        options = {"env": self.variables, "capture_output": True, "text": True, "input": text}
        result = subprocess.run([*self._enter, *map(str, command)], **options, timeout=400)
        assert not result.returncode, result.stderr
        return result.stdout

    def start(self, *command):
        """Start a command on the node, where it runs until the cluster ends."""
        with (self.folder / f"{command[0]}.log").open("ab") as log:
            options = {"env": self.variables, "stdout": log, "stderr": log}
            process = subprocess.Popen([*self._enter, *command], **options)
        self._stack.callback(process.poll)

    def _write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _start_control_plane(self):
        key = self._write("accounts.key", self.run("openssl", "genrsa"))
        tokens = self._write("tokens", f"{TOKEN},admin,1,system:masters")
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {"apiVersion": "v1", "kind": "Config", "current-context": "c"}
        config["clusters"] = [{"name": "c", "cluster": server}]
        config["users"] = [{"name": "c", "user": {"token": TOKEN}}]
        config["contexts"] = [{"name": "c", "context": {"cluster": "c", "user": "c"}}]
        kubeconfig = f"--kubeconfig={self._write('kubeconfig', config)}"
        self.start("etcd", "--data-dir=/run/etcd")
        self.start(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--cert-dir=/run/certificates"),
            *("--bind-address=127.0.0.1", f"--advertise-address={ADDRESS}"),
            *(f"--token-auth-file={tokens}", "--service-account-issuer=test"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        until(lambda: self.kubectl("get", "--raw=/readyz"))
        for name in ("kube-controller-manager", "kube-scheduler"):
            self.start(name, kubeconfig, "--leader-elect=false", "--secure-port=0")

    def _start_containerd(self, plugins, variables, files):
        addresses = {"type": "host-local", "subnet": "10.78.0.0/24"}
        addresses["routes"] = [{"dst": "10.0.0.0/8"}]
        network = {"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": addresses}
        self._write("cni/pods.conf", network)
        text = CONTAINERD.format(folder=self.folder, image=image.NAME, plugins=plugins)
        command = ["containerd", f"--config={self._write('containerd.toml', text)}"]
        shared = {"/usr", "/etc/alternatives", sys.prefix, sys.base_prefix}
        shared |= {str(Path(__file__).parents[2]), str(files)}
        spec = json.loads(self.run("ctr", "oci", "spec"))
        spec["process"].pop("rlimits")
        spec["mounts"] += [
            {"source": path, "destination": path, "type": "bind", "options": ["rbind", "ro"]}
            for path in sorted(shared)
        ]
        self._write("container.json", spec)
        self.start(*command)
        archive = image.build(self.folder / "image", variables)
        until(lambda: self.run("ctr", "--namespace=k8s.io", "images", "import", archive))

    def _start_kubelet(self):
        config = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
        config |= {"address": ADDRESS, "authorization": {"mode": "AlwaysAllow"}}
        config["authentication"] = {"anonymous": {"enabled": True}, "webhook": {"enabled": False}}
        config |= {"failSwapOn": False, "makeIPTablesUtilChains": False, "oomScoreAdj": 0}
        config |= {"resolvConf": "", "volumePluginDir": "/run/plugins"}
        config |= {"evictionHard": {"nodefs.available": "1Mi"}, "imageGCHighThresholdPercent": 100}
        self.start(
            "kubelet",
            *(f"--config={self._write('kubelet.json', config)}", f"--node-ip={ADDRESS}"),
            *(f"--kubeconfig={self.folder}/kubeconfig", f"--root-dir={self.folder}/kubelet"),
        )
        until(lambda: self.kubectl("wait", "--for=condition=Ready", f"node/{NODE}"))


@contextmanager
def _own_network():
    """Move this thread, and the processes that it starts, into a new network namespace."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outer:
        assert libc.unshare(_CLONE_NEWNET) == 0
        try:
            for command in ("link set lo up", f"address add {ADDRESS} dev lo"):
                subprocess.run(["ip", *command.split()], check=True)
            yield
        finally:
            assert libc.setns(outer.fileno(), _CLONE_NEWNET) == 0


@contextmanager
def _own_cgroups():
    """Make a cgroup for each controller, and yield the files that list their processes."""
    places = cgroups.places()
    if not places.keys() >= set(CONTROLLERS):
        pytest.skip("the node needs cgroups of version 1, with a mount for each controller")
    with ExitStack() as stack:
        groups = [places[controller] for controller in CONTROLLERS]
        for group in groups:
            group.mkdir()
            stack.callback(cgroups.remove, group)
            for name in ("cpuset.cpus", "cpuset.mems"):
                with suppress(FileNotFoundError):
                    (group / name).write_text((group.parent / name).read_text())
        yield [group / "cgroup.procs" for group in groups]


@contextmanager
def _own_host(folder):
    """Make the node's namespaces, and yield the prefix that runs a command in them.

    All of the node's processes and mounts end when the block does.
    """
    setup = [f"hostname {NODE}", f"umount -R {CGROUPS}"]
    setup += [
        f"mount -t tmpfs tmpfs {place}" for place in (CGROUPS, "/run", "/var/log", "/var/lib")
    ]
    for name in CONTROLLERS:
        setup.append(f"mount --mkdir -t cgroup -o {name} cgroup {CGROUPS}/{name}")
    for number, (name, value) in enumerate(SYSCTLS.items()):
        setup.append(f"echo {value} >/run/{number}; mount --bind /run/{number} /proc/sys/{name}")
    setup += ["mount --make-rshared /", "echo ready", "read -r"]
    with _own_cgroups() as lists:
        join = ["sh", "-ec", "".join(f"echo $$ >{path}; " for path in lists) + 'exec "$@"', "sh"]
        spaces = ["--pid", "--mount", "--cgroup", "--uts", "--ipc"]
        command = ["unshare", *spaces, "--kill-child", "--mount-proc", "bash", "-ec"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*join, *command, "\n".join(setup)], **pipes) as keeper:
            assert keeper.stdout.readline() == b"ready\n"
            first = Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children").read_text().strip()
            yield [*join, "nsenter", f"--target={first}", *spaces]
