"""SHA-256 of files, remembered for as long as nothing has touched them."""

import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ucm import runtime
from ucm.connector.keys.hashing import field
from ucm.settings import cache_home

THREADS = 4
MAX_REMEMBERED = 10_000
# A file could change again within the same tick of a coarse clock, and keep its stamp.
SETTLE_NS = 2_000_000_000


class Unkeyable(Exception):
    """UCM cannot tell what these bytes are, so it caches nothing that depends on them."""


class Stamp(NamedTuple):
    """A user can set a file's modification time back, but not its change time."""

    path: str
    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp(path: Path | str) -> Stamp:
    # Opening makes NFS ask the server, where a bare stat could answer from its cache.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        stat = os.fstat(fd)
    finally:
        os.close(fd)
    return Stamp(
        str(path), stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )


def digest_files(stamps: Sequence[Stamp]) -> str:
    """Covers the files' names and contents, and not their folder."""

    def digest_some(first: int) -> dict[Stamp, str]:
        return {file: _digest_file(file) for file in stamps[first::THREADS]}

    helpers = [runtime.spawn(partial(digest_some, n)) for n in range(1, min(THREADS, len(stamps)))]
    digests = digest_some(0)
    for helper in helpers:
        digests |= helper.result()
    named = sorted((os.path.basename(file.path), digest) for file, digest in digests.items())
    return hashlib.sha256(
        b"".join(field("name", n) + field("sha256", d) for n, d in named)
    ).hexdigest()


def _digest_file(file: Stamp) -> str:
    memo = cache_home() / "fingerprints" / _checked(repr(file))[-64:]
    with suppress(OSError, ValueError):
        if (text := memo.read_text()) == _checked(text[:64], memo.name):
            return text[:64]
    settled = time.time_ns() - file.changed_ns > SETTLE_NS
    hasher, buffer = hashlib.sha256(), memoryview(bytearray(4 << 20))
    with open(file.path, "rb", buffering=0) as source:
        while size := source.readinto(buffer):
            hasher.update(buffer[:size])
    if stamp(file.path) != file:
        raise Unkeyable(f"{file.path} changed while it was read")
    if settled:
        with suppress(OSError):  # Without a cache folder, the next start hashes again.
            _remember(memo, _checked(hasher.hexdigest(), memo.name))
    return hasher.hexdigest()


def _checked(text: str, salt: str = "") -> str:
    return text + hashlib.sha256(field("text", text) + field("salt", salt)).hexdigest()


def _remember(memo: Path, text: str) -> None:
    for folder in (memo.parent.parent, memo.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if len(memos := list(memo.parent.glob("[0-9a-f]" * 64))) >= MAX_REMEMBERED:
        secrets.choice(memos).unlink()
    memo.write_text(text)  # A torn memo fails its own checksum.
