"""File locks and atomic writes, for the files that several processes share."""

import fcntl
import os
import secrets
from pathlib import Path


def lock(fd: int, *, shared: bool = False, wait: bool = False) -> bool:
    """Lock a file until `fd` is closed. Returns False if another holds it and `wait` is false.

    Raises OSError on a mount that has no locks. The caller decides what that means.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(fd, mode if wait else mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_atomically(path: str | Path, data: bytes) -> None:
    """Replace a file so that a reader sees all of the old bytes or all of the new ones.

    Only the owner can read the new file.
    """
    temporary = Path(f"{path}.{secrets.token_hex(8)}.tmp")
    fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "wb") as file:
            file.write(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
