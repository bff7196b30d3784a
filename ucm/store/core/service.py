"""Turns each session's messages into calls on the cache, and frees what a session leaves."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from msgspec.structs import replace

from ucm import runtime
from ucm.monitor import Monitor
from ucm.store import messages, protocol
from ucm.store.config import Tiers
from ucm.store.core.cache import Cache
from ucm.store.core.disk.files import DEPTH, ChunkFiles
from ucm.store.core.disk.tier import Disk
from ucm.store.core.holds import Lease, Reservation
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.pool import Pool
from ucm.store.core.memory.tier import Chunk, Memory
from ucm.store.core.remote.tier import Remote
from ucm.store.core.stalled_clients import Absences
from ucm.store.features.estimates import Curve
from ucm.store.features.expiry import Expiry
from ucm.store.features.generations.register import Register
from ucm.store.features.history.history import History, is_erased_by
from ucm.store.features.invalidation import Invalidations
from ucm.store.features.pins import Pinned
from ucm.store.features.resize.rules import refusal, resized
from ucm.store.features.resize.shrinker import Resizer
from ucm.store.features.saved_policy import keep_learned
from ucm.store.features.tails import Turns
from ucm.store.features.tenants.usage import Tenants
from ucm.store.guard import attempt
from ucm.store.key_file import open_codec
from ucm.store.protocol import Erased, Found, Reported, StoreError, Tier, TierStatuses
from ucm.store.server.status import Status

log = logging.getLogger("vllm.ucm")

# The part of the pool that the disk reads into at a time. Reads that run together end together, and
# a stream whose parts all did so would leave the disk idle while they are copied.
READ_SHARE = 1 / 3
FETCH_PROBE_SECONDS = 1.0  # In a fetch, the shared tiers get this long to say what they have.

# The calls for which the server keeps something, so that a session may have only so many.
_STAY_OPEN = (messages.Find, messages.Lease, messages.Reserve, messages.Flush)


@dataclass(eq=False)
class Session:
    send: Callable[[bytes], None]
    holds: dict[int, Lease | Reservation] = field(default_factory=dict)  # By the id of their call.
    heard_at: float = 0.0  # When its last message came.
    opened_at: float = 0.0
    is_engine: bool = False
    has_workers: bool = False  # Other processes have joined it.
    awaited: list[str] = field(default_factory=list)  # What its engine is not ready without.
    hosts: dict[str, TierStatuses] = field(default_factory=dict)  # If its engine spans several.
    flushing: list[int] = field(default_factory=list)  # The ids of the flushes that wait.
    lost: int = 0  # The cache's `chunks_lost` at this session's start, or at its last flush.
    pool_size: int | None = (
        None  # As its client was last told. Until then, it assumes the mapping's.
    )

    def lease(self, call: int) -> Lease | None:
        return hold if isinstance(hold := self.holds.get(call), Lease) else None

    def held(self) -> Iterator[Chunk]:
        for hold in self.holds.values():
            yield from (hold.chunks or {}).values() if isinstance(hold, Lease) else hold.lengths

    def reply(self, call: int, result: object, error: str | None = None) -> None:
        self.send(protocol.encode(call, error, result))


def _open_tiers(
    tiers: Tiers, name: str, memory: Memory, wake: Callable[[], object], monitor: Monitor
) -> Iterator[LowerTier]:
    """The lower tiers that the settings ask for, from the fastest."""
    codec = open_codec(tiers.key_file)
    if tiers.disk_path:
        files = ChunkFiles(tiers.disk_path, tiers.threads or DEPTH, codec, tiers.borrows_in)
        yield Disk(files, tiers.disk_size, memory, wake, monitor, name)
    if tiers.remote_url:
        remote = Remote(tiers.remote_url, codec, memory, wake, monitor)
        if tiers.threads:
            remote.jobs.threads.update(read=tiers.threads, write=tiers.threads)
        yield remote


def _curve(tiers: Tiers) -> Curve:
    return Curve(tiers.cpu_size, tiers.disk_size if tiers.disk_path else 0)


class Service:
    def __init__(
        self, tiers: Tiers, wake: Callable[[], object], name: str = "", pool_fd: int | None = None
    ) -> None:
        self.monitor = Monitor(log)
        memory = Memory(Pool(tiers.cpu_size, pool_fd), self.monitor)
        lower = list(_open_tiers(tiers, name, memory, wake, self.monitor))
        condemned = Invalidations(tiers.disk_path, tiers.invalidation_folders if lower else ())
        self.cache = Cache(memory, lower, tiers.max_age, condemned, self.monitor)
        self._pinned = Pinned(self.cache, tiers, self.monitor)
        self._expiry = Expiry(self.cache, tiers, self.monitor)
        self._absences = Absences(memory, self.monitor)
        self._turns = Turns(self.cache.discard)
        self.history = History(tiers, self.cache)
        self._generations = Register(tiers.disk_path, wake)
        self.status = Status(name, tiers, self.cache, self._pinned, _curve(tiers), self.monitor)
        self._disk = disk = cast(Disk | None, self.cache.lower.get(Tier.DISK))
        self._learned = disk and keep_learned(disk.folder, memory.policy, disk.worths)
        self._files = [file for file in (self.history.file, self._learned) if file]
        self._resizer = Resizer(memory, wake)
        self._apply(tiers)
        self.sessions: dict[bytes, Session] = {}
        self._populated: Future[None] | None = None

    def open_session(self, token: bytes, send: Callable[[bytes], None]) -> None:
        """Or join one that another process has opened."""
        new = Session(send, opened_at=runtime.now(), lost=self.cache.chunks_lost())
        session = self.sessions.setdefault(token, new)
        session.has_workers = session is not new

    def close_session(self, token: bytes) -> None:
        self._absences.end(session := self.sessions.pop(token))
        holds = session.holds
        for hold in holds.values():
            attempt(self.monitor, self.cache.release, hold)
        holds.clear()

    def handle(self, session: Session, message: bytes) -> None:
        call = 0

        def answer() -> None:
            nonlocal call
            self._absences.hear(session)
            self._tell_of_resize(session)
            try:
                match protocol.decode(message):
                    case [int(call), name, *arguments]:
                        self._call(session, call, messages.parse(name, arguments))
                    case _:
                        raise StoreError("a call is [id, name, arguments...]")
            except StoreError as error:
                self.monitor.note("refused_calls", f"refused a call: {error}")
                session.reply(call, None, str(error))

        if not attempt(self.monitor, answer):
            attempt(self.monitor, self._fail, session, call)

    def populate(self) -> Future[None]:
        self._populated = self._populated or runtime.spawn(self.cache.memory.pool.populate)
        return self._populated

    def closers(self) -> list[Callable[[], None]]:
        """What is left to do when the server ends. Each blocks."""
        last = [*self.cache.invalidations.closers(), *(file.write for file in self._files)]
        return [*(lower.close for lower in self.cache.lower.values()), *last]

    def resize(self, call: messages.Resize) -> str:
        """Returns why it has refused, or ""."""
        engines = [s.opened_at for s in self.sessions.values() if s.is_engine or s.has_workers]
        if cause := refusal(self._tiers, call, self.cache.memory.pool, self._resizer, engines):
            return cause
        tiers = resized(self._tiers, call)
        if (tiers.cpu_size, tiers.disk_size) != (self._tiers.cpu_size, self._tiers.disk_size):
            self.status.curve = _curve(tiers)
        self._apply(tiers)
        log.info("UCM has been resized: %s", tiers)
        return ""

    def _apply(self, tiers: Tiers) -> None:
        """The settings that may change while the store runs."""
        self._tiers, disk = tiers, self._disk
        self._resizer.resize(tiers.cpu_size)
        shares = self.cache.memory.shares
        if shares and tiers.tenant_share:
            shares.usage.tenants.share = tiers.tenant_share  # The disk has the same `Tenants`.
        elif shares or tiers.tenant_share:
            tenants = Tenants(tiers.tenant_share) if tiers.tenant_share else None
            self.cache.memory.share(tenants)
            if disk:
                disk.share(tenants)
        if disk:
            disk.quota.resize(tiers.disk_size)
            if disk.indexed:  # Before the next write, which would else evict it all at once.
                disk.trim()
            disk.limit_writes(tiers.disk_writes_per_day)
            if not tiers.threads:
                disk.jobs.read_bytes = tiers.cpu_size * READ_SHARE

    def tick(self) -> None:
        """A part that fails does not keep the others from their turn."""
        monitor = self.monitor
        for part in (self._resizer, *self._files, self._expiry, self._pinned):
            attempt(monitor, part.tick)
        attempt(monitor, self._absences.tick, self.sessions.values())
        attempt(monitor, self.cache.tick)
        attempt(monitor, self.status.tick)
        attempt(monitor, self._generations.tick)
        attempt(monitor, self._answer_flushes)

    def _answer_flushes(self) -> None:
        for session in self.sessions.values():
            if session.flushing and self.cache.flushed():
                lost_before, session.lost = session.lost, self.cache.chunks_lost()
                complete = self.cache.is_clean() and session.lost == lost_before
                while session.flushing:
                    session.reply(session.flushing.pop(), complete)

    def stats(self) -> dict[str, int]:
        memory, disk, remote = self.cache.memory, self._disk, self.cache.lower.get(Tier.REMOTE)
        on_disk = disk and disk.status()
        counters = {
            "chunks_written": disk.chunks_written if disk else 0,
            "chunks_declined": disk.admission.declined if disk and disk.admission else 0,
            "chunks_sent": remote.chunks_written if remote else 0,
            "remote_errors": self.monitor.totals["tier_errors remote read"],
        }
        return {
            "memory_size": memory.pool.size,
            "memory_used": memory.pool.used,
            "memory_held": memory.held_bytes,
            "memory_evictions": self.monitor.totals["evictions memory"],
            "disk_evictions": self.monitor.totals["evictions disk"],
            "disk_size": (on_disk and on_disk.capacity) or 0,
            "disk_used": (on_disk and on_disk.used) or 0,
            "sessions": len(self.sessions),
            **{name: count for name, count in counters.items() if count},
            **self.monitor.faults,
        }

    def _tell_of_resize(self, session: Session) -> None:
        pool = self.cache.memory.pool
        if pool.size != (session.pool_size or pool.mapped):
            session.pool_size = pool.size
            session.reply(protocol.RESIZED, pool.size)

    def _fail(self, session: Session, call: int) -> None:
        """A client releases nothing for a call that has failed."""
        session.reply(call, None, "the store met an unexpected error; see its log")
        if call in session.holds:
            self.cache.release(session.holds.pop(call))

    def _call(self, session: Session, call: int, message: messages.Message) -> None:
        cache, reply = self.cache, partial(session.reply, call)
        if isinstance(message, _STAY_OPEN):
            if call in session.holds:
                raise StoreError("this call's id is in use")
            if len(session.holds) + len(session.flushing) >= protocol.MAX_HOLDS:
                raise StoreError(f"a session may have {protocol.MAX_HOLDS} calls open")

        match message:
            case messages.Find():
                self._find(session, call, message)
            case messages.Release(held) if held in session.holds:
                cache.release(session.holds.pop(held))
            case messages.Release(held) if held in session.flushing:
                session.flushing.remove(held)
            case messages.Lease(probe=True):
                self._fetch(session, call, message)
            case messages.Lease(chain, timeout):
                session.holds[call] = cache.lease(chain, timeout, reply)
            case messages.Idle(calls):
                for lease in filter(None, map(session.lease, calls)):
                    lease.idle = True
                reply(None)
            case messages.Use(calls):
                reply(all(each and cache.use(each) for each in map(session.lease, calls)))
            case messages.Turn(prompt, passed, ends):
                self._turns.add(prompt, passed, ends)
                reply(None)
            case messages.Reserve(chain, new, urgent):
                session.holds[call] = reservation = Reservation(chain, urgent)
                reply(cache.reserve(reservation, new))
            case messages.Commit(held) if isinstance(hold := session.holds.get(held), Reservation):
                del session.holds[held]
                cache.commit(hold)
                self.history.stored(chunk.key for chunk in hold.lengths)
                if self._disk and not (session.is_engine or session.has_workers):
                    self._disk.offer(hold.chain)
            case messages.Finish(chain, ends, tokens, name):
                cache.finish(chain, ends, tokens, name)
                self.status.curve.use(chain, ends, tokens, cache.size_of)
                if self._learned:
                    self._learned.changed = True
            case messages.Demand(keys, covered, asked):
                self.status.curve.ask(keys, covered, asked)
                reply(None)
            case messages.Recall():
                reply(self.history.recall(message))
            case messages.Diverged(divergence):
                self.status.divergences.add(divergence)
            case messages.RegisterGeneration(generation):
                self._generations.introduce(generation, reply)
            case messages.Invalidate(keys):
                cache.invalidate(keys)
                reply(None)
            case messages.Pin(chain, seconds, name):
                self._pinned.add(chain, seconds, name or b"")
            case messages.Unpin(name):
                self._pinned.release(name)
            case messages.Resize():
                reply(self.resize(message))
            case messages.Locate(keys):
                reply(cache.locate(keys))
            case messages.Report(counts):
                session.is_engine = True
                readings = self.status.exchange(counts)
                reply(Reported(readings, cache.flushed()))
            case messages.Awaits(what):
                session.is_engine, session.awaited = True, what
            case messages.Hosts(tiers):
                session.hosts = tiers
            case messages.Flush():
                session.flushing.append(call)
            case messages.Populate():
                reply(self.populate().done())
            case messages.Ping():
                reply(None)
            case messages.Stats():
                reply(self.stats())
            case messages.Status():
                engines = [each.awaited for each in self.sessions.values() if each.is_engine]
                hosts = {h: t for each in self.sessions.values() for h, t in each.hosts.items()}
                shares = {"memory": cache.memory.shares, "disk": self._disk and self._disk.shares}
                tenants = {tier: each.usage.largest() for tier, each in shares.items() if each}
                status, share = self.status.describe(engines), self._tiers.tenant_share
                if self._disk:
                    status.server_id = self._disk.quota.peers.id
                reply(replace(status, hosts=hosts, tenants=tenants, tenant_share=share))
            case messages.Pause(what, paused):
                (cache.paused.add if paused else cache.paused.discard)(what)
                log.info("UCM has %s its %s", "paused" if paused else "resumed", what)
                reply(None)
            case messages.Erase(choice, pretend):
                erased = cache.erase(choice, pretend)
                if not pretend and is_erased_by(choice):
                    self.history.erase()
                reply(Erased(len(erased), sum(chunk.size for chunk in erased)))
            case messages.Forget(keys):
                cache.forget(keys)
                reply(None)

    def _find(self, session: Session, call: int, find: messages.Find) -> None:
        def found(result: Found) -> None:
            if session.holds.get(call) is not lease:  # It was released while the disk was searched.
                return
            if find.lease_bytes:
                wanted = find.keys[find.lease_from :]
                slots = self.cache.lease_from_memory(lease, wanted, find.lease_bytes)
                result = result._replace(slots=[*[None] * (len(find.keys) - len(slots)), *slots])
            session.reply(call, result)
            if lease.chunks:
                self.cache.touch(list(lease.chunks))  # After the reply, which need not wait for it.
            else:
                del session.holds[call]

        session.holds[call] = lease = Lease()
        if find.probe_timeout is None:
            self.cache.find(find.keys, found)
        else:
            self.cache.probe(find.keys, find.probe_timeout, found)

    def _fetch(self, session: Session, call: int, fetch: messages.Lease) -> None:
        deadline, reply = runtime.now() + fetch.timeout, partial(session.reply, call)

        def probed(_: Found) -> None:
            if session.holds.get(call) is waiting:  # Unless it was released meanwhile.
                waiting.answered, left = True, max(deadline - runtime.now(), 0.0)
                session.holds[call] = self.cache.lease(fetch.keys, left, reply)

        session.holds[call] = waiting = Lease()
        self.cache.probe(fetch.keys, min(fetch.timeout / 2, FETCH_PROBE_SECONDS), probed)
