"""Computes the SHA-256 of files, and remembers it for as long as nothing touches them."""

import hashlib
import os
import socket
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from ucm import runtime
from ucm.connector.keys import memos
from ucm.connector.keys.hashing import field

THREADS = 4
# A process that reads a file reports its progress this often to the processes that wait for it.
PROGRESS_SECONDS = 1.0
SAMPLES = 16  # This many pages of a file are read to recognise it.
PAGE_BYTES = 4096
# The digest of a file younger than this is not remembered. The file could change again within the
# same tick of a coarse clock, and keep its stamp.
SETTLE_NS = 2_000_000_000


class Unkeyable(Exception):
    """UCM cannot tell what these bytes are, so it caches nothing that depends on them."""


class Stamp(NamedTuple):
    """The metadata that changes whenever a file is touched.

    A user can set a file's modification time back, but not its change time.
    """

    path: str
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp(path: Path | str) -> Stamp:
    """Read a file's present stamp."""
    # Opening makes NFS ask the server, where a bare stat could answer from its cache.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        stat = os.fstat(fd)
    finally:
        os.close(fd)
    return Stamp(
        str(path), stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )


def digest_files(stamps: Sequence[Stamp], shared: memos.MemoFolder | None = None) -> str:
    """Return one digest of the files' names and contents, which does not depend on their folder.

    Each file's digest is remembered in the user's cache folder, and also in `shared` if other
    containers can recognise the file.
    """

    def digest_some(first: int) -> dict[Stamp, str]:
        files = stamps[first::THREADS]
        # Start with the files that no other process is reading, so that processes split the work.
        found = {file: _digest_file(file, shared, wait=False) for file in files}
        found = {file: found[file] or _digest_file(file, shared, wait=True) for file in files}
        return cast(dict[Stamp, str], found)

    helpers = [runtime.spawn(partial(digest_some, n)) for n in range(1, min(THREADS, len(stamps)))]
    digests = digest_some(0)
    for helper in helpers:
        digests |= helper.result()
    named = sorted((os.path.basename(file.path), digest) for file, digest in digests.items())
    return hashlib.sha256(
        b"".join(field("name", n) + field("sha256", d) for n, d in named)
    ).hexdigest()


def _digest_file(file: Stamp, shared: memos.MemoFolder | None, wait: bool) -> str | None:
    """Return a file's digest, or None if another process is reading it and `wait` is false."""
    if time.time_ns() - file.changed_ns <= SETTLE_NS:
        return _read_whole(file, lambda _: None)
    # The memo's name leaves out the path and the device number, which differ between containers.
    # Another host's file may have the same inode. But it will hardly also have the same change
    # time to the nanosecond, and the same bytes in every sampled page.
    identity: list[object] = [file.inode, file.size, file.modified_ns, file.changed_ns]
    identity.append(_sample(file))
    folders = [memos.home_folder()]
    if file.changed_ns % 1_000_000 == 0:
        # This file system keeps only coarse times, or one time for all files, as a container image
        # does. The times cannot identify the file then, so the memo holds only on this host.
        identity += [socket.gethostname(), file.device, file.path]
    elif shared and shared.path != folders[0].path:
        folders.insert(0, shared)
    return memos.recall_or_compute(folders, repr(identity), partial(_read_whole, file), wait)


def _sample(file: Stamp) -> str:
    """Return a digest of pages that are spread evenly from the file's start to its end."""
    last = max(file.size - PAGE_BYTES, 0)
    offsets = sorted({last * n // (SAMPLES - 1) for n in range(SAMPLES)})
    with open(file.path, "rb", buffering=0) as source:
        pages = [os.pread(source.fileno(), PAGE_BYTES, offset) for offset in offsets]
    return hashlib.sha256(b"".join(pages)).hexdigest()


def _read_whole(file: Stamp, progress: memos.Progress) -> str:
    hasher = hashlib.sha256()
    buffer = memoryview(bytearray(4 << 20))
    shown = runtime.now()
    with open(file.path, "rb", buffering=0) as source:
        while size := source.readinto(buffer):
            hasher.update(buffer[:size])
            if runtime.now() - shown >= PROGRESS_SECONDS:
                progress(source.tell())
                shown = runtime.now()
    if stamp(file.path) != file:
        raise Unkeyable(f"{file.path} changed while it was read")
    return hasher.hexdigest()
