"""Learns from inotify which files anybody on this host deletes or moves out of a folder."""

import errno
import logging
import os
from typing import NamedTuple

from inotify_simple import INotify, flags, parse_events  # type: ignore[import-untyped]

log = logging.getLogger("vllm.ucm")

READ_BYTES = 24 << 10  # One read takes about 256 events, so it holds up the server only briefly.
_LONGEST_EVENT = 16 + 256  # An event has a header of 16 bytes, and then a file's name.

_REMOVALS = flags.DELETE | flags.MOVED_FROM | flags.MOVE_SELF
_UNNAMED_REMOVALS = flags.MOVE_SELF | flags.UNMOUNT | flags.Q_OVERFLOW


class Removals(NamedTuple):
    """The result of one read from inotify."""

    names: list[str]  # The names of the files that have gone, without their folders.
    more: bool  # True if further events may be waiting to be read.
    # True if other files may have gone too: a whole folder has, or Linux has dropped events.
    unnamed: bool


class Watch:
    """Watches any number of folders through one descriptor, and without a thread.

    Where Linux refuses an instance or a watch, deletions there go unreported.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self._inotify = None
        try:
            self._inotify = INotify(nonblocking=True)
        except OSError as error:
            self._warn_if_at_limit(error)

    def add(self, folder: str) -> None:
        """Watch the files that lie directly in a folder. Blocks."""
        if self._inotify is None or self._inotify.closed:
            return
        try:
            self._inotify.add_watch(folder, _REMOVALS)
        except OSError as error:
            self._warn_if_at_limit(error)

    def read(self) -> Removals:
        """Return some of the removals that have not been read yet, without blocking.

        A removal can be read as soon as the system call that made it has returned.
        """
        if self._inotify is None:
            return Removals([], more=False, unnamed=False)
        try:
            # `INotify.read` would take the whole queue at once, which may be many thousand events.
            data = os.read(self._inotify.fileno(), READ_BYTES)
        except BlockingIOError:
            return Removals([], more=False, unnamed=False)
        events = parse_events(data)
        return Removals(
            names=[event.name for event in events],
            more=len(data) > READ_BYTES - _LONGEST_EVENT,
            unnamed=any(event.mask & _UNNAMED_REMOVALS for event in events),
        )

    def close(self) -> None:
        if self._inotify is not None:
            self._inotify.close()

    def _warn_if_at_limit(self, error: OSError) -> None:
        if error.errno in (errno.EMFILE, errno.ENOSPC) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "UCM learns of deleted chunk files only at its next scan: raise "
                "fs.inotify.max_user_instances and fs.inotify.max_user_watches"
            )
