"""Hears from Linux, through inotify, of the files that anybody on this host takes away."""

import ctypes
import errno
import logging
import os
import struct
from typing import NamedTuple

log = logging.getLogger("vllm.ucm")

READ_BYTES = 24 << 10  # About 256 events.

_EVENT = struct.Struct("iIII")  # Its folder, its kind, a cookie, and the length of its name.
_LONGEST_EVENT = _EVENT.size + 256
_MOVED_FROM, _DELETE, _MOVE_SELF, _UNMOUNT, _OVERFLOW = 0x40, 0x200, 0x800, 0x2000, 0x4000

_libc = ctypes.CDLL(None, use_errno=True)


class Removals(NamedTuple):
    names: list[str]
    more: bool  # Further events wait to be read.
    unnamed: bool  # Others may have gone too: a whole folder has, or events were dropped.


class Watch:
    def __init__(self) -> None:
        self._warned = False
        fd = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._events = os.fdopen(fd, "rb", buffering=0) if self._worked(fd) else None

    def add(self, folder: str) -> None:
        """Blocks. Watch the files that lie directly in a folder."""
        if self._events and not self._events.closed:
            kinds = _MOVED_FROM | _DELETE | _MOVE_SELF
            self._worked(_libc.inotify_add_watch(self._events.fileno(), os.fsencode(folder), kinds))

    def read(self) -> Removals:
        """Never blocks. A removal can be read as soon as the call that made it has returned."""
        data = (self._events and self._events.read(READ_BYTES)) or b""
        names, unnamed, at = [], False, 0
        while at < len(data):
            _, kind, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            names.append(data[at - length : at].rstrip(b"\0").decode("latin-1"))
            unnamed |= bool(kind & (_MOVE_SELF | _UNMOUNT | _OVERFLOW))
        return Removals(names, len(data) > READ_BYTES - _LONGEST_EVENT, unnamed)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _worked(self, result: int) -> bool:
        limited = result == -1 and ctypes.get_errno() in (errno.EMFILE, errno.ENOSPC)
        if limited and not self._warned:
            self._warned = True
            log.warning(
                "UCM learns of deleted chunk files only at its next scan: raise "
                "fs.inotify.max_user_instances and fs.inotify.max_user_watches"
            )
        return result != -1
