"""Simulated time, threads and sockets around the real store. The files are real."""

import errno
import heapq
import os
import socket
from collections import Counter, defaultdict, deque
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import chain, count
from types import SimpleNamespace
from unittest.mock import patch

from ucm import runtime
from ucm.store import handshake
from ucm.store.core.disk.files import ChunkFiles
from ucm.store.core.remote.tier import Remote
from ucm.store.features.pins import PinnedChunks
from ucm.store.features.tenants.feature import TenantShares
from ucm.store.protocol import StoreError, Tier
from ucm.store.server.service import Service

FIRST_HOST = "host0/"


class Pending(Future):
    """A future that lets simulated time pass while somebody waits for it."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def result(self, timeout=None):
        self._world.run_until(self.done)
        return super().result(0)


class SimulatedRemote:
    """A remote tier in simulated time. tests/fleet has the real ones."""

    probes = 32

    def __init__(self, world):
        self._world = world
        self.values = {}
        self.latency = self.hangs_until = self.down_until = self.full_until = 0.0
        self.lookups = 0

    def load(self):
        return lambda url, timeout: self

    def sizes(self, names):
        self._check(self.down_until)
        self.lookups += 1
        return [len(self.values.get(name, b"")) for name in names]

    def read(self, name):
        self._check(self.down_until)
        return self.values.get(name)

    def write(self, name, value):
        self._check(max(self.down_until, self.full_until))
        self.values[name] = bytes(value)

    def delete(self, names):
        self._check(self.down_until)
        for name in names:
            self.values.pop(name, None)

    def _check(self, until):
        if self._world.time < until:
            raise ConnectionError


class World:
    """The simulated clock with its queue of events, and the stores and faults of all hosts."""

    def __init__(self, random):
        self.random = random
        self.time = 1000.0
        self.hosts = {}  # The latest server of each host.
        self.host = FIRST_HOST  # The host on which the current code runs.
        self.servers = []
        self.mount_hangs_until = self.engine_frozen_until = 0.0
        self.write_error = errno.ENOSPC
        self.writes_fail_until = 0.0
        self.jitter = True  # Messages and threads are sometimes much slower than usual.
        self.remote = SimulatedRemote(self)
        self._events = []
        self._order = count()
        self._acting_server = None

    @property
    def server(self):
        return self.hosts.get(FIRST_HOST)

    @server.setter
    def server(self, server):
        self.hosts[FIRST_HOST] = server

    @contextmanager
    def on(self, host):
        """Run the block's code on this host."""
        before = self.host
        self.host = host
        try:
            yield
        finally:
            self.host = before

    def patches(self):
        """Return a context in which UCM's clock, threads and sockets are this world's."""

        def wait(jobs, timeout):
            if not all(job.done() for job in jobs):
                self.run_for(timeout, lambda: all(job.done() for job in jobs))
            return all(job.done() for job in jobs)

        transfer = ChunkFiles._transfer

        def faulty_transfer(files, fd, slot, writing, **options):
            if writing and self.time < self.writes_fail_until:
                os.write(fd, slot[:100])
                raise OSError(self.write_error, os.strerror(self.write_error))
            transfer(files, fd, slot, writing, **options)

        stack = ExitStack()
        for patcher in (
            patch.object(runtime, "now", lambda: self.time),
            patch.object(runtime, "sleep", self.run_for),
            patch.object(runtime, "spawn", self.spawn),
            patch("ucm.store.core.io_threads.start", self.spawn),
            patch.object(runtime, "executor", lambda name: Lane(self)),
            patch.object(runtime, "unbind", lambda: None),
            patch.object(handshake, "join", self.join),
            patch.object(ChunkFiles, "_transfer", faulty_transfer),
            patch("ucm.store.core.disk.tier.time", SimpleNamespace(time_ns=self.time_ns)),
            patch("ucm.store.core.cache.time", SimpleNamespace(time_ns=self.time_ns)),
            patch("ucm.store.core.remote.clock.time", SimpleNamespace(time_ns=self.time_ns)),
            patch("ucm.store.core.disk.notes.time", SimpleNamespace(time_ns=self.time_ns)),
            patch("ucm.store.core.disk.notes._file_time_ns", lambda fd: self.time_ns()),
            patch(
                "ucm.store.core.remote.backends.find_tier",
                lambda url: SimpleNamespace(load=self.remote.load),
            ),
            patch("ucm.connector.local_store.Wire", lambda address, tiers: Wire(self, tiers)),
            patch("ucm.store.host.identity", lambda: self.host),
            patch("ucm.connector.worker.worker.wait", wait),
            patch("ucm.store.core.memory.pool.Pool.populate", lambda pool: None),
        ):
            stack.enter_context(patcher)
        stack.callback(self._end)
        return stack

    def _end(self):
        for server in self.servers:
            server.kill()
            for member in chain.from_iterable(server.members.values()):
                member.close()

    def time_ns(self):
        """Return a time ahead of the real clock, which dates new files, so that it orders them."""
        return int((4e9 + self.time) * 1e9) + next(self._order)

    def delay(self):
        """Draw the seconds that a message or a thread takes."""
        roll = self.random.random() if self.jitter else 0
        longest = 0.0005
        if roll >= 0.8:
            longest = 0.02 if roll < 0.995 else 0.3
        return self.random.random() * longest

    def later(self, delay, action):
        heapq.heappush(self._events, (self.time + delay, next(self._order), action))

    def run_for(self, seconds, until=lambda: False):
        """Run the events of the next `seconds`, or stop early once `until()` holds."""
        end = self.time + seconds
        while self._events and self._events[0][0] <= end:
            when, _, action = heapq.heappop(self._events)
            self.time = max(self.time, when)
            action()
            if until():
                return
        self.time = max(self.time, end)

    def run_until(self, done):
        if not done():
            self.run_for(120, done)
            assert done(), "something waits without a deadline"

    def settle(self):
        """Let the store end its work, and check that nothing in it has leaked."""
        for server in [each for each in self.hosts.values() if each and not each.dead]:
            self._settle(server)

    def _settle(self, server):
        ends = (self.mount_hangs_until, self.remote.hangs_until, server.stopped_until)
        self.run_for(max(*ends, self.time) - self.time + 0.35)
        cache = server.service.cache
        jobs = [tier.jobs for tier in cache.lower.values()]
        self.run_until(lambda: not server.inbox and all(j.idle() for j in jobs) and cache.flushed())
        pinned = server.service.feature(PinnedChunks)
        if cache.memory.held_bytes > pinned.size or pinned.reads:
            # A job that was given up may sit out the longest stop.
            self.run_for(20, lambda: cache.memory.held_bytes == pinned.size and not pinned.reads)
        assert not server.service.monitor.faults["unexpected_errors"]
        assert not any(s.holds for s in server.service.sessions.values()), "a lease leaked"
        assert cache.memory.held_bytes == pinned.size and not cache.memory.leased_bytes, (
            "a hold leaked"
        )
        used = sum(chunk.size for chunk in {*cache.memory.chunks.values(), *pinned.chunks})
        assert cache.memory.pool.used == used, "a slot leaked"
        if shares := server.service.feature(TenantShares).memory:
            sizes = Counter()
            for chunk in cache.memory.chunks.values():
                sizes[cache.memory.evictor.tenant_in_header(chunk)] += chunk.size
            assert shares.usage._sizes == sizes, "a tenant's share of memory is miscounted"
        if (disk := cache.lower.get(Tier.DISK)) and disk.index.observer:
            total = sum(disk.index.observer.usage._sizes.values())
            assert total == disk.index.total, "the tenants' shares of the disk are miscounted"

    def spawn(self, work):
        """Stand in for a thread. A server's thread hangs with its tier, and dies with it."""
        future = Pending(self)
        server = self._acting_server
        host = self.host
        is_remote = getattr(work, "func", work).__module__ == Remote.__module__

        def run():
            if server and server.dead:
                return
            hangs_until = self.remote.hangs_until if is_remote else self.mount_hangs_until
            if server and self.time < (resume := max(hangs_until, server.stopped_until)):
                return self.later(resume - self.time + self.delay(), run)
            with self.on(host):
                settle(future, work)

        self.later(self.delay() + (self.remote.latency if is_remote else 0.0), run)
        return future

    def join(self, address, token):
        server = next((s for s in self.servers if token in s.service.sessions), None)
        if not server or server.dead:
            raise StoreError("cannot reach the store")
        assert server is self.hosts[self.host], "a rank has reached another host's store"
        ticket = handshake.Ticket(address, token, server.endpoint)
        server.members[token].append(member := Member())
        return SimpleNamespace(ticket=ticket, pool=server.pool, close=member.close)


