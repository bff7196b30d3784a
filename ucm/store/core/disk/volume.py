"""Decides how much the disk tier evicts when its volume fills before `disk_size` is reached.

Only a failed write tells that for certain: `statvfs` knows nothing of a user's quota, and other
programs free room at any time. So the tier works in *rounds*. It writes until there is no space,
evicts enough for the writes that have failed and a little more, and begins the next round.
"""

import errno
import math

from ucm import runtime

HEADROOM = 0.01  # Each round evicts this fraction of the tier beyond what the failed writes need.
# For this long after the volume was full, tenants' shares are computed from what it held then.
CAPACITY_TTL_SECONDS = 600.0


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


class Volume:
    """The state of the current round. All sizes are in bytes."""

    def __init__(self) -> None:
        self.is_full = False  # While this is True, no write begins.
        self.debt = 0  # What the tier must still evict before the next round.
        # This is True in the first round, and in any round in which a write has succeeded.
        self._eviction_helps = True
        self._held = 0  # What the tier held when the volume was last full.
        self._held_until = 0.0

    @property
    def capacity(self) -> float:
        """What the tier held when the volume was last full, or infinity if that is long ago."""
        return self._held if runtime.now() < self._held_until else math.inf

    def note_success(self) -> None:
        """Record that a write has succeeded."""
        self._eviction_helps = True

    def note_full(self, size: int, used: int) -> bool:
        """Record that a write of `size` found no space while the tier held `used`.

        Returns whether evicting can be expected to help. It may free nothing, for example if a
        snapshot keeps the deleted files. Each round then evicts just one chunk, so that the tier is
        not emptied in vain.
        """
        if not self.is_full:
            self.is_full = True
            self.debt = int(used * HEADROOM) if self._eviction_helps else size
        if not self._eviction_helps or not used:
            return False
        self.debt += size
        self._held = used
        self._held_until = runtime.now() + CAPACITY_TTL_SECONDS
        return True

    def begin_round(self) -> None:
        """Allow writes again, now that the debt has been evicted."""
        self.is_full = False
        self.debt = 0
        self._eviction_helps = False
