"""`ucm bench store`: how fast chunks go to a tier and come back, beside that tier's own limit."""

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

from ucm.bench.limits import Contestant, Fio, Library, Memcpy, Work
from ucm.bench.models import MODELS
from ucm.bench.results import BenchmarkError, Results, say
from ucm.settings import MIB, Settings, format_size
from ucm.store import handshake, messages
from ucm.store.calls import Call
from ucm.store.catalog import Choice
from ucm.store.chunk import slot_size
from ucm.store.config import Tiers, size_tiers
from ucm.store.connection import Connection, Wire
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import name_of
from ucm.store.key_file import open_codec
from ucm.store.protocol import NewChunk, Reserved

T = TypeVar("T")

SECONDS = 600.0  # The time limit of one pass.

Rivals = Callable[[str, Work, ExitStack], Sequence[Contestant]]  # Takes a scratch folder.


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
    """The tier is the remote one if there is one, else the disk unless that is off, else memory.
    A concurrency of 0 stands for the store's own."""
    url, parents = settings.remote_url, settings.disk_path or (".",)
    parents = () if url or settings.disk_size == 0 else parents
    where = backends.public(url) if url else ", ".join(parents) or "memory"
    results, best = Results(f"{format_size(total)} a pass, at {where}"), {}
    for chunk_bytes in chunk_sizes:
        work = Work(chunk_bytes, max(total // chunk_bytes, 2))
        with ExitStack() as stack:
            scratch = tuple(_scratch(parent, stack) for parent in parents)
            pool = slot_size(chunk_bytes) * work.count * 4 // 3 + MIB
            sizes = {"cpu_size": pool, "disk_path": scratch, "disk_size": (1 << 60) * bool(scratch)}
            tiers = size_tiers(Settings(remote_url=url, **sizes))  # type: ignore[arg-type]
            ours = [_Store(replace(tiers, threads=n), work, stack) for n in concurrencies]
            keyed = replace(tiers, key_file=settings.key_file)
            encrypted = [_Store(keyed, work, stack)] if settings.key_file else []
            limit = _limit(url, scratch, work)
            others = rivals(scratch[0], work, stack) if scratch else ()
            order = [each for each in (limit, *ours, *encrypted, *others) if each]
            for percent in read_percents:
                what = {0: "Writing", 100: "Reading"}.get(percent, f"{percent}% reads")
                group = results.group(f"{what}, chunks of {format_size(chunk_bytes)}", "GB/s")
                for number in range(rounds + 1):
                    say(f"{group.title}: round {number} of {rounds}")
                    # A disk may still be busy with the pass before, so none always follows another.
                    shuffled = Random(number).sample(order, len(order))
                    for each in order if number == 1 else shuffled:  # The first sets the table's.
                        work.renew(percent)
                        seconds = each.measure()
                        if number:
                            group.add(each.name, work.size / seconds / 1e9)
                if percent == 100:
                    best[chunk_bytes] = max(group.median(each.name) for each in ours) * 1e9
    checksums = "include its checksums, and " * bool(url or parents) or "include the copy, and "
    results.notes.append(f"UCM's figures {checksums}every byte that it read was compared.")
    if best:
        size = min(best, key=lambda size: abs(size - 256 * MODELS[model]))
        tokens = f"{best[size] / MODELS[model]:,.0f} tokens a second for {model}"
        results.notes.append(f"In chunks of {format_size(size)}, this storage can supply {tokens}.")
    return results


def drop_from_page_cache(folder: Path) -> None:
    """O_DIRECT keeps chunks out of it anyway, where the file system has that."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _limit(url: str, scratch: Sequence[str], work: Work) -> Contestant | None:
    if url:
        return Library(url, work)
    return Fio.find(scratch[0], work) if scratch else Memcpy(work)


def _scratch(parent: str, stack: ExitStack) -> str:
    folder = tempfile.TemporaryDirectory("", "ucm-bench-", parent, ignore_cleanup_errors=True)
    return os.path.abspath(stack.enter_context(folder))


class _Store:
    """A real server, with its pool in memory as an engine's would be."""

    def __init__(self, tiers: Tiers, work: Work, stack: ExitStack) -> None:
        self.name = f"UCM, {tiers.threads} at a time" if tiers.threads else "UCM"
        self.name += ", encrypted" * bool(tiers.key_file)
        folders = tuple(f"{folder}/ucm-{tiers.threads}" for folder in tiers.disk_path)
        self._tiers, self._work = replace(tiers, disk_path=folders), work
        wire = Wire(handshake.address_of(secrets.token_hex(16)), self._tiers)
        self._store, self._pool = stack.enter_context(closing(Connection(wire))), wire.pool
        self._is_memory = not tiers.disk_path and not tiers.remote_url
        self._library = Library(tiers.remote_url, work) if tiers.remote_url else None
        stack.callback(self._clean_up)
        while not self._ask(messages.Populate()):
            time.sleep(0.05)

    def measure(self) -> float:
        """From the commit of the writes and the lease of the reads, until both have ended."""
        store, work = self._store, self._work
        store.commit(self._fill(work.reads))
        self._flush()
        if not self._is_memory:
            self._ask(messages.Erase(Choice(), pretend=False))
            for folder in self._tiers.disk_path:
                drop_from_page_cache(Path(folder))
        began = time.perf_counter()
        filled = self._fill(work.writes)
        began = began if self._is_memory else time.perf_counter()
        store.commit(filled)
        lease = store.lease(list(work.reads), SECONDS)
        slots = store.wait(lease, SECONDS)
        values = [self._pool[s.offset :][: s.length] if s else self._pool[:0] for s in slots]
        for number, value in enumerate(values) if self._is_memory else ():
            work.target(number)[:] = value
        self._flush()
        seconds = time.perf_counter() - began
        work.check(values)
        store.release(lease)
        self._clean_up()
        return seconds

    def _fill(self, chunks: dict[bytes, memoryview]) -> Call[Reserved]:
        new = [NewChunk(key, len(value), b"\x80") for key, value in chunks.items()]
        call = self._store.reserve(list(chunks), new, urgent=False)
        offsets = self._store.wait(call, SECONDS).offsets or []
        for offset, value in zip(offsets, chunks.values(), strict=True):
            self._pool[offset : offset + len(value)] = value
        return call

    def _flush(self) -> None:
        if not self._ask(messages.Flush()):
            raise BenchmarkError("the tier did not take the chunks")

    def _clean_up(self) -> None:
        keys = [*self._work.reads, *self._work.writes]
        self._ask(messages.Erase(Choice(), pretend=False))
        self._ask(messages.Forget(keys))
        for file in (file for each in self._tiers.disk_path for file in Path(each).rglob("*.ucm")):
            file.unlink()
        if self._library and keys:
            codec = open_codec(self._tiers.key_file)
            self._library.tier.delete([name_of(key, codec) for key in keys])

    def _ask(self, request: messages.Request[T]) -> T:
        return self._store.wait(self._store.ask(request), SECONDS)
