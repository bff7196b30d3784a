"""How many processes may join a server.

ZeroMQ aborts the whole process if it finds no descriptor for a connection. So a process is let in
only if there is one for it, and enough are left for the tiers.
"""

import os
import resource
from contextlib import ExitStack, suppress

MAX_MEMBERS = 512  # This many processes may be joined at once.
PER_MEMBER = 2  # Each takes one descriptor for the handshake's socket, and one for ZeroMQ's.
RESERVED = 128  # This many descriptors are kept for the server itself and its disk tier.
RESERVED_FOR_REMOTE = 600  # S3 takes a connection for each question.
SPARE = 8  # This many descriptors must be free at the moment when a process is let in.


class Capacity:
    """Raises this process's limit on descriptors as far as it may, and divides them up."""

    def __init__(self, has_remote: bool) -> None:
        with suppress(OSError, ValueError):
            hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        wanted = RESERVED + RESERVED_FOR_REMOTE if has_remote else RESERVED
        reserved = min(wanted, self._limit // 2)
        self.members = min(MAX_MEMBERS, (self._limit - reserved) // PER_MEMBER)

    def refusal(self, joined: int, any_fd: int) -> str:
        """Return why no process may join besides the `joined` ones, or "" if one may.

        `any_fd` is an open descriptor, which is duplicated to see whether any are left.
        """
        if joined >= MAX_MEMBERS:
            return f"it is full: a store takes {MAX_MEMBERS} processes"
        advice = "Raise the store's hard limit, as with ulimit -Hn"
        if joined >= self.members:
            return (
                f"it is full: its limit of {self._limit} open files allows "
                f"{self.members} processes. {advice}"
            )
        if not _has_spare_descriptors(any_fd):
            return f"it has reached its limit of {self._limit} open files. {advice}"
        return ""


def _has_spare_descriptors(any_fd: int) -> bool:
    with ExitStack() as stack:
        try:
            for _ in range(SPARE):
                stack.callback(os.close, os.dup(any_fd))
        except OSError:
            return False
    return True
