"""Decides how much the disk tier gives up when its volume fills before `disk_size` is reached.

Only a failed write tells that for certain: `statvfs` knows nothing of a user's quota, and other
programs free room at any time. So the tier works in *rounds*. It writes until there is no space,
evicts enough for the writes that have failed and a little more, and begins the next round.
"""

import errno
import math

from ucm import runtime

HEADROOM = 0.01  # The part of the tier that is evicted ahead of need.
BELIEF_SECONDS = 600.0  # For so long, the tenants' shares are of what the full volume held.


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


class Volume:
    """All sizes are in bytes."""

    def __init__(self) -> None:
        self.is_full = False  # No write begins until `debt` has been evicted.
        self.debt = 0
        self._eviction_helps = True  # A write has succeeded in this round, or it is the first.
        self._held = 0
        self._held_until = 0.0

    @property
    def capacity(self) -> float:
        """What the tier held when it last had to make room. Infinite if that is long ago."""
        return self._held if runtime.now() < self._held_until else math.inf

    def note_success(self) -> None:
        self._eviction_helps = True

    def note_full(self, size: int, used: int) -> bool:
        """A write of `size` has found no space. Returns whether evicting can be expected to help.

        It may free nothing, as under a snapshot. Then each round costs the tier just one chunk."""
        if not self.is_full:
            self.is_full = True
            self.debt = int(used * HEADROOM) if self._eviction_helps else size
        if not self._eviction_helps or not used:
            return False
        self.debt += size
        self._held = used
        self._held_until = runtime.now() + BELIEF_SECONDS
        return True

    def begin_round(self) -> None:
        self.is_full = False
        self.debt = 0
        self._eviction_helps = False
