"""Turns each session's messages into calls on the cache, and frees what a session leaves."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import protocol
from ucm.store.cache.manager import Cache, Lease, Reservation
from ucm.store.cache.retention import Expiry, Pinned
from ucm.store.catalog import Choice
from ucm.store.config import Tiers
from ucm.store.protocol import Found, NewChunk, StoreError
from ucm.store.server.status import Status
from ucm.store.tiers.disk.files import DEPTH, ChunkFiles
from ucm.store.tiers.disk.tier import Disk
from ucm.store.tiers.memory.pool import Pool
from ucm.store.tiers.memory.tier import Memory
from ucm.store.tiers.remote.tier import Remote

log = logging.getLogger("vllm.ucm")

# Of the pool. Reads that run together end together, and a stream whose parts all did so would leave
# the disk idle while they are copied.
READ_SHARE = 1 / 3


@dataclass(eq=False)
class Session:
    send: Callable[[bytes], None]
    holds: dict[int, Lease | Reservation] = field(default_factory=dict)  # By the id of their call.
    is_engine: bool = False
    finding: int = 0
    flushing: list[int] = field(default_factory=list)

    def reply(self, call: int, result: object, error: str | None = None) -> None:
        self.send(protocol.encode(call, error, result))


class Service:
    def __init__(self, tiers: Tiers, wake: Callable[[], object], name: str = "") -> None:
        self.monitor = Monitor(log)
        memory, disk, remote = Memory(Pool(tiers.cpu_size), self.monitor), None, None
        if tiers.disk_path:
            files = ChunkFiles(tiers.disk_path, tiers.threads or DEPTH)
            disk = Disk(files, tiers.disk_size, wake, self.monitor)
            if not tiers.threads:
                disk.jobs.read_bytes = tiers.cpu_size * READ_SHARE
        if tiers.remote_url:
            remote = Remote(tiers.remote_url, memory, wake, self.monitor)
            if tiers.threads:
                remote.jobs.threads.update(read=tiers.threads, write=tiers.threads)
        self.cache = Cache(memory, disk, remote)
        self._pinned = Pinned(self.cache, tiers, self.monitor)
        self._expiry = Expiry(self.cache, tiers, self.monitor)
        self.status = Status(name, tiers, self.cache, self._pinned, self.monitor)
        self.sessions: dict[bytes, Session] = {}
        self._populated: Future[None] | None = None

    def close_session(self, token: bytes) -> None:
        for hold in self.sessions.pop(token).holds.values():
            self.cache.release(hold)

    def handle(self, session: Session, message: bytes) -> None:
        call = 0
        try:
            match protocol.decode(message):
                case [int(call), name, *arguments]:
                    self._call(session, call, protocol.check_call(name, arguments), arguments)
                case _:
                    raise StoreError("a call is [id, name, arguments...]")
        except StoreError as error:
            self.monitor.note("refused_calls", f"refused a call: {error}")
            session.reply(call, None, str(error))

    def populate(self) -> Future[None]:
        self._populated = self._populated or runtime.spawn(self.cache.memory.pool.populate)
        return self._populated

    def tick(self) -> None:
        self._expiry.tick()
        self._pinned.tick()
        self.cache.tick()
        self.status.tick()
        for session in self.sessions.values():
            while session.flushing and self.cache.flushed():
                session.reply(session.flushing.pop(), not self.cache.is_dirty())

    def stats(self) -> dict[str, int]:
        memory, disk, remote = self.cache.memory, self.cache.disk, self.cache.remote
        counters = {
            "chunks_written": disk.chunks_written if disk else 0,
            "chunks_sent": remote.chunks_written if remote else 0,
            "remote_errors": self.monitor.totals["tier_errors remote read"],
        }
        return {
            "memory_size": memory.pool.size,
            "memory_used": memory.pool.used,
            "memory_held": memory.held_bytes,
            "memory_evictions": self.monitor.totals["evictions memory"],
            "disk_evictions": self.monitor.totals["evictions disk"],
            "disk_size": disk.quota if disk else 0,
            "disk_used": disk.used if disk else 0,
            "sessions": len(self.sessions),
            **{name: count for name, count in counters.items() if count},
            **self.monitor.faults,
        }

    def _call(self, session: Session, call: int, name: str, arguments: list[Any]) -> None:
        cache, reply = self.cache, partial(session.reply, call)
        if name in ("find", "probe", "lease", "reserve", "flush"):
            if call in session.holds:
                raise StoreError("this call's id is in use")
            if len(session.holds) + session.finding + len(session.flushing) >= protocol.MAX_HOLDS:
                raise StoreError(f"a session may have {protocol.MAX_HOLDS} calls open")

        def found(result: Found) -> None:
            session.finding -= 1
            reply(result)

        message: list[Any] = [name, *arguments]
        match message:
            case ["ping"]:
                reply(None)
            case ["populate"]:
                reply(self.populate().done())
            case ["stats"]:
                reply(self.stats())
            case ["flush"]:
                session.flushing.append(call)
            case ["find", keys]:
                session.finding += 1
                cache.find(keys, found)
            case ["probe", keys, timeout]:
                session.finding += 1
                cache.probe(keys, timeout, found)
            case ["lease", chain, timeout]:
                session.holds[call] = cache.lease(chain, timeout, reply)
            case ["reserve", chain, new, urgent]:
                chunks = [NewChunk(*each) for each in new]
                session.holds[call], *result = cache.reserve(chain, chunks, urgent)
                reply(result)
            case ["finish", chain, ends, tokens]:
                cache.memory.finish(chain, ends, tokens, cache.remote.dirty if cache.remote else ())
            case ["pin", chain, seconds]:
                self._pinned.add(chain, seconds)
            case ["locate", keys]:
                reply(cache.locate(keys))
            case ["report", counts]:
                session.is_engine = True
                reply([vars(self.status.exchange(counts)), cache.flushed()])
            case ["status"]:
                reply(self.status.describe(sum(each.is_engine for each in self.sessions.values())))
            case ["pause", what, paused]:
                (cache.paused.add if paused else cache.paused.discard)(what)
                log.info("UCM has %s its %s", "paused" if paused else "resumed", what)
                reply(None)
            case ["erase", choice, pretend]:
                erased = cache.erase(Choice(*choice), pretend)
                reply([len(erased), sum(chunk.size for chunk in erased)])
            case ["forget", keys]:
                cache.forget(keys)
                reply(None)
            case ["commit", held] if isinstance(hold := session.holds.get(held), Reservation):
                del session.holds[held]
                cache.commit(hold)
            case ["release", held] if held in session.flushing:
                session.flushing.remove(held)
            case ["release", held] if held in session.holds:
                cache.release(session.holds.pop(held))
