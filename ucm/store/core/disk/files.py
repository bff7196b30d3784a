"""Reads, writes and lists chunk files. All of that blocks, and may hang with the mount.

A chunk's file is `DISK_PATH/v1/SHARD/KEY.ucm`. The key is in hex, and the *shard* is a subfolder
named after the key's first byte. The file's modification time is the chunk's last use, so that the
order of use outlasts a restart.
"""

import errno
import fcntl
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from threading import BoundedSemaphore
from typing import NamedTuple

from ucm.files import lock
from ucm.store import buffers, chunk
from ucm.store.compression import stored
from ucm.store.compression.choice import CompressionChoice
from ucm.store.core.disk import client_folders

log = logging.getLogger("vllm.ucm")

# UCM counts and deletes only what has these names.
_SHARD = re.compile(r"[0-9a-f]{2}")
_FILE = re.compile(r"(?P<key>[0-9a-f]{64})\.ucm(?P<temporary>\.[0-9a-f]{16}\.tmp)?")
_GONE = (errno.ENOENT, errno.ESTALE)  # NFS gives ESTALE for a file that another host has removed.

DEPTH = 8  # This many reads go to each drive at a time, and as many writes.
MAX_DRIVES = 16  # Further drives add no threads.
# A file is read in parts of this size. Each is checked at once, while other reads use the drive.
PART_BYTES = 8 << 20
# A transfer waits at most this long for its turn, because those ahead of it may hang for good.
TURN_SECONDS = 0.5
MAX_TIME_NS = (1 << 63) - 1
# Each chunk of a chain is dated this much before the one ahead of it, so that the end is evicted
# first. Some file systems round their times to this step.
USE_STEP_NS = 100


class Record(NamedTuple):
    """What a scan finds out about one chunk file."""

    key: bytes
    size: int
    used_ns: int  # When the chunk was last used, in nanoseconds since 1970.


def depth_for(drives: int) -> int:
    """Return how many reads, and how many writes, keep this many drives busy."""
    return DEPTH * min(max(drives, 1), MAX_DRIVES)


def key_of(name: str) -> bytes | None:
    """Return the key of the chunk file with this name, or None if it is no chunk file's name."""
    match = _FILE.fullmatch(name)
    return bytes.fromhex(match["key"]) if match and not match["temporary"] else None


def walk(
    folders: Iterable[str], tidy: bool, on_shard: Callable[[str], None] = lambda path: None
) -> Iterator[tuple[str, bytes, os.DirEntry[str]]]:
    """Yield the folder, the key and the file of each chunk in folders such as `DISK_PATH/v1`.

    With `tidy`, this also removes the temporary files that dead writers have left. `on_shard` is
    called with each shard's path before that shard is listed.
    """
    for folder in folders:
        for shard in _list(folder):
            if not _SHARD.fullmatch(shard.name):
                continue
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
    """Estimate the bytes of the chunks in a folder such as `v1`, from 16 of its 256 shards."""
    total = 0
    for shard in range(16):
        for entry in _list(f"{folder}/{shard:02x}"):
            if key_of(entry.name):
                with suppress(OSError):
                    total += entry.stat().st_size
    return 16 * total


