"""Chunk files in their folders. Every method blocks, and may hang with its mount."""

import errno
import fcntl
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from threading import BoundedSemaphore
from typing import NamedTuple

from ucm.store import chunk
from ucm.store.core.disk import client_folders
from ucm.store.core.eviction.levels import LEVELS, UNGRADED

log = logging.getLogger("vllm.ucm")

# UCM counts and deletes only what has these names.
_SHARD = re.compile(r"[0-9a-f]{2}")
_FILE = re.compile(r"(?P<key>[0-9a-f]{64})\.ucm(?P<temporary>\.[0-9a-f]{16}\.tmp)?")
_GONE = (errno.ENOENT, errno.ESTALE)

DEPTH = 8  # Reads that go to the drives at a time, and as many writes.
TURN_SECONDS = 0.5  # The longest wait for such a turn: the transfers ahead may hang for good.
MAX_RANK = (1 << 63) - 1
_TICK_NS = 100  # Some file systems round times to this.
RANK_STEP_NS = LEVELS * _TICK_NS  # Between neighbours in a chain. The ticks between tell the level.


class Record(NamedTuple):
    key: bytes
    size: int
    rank: int  # Its time of modification, in ns.
    level: int = UNGRADED


def stamp_of(rank: int, level: int) -> int:
    """The time of modification that tells both."""
    return rank - rank % RANK_STEP_NS + level * _TICK_NS


def key_of(name: str) -> bytes | None:
    """Of the chunk whose file has this name."""
    match = _FILE.fullmatch(name)
    return bytes.fromhex(match["key"]) if match and not match["temporary"] else None


def walk(
    folders: Iterable[str], tidy: bool, on_shard: Callable[[str], None] = lambda path: None
) -> Iterator[tuple[str, bytes, os.DirEntry[str]]]:
    """Each chunk's folder, key and file. With `tidy`, it removes what dead writers left."""
    for folder in folders:
        for shard in [shard for shard in _list(folder) if _SHARD.fullmatch(shard.name)]:
            on_shard(shard.path)
            for entry in _list(shard.path):
                match = entry.name.startswith(shard.name) and _FILE.fullmatch(entry.name)
                if not match or not entry.is_file(follow_symlinks=False):
                    continue
                if not match["temporary"]:
                    yield folder, bytes.fromhex(match["key"]), entry
                elif tidy:
                    with suppress(OSError):
                        _remove_if_abandoned(entry.path)


def estimate_size(folder: str) -> int:
    """The bytes of the chunk files in a folder such as `v1`, judged by a sixteenth of them."""
    total = 0
    for shard in range(16):
        for entry in _list(f"{folder}/{shard:02x}"):
            if key_of(entry.name):
                with suppress(OSError):
                    total += entry.stat().st_size
    return 16 * total


