"""Tells whether a path still leads where it led when vLLM read it.

A file's own times do not show that: a link can be pointed at files that are years old.
"""

import os
import stat
from pathlib import Path

MAX_LINKS = 40  # Linux follows no more in one path.


def find_redirection(file: Path, since_ns: int) -> Path | None:
    """The first link or folder on the way to `file` that was put in its place after `since_ns`."""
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
    """Making or renaming an entry sets its change time. So does a new file within a folder, but
    that also gives the folder an equal time of modification."""
    if entry.st_ctime_ns <= since_ns:
        return False
    return not stat.S_ISDIR(entry.st_mode) or entry.st_ctime_ns != entry.st_mtime_ns
