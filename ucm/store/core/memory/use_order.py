"""Keys in the order of their last use, for finding the oldest chunk that may be evicted."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar


class Held(Protocol):
    ref_count: int


C = TypeVar("C", bound=Held)


class UseOrder:
    """A search *parks* the held chunks that it meets, so that the next does not pass them again.
    Pinned chunks would otherwise gather at the old end, and slow down every eviction."""

    def __init__(self) -> None:
        self._order: OrderedDict[bytes, int] = OrderedDict()  # Oldest first, with each one's time.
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
        """Call when a chunk is no longer held."""
        if key in self._parked:
            self.add_oldest(key, self._parked.pop(key))

    def oldest(self, chunks: Mapping[bytes, C], spare: Callable[[C], bool]) -> C | None:
        """The oldest chunk that is neither held nor to be spared."""
        found = None
        held = []
        for key in self._order:
            chunk = chunks[key]
            if chunk.ref_count:
                held.append(key)
            elif not spare(chunk):
                found = chunk
                break
        for key in held:
            self._parked[key] = self._order.pop(key)
        return found