def read_start(path: str) -> bytes:
    """As much of a file as its header takes."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # No read-ahead.
        return file.read(chunk.HEADER_BYTES)


class ChunkFiles:
    def __init__(
        self,
        folders: Sequence[str],
        depth: int = DEPTH,
        codec: chunk.Codec = chunk.PLAIN,
        borrows_in: str = "",
    ) -> None:
        """`borrows_in` is the default folder, for a store that may borrow from others there."""
        self.borrows_in = borrows_in
        self.folders = [os.path.join(folder, codec.folder) for folder in folders]
        self._codec = codec
        self.first_folder = self.folders[0]
        self.depth = depth
        self._direct = os.O_DIRECT
        self._reads, self._writes = BoundedSemaphore(depth), BoundedSemaphore(depth)
        self._strays: dict[bytes, str] = {}  # The folders of files that another list placed.
        self.on_shard: Callable[[str], None] = lambda path: None  # Before it is listed or filled.

    def path(self, key: bytes) -> str:
        return _path(self._strays.get(key) or self._home(key), key)

    def read(self, key: bytes, slot: memoryview) -> chunk.Header:
        try:
            return self._read(key, slot)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        self._refresh(key)  # Another host has replaced the file, or removed it.
        return self._read(key, slot)

    def _read(self, key: bytes, slot: memoryview) -> chunk.Header:
        with open(self.path(key), "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != len(slot):
                raise chunk.Damaged("its size has changed")
            with _turn(self._reads):
                self._transfer(file.fileno(), slot, writing=False)
        return self._codec.decode(slot, key)

    def write(
        self, key: bytes, slot: memoryview, is_cancelled: Callable[[], bool] = lambda: False
    ) -> None:
        """There is no fsync: a file that a power cut tears fails its checksum."""
        if is_cancelled():
            return
        with self._codec.encode(slot) as data:
            try:
                self._write(self.path(key), data, is_cancelled)
            except FileNotFoundError:  # Where locks do not reach other hosts, a scan may take it.
                self._write(self.path(key), data, is_cancelled)

    def _write(self, path: str, slot: memoryview, is_cancelled: Callable[[], bool]) -> None:
        self._make_shard(os.path.dirname(path))
        temporary = f"{path}.{secrets.token_hex(8)}.tmp"
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with suppress(OSError):  # Some mounts have no locks.
                fcntl.flock(fd, fcntl.LOCK_EX)  # Tells a scan that the writer is alive.
            with _turn(self._writes):
                self._transfer(fd, slot, writing=True)
            os.close(os.dup(fd))  # NFS sends the bytes on any close, and the lock stays.
            if is_cancelled():
                os.unlink(temporary)
            else:
                os.rename(temporary, path)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        finally:
            os.close(fd)

    def delete(self, key: bytes) -> bool:
        """Whether there was a file."""
        try:
            os.unlink(self.path(key))
        except OSError as error:
            # A folder is not of UCM's making, whatever its name.
            if error.errno not in (*_GONE, errno.EISDIR):
                raise
            return False
        return True

    def look(self, keys: Iterable[bytes]) -> dict[bytes, int]:
        """As `sizes`, with what other hosts have just written, and what can be borrowed."""
        if self.borrows_in:
            keys = map(partial(self._borrow, client_folders.lenders(self.borrows_in)), keys)
        return self.sizes(filter(self._refresh, keys))

    def sizes(self, keys: Iterable[bytes]) -> dict[bytes, int]:
        """The size in bytes of each key's file, if it has one."""
        found = {}
        for key in keys:
            with suppress(OSError):
                found[key] = os.stat(self.path(key)).st_size
        return found

    def stamp(self, times: Iterable[tuple[bytes, int]]) -> list[bytes]:
        """Keep the order of use across restarts, in modification times. Returns the keys gone."""
        gone = []
        for key, time_ns in times:
            try:
                os.utime(self.path(key), ns=(time_ns, time_ns))
            except OSError as error:  # A read-only folder still serves.
                gone += [key] * (error.errno in _GONE)
        return gone

    def scan(self) -> Iterator[Record]:
        """Every chunk. Removes what dead writers left, and second copies in other folders."""
        strays: dict[bytes, str] = {}
        for folder, key, entry in walk(self.folders, tidy=True, on_shard=self.on_shard):
            try:
                stat = entry.stat(follow_symlinks=False)
                if folder != (home := self._home(key)):
                    if key in strays or os.path.exists(_path(home, key)):
                        os.unlink(entry.path)
                        continue
                    self._strays[key] = strays[key] = folder
            except OSError:
                continue
            rank = min(max(stat.st_mtime_ns, 0), MAX_RANK)
            level, rest = divmod(rank % RANK_STEP_NS, _TICK_NS)
            level = UNGRADED if rest else level  # Then `stamp_of` has not made this time.
            yield Record(key, stat.st_size, rank - level * _TICK_NS, level)
        self._strays = strays

    def check_health(self) -> None:
        """Returns once every folder answers."""
        for folder in self.folders:
            with suppress(OSError):
                os.statvfs(folder)
                os.listdir(folder)

    def _make_shard(self, shard: str) -> None:
        if not os.path.isdir(shard):
            version = os.path.dirname(shard)
            for folder in (os.path.dirname(version), version, shard):
                os.makedirs(folder, 0o700, exist_ok=True)
            self.on_shard(shard)

    def _borrow(self, lenders: Iterable[str], key: bytes) -> bytes:
        """Link the key's file into this store's folder, if a lender has one. Returns the key."""
        for lender in lenders:
            theirs = _path(os.path.join(lender, self._codec.folder), key)
            if os.path.isfile(theirs):
                with suppress(OSError):  # Such as when this store has one already.
                    self._make_shard(os.path.dirname(self.path(key)))
                    os.link(theirs, self.path(key))
                break
        return key

    def _refresh(self, key: bytes) -> bool:
        """NFS remembers "no such file" until it sees the folder change. An open makes it look.
        Returns whether the key's folder exists."""
        shard = os.path.dirname(self.path(key))
        return _opens(shard) or (_opens(os.path.dirname(shard)) and _opens(shard))

    def _home(self, key: bytes) -> str:
        return self.folders[int.from_bytes(key[1:3], "big") % len(self.folders)]

    def _transfer(self, fd: int, slot: memoryview, writing: bool) -> None:
        direct = self._direct
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, direct)
            done = 0
            while done < len(slot):
                rest = slot[done:]
                moved = os.pwrite(fd, rest, done) if writing else os.preadv(fd, [rest], done)
                if not moved:
                    raise OSError(errno.EIO, "the file ended early")
                done += moved
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise
            if self._direct:
                self._direct = 0
                log.info("UCM uses the page cache: this file system has no O_DIRECT")
            self._transfer(fd, slot, writing)


@contextmanager
def _turn(turns: BoundedSemaphore) -> Iterator[None]:
    turns.acquire(timeout=TURN_SECONDS)
    try:
        yield
    finally:
        with suppress(ValueError):  # One that began anyway gives back a turn that a hang has taken.
            turns.release()


def _path(folder: str, key: bytes) -> str:
    return f"{folder}/{key[:1].hex()}/{key.hex()}.ucm"


def _opens(folder: str) -> bool:
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except OSError:
        return False
    return True


def _list(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        if error.errno not in (*_GONE, errno.ENOTDIR):
            raise
        return []


def _remove_if_abandoned(path: str) -> None:
    with open(path, "r+b") as file:
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
        os.unlink(path)
