"""Where a `Client` without a `disk_path` keeps its chunks.

A store deletes whatever in its folder is over its quota or past its age. Unrelated programs meet in
the default folder, so there each `Client` has a subfolder, named after its limits. It *borrows* a
chunk that only the default folder or another subfolder has, by a hard link: to delete that link
takes nothing from the lender. Every function but `name_for` blocks.
"""

import os
from contextlib import suppress

PARENT = "clients"


def name_for(disk_size: int | None, max_age: float) -> str:
    """The subfolder's path within the default folder."""
    limits = []
    if disk_size:
        limits.append(f"{disk_size}B")
    if max_age:
        limits.append(f"{max_age:.10g}s")
    return os.path.join(PARENT, "-".join(limits) or "default")


def within(folder: str) -> list[str]:
    """The subfolders that clients have made in a folder."""
    try:
        with os.scandir(os.path.join(folder, PARENT)) as entries:
            return sorted(entry.path for entry in entries if entry.is_dir(follow_symlinks=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def lenders(default_folder: str) -> list[str]:
    with suppress(OSError):
        return [default_folder, *within(default_folder)]
    return [default_folder]
