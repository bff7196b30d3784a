"""Which chunks the disk has, how large each is, and in what order they were used."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

MAX_CHUNKS = 2_000_000  # At under 200 bytes each.

Sizes = OrderedDict[bytes, int]  # Least recently used first.
Victim = tuple[bytes, int]  # A key, and the size of its file.


class Index:
    def __init__(self) -> None:
        self.sizes: Sizes = OrderedDict()
        self.total = 0  # Bytes.
        self._numbers: dict[int, int] = {}  # One object for each size.
        self._changed: OrderedDict[bytes, None] | None = None  # Since the running scan began.

    def add(self, key: bytes, size: int) -> None:
        self.remove(key)
        self.sizes[key] = self._numbers.setdefault(size, size)
        self.total += size

    def remove(self, key: bytes) -> int:
        """Returns its size, or 0."""
        self.total -= (size := self.sizes.pop(key, 0))
        self._note_change(key)
        return size

    def touch(self, key: bytes) -> bool:
        """Whether it is there."""
        if key not in self.sizes:
            return False
        self.sizes.move_to_end(key)
        self._note_change(key)
        return True

    def victims(self, excess: int, spare: Callable[[bytes], bool]) -> list[Victim] | None:
        """Those that must go to free so many bytes, and a place. None if that cannot be done."""
        victims: list[Victim] = []
        for key, size in self.sizes.items():
            if excess <= 0 and len(self.sizes) - len(victims) < MAX_CHUNKS:
                break
            if not spare(key):
                victims.append((key, size))
                excess -= size
        return victims if excess <= 0 else None

    def begin_scan(self, unsettled: Iterable[bytes]) -> None:
        """The files of the `unsettled` are about to change, perhaps once the scan has passed."""
        self._changed = OrderedDict.fromkeys(unsettled)

    def abandon_scan(self) -> None:
        self._changed = None

    def end_scan(self, found: Sizes) -> None:
        """Of what has changed meanwhile, the index knows better."""
        for key in self._changed or ():
            found.pop(key, None)
            if key in self.sizes:
                found[key] = self.sizes[key]
        self.sizes, self.total, self._changed = found, sum(found.values()), None

    def _note_change(self, key: bytes) -> None:
        if self._changed is not None:
            self._changed[key] = None
            self._changed.move_to_end(key)
