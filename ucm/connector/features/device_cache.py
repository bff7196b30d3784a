"""Tells the store which chunks vLLM's own prefix cache holds, so that the pool need not.

The store only chooses what to evict by this. So a report that is late or wrong costs a read from
the disk, and can never cause a wrong hit.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING

from ucm.connector.layout.chunks import ChunkLayout
from ucm.connector.scheduler.observer import Observer
from ucm.connector.scheduler.state import RequestState
from ucm.connector.scheduler.store_link import StoreLink
from ucm.store.calls import Caller
from ucm.store.messages import OnDevice
from ucm.store.protocol import MAX_KEYS

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

CHECKS_PER_STEP = 256  # So many chunks are checked against vLLM's blocks in one step.

# A chunk's last block, with the hash that it had when it held the chunk. vLLM evicts a prompt from
# its end, so the device holds the whole chunk for as long as this block keeps its hash.
LastBlock = tuple["KVCacheBlock", object]


class DeviceCacheReporter(Observer):
    """vLLM tells nobody of an eviction, so each step looks at some of the blocks in turn."""

    def __init__(self, layout: ChunkLayout, manager: "KVCacheManager", link: StoreLink) -> None:
        self._blocks_per_chunk = layout.chunk // layout.groups[0].block_tokens
        self._manager = manager
        self._link = link
        self._held: OrderedDict[bytes, LastBlock] = OrderedDict()  # The store knows of these.
        self._finishing: dict[RequestState, dict[bytes, LastBlock]] = {}
        self._unchecked = 0  # So many chunks have not been checked since vLLM last took blocks.

    @staticmethod
    def suits(layout: ChunkLayout, manager: "KVCacheManager") -> bool:
        """With several cache groups, vLLM may hold a chunk's blocks and still be unable to hit."""
        return bool(manager.enable_caching and layout.full and len(layout.groups) == 1)

    def computed(self, state: RequestState, pieces: object) -> None:
        self._unchecked = len(self._held)

    def admitted(self, state: RequestState, admission: object) -> None:
        self._unchecked = len(self._held)

    def finished(self, state: RequestState, failed: bool) -> None:
        if failed or not state.saves.keys:
            return
        (blocks,) = self._manager.coordinator.get_blocks(state.request.request_id)
        last_blocks = blocks[self._blocks_per_chunk - 1 :: self._blocks_per_chunk]
        self._finishing[state] = {
            key: (block, block.block_hash)
            for key, block in zip(state.saves.keys, last_blocks, strict=False)
            if block.block_hash is not None
        }

    def retired(self, state: RequestState, connection: Caller | None) -> None:
        chunks = self._finishing.pop(state, None)
        if chunks and connection:
            self._held.update(chunks)
            connection.tell(OnDevice(held=list(chunks)[:MAX_KEYS]))

    def step(self, ready: bool, idle: bool) -> None:
        connection = self._link.ready
        if not (self._unchecked and connection):
            return
        held = self._held
        count = min(self._unchecked, len(held), CHECKS_PER_STEP)
        self._unchecked = self._unchecked - count if count else 0
        evicted = []
        for _ in range(count):
            key, last_block = held.popitem(last=False)
            block, block_hash = last_block
            if block.block_hash == block_hash:
                held[key] = last_block
            else:
                evicted.append(key)
        if evicted:
            connection.tell(OnDevice(evicted=evicted))

    def connected(self, connection: Caller) -> None:
        self._held.clear()

    def prefix_cache_emptied(self) -> None:
        self.recover()

    def recover(self) -> None:
        self._held.clear()
        self._finishing.clear()
        if self._link.ready:
            self._link.ready.tell(OnDevice(emptied=True))
