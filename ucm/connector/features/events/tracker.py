"""KV events: tells cache-aware routers which of vLLM's blocks the host's tiers hold.

A request's whole chunks are announced when it has ended. Those announced are then checked against
the store, a few at a time, which also finds what a restart or another server has taken away.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ucm import runtime
from ucm.connector import compat
from ucm.connector.features.events.partial_match import PartialMatches
from ucm.connector.keys.hashing import Chain
from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.state import RequestState
from ucm.store.calls import Call, Caller
from ucm.store.protocol import Tier

if TYPE_CHECKING:
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import ExternalBlockHash
    from vllm.v1.request import Request

Source = tuple["Request", Chain]  # What has a chunk's tokens.
Asked = tuple[Source | None, list[bytes]]  # The keys of whole chunks. None for a mere check.

MEDIA = {Tier.MEMORY: "CPU", Tier.DISK: "STORAGE"}  # The names of vLLM's own offloading.
MAX_BLOCKS = 500_000  # Announced at a time. Past it, the oldest are withdrawn.
MAX_ENDED = 1024  # Requests that wait to be announced.
BATCH = 1024  # Keys in one question to the store, unless a single request has more.
CHECK_SECONDS = 0.1  # Between two questions that check announced chunks.


@dataclass(slots=True)
class Announced:
    hashes: "list[ExternalBlockHash]"
    tiers: int = 0  # Those that it is announced for, a bit for each.


class EventsTracker:
    def __init__(self, layout: ChunkLayout, manager: "KVCacheManager") -> None:
        self._layout, self._manager, self._group = layout, manager, layout.full[0]
        self._block = layout.groups[self._group].block_tokens
        self._chunks: dict[bytes, Announced] = {}
        self.donors = (
            PartialMatches(layout) if len(layout.groups) == 1 else None
        )  # The same chunks.
        # Chunks that part midway share their first blocks.
        self._blocks: dict[Tier, Counter[ExternalBlockHash]] = {t: Counter() for t in MEDIA}
        self._ended: deque[Asked] = deque(maxlen=MAX_ENDED)
        self._unchecked: list[bytes] = []
        self._check_at, self._stale = 0.0, False
        self._asked: tuple[Call[bytes | None], list[Asked]] | None = None
        self._events: list[KVCacheEvent] = []

    def add(self, state: RequestState) -> None:
        if state.chain and (keys := state.saves.keys[:: len(self._layout.full)]):
            self._ended.append(((state.request, state.chain), keys))

    def busy(self) -> bool:
        return bool(self._ended or self._asked or self._stale or self._unchecked)

    def step(self, connection: Caller, idle: bool) -> None:
        if self._asked and self._asked[0].done:
            (call, chains), self._asked = self._asked, None
            answers = iter(call.result or ())
            for source, keys in chains if call.result else ():
                self._update(source, keys, [next(answers) for _ in keys])
        if self._asked:
            return
        chains, size = [], 0
        while self._ended and size < BATCH:
            chains.append(self._ended.popleft())
            size, self._stale = size + len(chains[-1][1]), True
        if not chains and (runtime.now() >= self._check_at or (idle and self.busy())):
            self._check_at = runtime.now() + CHECK_SECONDS
            if not self._unchecked:
                self._unchecked, self._stale = list(self._chunks), False
            chains = [(None, self._unchecked[-BATCH:])] if self._unchecked else []
            del self._unchecked[-BATCH:]
        if chains:
            keys = [key for _, keys in chains for key in keys]
            self._asked = (connection.locate(keys), chains)

    def take(self) -> "list[KVCacheEvent]":
        events, self._events = self._events, []
        return events

    def forget(self) -> None:
        """vLLM has told the routers to forget all."""
        self._chunks.clear()
        if self.donors:
            self.donors.clear()
        self._blocks = {tier: Counter() for tier in MEDIA}

    def _update(self, source: Source | None, keys: list[bytes], held: list[int]) -> None:
        """Only a request has the tokens that an announcement needs."""
        for key, tiers in zip(keys, held, strict=True):
            self._withdraw(key, tiers)
        for tier in MEDIA:
            if source is None:
                break
            # A router drops a block whose parent it does not know.
            count = next((n for n, tiers in enumerate(held) if not tiers >> tier & 1), len(held))
            for index in range(count):
                self._announce(source, keys[index], index * self._layout.chunk, tier)
        while len(self._chunks) * self._layout.chunk > MAX_BLOCKS * self._block:
            self._withdraw(next(iter(self._chunks)), 0)

    def _announce(self, source: Source, key: bytes, start: int, tier: Tier) -> None:
        request, chain = source
        stop, pool = start + self._layout.chunk, self._manager.block_pool
        if key not in self._chunks:
            self._chunks[key] = Announced(
                compat.block_hashes(pool, request, self._block, start, stop)
            )
            if self.donors:
                self.donors.add(key, chain, start)
        chunk, blocks = self._chunks[key], self._blocks[tier]
        if chunk.tiers >> tier & 1:
            return
        chunk.tiers |= 1 << tier
        start += self._block * sum(each in blocks for each in chunk.hashes)
        blocks.update(chunk.hashes)
        if chunk.hashes and start < stop:
            place = (self._group, self._block, start, stop)
            self._events.append(compat.stored_event(self._manager, request, MEDIA[tier], *place))

    def _withdraw(self, key: bytes, remaining: int) -> None:
        if not (chunk := self._chunks.get(key)) or not chunk.tiers & ~remaining:
            return
        for tier, blocks in self._blocks.items():
            if (chunk.tiers & ~remaining) >> tier & 1:
                blocks.subtract(chunk.hashes)
                gone = [each for each in chunk.hashes if not blocks[each] and not blocks.pop(each)]
                self._events += [compat.removed_event(gone, MEDIA[tier], self._group)] * bool(gone)
        chunk.tiers &= remaining
        if not chunk.tiers:
            del self._chunks[key]
            if self.donors:
                self.donors.remove(key)
