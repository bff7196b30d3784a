"""References on vLLM's blocks, which keep them from being reused until they are saved."""

from collections import Counter
from typing import Any

from ucm.connector import compat
from ucm.connector.track import Block, Pieces


class Pins:
    """Holds one reference per block, however many saves want it."""

    def __init__(self, block_pool: Any) -> None:
        self._block_pool = block_pool
        self._counts: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, pieces: Pieces) -> None:
        blocks = _blocks(pieces)
        new = {block.block_id: block for block in blocks if block.block_id not in self._counts}
        compat.hold_blocks(self._block_pool, list(new.values()))
        self._counts.update(block.block_id for block in blocks)

    def remove(self, pieces: Pieces) -> None:
        freed = []
        for block in reversed(_blocks(pieces)):  # vLLM reuses first what is freed first.
            self._counts[block.block_id] -= 1
            if not self._counts[block.block_id]:
                del self._counts[block.block_id]
                freed.append(block)
        self._block_pool.free_blocks(freed)

    def are_last(self, pieces: Pieces) -> bool:
        """Whether any of these blocks is in use by nothing but UCM."""
        return any(block.ref_cnt == 1 for block in _blocks(pieces))


def _blocks(pieces: Pieces) -> list[Block]:
    return [block for blocks in pieces.values() for block in blocks]
