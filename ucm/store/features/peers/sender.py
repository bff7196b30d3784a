"""Serves peers: copies each chunk that one asks for into the outbox, and has it written from there.

A peer holds a slot of the pool only during that copy. A chunk from the disk never enters the pool,
so that serving evicts nothing.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count

from ucm import runtime
from ucm.store import buffers
from ucm.store.chunk import Codec, Header
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.hooks import Hook
from ucm.store.core.io_threads import SLOWEST_RATE, STALL_SECONDS, IoJob, IoThreads
from ucm.store.core.memory.chunk import Chunk
from ucm.store.features.peers.fetcher import copy_bytes
from ucm.store.features.peers.inventory import Inventory
from ucm.store.features.peers.transport import Transport, Write, Written
from ucm.store.features.peers.wire import Fetch, Fetched

MAX_WAITING = 1024  # This many fetches may wait. Further ones are refused.
AT_ONCE = 4  # This many chunks are read or copied at a time, or one while the host's own loads run.
OUTBOX_FRACTION = 0.5  # One peer gets this much of the outbox, so one that hangs holds up no other.


@dataclass(eq=False)
class _Delivery:
    """A fetch that has its place in the outbox."""

    fetch: Fetch
    offset: int
    began_at: float
    size: int = 0  # The bytes to write, once they are ready.


class Sender:
    """Answers each `Fetch`."""

    def __init__(
        self,
        store: Dispatcher,
        transport: Transport,
        codec: Codec,
        jobs: IoThreads,
        inventory: Inventory,
    ) -> None:
        self.on_sent: Hook[[bytes]] = Hook(store.monitor)  # A peer has got this key's chunk.
        self._store = store
        self._transport = transport
        self._codec = codec
        self._jobs = jobs
        self._inventory = inventory
        self._waiting: deque[tuple[Fetch, float]] = deque()  # Each has the time that it came.
        self._packing: set[_Delivery] = set()
        self._writing: dict[int, _Delivery] = {}  # Each goes by its `Write.id`.
        self._ids = count()

    def fetch(self, fetch: Fetch) -> None:
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append((fetch, runtime.now()))
        else:
            self._refuse(fetch)

    def written(self, event: Written) -> None:
        delivery = self._writing.pop(event.id, None)
        if not delivery:
            return
        monitor = self._store.monitor
        self._transport.outbox.free(delivery.offset, delivery.fetch.size)
        if event.succeeded:
            monitor.moved("peer", "write", delivery.size, runtime.now() - delivery.began_at)
            self.on_sent.run(delivery.fetch.key)
        else:
            message = f"cannot send a chunk to the peer at {delivery.fetch.sender.address}"
            monitor.note("peer_write_errors", message, error=("peer", "write"))
            self._refuse(delivery.fetch)

    def tick(self) -> None:
        if not self._transport.started:  # Its writes have ended with it.
            for write_id in list(self._writing):
                self.written(Written(write_id, succeeded=False))
        if not self._waiting:
            return
        now = runtime.now()
        store = self._store
        has_own_loads = store.cache.memory.leased_bytes or not store.leaser.is_idle
        for _ in range(len(self._waiting)):
            if len(self._packing) >= (1 if has_own_loads else AT_ONCE):
                return
            fetch, came_at = self._waiting.popleft()
            if now - came_at > STALL_SECONDS + fetch.size / SLOWEST_RATE:
                self._refuse(fetch)  # The peer is about to give up, and would then blame this one.
            elif not self._start(fetch):
                self._waiting.append((fetch, came_at))

    def _start(self, fetch: Fetch) -> bool:
        """Start to serve a fetch, or refuse it. Returns False if it must wait for room."""
        outbox = self._transport.outbox
        size = self._inventory.size_of(fetch.key)
        if not size or size != fetch.size or "loads" in self._store.cache.paused:
            if fetch.key in self._inventory.announced and not size:
                self._inventory.announce_again(fetch.key)
            self._refuse(fetch)
            return True
        deliveries = (*self._packing, *self._writing.values())
        taken = sum(each.fetch.size for each in deliveries if each.fetch.sender == fetch.sender)
        if taken and taken + size > outbox.size * OUTBOX_FRACTION:
            return False
        offset = outbox.allocate(size)
        if offset is None:
            return False
        delivery = _Delivery(fetch, offset, runtime.now())
        self._packing.add(delivery)
        memory = self._store.cache.memory
        chunk = memory.chunks.get(fetch.key)
        if chunk and chunk.length is not None:
            memory.hold(chunk)
            self._pack(delivery, memory.slot(chunk), partial(memory.release, chunk))
        else:
            self._read_from_disk(delivery)
        return True

    def _read_from_disk(self, delivery: _Delivery) -> None:
        disk = self._store.disk
        assert disk
        key = delivery.fetch.key
        place = self._place_of(delivery)
        borrowed = ExitStack()
        if self._codec.is_encrypted:  # A read decrypts, and the outbox must never hold plain text.
            place = borrowed.enter_context(buffers.borrow(len(place)))
        headers: list[Header] = []

        def done(header: Header | None) -> None:
            # The checks want a chunk, though this one has no slot.
            chunk = Chunk(key, offset=-1, size=len(place))
            checks = self._store.cache.checks
            if header and all(check.accepts_read(chunk, header, disk) for check in checks):
                headers.append(header)
            else:
                self._packing.discard(delivery)  # A disk that hangs must not stop the others.
                self._refuse(delivery.fetch)

        def released() -> None:
            if headers:
                self._pack(delivery, place, borrowed.close)
            else:
                borrowed.close()
                self._packing.discard(delivery)
                self._transport.outbox.free(delivery.offset, len(place))

        disk.read(key, place, done, released)

    def _pack(self, delivery: _Delivery, slot: memoryview, release: Callable[[], None]) -> None:
        """Put a slot's bytes into the outbox, with their checksum or encrypted."""
        place = self._place_of(delivery)

        def work() -> int:
            with self._codec.encode(slot) as data:
                copy_bytes(place, data)
                return len(data)

        self._jobs.submit(IoJob("serve", work, partial(self._packed, delivery), release))

    def _packed(self, delivery: _Delivery, result: Future[int]) -> None:
        fetch = delivery.fetch
        started = self._transport.started
        self._packing.remove(delivery)
        # The chunk may have been erased or invalidated during the copy.
        if result.exception() or not started or not self._inventory.size_of(fetch.key):
            self._transport.outbox.free(delivery.offset, fetch.size)
            self._refuse(fetch)
            result.result()
            return
        delivery.size = result.result()
        write = Write(next(self._ids), delivery.offset, delivery.size, fetch.inbox, fetch.offset)
        self._writing[write.id] = delivery
        self._transport.send(fetch.sender, Fetched(started.contact, fetch.id, write.size), write)

    def _place_of(self, delivery: _Delivery) -> memoryview:
        return self._transport.outbox.memory[delivery.offset :][: delivery.fetch.size]

    def _refuse(self, fetch: Fetch) -> None:
        started = self._transport.started
        if started:
            self._transport.send(fetch.sender, Fetched(started.contact, fetch.id, size=0))
