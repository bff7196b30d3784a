"""What a crash, or another user of the host, can get out of a store or force into it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.store.clients import MIB, server_of, value
from tests.store.key_files import write_keys
from ucm.bench.private_store import await_exit
from ucm.store import Client, handshake

# The value goes from a file straight into the pool, so the program itself has no copy of it.
CRASHES = """
import mmap, os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
with open("/proc/self/coredump_filter", "w") as file:
    file.write("0x33")  # This is Linux's default.
from ucm.store import Client, catalog, messages
os.chdir("store")
disk = {"disk_path": "../kv", "key_file": sys.argv[1]} if sys.argv[1] else {"disk_size": 0}
store = Client(cpu_size="8MiB", **disk)
os.chdir("../program")
with open("../value", "rb") as file:
    secret = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
assert store.put("a", secret) and store.flush()
if sys.argv[1]:  # Have it read back, and decrypted.
    store._ask(messages.Erase(catalog.ChunkFilter(), False))
with store.lease(["a"]) as (view,):
    assert view == secret
print(store._connection.wire._member.server_pid, flush=True)
input()
os.abort()
"""


@pytest.mark.parametrize("encrypted", [False, True])
def test_no_core_dump_holds_a_chunk_or_a_key(tmp_path, encrypted):
    if not Path("/proc/sys/kernel/core_pattern").read_text().startswith("core"):
        pytest.skip("this host does not put core dumps into the working folder")
    key = os.urandom(32)
    (tmp_path / "value").write_bytes(value(1))
    for name in ("store", "program"):
        (tmp_path / name).mkdir()
    key_file = write_keys(tmp_path / "keys", key) if encrypted else ""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CRASHES, key_file], cwd=tmp_path, **pipes) as own:
        server = psutil.Process(int(own.stdout.readline()))
        server.send_signal(signal.SIGABRT)
        await_exit(server)
        own.communicate(b"\n")
    for name in ("store", "program"):
        (core,) = (tmp_path / name).glob("core*")
        dump = core.read_bytes()
        core.unlink()
        secrets = {"chunk": value(1)[100_000:101_000], "key": key, "hex": key.hex().encode()}
        assert [kind for kind, secret in secrets.items() if secret in dump] == [], name


# This program speaks ZeroMQ's protocol by hand, to see how much of its frames the store takes.
FLOODS = """
import os, socket, sys
link = socket.socket(socket.AF_UNIX)
os.setuid(int(sys.argv[2]))
link.connect("\\0" + sys.argv[1])
ready = b"\\x05READY\\x0bSocket-Type\\x00\\x00\\x00\\x06DEALER"
greeting = b"\\xff" + bytes(8) + b"\\x7f\\x03\\x00" + b"NULL".ljust(52, b"\\0")
frames = 0
try:
    link.sendall(greeting + bytes([4, len(ready)]) + ready)
    for frames in range(1, 5):
        link.sendall(b"\\x03" + (15 << 20).to_bytes(8, "big") + bytes(15 << 20))
except OSError:
    frames = max(frames - 1, 0)
print(frames)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_frames_are_refused_before_they_are_read():
    def frames_taken_from(user):
        endpoint = handshake.calls_address("\0", store._connection.wire.ticket.endpoint)
        command = [sys.executable, "-c", FLOODS, endpoint.removeprefix("ipc://@"), str(user)]
        return int(subprocess.check_output(command))

    with Client(cpu_size="8MiB", disk_size=0) as store:
        before = server_of(store).memory_info().rss
        assert frames_taken_from(65534) == 0
        assert server_of(store).memory_info().rss < before + 10 * MIB
        assert store.put("a", b"x")
        assert frames_taken_from(0) == 4  # So it is the user that counts.
