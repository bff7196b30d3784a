"""Reads chunks from peers: asks for each, copies it from the inbox to its slot, and checks it."""

import ctypes
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from cachetools import TTLCache

from ucm import paging, runtime
from ucm.monitor import Monitor
from ucm.store.chunk import Codec, Damaged, Header, UnknownKey
from ucm.store.compression import stored
from ucm.store.core.io_threads import SLOWEST_RATE, STALL_SECONDS, IoJob, IoThreads
from ucm.store.features.peers.transport import Transport
from ucm.store.features.peers.wire import Card, Contact, Fetch, Fetched, Knock

PER_PEER = 8  # One peer is asked for this many chunks at a time.
INBOX_FRACTION = 0.5  # One peer gets this much of the inbox, so one that hangs holds up no other.
KNOCK_SECONDS = 0.25  # A peer that is silent for this long is asked for a sign of life.
SILENT_SECONDS = 2.0  # One that is silent for this long is left out.
SHUN_SECONDS = 10.0  # It is left out for this long, by when the directory knows if it is dead.
MAX_SHUNNED = 4096


@dataclass(eq=False)
class PeerRead:
    """The read of one chunk into its slot."""

    key: bytes
    slot: memoryview
    holders: list[Card]  # The peers that are left to ask. The first is asked now.
    done: Callable[[Header | None], None]  # After this call, nothing touches the slot.
    offset: int = 0  # The chunk's place in the inbox.
    asked_at: float = 0.0


@dataclass(eq=False)
class _AskedPeer:
    """A peer, and the reads that wait for it."""

    card: Card
    heard_at: float  # When it last gave any sign of life.
    moved_at: float  # When it last answered a fetch, or was first asked.
    knocked_at: float = 0.0
    waiting: deque[PeerRead] = field(default_factory=deque)
    asked: dict[int, PeerRead] = field(default_factory=dict)  # Each goes by its `Fetch.id`.

    @property
    def asked_bytes(self) -> int:
        return sum(len(read.slot) for read in self.asked.values())


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Copy `source` to the start of `target`, while other threads have the interpreter lock."""
    assert len(source) <= len(target)
    ctypes.memmove(paging.address_of(target), paging.address_of(source), len(source))


class Fetcher:
    """Tries a chunk's holders in turn, and leaves out for a while those that do not answer."""

    def __init__(
        self, transport: Transport, codec: Codec, jobs: IoThreads, monitor: Monitor
    ) -> None:
        self.shunned: TTLCache[Contact, bool] = TTLCache(
            MAX_SHUNNED, SHUN_SECONDS, timer=lambda: runtime.now()
        )
        self._transport = transport
        self._codec = codec
        self._jobs = jobs
        self._monitor = monitor
        self._sources: dict[Contact, _AskedPeer] = {}
        self._ids = count()

    @property
    def is_idle(self) -> bool:
        return not self._sources and not self._jobs.count("read")

    def read(self, read: PeerRead) -> None:
        """Queue a read for the first of its holders that is not left out, or else end it."""
        read.holders = [card for card in read.holders if card.contact not in self.shunned]
        if not read.holders:
            read.done(None)
            return
        card = read.holders[0]
        if card.contact not in self._sources:
            self._sources[card.contact] = _AskedPeer(card, runtime.now(), runtime.now())
        self._sources[card.contact].waiting.append(read)

    def hear(self, sender: Contact) -> None:
        """Note a sign of life."""
        source = self._sources.get(sender)
        if source:
            source.heard_at = runtime.now()

    def fetched(self, message: Fetched) -> None:
        source = self._sources.get(message.sender)
        read = source.asked.pop(message.id, None) if source else None
        if not source or not read:  # The read has been given up.
            return
        source.moved_at = runtime.now()
        if not 0 < message.size <= len(read.slot):
            self._try_next(read)
            return
        work = partial(self._unpack, read, message.size)
        self._jobs.submit(IoJob("read", work, partial(self._unpacked, read, message.size)))

    def tick(self) -> None:
        """Ask for as many chunks as the inbox has room for, and give up on peers that are late."""
        for source in list(self._sources.values()):
            if not self._transport.started:
                self._give_up(source)
            elif source.asked:
                self._check_alive(source)
        for source in list(self._sources.values()):
            self._ask(source)
            if not source.waiting and not source.asked:
                del self._sources[source.card.contact]
        self._transport.expect_writes(any(each.asked for each in self._sources.values()))

    def _ask(self, source: _AskedPeer) -> None:
        inbox = self._transport.inbox
        started = self._transport.started
        while started and source.waiting and len(source.asked) < PER_PEER:
            size = len(source.waiting[0].slot)
            if source.asked and source.asked_bytes + size > inbox.size * INBOX_FRACTION:
                return
            offset = inbox.allocate(size)
            if offset is None:
                return
            read = source.waiting.popleft()
            read.offset = offset
            read.asked_at = runtime.now()
            if not source.asked:  # The peer has had no reason to speak.
                source.heard_at = read.asked_at
                source.moved_at = read.asked_at
            fetch = Fetch(started.contact, next(self._ids), read.key, size, started.inbox, offset)
            source.asked[fetch.id] = read
            self._transport.send(source.card.contact, fetch)

    def _check_alive(self, source: _AskedPeer) -> None:
        now = runtime.now()
        is_silent = now - source.heard_at > SILENT_SECONDS
        is_stuck = now - source.moved_at > STALL_SECONDS + source.asked_bytes / SLOWEST_RATE
        if is_silent or is_stuck:
            self.shunned[source.card.contact] = True
            cause = "it does not answer" if is_silent else "it delivers too slowly"
            message = f"leaves out the peer {source.card} for {SHUN_SECONDS:g} s: {cause}"
            self._monitor.note("peer_outages", message, error=("peer", "read"))
            self._give_up(source)
        elif now - max(source.heard_at, source.knocked_at) > KNOCK_SECONDS:
            assert self._transport.started
            source.knocked_at = now
            self._transport.send(source.card.contact, Knock(self._transport.started.contact))

    def _give_up(self, source: _AskedPeer) -> None:
        """Pass a peer's reads on to their next holders.

        The peer may still write into the inbox, over a later chunk. That one then fails its check.
        """
        del self._sources[source.card.contact]
        for read in source.asked.values():
            self._try_next(read)
        for read in source.waiting:
            del read.holders[0]
            self.read(read)

    def _try_next(self, read: PeerRead) -> None:
        self._transport.inbox.free(read.offset, len(read.slot))
        del read.holders[0]
        self.read(read)

    def _unpack(self, read: PeerRead, size: int) -> Header:
        """Fill a chunk's slot. It is verified outside the inbox, where no peer can change it."""
        with stored.room_to_read(self._codec, len(read.slot), read.slot) as data:
            copy_bytes(data, self._transport.inbox.memory[read.offset : read.offset + size])
            return self._codec.decode(data, read.slot, read.key)

    def _unpacked(self, read: PeerRead, size: int, result: Future[Header]) -> None:
        error = result.exception()
        if not error:
            self._transport.inbox.free(read.offset, len(read.slot))
            self._monitor.moved("peer", "read", size, runtime.now() - read.asked_at)
            read.done(result.result())
            return
        message = f"refuses a chunk from the peer {read.holders[0]}: {error}"
        self._try_next(read)
        if isinstance(error, Damaged):
            self._monitor.note("damaged_chunks", message, error=("peer", "damaged"))
        elif isinstance(error, UnknownKey):
            self._monitor.note("unknown_keys", message)
        else:
            raise error
