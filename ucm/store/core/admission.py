"""The rule by which a tier decides whether it takes a chunk at all."""

from ucm.store.core.eviction.history import Run
from ucm.store.core.memory.chunk import Chunk


class AdmissionRule:
    """Admits every chunk. A feature may replace a tier's `admission` with a subclass.

    Every tier asks `admits`. Only the disk calls the other methods, which let a rule keep accounts
    and put off its decision until a request has ended.
    """

    def admits(self, key: bytes, size: int, urgent: bool) -> bool:
        """Whether to store a chunk of `size` bytes now. A decoder waits for an `urgent` one."""
        return True

    def charge(self, chunk: Chunk) -> None:
        """Note that a chunk has been queued for writing."""

    def refund(self, chunk: Chunk) -> None:
        """Note that a queued chunk will not be written after all."""

    def compressed(self, saved: int) -> None:
        """Note that a chunk has been written with `saved` bytes fewer than were charged for it."""

    def finish(self, runs: list[Run[bytes]]) -> None:
        """Note that a request has ended. The rule may now queue chunks that it turned down."""

    def is_deciding(self) -> bool:
        """Whether some chunks still wait for a decision. A flush waits for them."""
        return False

    def tick(self) -> None:
        """Do periodic work. This is called only while the tier responds."""
