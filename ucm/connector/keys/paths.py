"""Tells whether a path still leads where it led when vLLM read it.

A file's own times do not show that: a link can be pointed at files that are years old.
"""

import os
import stat
from pathlib import Path

MAX_LINKS = 40  # Linux follows no more in one path.


def find_redirection(file: Path, since_ns: int) -> Path | None:
    """Return the first link or folder on the way to `file` that was replaced after `since_ns`."""
    folder = Path("/")
    names = list(file.absolute().parts[1:])
    links = 0
    while names:
        name = names.pop(0)
        if name == "..":
            folder = folder.parent
            continue
        entry = folder / name
        found = entry.lstat()
        if _was_placed(found, since_ns) and folder.stat().st_mtime_ns > since_ns:
            return entry
        if not stat.S_ISLNK(found.st_mode):
            folder = entry
            continue
        links += 1
        if links > MAX_LINKS:
            return entry
        names[:0] = (folder / os.readlink(entry)).parts[1:]
        folder = Path("/")
    return None


def _was_placed(entry: os.stat_result, since_ns: int) -> bool:
    """Return whether this entry was created or renamed after `since_ns`.

    Either sets its change time. A new file in a folder sets the folder's change time too, but then
    the folder's modification time is equal to it.
    """
    if entry.st_ctime_ns <= since_ns:
        return False
    return not stat.S_ISDIR(entry.st_mode) or entry.st_ctime_ns != entry.st_mtime_ns
