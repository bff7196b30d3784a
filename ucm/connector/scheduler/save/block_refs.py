"""References on vLLM's blocks, which keep them from being reused until they are saved."""

from typing import TYPE_CHECKING

from ucm.connector import compat
from ucm.connector.layout.chunks import Span

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

Pieces = dict[Span, list["KVCacheBlock"]]  # Chunks to be saved, each with the blocks that it is in.


class BlockRefs:
    """Holds one of vLLM's references on a block, however many saves want that block."""

    def __init__(self, block_pool: "BlockPool") -> None:
        self._block_pool = block_pool
        self._counts: dict[int, int] = {}  # How many saves want each block, by its id.

    def add(self, pieces: Pieces) -> None:
        """Keep these blocks until a matching `remove`."""
        counts = self._counts
        new = []
        for block in _blocks(pieces):
            count = counts.get(block.block_id, 0) + 1
            counts[block.block_id] = count
            if count == 1:
                new.append(block)
        compat.hold_blocks(self._block_pool, new)

    def remove(self, pieces: Pieces) -> None:
        """Undo one `add`, and give vLLM the blocks that no other save wants."""
        counts = self._counts
        freed = []
        for block in reversed(_blocks(pieces)):  # vLLM reuses first what is freed first.
            count = counts.pop(block.block_id) - 1
            if count:
                counts[block.block_id] = count
            else:
                freed.append(block)
        if freed:
            self._block_pool.free_blocks(freed)

    def is_sole_holder_of_any(self, pieces: Pieces) -> bool:
        """Whether any of these blocks is in use by nothing but UCM."""
        return any(block.ref_cnt == 1 for block in _blocks(pieces))


def _blocks(pieces: Pieces) -> list["KVCacheBlock"]:
    return [block for blocks in pieces.values() for block in blocks]
