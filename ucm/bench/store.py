"""`ucm bench store`: how fast chunks go to a tier and come back, beside that tier's own limit."""

import json
import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ucm.bench.results import BenchmarkError, Group, Results, say
from ucm.settings import MIB, Settings, format_size
from ucm.store import door, remotes
from ucm.store.chunk import slot_size
from ucm.store.connection import Connection, Wire
from ucm.store.protocol import Slot
from ucm.store.remote import THREADS, TIMEOUT, name_of
from ucm.store.sizing import Tiers, size_tiers

SECONDS = 600.0  # For any one pass.
FIO_SWEEP = [(1, 4), (1, 16), (4, 1), (4, 4), (16, 1)]  # Jobs, and depth.

# Bytes of KV for one token, in bf16.
MODELS = {"llama-3-8b": 128 << 10, "llama-3-70b": 320 << 10, "deepseek-v3": 61 * 1152}


@dataclass
class Work:
    chunk_bytes: int
    count: int

    def __post_init__(self) -> None:
        self.size = self.chunk_bytes * self.count
        self.keys: list[bytes] = []
        self._noise = memoryview(secrets.token_bytes(self.chunk_bytes + self.count))

    def rename(self) -> None:
        self.keys = [secrets.token_bytes(32) for _ in range(self.count)]

    def value(self, number: int) -> memoryview:
        return self._noise[number : number + self.chunk_bytes]


