"""KV events: tells cache-aware routers which of vLLM's blocks the host's tiers hold.

A request's whole chunks are announced when it has ended. Those announced are then checked against
the store, a few at a time, which also finds what a restart or another server has taken away.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ucm import runtime
from ucm.connector import compat
from ucm.connector.features.events.partial_match import PartialMatches
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.load.search import Search
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.store.calls import Call, Caller
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import ExternalBlockHash
    from vllm.v1.request import Request

MEDIA = {Tier.MEMORY: "CPU", Tier.DISK: "STORAGE"}  # These are the names in vLLM's own offloading.
MAX_BLOCKS = 500_000  # With more blocks announced than this, the oldest are withdrawn.
MAX_ENDED = 1024  # At most this many requests wait to be announced.
BATCH = 1024  # One question to the store has about this many keys, unless one request has more.
CHECK_SECONDS = 0.1  # The pause between two questions that check announced chunks.


class _Source(NamedTuple):
    """An ended request, which has the tokens that an announcement of its chunks needs."""

    request: "Request"
    chain: Chain


class _Chunks(NamedTuple):
    """Whole chunks that the store is asked about."""

    keys: list[bytes]
    source: _Source | None  # Without one, the chunks are announced already, and are only checked.


@dataclass(slots=True)
class Announced:
    """A chunk that the routers know of."""

    hashes: "list[ExternalBlockHash]"  # vLLM's hashes of the chunk's blocks.
    tiers: int = 0  # It has the bit `1 << tier` for each tier that the chunk is announced for.


class EventsTracker(Observer):
    """Publishes the events for the first cache group of full attention."""

    def __init__(self, layout: ChunkLayout, manager: "KVCacheManager", link: StoreLink) -> None:
        self._layout = layout
        self._manager = manager
        self._link = link
        self._group = layout.full[0]
        self._block = layout.groups[self._group].block_tokens
        self._chunks: dict[bytes, Announced] = {}  # These are by key, the oldest first.
        self._partial_matches = PartialMatches(layout) if len(layout.groups) == 1 else None
        # This counts the chunks that have each block: two that diverge midway have some in common.
        self._blocks: dict[Tier, Counter[ExternalBlockHash]] = {t: Counter() for t in MEDIA}
        self._ended: deque[_Chunks] = deque(maxlen=MAX_ENDED)  # These wait to be announced.
        self._unchecked: list[bytes] = []  # The current round of checks has these keys left.
        self._check_at = 0.0
        self._needs_round = False  # New chunks may have evicted others since the last round began.
        self._asked: tuple[Call[bytes | None], list[_Chunks]] | None = None
        self._events: list[KVCacheEvent] = []

    def searching(self, state: RequestState, search: Search) -> None:
        # The tier of a partial match is unknown, so it might be one that the request has barred.
        if self._partial_matches and not search.is_prefetch and not state.barred_tiers:
            search.after.append(self._partial_matches.extend_hit(search))

    def retired(self, state: RequestState, connection: Caller | None) -> None:
        keys = state.saves.keys[:: len(self._layout.full)]
        if connection and state.chain and keys:
            self._ended.append(_Chunks(keys, _Source(state.request, state.chain)))

    def lingers(self) -> bool:
        return bool(self._ended or self._asked or self._needs_round or self._unchecked)

    def step(self, ready: bool, idle: bool) -> None:
        connection = self._link.ready
        if not (ready and connection):
            return
        if self._asked:
            call, batch = self._asked
            if not call.done:
                return
            self._asked = None
            if call.result:
                answers = iter(call.result)
                for chunks in batch:
                    self._update(chunks, [next(answers) for _ in chunks.keys])
        batch = self._take_ended() or self._take_unchecked(idle)
        if batch:
            keys = [key for chunks in batch for key in chunks.keys]
            self._asked = (connection.locate(keys), batch)

    def take_events(self) -> "list[KVCacheEvent]":
        events = self._events
        self._events = []
        return events

    def prefix_cache_emptied(self) -> None:
        """vLLM has told the routers to forget all blocks, so none is announced any more."""
        self._chunks.clear()
        if self._partial_matches:
            self._partial_matches.clear()
        self._blocks = {tier: Counter() for tier in MEDIA}

    def recover(self) -> None:
        self._ended.clear()
        self._unchecked = []
        self._needs_round = False
        self._asked = None

    def _take_ended(self) -> list[_Chunks]:
        batch = []
        size = 0
        while self._ended and size < BATCH:
            batch.append(self._ended.popleft())
            size += len(batch[-1].keys)
            self._needs_round = True
        return batch

    def _take_unchecked(self, idle: bool) -> list[_Chunks]:
        """Return the next announced chunks to check. An `idle` engine checks without a pause."""
        if runtime.now() < self._check_at and not (idle and self.lingers()):
            return []
        self._check_at = runtime.now() + CHECK_SECONDS
        if not self._unchecked:
            self._unchecked = list(self._chunks)
            self._needs_round = False
        keys = self._unchecked[-BATCH:]
        del self._unchecked[-BATCH:]
        return [_Chunks(keys, None)] if keys else []

    def _update(self, chunks: _Chunks, held: list[int]) -> None:
        """Bring the announcements in line with the tiers that hold each chunk, given as bits."""
        for key, tiers in zip(chunks.keys, held, strict=True):
            self._withdraw(key, tiers)
        if chunks.source:
            for tier in MEDIA:
                for index, (key, tiers) in enumerate(zip(chunks.keys, held, strict=True)):
                    if not _has(tiers, tier):  # A router drops a block whose parent it lacks.
                        break
                    self._announce(chunks.source, key, index * self._layout.chunk, tier)
        while len(self._chunks) * self._layout.chunk > MAX_BLOCKS * self._block:
            self._withdraw(next(iter(self._chunks)), 0)

    def _announce(self, source: _Source, key: bytes, start: int, tier: Tier) -> None:
        """Announce the chunk that begins at the token `start` for one tier."""
        request = source.request
        stop = start + self._layout.chunk
        if key not in self._chunks:
            pool = self._manager.block_pool
            hashes = compat.block_hashes(pool, request, self._block, start, stop)
            self._chunks[key] = Announced(hashes)
            if self._partial_matches:
                self._partial_matches.add(key, source.chain, start)
        chunk = self._chunks[key]
        if _has(chunk.tiers, tier):
            return
        chunk.tiers |= 1 << tier
        blocks = self._blocks[tier]
        # Another chunk may have announced this one's first blocks already.
        start += self._block * sum(each in blocks for each in chunk.hashes)
        blocks.update(chunk.hashes)
        if chunk.hashes and start < stop:
            place = (self._group, self._block, start, stop)
            self._events.append(compat.stored_event(self._manager, request, MEDIA[tier], *place))

    def _withdraw(self, key: bytes, remaining: int) -> None:
        """Withdraw a chunk from every tier whose bit is not in `remaining`."""
        chunk = self._chunks.get(key)
        if not chunk or not chunk.tiers & ~remaining:
            return
        for tier, blocks in self._blocks.items():
            if not _has(chunk.tiers & ~remaining, tier):
                continue
            blocks.subtract(chunk.hashes)
            gone = [each for each in chunk.hashes if not blocks[each]]
            for each in gone:
                del blocks[each]
            if gone:
                self._events.append(compat.removed_event(gone, MEDIA[tier], self._group))
        chunk.tiers &= remaining
        if not chunk.tiers:
            del self._chunks[key]
            if self._partial_matches:
                self._partial_matches.remove(key)


def _has(tiers: int, tier: Tier) -> bool:
    return bool(tiers >> tier & 1)
