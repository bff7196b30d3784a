"""`ucm bench store`: how fast chunks go to a tier and come back, beside that tier's own limit."""

import ctypes
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import TypeVar

from ucm.bench.limits import Contestant, Fio, Library, Memcpy, StorePass
from ucm.bench.models import MODELS
from ucm.bench.results import BenchmarkError, Comparison, Results
from ucm.output import progress
from ucm.settings import MIB, Settings, format_size
from ucm.store import handshake, messages
from ucm.store.calls import Call
from ucm.store.catalog import ChunkFilter
from ucm.store.chunk import slot_size
from ucm.store.config import Tiers, size_tiers
from ucm.store.connection import Connection, Wire
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import name_of
from ucm.store.key_file import open_codec
from ucm.store.protocol import NewChunk, Reserved

T = TypeVar("T")

SECONDS = 600.0  # The time limit of one pass.
MODES = ("on", "off")  # UCM also takes part with these values of `compression`, beside `auto`.

# This starts further contestants in a scratch folder. The ExitStack ends them.
Rivals = Callable[[str, StorePass, ExitStack], Sequence[Contestant]]


def run(
    settings: Settings,
    *,
    chunk_sizes: Sequence[int],
    concurrencies: Sequence[int],
    read_percents: Sequence[int],
    total: int,
    rounds: int,
    model: str,
    rivals: Rivals = lambda *_: (),
) -> Results:
    """Measure the remote tier if there is one, else the disk unless it is off, and else memory.

    There is a comparison for each chunk size and each percentage of reads, in which UCM takes part
    once for each concurrency. A concurrency of 0 stands for the store's own choice. One pass moves
    `total` bytes of KV-like values. A note gives the best read rate in the tokens of `model`.
    """
    url = settings.remote_url
    parents: Sequence[str] = ()
    if url:
        where = backends.public(url)
    elif settings.disk_size == 0:
        where = "memory"
    else:
        parents = settings.disk_path or (".",)
        where = ", ".join(parents)
    results = Results(f"{format_size(total)} a pass, at {where}")
    best_reads = {}  # UCM's best bytes per second, by the size of a chunk.
    for chunk_bytes in chunk_sizes:
        work = StorePass(chunk_bytes, max(total // chunk_bytes, 2))
        with ExitStack() as stack:
            scratch = tuple(_scratch(parent, stack) for parent in parents)
            tiers = _tiers_for(work, url, scratch)
            ours = [_Store(replace(tiers, threads=n), work, stack) for n in concurrencies]
            contestants: list[Contestant] = [*ours]
            lower = ours[:1] if url or scratch else []
            if lower:
                lower += [_Store(replace(tiers, compression=mode), work, stack) for mode in MODES]
                contestants += lower[1:]
            if settings.key_file:
                contestants.append(_Store(replace(tiers, key_file=settings.key_file), work, stack))
            limit = _limit(url, scratch, work)
            if limit:
                contestants.insert(0, limit)
            if scratch:
                contestants += rivals(scratch[0], work, stack)
            for percent in read_percents:
                what = {0: "Writing", 100: "Reading"}.get(percent, f"{percent}% reads")
                title = f"{what}, chunks of {format_size(chunk_bytes)}"
                group = results.group(title, "GB/s")
                cpu = results.group(title, "CPU seconds a GiB")
                _race(group, cpu, contestants, work, percent, rounds)
                if percent == 100:
                    best_reads[chunk_bytes] = max(group.median(each.name) for each in ours) * 1e9
            results.notes += [
                f"{each.name}: chunks of {format_size(chunk_bytes)} with bf16 values like KV's "
                f"were stored in {each.stored_fraction:.3f} of their bytes."
                for each in lower
            ]
    included = "its checksums" if url or parents else "the copy"
    results.notes.append(
        f"UCM's figures include {included}, and every byte that it read was compared."
    )
    if best_reads:
        results.notes.append(_describe_in_tokens(best_reads, model))
    return results


def drop_from_page_cache(folder: Path) -> None:
    """Make the next reads of the files in `folder` reach the drive, even without O_DIRECT."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _race(
    group: Comparison,
    cpu: Comparison,
    contestants: Sequence[Contestant],
    work: StorePass,
    read_percent: int,
    rounds: int,
) -> None:
    """Add the speeds to `group`, and the processor's times to `cpu`. Round 0 only warms up."""
    for number in progress(range(rounds + 1), group.title):
        # The first round that counts sets the order of the table's rows. The others are shuffled,
        # because a disk may still be busy with the pass before, whoever made that one.
        order = list(contestants)
        if number != 1:
            order = Random(number).sample(order, len(order))
        for contestant in order:
            work.renew(read_percent)
            seconds = contestant.measure()
            if number:
                group.add(contestant.name, work.size / seconds / 1e9)
                if hasattr(contestant, "cpu_seconds"):
                    cpu.add(contestant.name, contestant.cpu_seconds / (work.size / (1 << 30)))


def _describe_in_tokens(best_reads: dict[int, float], model: str) -> str:
    """Give the speed for the size that is nearest to a chunk of `model`, as tokens a second."""
    token_bytes = MODELS[model]
    size = min(best_reads, key=lambda size: abs(size - Settings.chunk_tokens * token_bytes))
    tokens = f"{best_reads[size] / token_bytes:,.0f} tokens a second for {model}"
    return f"In chunks of {format_size(size)}, this storage can supply {tokens}."


def _tiers_for(work: StorePass, url: str, scratch: tuple[str, ...]) -> Tiers:
    """Tiers that are so large that nothing is evicted in a pass."""
    settings = Settings(
        cpu_size=slot_size(work.chunk_bytes) * work.count * 4 // 3 + MIB,
        disk_path=scratch,
        disk_size=1 << 60 if scratch else 0,
        remote_url=url,
    )
    return size_tiers(settings)


def _limit(url: str, scratch: Sequence[str], work: StorePass) -> Contestant | None:
    """The contestant that shows what the tier can do without UCM."""
    if url:
        return Library(url, work)
    return Fio.find(scratch[0], work) if scratch else Memcpy(work)


def _scratch(parent: str, stack: ExitStack) -> str:
    folder = tempfile.TemporaryDirectory("", "ucm-bench-", parent, ignore_cleanup_errors=True)
    return os.path.abspath(stack.enter_context(folder))


def _cpu_clock_of(pid: int) -> int:
    """Return the id of the clock that counts the processor time of all of a process's threads."""
    clock = ctypes.c_int()
    error = ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    if error:
        raise OSError(error, os.strerror(error))
    return clock.value


class _Store:
    """UCM as a contestant: a real server, whose pool this process maps as an engine would."""

    def __init__(self, tiers: Tiers, work: StorePass, stack: ExitStack) -> None:
        self.name = f"UCM, {tiers.threads} at a time" if tiers.threads else "UCM"
        if tiers.compression != "auto":
            self.name += f", compression {tiers.compression}"
        if tiers.key_file:
            self.name += ", encrypted"
        self.cpu_seconds = 0.0  # The server's and this process's, in the latest pass.
        self.stored_fraction = 1.0  # The latest pass's stored bytes, over its chunks' own.
        folders = tuple(f"{folder}/{self.name}" for folder in tiers.disk_path)
        self._tiers = replace(tiers, disk_path=folders)
        self._work = work
        wire = Wire(handshake.address_of(secrets.token_hex(16)), self._tiers)
        self._store = stack.enter_context(closing(Connection(wire)))
        self._pool = wire.pool
        self._server_clock = _cpu_clock_of(self._ask(messages.Status()).pid)
        self._is_memory = not tiers.disk_path and not tiers.remote_url
        self._library = Library(tiers.remote_url, work) if tiers.remote_url else None
        stack.callback(self._clean_up)
        while not self._ask(messages.Populate()):
            time.sleep(0.05)

    def measure(self) -> float:
        """Time from the commit of the writes and the lease of the reads, until both have ended.

        For the memory tier the copies into and out of the pool count too: they are its work.
        """
        store = self._store
        work = self._work
        store.commit(self._fill(work.reads))
        self._flush()
        if not self._is_memory:
            # Empty the pool, so that the reads must come from the tier that is measured.
            self._ask(messages.Erase(ChunkFilter(), pretend=False))
            for folder in self._tiers.disk_path:
                drop_from_page_cache(Path(folder))
        cpu_began = self._cpu_time()
        began = time.perf_counter()
        filled = self._fill(work.writes)
        if not self._is_memory:
            cpu_began = self._cpu_time()
            began = time.perf_counter()
        store.commit(filled)
        lease = store.lease(list(work.reads), SECONDS)
        slots = store.wait(lease, SECONDS)
        values = [self._pool[s.offset :][: s.length] if s else self._pool[:0] for s in slots]
        if self._is_memory:
            for number, value in enumerate(values):
                work.target(number)[:] = value
        self._flush()
        seconds = time.perf_counter() - began
        self.cpu_seconds = self._cpu_time() - cpu_began
        self.stored_fraction = self._stored_bytes() / work.size
        work.check(values)
        store.release(lease)
        self._clean_up()
        return seconds

    def _cpu_time(self) -> float:
        return time.process_time() + time.clock_gettime(self._server_clock)

    def _stored_bytes(self) -> int:
        if self._library:
            return sum(self._library.tier.sizes(self._remote_names()))
        return sum(file.stat().st_size for file in self._files())

    def _files(self) -> list[Path]:
        return [file for folder in self._tiers.disk_path for file in Path(folder).rglob("*.ucm")]

    def _remote_names(self) -> list[str]:
        codec = open_codec(self._tiers.key_file)
        return [name_of(key, codec) for key in (*self._work.reads, *self._work.writes)]

    def _fill(self, chunks: dict[bytes, memoryview]) -> Call[Reserved]:
        """Reserve room for `chunks`, and copy them into it. The caller commits the reservation."""
        description = b"\x80"  # This is an empty map in MessagePack.
        new = [NewChunk(key, len(value), description) for key, value in chunks.items()]
        call = self._store.reserve(list(chunks), new, urgent=False)
        offsets = self._store.wait(call, SECONDS).offsets or []
        for offset, value in zip(offsets, chunks.values(), strict=True):
            self._pool[offset : offset + len(value)] = value
        return call

    def _flush(self) -> None:
        if not self._ask(messages.Flush()):
            raise BenchmarkError("the tier did not take the chunks")

    def _clean_up(self) -> None:
        """Remove the pass's chunks from every tier."""
        keys = [*self._work.reads, *self._work.writes]
        self._ask(messages.Erase(ChunkFilter(), pretend=False))
        self._ask(messages.Forget(keys))
        for file in self._files():
            file.unlink()
        if self._library and keys:
            self._library.tier.delete(self._remote_names())

    def _ask(self, request: messages.Request[T]) -> T:
        return self._store.wait(self._store.ask(request), SECONDS)
