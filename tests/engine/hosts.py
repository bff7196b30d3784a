"""Two hosts on this machine. Each has a network, a /dev/shm and a disk of its own, and they reach
only each other."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial

from tests.engine.offline import Forked, Offline
from tests.waiting import until

ADDRESSES = ("10.77.0.1", "10.77.0.2")
_CLONE_NEWNS = 0x20000


@contextmanager
def two_networks():
    """Yields for each host the id of a process that keeps its network alive."""
    with ExitStack() as stack:
        pids = [_keep_network(stack) for _ in ADDRESSES]
        _ip(pids[0], f"link add wire type veth peer name wire netns {pids[1]}")
        for pid, address in zip(pids, ADDRESSES, strict=True):
            _ip(pid, f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        yield pids


@contextmanager
def engine_on(networks, models, disks, **arguments):
    """Yields one engine that spans both hosts, under vLLM's `mp` executor.

    Each of the three lists has an entry for each host. `arguments` are those of `vllm.LLM`.
    """
    arguments |= {"nnodes": 2, "master_addr": ADDRESSES[0], "distributed_executor_backend": "mp"}

    def node(rank):
        place = {"node_rank": rank, "enter": partial(_enter, networks[rank], ADDRESSES[rank])}
        return {"model": models[rank], "settings": {"disk_path": str(disks[rank])}} | place

    follower = Forked(_follow, **node(1), **arguments)
    try:
        with Offline(**node(0), **arguments) as engine:
            yield engine
    finally:
        follower.kill()


def _keep_network(stack):
    keeper = stack.enter_context(
        subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    )
    until(lambda: not os.path.samefile(f"/proc/{keeper.pid}/ns/net", "/proc/self/ns/net"))
    return keeper.pid


def _ip(pid, *commands):
    for command in commands:
        subprocess.run(["nsenter", "-t", str(pid), "--net", "ip", *command.split()], check=True)


def _enter(pid, address):
    """Moves this process into the network that `pid` keeps, and gives it its own /dev/shm."""
    libc = ctypes.CDLL(None)
    with open(f"/proc/{pid}/ns/net") as network:
        assert libc.setns(network.fileno(), 0) == 0 and libc.unshare(_CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    os.environ.update(VLLM_HOST_IP=address, GLOO_SOCKET_IFNAME="wire")


def _follow(pipe, arguments):
    """Does what `vllm serve --headless` does on every node but the first."""
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    arguments["kv_transfer_config"] = KVTransferConfig(**arguments["kv_transfer_config"])
    config = EngineArgs(**arguments).create_engine_config(headless=True)
    MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)