def read_start(path: str) -> bytes:
    """Return the first bytes of a chunk file, which hold its header."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # This turns read-ahead off.
        return file.read(chunk.HEADER_BYTES)


class ChunkFiles:
    """The chunk files of one store. Several I/O threads use it at once."""

    def __init__(
        self,
        folders: Sequence[str],
        depth: int = DEPTH,
        codec: chunk.Codec = chunk.PLAIN,
        borrows_in: str = "",
        compression: str = "off",
    ) -> None:
        """`folders` is `disk_path`, and `depth` limits the reads, and the writes, at a time.

        `borrows_in` is the default folder, if this store may borrow chunks from others there; see
        `client_folders.py`. `compression` is the setting, which matters only for writes.
        """
        self.borrows_in = borrows_in
        self.folders = [os.path.join(folder, codec.folder) for folder in folders]
        self.first_folder = self.folders[0]
        self.depth = depth
        self.compression = CompressionChoice(compression, codec.is_encrypted)
        # This is called with a shard's path before a scan lists it, and when it has been created.
        self.on_shard: Callable[[str], None] = lambda path: None
        self._codec = codec
        self._direct = os.O_DIRECT  # This becomes 0 if the file system refuses O_DIRECT.
        self._reads = BoundedSemaphore(depth)
        self._writes = BoundedSemaphore(depth)
        # If more chunks than cores were encoded at once, all would end late, with the drive idle.
        self._encodes = BoundedSemaphore(len(os.sched_getaffinity(0)))
        # The folder of each file that is not in its home folder, because `disk_path` has changed.
        self._strays: dict[bytes, str] = {}

    def path(self, key: bytes) -> str:
        """Return where the key's file is, or where it would be written."""
        return _path(self._strays.get(key) or self._home(key), key)

    def read(self, key: bytes, slot: memoryview) -> chunk.Header:
        """Read a chunk into `slot`, and verify it. Raises OSError, Damaged or UnknownKey."""
        try:
            return self._read(key, slot)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        self._refresh(key)  # Another host has replaced the file, or removed it.
        return self._read(key, slot)

    def _read(self, key: bytes, slot: memoryview) -> chunk.Header:
        with open(self.path(key), "rb", buffering=0) as file:
            fd = file.fileno()
            size = os.fstat(fd).st_size
            if chunk.expanded_size(size) != len(slot):
                raise chunk.Damaged("its size has changed")
            with stored.room_to_read(self._codec, size, slot) as room:
                data = room if size == len(room) else room[:size]
                fetch = self._fetch_into(fd, data[: chunk.body_end(size)])
                return stored.decode(self._codec, data, slot, key, fetch)

    def _fetch_into(self, fd: int, data: memoryview) -> chunk.Fetch:
        def read_part(start: int, end: int) -> None:
            with _turn(self._reads), self.compression.reads.timing(end - start):
                self._transfer(fd, data[start:end], writing=False, offset=start)
            # Let the thread that has got the turn start its read before this part is checked.
            # `os.sched_yield` would keep the GIL meanwhile.
            time.sleep(0)

        return chunk.fetch_in_parts(len(data), PART_BYTES, read_part)

    def write(
        self, key: bytes, slot: memoryview, is_cancelled: Callable[[], bool] = lambda: False
    ) -> int:
        """Write the chunk in `slot`, unless `is_cancelled` returns True before the final rename.

        Returns the file's size. There is no fsync. A file that a power cut tears fails its
        checksum, and is then a miss.
        """
        if is_cancelled():
            return len(slot)
        with ExitStack() as stack:
            with _turn(self._encodes):
                compress = self.compression.compresses(slot)
                data = stack.enter_context(stored.encode(self._codec, slot, compress))
            self.write_stored(key, data, is_cancelled)
            size = len(data)
        if self.compression.wants_read_back(size):
            self._read_back(key, size)
        return size

    def write_stored(
        self, key: bytes, data: memoryview, is_cancelled: Callable[[], bool] = lambda: False
    ) -> None:
        """Like `write`, for bytes that are encoded already. They must be aligned for O_DIRECT."""
        try:
            self._write(self.path(key), data, is_cancelled)
        except FileNotFoundError:
            # Where locks do not reach other hosts, a scan there may have taken the temporary file
            # for abandoned, and removed it.
            self._write(self.path(key), data, is_cancelled)

    def _read_back(self, key: bytes, size: int) -> None:
        """Read the first part of a file, only to learn how fast the drive reads."""
        with (
            suppress(OSError),
            open(self.path(key), "rb", buffering=0) as file,
            buffers.borrow(min(chunk.body_end(size), PART_BYTES)) as data,
        ):
            self._fetch_into(file.fileno(), data)(len(data))

    def _write(self, path: str, data: memoryview, is_cancelled: Callable[[], bool]) -> None:
        # `write_atomically` cannot do this: the file is locked, and is written with O_DIRECT.
        self._make_shard(os.path.dirname(path))
        temporary = f"{path}.{secrets.token_hex(8)}.tmp"
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with suppress(OSError):  # Some mounts have no locks.
                lock(fd, wait=True)  # The lock tells a scan that the file's writer is alive.
            body = data[: chunk.body_end(len(data))]
            with _turn(self._writes), self.compression.writes.timing(len(body)):
                self._transfer(fd, body, writing=True)
            if len(body) < len(data):
                os.ftruncate(fd, len(data))  # O_DIRECT cannot write the zeros of a part of a page.
            # Any close makes NFS send the bytes. Closing a duplicate keeps the lock.
            os.close(os.dup(fd))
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
        """Delete the key's file, and return whether there was one."""
        try:
            os.unlink(self.path(key))
        except OSError as error:
            # A folder with a chunk file's name is not UCM's, so it counts as no file.
            if error.errno not in (*_GONE, errno.EISDIR):
                raise
            return False
        return True

    def look(self, keys: Iterable[bytes]) -> dict[bytes, int]:
        """Like `sizes`, but also find what other hosts have just written or can lend."""
        lenders = client_folders.lenders(self.borrows_in) if self.borrows_in else []
        found = {}
        for key in keys:
            self._borrow(lenders, key)
            if self._refresh(key):
                found.update(self.sizes([key]))
        return found

    def sizes(self, keys: Iterable[bytes]) -> dict[bytes, int]:
        """Return the file size in bytes for each key that has a file."""
        found = {}
        for key in keys:
            with suppress(OSError):
                found[key] = os.stat(self.path(key)).st_size
        return found

    def stamp(self, times: Iterable[tuple[bytes, int]]) -> list[bytes]:
        """Set each key's modification time, which is given in nanoseconds.

        Returns the keys whose files have gone. Other errors are ignored, so that a read-only folder
        still serves hits.
        """
        gone = []
        for key, time_ns in times:
            try:
                os.utime(self.path(key), ns=(time_ns, time_ns))
            except OSError as error:
                if error.errno in _GONE:
                    gone.append(key)
        return gone

    def scan(self) -> Iterator[Record]:
        """Yield every chunk. This also removes dead writers' files, and a chunk's second copies."""
        strays: dict[bytes, str] = {}
        for folder, key, entry in walk(self.folders, tidy=True, on_shard=self.on_shard):
            try:
                stat = entry.stat(follow_symlinks=False)
                home = self._home(key)
                if folder != home:
                    if _is_same_entry(entry.path, _path(home, key)):
                        continue  # Two of the folders are one, as through a bind mount.
                    if key in strays or os.path.exists(_path(home, key)):
                        os.unlink(entry.path)
                        continue
                    strays[key] = folder
                    self._strays[key] = folder  # The chunk may be read before the scan has ended.
            except OSError:
                continue
            yield Record(key, stat.st_size, min(max(stat.st_mtime_ns, 0), MAX_TIME_NS))
        self._strays = strays

    def check_health(self) -> None:
        """Return once every folder has answered, even with an error. Hangs while a mount does."""
        for folder in self.folders:
            with suppress(OSError):
                os.statvfs(folder)
                os.listdir(folder)

    def _make_shard(self, shard: str) -> None:
        if not os.path.isdir(shard):
            version = os.path.dirname(shard)
            # `makedirs` gives the mode only to the last folder, so each gets a call of its own.
            for folder in (os.path.dirname(version), version, shard):
                os.makedirs(folder, 0o700, exist_ok=True)
            self.on_shard(shard)

    def _borrow(self, lenders: Iterable[str], key: bytes) -> None:
        """Link the key's file into this store's folder, if one of the `lenders` has it."""
        for lender in lenders:
            theirs = _path(os.path.join(lender, self._codec.folder), key)
            if os.path.isfile(theirs):
                with suppress(OSError):  # For example, this store may have the file already.
                    self._make_shard(os.path.dirname(self.path(key)))
                    os.link(theirs, self.path(key))
                return

    def _refresh(self, key: bytes) -> bool:
        """Make NFS forget what it has cached about the key's shard. Returns whether that exists.

        NFS remembers "no such file" until it sees the folder change, and opening the folder makes
        it look. The shard itself may be remembered as missing too, so its parent is tried next.
        """
        shard = os.path.dirname(self.path(key))
        return _opens(shard) or (_opens(os.path.dirname(shard)) and _opens(shard))

    def _home(self, key: bytes) -> str:
        """Return the folder that a key belongs in. Keys are spread evenly over the folders."""
        return self.folders[int.from_bytes(key[1:3], "big") % len(self.folders)]

    def _transfer(self, fd: int, slot: memoryview, writing: bool, offset: int = 0) -> None:
        """Write or read all of `slot` at `offset`, with O_DIRECT where the file system has it."""
        direct = self._direct
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, direct)
            done = 0
            while done < len(slot):
                rest = slot[done:]
                at = offset + done
                moved = os.pwrite(fd, rest, at) if writing else os.preadv(fd, [rest], at)
                if not moved:
                    raise OSError(errno.EIO, "the file ended early")
                done += moved
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise
            if self._direct:  # Another thread may have found this out first, and logged it.
                self._direct = 0
                log.info("UCM uses the page cache: this file system has no O_DIRECT")
            self._transfer(fd, slot, writing, offset=offset)


@contextmanager
def _turn(turns: BoundedSemaphore) -> Iterator[None]:
    """Wait for a turn at the drives or the cores, but go ahead without one after TURN_SECONDS."""
    turns.acquire(timeout=TURN_SECONDS)
    try:
        yield
    finally:
        # A transfer that went ahead without a turn releases one too, which replaces a turn that a
        # hanging transfer keeps. The semaphore raises ValueError if no turn is missing.
        with suppress(ValueError):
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
    """Return a folder's entries. A folder that is missing has none."""
    try:
        return list(os.scandir(folder))
    except OSError as error:
        if error.errno not in (*_GONE, errno.ENOTDIR):
            raise
        return []


def _remove_if_abandoned(path: str) -> None:
    """Remove a temporary file, unless its writer still holds its lock."""
    with open(path, "r+b") as file:
        with suppress(OSError):  # On a mount without locks, the file counts as abandoned.
            if not lock(file.fileno()):
                return
        os.unlink(path)


def _is_same_entry(path: str, other: str) -> bool:
    """Whether two files of one name lie in the same folder, which may have several paths."""
    try:
        return os.path.samefile(os.path.dirname(path), os.path.dirname(other))
    except FileNotFoundError:
        return False