def run(settings: Settings, chunk_bytes: int, total: int, rounds: int, model: str) -> Results:
    """One store writes and another reads: the remote tier if there is one, and else the disk."""
    work = Work(chunk_bytes, max(total // chunk_bytes, 1))
    pool = slot_size(chunk_bytes) * work.count * 4 // 3 + MIB
    url, parents = settings.remote_url, settings.disk_path or (".",)
    where = remotes.public(url) if url else ", ".join(parents)
    results = Results(f"{work.count} chunks of {format_size(chunk_bytes)} at {where}")
    writes, reads = results.group("Writing", "GB/s"), results.group("Reading", "GB/s")
    with ExitStack() as stack:
        scratch = [stack.enter_context(_scratch(parent)) for parent in ([] if url else parents)]
        sized = replace(
            settings, cpu_size=pool, disk_path=tuple(scratch), disk_size=0 if url else 1 << 60
        )
        writer, reader = (stack.enter_context(closing(_start(size_tiers(sized)))) for _ in "wr")
        bare = _Library(url, work) if url else _Fio.find(scratch[0], work)
        for number in range(rounds + 1):
            say(f"Round {number} of {rounds}" if number else "Warming up")
            into = (writes, reads) if number else (Group("", ""), Group("", ""))
            work.rename()
            if bare:
                bare.measure(*into)
            into[0].add("UCM", work.size / _write(writer, work) / 1e9)
            for folder in scratch:
                drop_from_page_cache(Path(folder))
            into[1].add("UCM", work.size / _read(reader, work) / 1e9)
            for file in (file for folder in scratch for file in Path(folder).rglob("*.ucm")):
                file.unlink()
            if isinstance(bare, _Library):
                bare.clean_up()
    tokens = reads.median("UCM") * 1e9 / MODELS[model]
    results.notes.append("UCM's figures include its checksums, and every byte was compared.")
    results.notes.append(f"This storage can supply {tokens:,.0f} tokens a second for {model}.")
    return results


def drop_from_page_cache(folder: Path) -> None:
    """O_DIRECT keeps the chunks out of it anyway, where the file system has that."""
    for path in folder.rglob("*.ucm"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _scratch(parent: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(
        "", "ucm-bench-", parent, ignore_cleanup_errors=True
    ) as folder:
        yield os.path.abspath(folder)


def _start(tiers: Tiers) -> Connection:
    """A new server, with its pool in memory as an engine's would be."""
    store = Connection(Wire(door.address_of(secrets.token_hex(16)), tiers))
    while not store.wait(store.call("populate"), SECONDS):
        time.sleep(0.05)
    return store


def _write(store: Connection, work: Work) -> float:
    """From the commit until the tier has all."""
    new = [(key, work.chunk_bytes, b"\x80") for key in work.keys]
    call = store.call("reserve", work.keys, new, False)
    for number, offset in enumerate(store.wait(call, SECONDS)[0]):
        store.wire.pool[offset : offset + work.chunk_bytes] = work.value(number)
    began = time.perf_counter()
    store.commit(call)
    if not store.wait(store.call("flush"), SECONDS):
        raise BenchmarkError("the tier did not take the chunks")
    return time.perf_counter() - began


def _read(store: Connection, work: Work) -> float:
    """From the lease until all is in the pool, verified."""
    store.wait(store.call("probe", work.keys, SECONDS), SECONDS)
    began = time.perf_counter()
    slots = store.wait(lease := store.call("lease", work.keys, SECONDS), SECONDS)
    seconds = time.perf_counter() - began
    for number, slot in enumerate(slots):
        offset, length, _ = Slot(*slot) if slot else (0, 0, 0)
        if bytes(store.wire.pool[offset : offset + length]) != bytes(work.value(number)):
            raise BenchmarkError("a chunk did not come back as it was written")
    store.release(lease)
    return seconds


class _Library:
    """The tier's client library, with as many threads as the store uses."""

    def __init__(self, url: str, work: Work) -> None:
        try:
            self._tier = remotes.find_tier(url).load()(url, TIMEOUT)
        except Exception as error:  # noqa: BLE001 - Each library has errors of its own.
            raise BenchmarkError(remotes.redact(str(error), url)) from None
        self._work = work
        self._names: list[str] = []

    def measure(self, writes: Group, reads: Group) -> None:
        work, tier = self._work, self._tier
        self._names = [f"{name_of(key)}.bare" for key in work.keys]
        passes = [
            (writes, lambda n: tier.write(self._names[n], work.value(n))),
            (reads, lambda n: len(tier.read(self._names[n]))),
        ]
        for group, move in passes:
            with ThreadPoolExecutor(THREADS["read"]) as threads:
                began = time.perf_counter()
                list(threads.map(move, range(work.count)))
                group.add(
                    "its client library alone", work.size / (time.perf_counter() - began) / 1e9
                )

    def clean_up(self) -> None:
        self._tier.delete([*self._names, *map(name_of, self._work.keys)])


class _Fio:
    """With the best of several numbers of jobs and depths, for each direction."""

    def __init__(self, folder: str, work: Work) -> None:
        self._folder, self._work = folder, work
        say("Finding fio's best jobs and depth")
        rates = {
            shape: [self._run(way, *shape) for way in ("write", "read")] for shape in FIO_SWEEP
        }
        self._best = [max(FIO_SWEEP, key=lambda shape: rates[shape][way]) for way in (0, 1)]

    @classmethod
    def find(cls, folder: str, work: Work) -> "_Fio | None":
        try:
            return cls(folder, work)
        except (FileNotFoundError, subprocess.CalledProcessError):
            say("No fio to compare with, or no O_DIRECT for it")
            return None

    def measure(self, writes: Group, reads: Group) -> None:
        for group, way, shape in zip((writes, reads), ("write", "read"), self._best, strict=True):
            group.add("fio, {} jobs at depth {}".format(*shape), self._run(way, *shape))

    def _run(self, way: str, jobs: int, depth: int) -> float:
        """It writes new files, as a cache does."""
        block = self._work.chunk_bytes // 4096 * 4096 or 4096
        size = max(self._work.count // jobs, 1) * block
        command = ["fio", "--name=ucm", f"--rw={way}", f"--bs={block}", f"--size={size}"]
        command += [f"--numjobs={jobs}", f"--iodepth={depth}", "--ioengine=libaio", "--direct=1"]
        command += ["--thread", "--group_reporting", "--unlink=1", "--output-format=json"]
        output = subprocess.run(command, cwd=self._folder, check=True, capture_output=True).stdout
        return float(json.loads(output[output.index(b"{") :])["jobs"][0][way]["bw_bytes"]) / 1e9
