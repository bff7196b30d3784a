"""The work of `ucm bench store`, and what each tier can do with it when UCM is not in the way."""

import json
import os
import secrets
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from ucm import paging
from ucm.bench.results import BenchmarkError, say
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import THREADS, TIMEOUT, name_of
from ucm.store.protocol import MAX_KEYS

FIO_SWEEP = [(1, 8), (1, 32), (2, 16), (4, 4), (4, 16), (16, 1)]  # Jobs, and depth.
HUGE_BUFFERS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # As the pool has. From glibc 2.35 on.


class Work:
    """One pass reads some chunks, which were stored before it, and writes the others."""

    def __init__(self, chunk_bytes: int, count: int) -> None:
        if count > MAX_KEYS:
            raise BenchmarkError(f"a pass may have {MAX_KEYS} chunks, and this one has {count}")
        self.chunk_bytes, self.count, self.size = chunk_bytes, count, chunk_bytes * count
        self.reads: dict[bytes, memoryview] = {}
        self.writes: dict[bytes, memoryview] = {}
        self._sources, self._targets = paging.allocate(self.size), memoryview(b"")
        noise = memoryview(secrets.token_bytes(chunk_bytes + count))
        for number in range(count):
            self._part(self._sources, number)[:] = noise[number : number + chunk_bytes]

    def renew(self, read_percent: int) -> None:
        chunks = [
            (secrets.token_bytes(32), self._part(self._sources, n)) for n in range(self.count)
        ]
        split = round(self.count * read_percent / 100)
        self.reads, self.writes = dict(chunks[:split]), dict(chunks[split:])

    def target(self, number: int) -> memoryview:
        """Memory to read a chunk into."""
        self._targets = self._targets or paging.allocate(self.size)
        return self._part(self._targets, number)

    def check(self, values: Sequence[bytes | memoryview | None]) -> None:
        for value, written in zip(values, self.reads.values(), strict=True):
            if not value:
                raise BenchmarkError("a chunk that was written did not come back")
            if bytes(value) != bytes(written):
                raise BenchmarkError("a chunk came back with other bytes")

    def _part(self, whole: memoryview, number: int) -> memoryview:
        return whole[number * self.chunk_bytes : (number + 1) * self.chunk_bytes]


class Contestant(Protocol):
    name: str

    def measure(self) -> float:
        """The seconds for one pass."""


class Memcpy:
    name = "memcpy"

    def __init__(self, work: Work) -> None:
        self._work = work

    def measure(self) -> float:
        work, began = self._work, time.perf_counter()
        for number, value in enumerate([*work.reads.values(), *work.writes.values()]):
            work.target(number)[:] = value
        return time.perf_counter() - began


class Library:
    """A remote tier's client library, with as many threads as the store uses."""

    name = "its client library alone"

    def __init__(self, url: str, work: Work) -> None:
        self._work, self._url = work, url
        with backends.failures_as(BenchmarkError, url):
            self.tier: backends.RemoteTier = backends.find_tier(url).load()(url, TIMEOUT)

    def measure(self) -> float:
        work, tier = self._work, self.tier
        reads, writes = (list(map(name_of, keys)) for keys in (work.reads, work.writes))
        with (
            backends.failures_as(BenchmarkError, self._url),
            ThreadPoolExecutor(THREADS["read"]) as readers,
            ThreadPoolExecutor(THREADS["write"]) as writers,
        ):
            try:
                list(writers.map(tier.write, reads, work.reads.values()))
                began = time.perf_counter()
                written = writers.map(tier.write, writes, work.writes.values())
                size = sum(readers.map(lambda name: len(tier.read(name) or b""), reads))
                list(written)
                seconds = time.perf_counter() - began
                # To keep the timed values would make each read wait for new pages.
                work.check(list(readers.map(tier.read, reads)))
                if size != len(reads) * work.chunk_bytes:
                    raise BenchmarkError("a chunk did not come back whole")
                return seconds
            finally:
                tier.delete([*reads, *writes])


class Fio:
    """With the best of several numbers of jobs and depths, for each mix."""

    name = "fio"

    def __init__(self, folder: str, work: Work) -> None:
        self._folder, self._work = folder, work
        self._best: dict[int, tuple[int, int]] = {}

    @classmethod
    def find(cls, folder: str, work: Work) -> "Fio | None":
        try:
            (fio := cls(folder, work))._run(0, 1, 1)
        except (FileNotFoundError, subprocess.CalledProcessError):
            say("No fio to compare with, or no O_DIRECT for it")
            return None
        return fio

    def measure(self) -> float:
        percent = 100 * len(self._work.reads) // self._work.count
        if percent not in self._best:
            self._best[percent] = max(FIO_SWEEP, key=lambda shape: self._run(percent, *shape))
        self.name = "fio, {} jobs at depth {}".format(*self._best[percent])
        return self._work.size / self._run(percent, *self._best[percent])

    def _run(self, percent: int, jobs: int, depth: int) -> float:
        """Bytes per second. It writes new files, as a cache does, except in a mix."""
        # With larger blocks, fio would spend its time on first touches of its own buffers.
        block = min(self._work.chunk_bytes // 4096 * 4096 or 4096, 1 << 20)
        size, way = max(self._work.size // jobs // block, 1) * block, {0: "write", 100: "read"}
        command = ["fio", "--name=ucm", f"--rw={way.get(percent, 'rw')}", f"--rwmixread={percent}"]
        command += [f"--bs={block}", f"--size={size}", f"--numjobs={jobs}", f"--iodepth={depth}"]
        command += ["--ioengine=libaio", "--direct=1", "--thread", "--group_reporting"]
        command += ["--unlink=1", "--output-format=json"]
        output = subprocess.check_output(
            command, cwd=self._folder, env=os.environ | HUGE_BUFFERS, stderr=subprocess.DEVNULL
        )
        (job,) = json.loads(output[output.index(b"{") :])["jobs"]
        return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])
