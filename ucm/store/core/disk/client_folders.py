"""Where a `Client` without a `disk_path` keeps its chunks.

A store deletes whatever in its folder is over its quota or past its age. Unrelated programs all use
the default folder, so there all `Client`s with the same limits use one subfolder.

A client can still hit a chunk that only the default folder or another subfolder has. It *borrows*
the chunk by making a hard link in its own subfolder. Deleting that link later takes nothing from
the folder that lent it.
"""

import os
from contextlib import suppress

PARENT = "clients"


def name_for(disk_size: int | None, max_age: float) -> str:
    """Return the subfolder for clients with these limits, relative to the default folder."""
    limits = []
    if disk_size:
        limits.append(f"{disk_size}B")
    if max_age:
        limits.append(f"{max_age:.10g}s")
    return os.path.join(PARENT, "-".join(limits) or "default")


def within(folder: str) -> list[str]:
    """Return the subfolders that clients have made in a folder. This does blocking I/O."""
    try:
        with os.scandir(os.path.join(folder, PARENT)) as entries:
            return sorted(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def lenders(default_folder: str) -> list[str]:
    """Return the folders that a client may borrow chunks from. This does blocking I/O."""
    with suppress(OSError):
        return [default_folder, *within(default_folder)]
    return [default_folder]
