"""Keys in the order of their last use, for finding the oldest chunk that may be evicted."""

from collections import OrderedDict
from collections.abc import Mapping

from ucm.store.core.memory.chunk import Chunk, IsProtected


class UseOrder:
    """An LRU order that remembers the time of each key's last use, in any unit.

    A search *parks* the held chunks that it meets, so that the next does not pass them again.
    Chunks that are held for long would otherwise gather at the old end, and
    slow down every eviction.
    """

    def __init__(self) -> None:
        self._order: OrderedDict[bytes, int] = OrderedDict()  # The oldest key comes first.
        self._parked: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._order) + len(self._parked)

    def __contains__(self, key: bytes) -> bool:
        return key in self._order or key in self._parked

    def time_of(self, key: bytes) -> int | None:
        return self._order.get(key, self._parked.get(key))

    def use(self, key: bytes, time: int = 0) -> None:
        """Add the key as the newest, or move it there."""
        if self._parked:
            self._parked.pop(key, None)
        self._order[key] = time
        self._order.move_to_end(key)

    def add_oldest(self, key: bytes, time: int) -> None:
        self._order[key] = time
        self._order.move_to_end(key, last=False)

    def remove(self, key: bytes) -> None:
        self._order.pop(key, None)
        self._parked.pop(key, None)

    def unpark(self, key: bytes) -> None:
        """Put a parked key back at the old end, once its chunk is no longer held."""
        if key in self._parked:
            self.add_oldest(key, self._parked.pop(key))

    def oldest(self, chunks: Mapping[bytes, Chunk], is_protected: IsProtected) -> Chunk | None:
        """Return the oldest chunk that is neither held nor protected."""
        found = None
        held = []
        for key in self._order:
            chunk = chunks[key]
            if chunk.ref_count:
                held.append(key)
            elif not is_protected(chunk):
                found = chunk
                break
        for key in held:
            self._parked[key] = self._order.pop(key)
        return found
