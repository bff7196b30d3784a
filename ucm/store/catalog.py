"""Whose chunks are stored, and since when: for `ucm ls`, `verify` and `clear`, and for `max_age`.

All here blocks, and works beside a running server.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ucm.store import chunk
from ucm.store.core.disk.files import read_start, walk
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import TIMEOUT
from ucm.store.protocol import StoreError

MAX_LABEL_BYTES = 512


def label(text: str) -> str:
    """A model's or a namespace's name, as it fits into a header."""
    data = text.encode(errors="replace")
    if len(data) > MAX_LABEL_BYTES:
        data = b"%s... %s" % (data[:100], hashlib.sha256(data).hexdigest()[:16].encode())
    return data.decode(errors="replace")


def salt_label(salt: str) -> str:
    """A salt is a secret, so a header has only this of it."""
    return hashlib.sha256(b"ucm salt " + salt.encode(errors="surrogatepass")).hexdigest()[:32]


class Choice(NamedTuple):
    """The chunks that have all of these labels. None stands for any."""

    model: str | None = None
    namespace: str | None = None
    salt: str | None = None
    before_ns: int | None = None  # Of their creation.
    generation: str | None = None

    def takes(self, header: chunk.Header | None) -> bool:
        """A chunk without a readable header is taken only with all others."""
        if header is None:
            return self == Choice()
        wanted = {"model": self.model, "namespace": self.namespace, "salt": self.salt}
        wanted["generation"] = self.generation
        return (self.before_ns is None or header.created_ns < self.before_ns) and all(
            value in (None, header.description.get(name, "")) for name, value in wanted.items()
        )


class Entry(NamedTuple):
    path: str
    key: bytes
    size: int
    used_ns: int
    header: chunk.Header | None
    failure: OSError | None  # Of reading that.

    @property
    def saved_ns(self) -> int:
        """Without a header, its last use is all that is known."""
        return self.header.created_ns if self.header else self.used_ns

    @property
    def is_encrypted(self) -> bool:
        return Path(self.path).parents[1].name == chunk.FOLDERS[chunk.ENCRYPTED_MAGIC]


def entries(folders: Sequence[str], tidy: bool = False) -> Iterator[Entry]:
    """With `tidy`, it also removes what dead writers have left."""
    both = [os.path.join(folder, name) for folder in folders for name in chunk.FOLDERS.values()]
    for _, key, file in walk(both, tidy):
        start, failure = b"", None
        try:
            start = read_start(file.path)
        except OSError as error:
            failure = error
        try:
            stat, header = file.stat(follow_symlinks=False), chunk.header_or_none(start)
        except FileNotFoundError:  # Evicted meanwhile.
            continue
        yield Entry(file.path, key, stat.st_size, stat.st_mtime_ns, header, failure)


def damage(entry: Entry, codec: chunk.Codec) -> str | None:
    """What is wrong with a file, read from the drive and not from the page cache. Raises
    UnknownKey for one whose checksum is right, and that `codec` cannot decrypt."""
    if isinstance(entry.failure, PermissionError):  # It may be sound, and must not be deleted.
        raise entry.failure
    if not entry.header:
        return "its header cannot be read"
    if entry.size != chunk.slot_size(entry.header.length):
        return "its size differs from its header's"
    try:
        with open(entry.path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            data = memoryview(bytearray(entry.size + 1))
            data = data[: file.readinto(data)]
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if entry.is_encrypted and codec is chunk.PLAIN:
            chunk.verify(data, entry.key, chunk.ENCRYPTED_MAGIC)
            raise chunk.UnknownKey
        (codec if entry.is_encrypted else chunk.PLAIN).decode(data, entry.key)
    except FileNotFoundError:
        pass
    except (OSError, chunk.Damaged) as error:
        return str(error)
    return None


def erase_remote(url: str, choice: Choice, pretend: bool) -> Iterator[tuple[bytes, int]]:
    """Yields the key and size of each chunk that it deletes."""
    with backends.failures_as(StoreError, url):
        tier = backends.find_tier(url).load()(url, TIMEOUT)
        if not hasattr(tier, "starts"):
            raise ValueError("it cannot list what it holds")
        found = (tier.starts(f"{each}/", chunk.HEADER_BYTES) for each in chunk.FOLDERS.values())
        for name, start in chain.from_iterable(found):
            header = chunk.header_or_none(start)
            if (key := re.fullmatch(r"[^/]+/([0-9a-f]{64})", name)) and choice.takes(header):
                if not pretend:
                    tier.delete([name])
                yield bytes.fromhex(key[1]), chunk.slot_size(header.length) if header else 0