def settle(future, work):
    """Give the future the outcome of `work`, unless it has been cancelled."""
    if future.cancelled():
        return
    try:
        future.set_result(work())
    except Exception as error:  # noqa: BLE001
        future.set_exception(error)


class Lane:
    """Stands in for an executor with one thread."""

    def __init__(self, world):
        self._world = world
        self._jobs = deque()
        self._host = world.host

    def submit(self, work, *args, **kwargs):
        def run():
            with self._world.on(self._host):
                return work(*args, **kwargs)

        self._jobs.append((future := Pending(self._world), run))
        if len(self._jobs) == 1:
            if self._world.random.random() < 0.3:  # The job ends before the caller goes on.
                self._run()
            else:
                self._world.later(self._world.delay(), self._run)
        return future

    def shutdown(self, **_):
        pass

    def _run(self):
        settle(*self._jobs[0])
        self._jobs.popleft()
        if self._jobs:
            self._world.later(self._world.delay(), self._run)


class Member:
    """One process of a session. It gets a real socket only if its server is replaced."""

    open, _own = True, None

    def link(self):
        self._own, theirs = socket.socketpair()
        return theirs

    def close(self):
        self.open = False
        if self._own:
            self._own.close()


class Server:
    """Stands in for the process around a real Service."""

    def __init__(self, world, tiers, pool_fd=None):
        self.tiers, self.members, self.adopted_pool = tiers, defaultdict(list), None
        self.world = world
        self.dead = False
        self.handed_off = False  # It has ended because a new server has taken over.
        self.stopped_until = 0.0  # The process is frozen until this time.
        self.endpoint = f"server-{len(world.servers)}"
        self.inbox = deque()
        self.watchers = []
        self.lag = 0.0  # Seconds by which it is late for every message.
        self._awake = False
        self.service = Service(tiers, self.wake, pool_fd=pool_fd)
        self.pool = self.service.cache.memory.pool.memory
        world.servers.append(self)
        self._heartbeat()

    def kill(self):
        if not self.dead:
            os.close(self.service.cache.memory.pool.fd)
        for holder in self.adopted_pool.holders if self.adopted_pool else ():
            for link in holder.sockets:
                link.close()
        self.dead = True
        while self.watchers:
            self.watchers.pop()()
        if disk := self.service.cache.lower.get(Tier.DISK):
            disk.scanner.close()
            disk.quota.peers.close()

    def wake(self):
        if not self._awake:
            self._awake = True
            self.world.later(self.world.delay() + self.lag, self._step)

    def _heartbeat(self):
        if not self.dead:
            self.wake()
            self.world.later(0.1, self._heartbeat)

    def _step(self):
        self._awake = False
        if self.dead or self.world.time < self.stopped_until:
            return
        self.world._acting_server = self
        while self.inbox:
            token, message = self.inbox.popleft()
            if message is None:
                self.service.close_session(token)
            else:
                self.service.handle(self.service.sessions[token], message)
        if self.adopted_pool:
            self.adopted_pool.tick()
        self.service.tick()
        self.world._acting_server = None


class Wire:
    """Stands in for a client's sockets. It starts its host's server if there is none."""

    def __init__(self, world, tiers):
        if not (server := world.hosts.get(world.host)) or server.dead:
            server = world.hosts[world.host] = Server(world, tiers)
        self._world = world
        self._server = server
        self._replies = deque()
        token = world.random.randbytes(8)
        self._server.service.open_session(token, self._replies.append)
        server.members[token].append(member := Member())
        self._member = member
        self.ticket = handshake.Ticket(handshake.address_of("sim"), token, self._server.endpoint)
        self.pool = server.pool
        self.pool_size = len(server.pool)

    def send(self, message):
        self._server.inbox.append((self.ticket.token, message))
        self._server.wake()
        return True

    def receive(self, timeout):
        if timeout and not self._replies:
            self._world.run_for(timeout, lambda: self._replies)
        return self._replies.popleft() if self._replies else None

    def now(self):
        return self._world.time

    def watch(self, on_end):
        self._server.watchers.append(on_end)

    def broken(self):
        return self._server.dead

    def was_handed_off(self):
        return self._server.handed_off

    def kill_server(self):
        self._server.kill()

    def close(self):
        self._member.close()
        self.send(None)
