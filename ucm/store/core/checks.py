"""The interface by which a feature keeps some copies of chunks from being served."""

from collections.abc import Iterable

from ucm.store.chunk import Header
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk


class ChunkCheck:
    """Sees each chunk as it enters memory, and may reject it. This base class accepts all.

    A feature appends a subclass to `Cache.checks`. A check that raises rejects the chunk.
    """

    @property
    def is_ready(self) -> bool:
        """Whether the check can judge a read yet. Until then, leases wait as long as they may."""
        return True

    def accepts_read(self, chunk: Chunk, header: Header, source: LowerTier) -> bool:
        """Whether to serve a chunk that has just been read from `source`."""
        return True

    def accepts_commit(self, chunk: Chunk) -> bool:
        """Whether to serve a chunk that a client has just filled."""
        return True

    def suspects(self, keys: Iterable[bytes]) -> Iterable[bytes]:
        """Return the keys whose copies in the lower tiers may be wrong. A save replaces those."""
        return ()

    def creation_time(self, key: bytes, proposed_ns: int) -> int:
        """Return the time to put into the header of a new copy.

        A check that rejects the copies from before some time returns a later one.
        """
        return proposed_ns
