"""The soak's processes, and the faults that befall them."""

import multiprocessing
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import cast

import psutil

from benchmarks.soak import traffic
from benchmarks.soak.traffic import Count
from ucm.store import Client, StoreError
from ucm.store.messages import Resize
from ucm.store.running import Store

CLIENTS = 3
START_SECONDS = 60

_SPAWN = multiprocessing.get_context("spawn")


class Rig:
    def __init__(
        self, folder: Path, seed: int, protected: bool = False, flags: Sequence[str] = ()
    ) -> None:
        """A `protected` store encrypts, keeps tenants to a share, and has a budget for writes."""
        self.choose = random.Random(seed)
        self.faults: dict[str, Callable[[], AbstractContextManager[None]]] = {
            name: partial(fault, self) for name, fault in FAULTS.items()
        }
        self._flags = list(flags)
        if protected:
            (keys := folder / "keys").touch(0o600)
            keys.write_text(self.choose.randbytes(32).hex())
            self._flags += ["--key-file", str(keys), "--tenant-share", "50%"]
            self._flags += ["--disk-writes-per-day", "500GB"]
        self._folder, self._socket, self._slow = folder, str(folder / "s"), folder / "slow"
        # Without a lock, which a killed client would keep.
        self._counts = [
            cast(MutableSequence[int], _SPAWN.RawArray("q", len(Count))) for _ in range(CLIENTS)
        ]
        self.clients: list[BaseProcess] = []
        self._start_server("off")  # Later servers compress, and so meet files of both kinds.

    def close(self) -> None:
        self.stop_clients()
        self.server.kill()
        self.server.wait()
        self.store.close()

    def start_clients(self) -> None:
        self.clients = [self._start_client(number) for number in range(CLIENTS)]

    def stop_clients(self) -> None:
        for client in self.clients:
            client.kill()
            client.join()

    def count(self, what: Count) -> int:
        return sum(counts[what] for counts in self._counts)

    def kill_server(self) -> None:
        self.server.kill()
        self.server.wait()
        self.store.close()
        self._start_server("on")

    @contextmanager
    def frozen_client(self) -> Iterator[None]:
        process = psutil.Process(self.choose.choice(self.clients).pid)
        process.suspend()
        yield
        process.resume()

    @contextmanager
    def killed_client(self) -> Iterator[None]:
        number = self.choose.randrange(1, CLIENTS)  # The first lives on, to show what it leaks.
        self.clients[number].kill()
        self.clients[number].join()
        yield
        self.clients[number] = self._start_client(number)

    @contextmanager
    def full_disk(self) -> Iterator[None]:
        """Linux fails every write of the server's past a file's first page."""
        before = resource.prlimit(self.server.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(self.server.pid, resource.RLIMIT_FSIZE, (4096, before[1]))
        yield
        resource.prlimit(self.server.pid, resource.RLIMIT_FSIZE, before)

    @contextmanager
    def slow_disk(self) -> Iterator[None]:
        self._slow.touch()
        yield
        self._slow.unlink()

    @contextmanager
    def smaller_store(self) -> Iterator[None]:
        store = Store(self._socket)
        store.ask(Resize(cpu_size=32 << 20, disk_size=256 << 20))
        yield
        deadline = time.monotonic() + START_SECONDS
        while refusal := store.ask(Resize(cpu_size=64 << 20, disk_size=512 << 20)):
            if time.monotonic() > deadline:
                raise StoreError(refusal)
            time.sleep(0.05)

    def _start_server(self, compression: str) -> None:
        command = [sys.executable, "-m", "benchmarks.soak.server", str(self._slow), "serve"]
        command += ["--server", self._socket, "--disk-path", str(self._folder / "kv")]
        command += ["--cpu-size", "64MiB", "--disk-size", "512MiB", *self._flags]
        command += ["--compression", compression]
        self.server = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                self.store = Client(server=self._socket, load_timeout=START_SECONDS)
                return
            except StoreError:
                if time.monotonic() > deadline:
                    self.server.kill()
                    raise
                time.sleep(0.05)

    def _start_client(self, number: int) -> BaseProcess:
        arguments = (self._socket, self.choose.getrandbits(32), self._counts[number])
        client = _SPAWN.Process(target=traffic.run, args=arguments, daemon=True)
        client.start()
        return client


FAULTS = {
    "a client is frozen": Rig.frozen_client,
    "a client is killed": Rig.killed_client,
    "the disk is full": Rig.full_disk,
    "the disk is slow": Rig.slow_disk,
    "the store is halved": Rig.smaller_store,
}
