"""The work of `ucm bench store`, and what each tier can do with it when UCM is not in the way."""

import json
import os
import secrets
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Protocol

from ucm import paging
from ucm.bench.results import BenchmarkError, say
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import THREADS, TIMEOUT, name_of
from ucm.store.protocol import MAX_KEYS

FIO_SWEEP = [(1, 8), (1, 32), (2, 16), (4, 4), (4, 16), (16, 1)]  # Pairs of jobs and depth.
# From glibc 2.35 on, this puts fio's buffers into huge pages, as UCM's pool is.
HUGE_BUFFERS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Of 128 bf16 values in SmolLM2-135M's KV, so many have each high byte, apart from the sign.
KV_HIGH_BYTES = {59: 1, 60: 5, 61: 12, 62: 35, 63: 57, 64: 17, 65: 1}


def kv_like(size: int, seed: int) -> bytes:
    """Return random bf16 values whose exponents are spread as in a real model's KV."""
    positive = bytes(Counter(KV_HIGH_BYTES).elements())
    high_bytes = positive + bytes(high | 0x80 for high in positive)
    values = bytearray(Random(seed).randbytes(size))
    values[1::2] = values[1::2].translate(high_bytes)
    return bytes(values)


class StorePass:
    """The work of one pass over `count` chunks.

    A contestant first stores the `reads`. Then it is timed while it reads those back and writes the
    `writes`. Both map a chunk's key to its bytes.
    """

    def __init__(self, chunk_bytes: int, count: int) -> None:
        if count > MAX_KEYS:
            raise BenchmarkError(f"a pass may have {MAX_KEYS} chunks, and this one has {count}")
        self.chunk_bytes = chunk_bytes
        self.count = count
        self.size = chunk_bytes * count
        self.reads: dict[bytes, memoryview] = {}
        self.writes: dict[bytes, memoryview] = {}
        self._sources = paging.allocate(self.size)
        self._targets: memoryview | None = None  # Only some contestants need this memory.
        # Each chunk starts one value further into the same values, so that all chunks differ.
        values = memoryview(kv_like(chunk_bytes + 2 * count, secrets.randbits(64)))
        for number in range(count):
            self._chunk(self._sources, number)[:] = values[2 * number :][:chunk_bytes]

    def renew(self, read_percent: int) -> None:
        """Give every chunk a new key, and make `read_percent` of the chunks reads."""
        chunks = [
            (secrets.token_bytes(32), self._chunk(self._sources, n)) for n in range(self.count)
        ]
        split = round(self.count * read_percent / 100)
        self.reads = dict(chunks[:split])
        self.writes = dict(chunks[split:])

    def target(self, number: int) -> memoryview:
        """The memory into which the chunk `number` may be read."""
        if self._targets is None:
            self._targets = paging.allocate(self.size)
        return self._chunk(self._targets, number)

    def check(self, values: Sequence[bytes | memoryview | None]) -> None:
        """Raise unless `values` are the bytes of the `reads`, in their order."""
        for value, written in zip(values, self.reads.values(), strict=True):
            if not value:
                raise BenchmarkError("a chunk that was written did not come back")
            if bytes(value) != bytes(written):
                raise BenchmarkError("a chunk came back with other bytes")

    def _chunk(self, whole: memoryview, number: int) -> memoryview:
        return whole[number * self.chunk_bytes : (number + 1) * self.chunk_bytes]


class Contestant(Protocol):
    """Something that can carry out the `StorePass` that it was made with.

    It may also have `cpu_seconds`, which is the processor time of its latest pass.
    """

    name: str

    def measure(self) -> float:
        """Carry out the pass once, and return the seconds that it took."""


class Memcpy:
    """The limit of the memory tier: one plain copy of each chunk."""

    name = "memcpy"
    cpu_seconds = 0.0

    def __init__(self, work: StorePass) -> None:
        self._work = work

    def measure(self) -> float:
        work = self._work
        cpu_began = time.process_time()
        began = time.perf_counter()
        for number, value in enumerate([*work.reads.values(), *work.writes.values()]):
            work.target(number)[:] = value
        self.cpu_seconds = time.process_time() - cpu_began
        return time.perf_counter() - began


class Library:
    """The limit of a remote tier: its client library, with as many threads as the store uses."""

    name = "its client library alone"
    cpu_seconds = 0.0

    def __init__(self, url: str, work: StorePass) -> None:
        self._work = work
        self._url = url
        with backends.failures_as(BenchmarkError, url):
            self.tier: backends.RemoteTier = backends.find_tier(url).load()(url, TIMEOUT)

    def measure(self) -> float:
        work = self._work
        tier = self.tier
        reads = list(map(name_of, work.reads))
        writes = list(map(name_of, work.writes))
        with (
            backends.failures_as(BenchmarkError, self._url),
            ThreadPoolExecutor(THREADS["read"]) as readers,
            ThreadPoolExecutor(THREADS["write"]) as writers,
        ):
            try:
                list(writers.map(tier.write, reads, work.reads.values()))
                cpu_began = time.process_time()
                began = time.perf_counter()
                written = writers.map(tier.write, writes, work.writes.values())
                size = sum(readers.map(lambda name: len(tier.read(name) or b""), reads))
                list(written)
                seconds = time.perf_counter() - began
                self.cpu_seconds = time.process_time() - cpu_began
                # The check reads the chunks again. Had the timed reads kept their values, each
                # would have waited for new pages of memory.
                work.check(list(readers.map(tier.read, reads)))
                if size != len(reads) * work.chunk_bytes:
                    raise BenchmarkError("a chunk did not come back whole")
                return seconds
            finally:
                tier.delete([*reads, *writes])


class Fio:
    """The limit of a disk: fio, with the best entry of `FIO_SWEEP` for each percentage of reads."""

    name = "fio"
    cpu_seconds = 0.0

    def __init__(self, folder: str, work: StorePass) -> None:
        self._folder = folder
        self._work = work
        self._best: dict[int, tuple[int, int]] = {}

    @classmethod
    def find(cls, folder: str, work: StorePass) -> "Fio | None":
        """Return this contestant if fio is installed and works in `folder`."""
        fio = cls(folder, work)
        try:
            fio._run(percent=0, jobs=1, depth=1)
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
        """Run fio with `percent` reads, and return its bytes per second.

        Like a cache, it writes new files. Only in a mix of reads and writes does it overwrite.
        """
        # With larger blocks, fio would spend its time on first touches of its own buffers.
        block = min(max(self._work.chunk_bytes // 4096, 1) * 4096, 1 << 20)
        size = max(self._work.size // jobs // block, 1) * block
        mode = {0: "write", 100: "read"}.get(percent, "rw")
        command = ["fio", "--name=ucm", f"--rw={mode}", f"--rwmixread={percent}"]
        command += [f"--bs={block}", f"--size={size}", f"--numjobs={jobs}", f"--iodepth={depth}"]
        command += ["--ioengine=libaio", "--direct=1", "--thread", "--group_reporting"]
        command += ["--unlink=1", "--output-format=json"]
        output = subprocess.check_output(
            command, cwd=self._folder, env=os.environ | HUGE_BUFFERS, stderr=subprocess.DEVNULL
        )
        (job,) = json.loads(output[output.index(b"{") :])["jobs"]
        # fio gives percentages of its jobs' total time, which is in milliseconds.
        self.cpu_seconds = (job["usr_cpu"] + job["sys_cpu"]) / 100 * job["job_runtime"] / 1000
        return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])
