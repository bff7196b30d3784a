"""This store's place in the directory: its heartbeat, and whether the directory answers."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ucm import runtime
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.hooks import Hook
from ucm.store.core.io_threads import IoJob, IoThreads
from ucm.store.core.remote import backends
from ucm.store.features.peers.directory import ORDERS_PER_BEAT, Beat, Directory, OrderId
from ucm.store.features.peers.transport import Transport
from ucm.store.features.peers.wire import ID_BYTES, Card, Contact

BEAT_SECONDS = 1.0  # The pause between two heartbeats.
AWAY_SECONDS = 10.0  # A store that has left, and then did not end after all, is back this soon.
SLOW_SECONDS = 1.0  # A directory that takes longer for a lookup or a heartbeat is left out.
CATCH_UP_SECONDS = 3.0  # A new store waits at most this long for the orders that it has missed.
# This many jobs of each kind may run at once. The last two copy and verify chunks.
THREADS = {"beat": 1, "look": 8, "announce": 1, "order": 1, "list": 2, "read": 4, "serve": 4}

T = TypeVar("T")


class PeerMembership:
    """Runs all calls to the directory, and tells the other parts what the heartbeats bring."""

    def __init__(self, store: Dispatcher, transport: Transport, folder: str) -> None:
        """`folder` is the `Codec.folder` of this store's chunks."""
        self.id = secrets.token_bytes(ID_BYTES)
        self.folder = folder
        self.directory = Directory(store.tiers.peer_directory, self.id, folder)
        self.jobs = IoThreads("peer", THREADS, store.wake, store.monitor)
        # The last heartbeat came back in time, and no call has failed since.
        self.is_joined = False
        self.peers = 0  # This counts the other live stores.
        self.draining = False
        self.applied: OrderId = (0, 0)  # The last order that this store has carried out.
        self.on_beat: Hook[[Beat]] = Hook(store.monitor)
        # The directory lacks what this store has told it, because one of the two is new.
        self.on_forgotten: Hook[[]] = Hook(store.monitor)
        self._store = store
        self._transport = transport
        self._cursor: OrderId = (0, 0)  # The last order that this store has received.
        self._last_beat_us = -1
        self._beat_at = 0.0
        self._lacks_card = False  # The last heartbeat was sent before the transport had started.
        self._catch_up_by = runtime.now() + CATCH_UP_SECONDS
        self._clock_offset: float | None = None  # The directory's time minus `runtime.now()`.

    @property
    def skew_ns(self) -> int:
        """How far the directory's clock is ahead of this host's, or 0 if that is not known."""
        if self._clock_offset is None:
            return 0
        return int((self._clock_offset + runtime.now()) * 1e9) - time.time_ns()

    @property
    def is_catching_up(self) -> bool:
        """Whether the store has just begun, and may yet hear of orders from before that."""
        return runtime.now() < self._catch_up_by

    def call(self, kind: str, work: Callable[[], T], done: Callable[[T | None], object]) -> None:
        """Run `work`, which calls the directory, on a thread. `done` gets None if it has failed."""

        def finished(result: Future[T]) -> None:
            error = result.exception()
            if error:
                self._leave_out(error)
            done(None if error else result.result())

        self.jobs.submit(IoJob(kind, work, finished))

    def beat_soon(self) -> None:
        self._beat_at = 0.0

    def tick(self) -> None:
        if self.is_joined and max(self.jobs.age("look"), self.jobs.age("beat")) > SLOW_SECONDS:
            self._leave_out(f"no answer in {SLOW_SECONDS:g} s")
        if self._lacks_card and self._transport.started:
            self.beat_soon()
        if runtime.now() >= self._beat_at and not self.jobs.count("beat"):
            self._send_beat()

    def leave(self) -> None:
        """Take this store off the list, so that no peer waits for it. This blocks."""
        self._lacks_card = False
        self._beat_at = runtime.now() + AWAY_SECONDS
        with suppress(Exception):  # Without a heartbeat, peers stop asking within seconds anyway.
            self.directory.leave()

    def _send_beat(self) -> None:
        """While the transport is not running, the store gets its orders but stays unlisted."""
        self._beat_at = runtime.now() + BEAT_SECONDS
        started = self._transport.started
        self._lacks_card = not started
        card = self._make_card(started.contact) if started else None
        beat = partial(self.directory.beat, card, self._cursor)
        self.call("beat", beat, partial(self._hear, runtime.now()) if card else self._take_orders)

    def _make_card(self, contact: Contact) -> Card:
        capacity, used = self._largest_tier()
        name = f"{socket.gethostname()}:{self._store.name}"
        return Card(
            name=os.fsencode(name).decode(errors="replace"),  # A path need not be valid text.
            contact=contact,
            folder=self.folder,
            capacity=capacity,
            free=max(capacity - used, 0),
            draining=self.draining,
            applied=self.applied,
        )

    def _largest_tier(self) -> tuple[int, int]:
        """Return the capacity and the used bytes of the pool or of the disk."""
        pool = self._store.cache.memory.pool
        disk = self._store.disk
        if disk and disk.quota.room > pool.size:
            return disk.quota.room, disk.quota.used
        return pool.size, pool.used

    def _hear(self, sent_at: float, beat: Beat | None) -> None:
        if not beat:
            return
        now = runtime.now()
        self.is_joined = now - sent_at <= SLOW_SECONDS
        self.peers = beat.live_stores - 1
        if self.is_joined:
            self._clock_offset = beat.now_us / 1e6 - (sent_at + now) / 2
        if beat.previous_us != self._last_beat_us:
            self.on_forgotten.run()
        self._last_beat_us = beat.now_us
        self._take_orders(beat)

    def _take_orders(self, beat: Beat | None) -> None:
        if not beat:
            return
        if beat.orders:
            self._cursor = beat.orders[-1][0]
        if len(beat.orders) == ORDERS_PER_BEAT:
            self.beat_soon()
        else:
            self._catch_up_by = 0.0
        self.on_beat.run(beat)

    def _leave_out(self, cause: object) -> None:
        """Ask the directory about no chunk until a heartbeat has come back in time."""
        self.is_joined = False
        self._catch_up_by = 0.0
        self.directory.reconnect()
        url = self._store.tiers.peer_directory
        reason = backends.redact(" ".join(str(cause).split()) or repr(cause), url)
        message = f"finds no peers for now, without {backends.public(url)}: {reason:.400}"
        self._store.monitor.note("directory_outages", message, error=("peer", "outage"))
