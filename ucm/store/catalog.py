"""Lists, checks and deletes stored chunks, for `ucm ls`, `verify` and `clear`, and for `max_age`.

A chunk's header has *labels* that say whose it is: its model, namespace, salt and generation, and
the *request labels* that a client has given. The functions that read storage block, and are safe to
use beside a running server.
"""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ucm.store import chunk
from ucm.store.compression import stored
from ucm.store.core.disk.files import read_start, walk
from ucm.store.core.remote import backends
from ucm.store.core.remote.tier import TIMEOUT
from ucm.store.protocol import StoreError

MAX_LABEL_BYTES = 512
MAX_REQUEST_LABELS = 32  # One request may have this many labels.
MAX_REQUEST_LABEL_CHARS = 1024


def label(text: str) -> str:
    """Return a model's or a namespace's name, shortened if needed so that it fits into a header."""
    data = text.encode(errors="replace")
    if len(data) > MAX_LABEL_BYTES:
        data = b"%s... %s" % (data[:100], hashlib.sha256(data).hexdigest()[:16].encode())
    return data.decode(errors="replace")


def salt_label(salt: str) -> str:
    """Return the digest that a header has in place of a request's `cache_salt`, which is secret."""
    return hashlib.sha256(b"ucm salt " + salt.encode(errors="surrogatepass")).hexdigest()[:32]


def request_label(text: str) -> str:
    """Return the digest that stands for a request's label. Raises ValueError for a bad label.

    Spaces around the label do not count, nor does the way in which Unicode composes its letters.
    """
    if len(text) > MAX_REQUEST_LABEL_CHARS or not text.strip():
        raise ValueError(f"a label must have from 1 to {MAX_REQUEST_LABEL_CHARS} characters")
    data = unicodedata.normalize("NFC", text.strip()).encode(errors="surrogatepass")
    return hashlib.sha256(b"ucm label " + data).hexdigest()[:32]


class ChunkFilter(NamedTuple):
    """A filter that selects the chunks that match all of its fields. None matches any value."""

    model: str | None = None
    namespace: str | None = None
    salt: str | None = None
    before_ns: int | None = None  # A chunk matches if it was created before this time.
    generation: str | None = None
    request_label: str | None = None  # A chunk matches if this is among its request's labels.

    def matches(self, header: chunk.Header | None) -> bool:
        """Return whether the chunk with this header is selected.

        None stands for a header that cannot be read. Only the empty filter selects such a chunk.
        """
        if header is None:
            return self == ChunkFilter()
        if self.before_ns is not None and header.created_ns >= self.before_ns:
            return False
        if self.request_label is not None:
            request_labels = str(header.description.get("request_labels", "")).split()
            if self.request_label not in request_labels:
                return False
        wanted = {
            "model": self.model,
            "namespace": self.namespace,
            "salt": self.salt,
            "generation": self.generation,
        }
        return all(
            value is None or value == header.description.get(name, "")
            for name, value in wanted.items()
        )


class Entry(NamedTuple):
    """One chunk file in the disk tier."""

    path: str
    key: bytes
    size: int  # The file's size in bytes.
    used_ns: int  # When the chunk was last used, which is the file's modification time.
    header: chunk.Header | None  # None if the header cannot be read or parsed.
    failure: OSError | None  # The error that reading the header raised, if any.

    @property
    def saved_ns(self) -> int:
        """When the chunk was created. Without a header, its last use is the best guess."""
        return self.header.created_ns if self.header else self.used_ns

    @property
    def is_encrypted(self) -> bool:
        return Path(self.path).parents[1].name == chunk.FOLDERS[chunk.ENCRYPTED_MAGIC]


def entries(folders: Sequence[str], tidy: bool = False) -> Iterator[Entry]:
    """Yield every chunk file, plain or encrypted, in the folders of `disk_path`.

    With `tidy`, this also removes the temporary files that dead writers have left.
    """
    format_folders = [
        os.path.join(folder, name) for folder in folders for name in chunk.FOLDERS.values()
    ]
    for _, key, file in walk(format_folders, tidy):
        header = None
        failure = None
        try:
            header = chunk.header_or_none(read_start(file.path))
        except OSError as error:
            failure = error
        try:
            stat = file.stat(follow_symlinks=False)
        except FileNotFoundError:  # A server has evicted the chunk since the folder was listed.
            continue
        yield Entry(file.path, key, stat.st_size, stat.st_mtime_ns, header, failure)


def damage(entry: Entry, codec: chunk.Codec) -> str | None:
    """Check a chunk file, and return what is wrong with it, or None if it is sound or gone.

    Raises UnknownKey if the file's checksum is right but `codec` cannot decrypt it.
    """
    # A file that this user may not read may well be sound, so it must not be deleted as damaged.
    if isinstance(entry.failure, PermissionError):
        raise entry.failure
    if not entry.header:
        return "its header cannot be read"
    if chunk.expanded_size(entry.size) != chunk.slot_size(entry.header.length):
        return "its size differs from its header's"
    try:
        data = _read_from_drive(entry)
        if not entry.is_encrypted:
            stored.check(chunk.PLAIN, data, entry.key)
        elif codec is not chunk.PLAIN:
            stored.check(codec, data, entry.key)
        else:
            chunk.verify(data, entry.key, chunk.ENCRYPTED_MAGIC)
            raise chunk.UnknownKey
    except FileNotFoundError:
        return None
    except (OSError, chunk.Damaged) as error:
        return str(error)
    return None


def _read_from_drive(entry: Entry) -> memoryview:
    """Read a whole file past the page cache, whose copy could hide damage on the drive."""
    buffer = memoryview(bytearray(entry.size + 1))  # The extra byte shows if the file has grown.
    with open(entry.path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        size = file.readinto(buffer)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return buffer[:size]


def erase_remote(url: str, choice: ChunkFilter, pretend: bool) -> Iterator[tuple[bytes, int]]:
    """Delete the selected chunks from the remote tier at `url`, and yield each one's key and size.

    With `pretend`, the chunks are only listed.
    """
    with backends.failures_as(StoreError, url):
        backend = backends.find_tier(url).load()(url, TIMEOUT)
        if not hasattr(backend, "starts"):
            raise ValueError("it cannot list what it holds")
        for prefix in chunk.FOLDERS.values():
            for name, start in backend.starts(f"{prefix}/", chunk.HEADER_BYTES):
                match = re.fullmatch(r"[^/]+/(?P<key>[0-9a-f]{64})", name)
                header = chunk.header_or_none(start)
                if not match or not choice.matches(header):
                    continue
                size = chunk.slot_size(header.length) if header else 0
                if header and chunk.is_compressed(start):
                    (size,) = backend.sizes([name])
                if not pretend:
                    backend.delete([name])
                yield bytes.fromhex(match["key"]), size
