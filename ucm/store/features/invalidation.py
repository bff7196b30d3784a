"""Remembers which copies of chunks an audit has found wrong.

Deleting such a copy is not enough. Its disk may be read-only, a write that hung may land later, and
another store may write it back from its own memory. So the store keeps an *invalidation*: a key and
a time. No copy of that key that was saved by then is served, wherever it is read from.

An invalidation is also an empty file, `KEY.TIME`, in each of a few folders. These files outlast a
restart, and reach the other stores that use the same storage.
"""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from cachetools import FIFOCache

from ucm import runtime
from ucm.store import messages
from ucm.store.chunk import Header
from ucm.store.core import io_threads
from ucm.store.core.checks import ChunkCheck
from ucm.store.core.dispatcher import Dispatcher
from ucm.store.core.lower_tier import LowerTier
from ucm.store.core.memory.chunk import Chunk
from ucm.store.core.session import IncomingCall

FOLDER = "condemned"  # This lies in the disk tier's first folder.
MAX_INVALIDATIONS = 16_384  # Memory and each folder keep this many. The oldest are forgotten.
EXCHANGE_SECONDS = 1.0  # The pause between two looks at a folder, or two tries to write to it.

_NAME = re.compile(r"[0-9a-f]{64}\.[0-9]{1,19}")


class Invalidator(ChunkCheck):
    """Handles `messages.Invalidate`, and keeps invalid copies from being served."""

    def __init__(self, store: Dispatcher) -> None:
        self._cache = store.cache
        self._hooks = store.hooks
        # A store without lower tiers keeps no copy that could outlast it.
        has_lower_tier = store.cache.lower or store.tiers.peer_directory
        spare_folders = store.tiers.invalidation_folders if has_lower_tier else ()
        self.invalidations = Invalidations(store.tiers.disk_path, spare_folders)
        store.cache.checks.append(self)
        store.register(messages.Invalidate, self._handle)
        store.hooks.tick.add(self._follow_other_stores)
        for write in self.invalidations.writers():
            store.hooks.close.add(write)

    def invalidate(self, keys: list[bytes]) -> None:
        """Take away chunks that hold wrong bytes, also those that are held or being read."""
        now = self._cache.now_ns()
        for key in keys:
            chunk = self._cache.memory.chunks.get(key)
            # The host that saved the chunk may have had a clock that is ahead.
            self.invalidations.add(key, max(now, chunk.created_ns if chunk else 0))
        self._remove_everywhere(keys)
        self._hooks.invalidate.run([(key, self.invalidations.time_of(key)) for key in keys])

    def learn(self, times: Iterable[tuple[bytes, int]]) -> None:
        """Take over another store's invalidations, each a key and a time in ns."""
        for key, time_ns in times:
            if not self.invalidations.covers(key, time_ns):
                self.invalidations.add(key, time_ns)
                self._drop_if_covered(key)

    def accepts_read(self, chunk: Chunk, header: Header, source: LowerTier) -> bool:
        if not self.invalidations.covers(chunk.key, header.created_ns):
            return True
        source.invalidate([chunk.key])
        return False

    def accepts_commit(self, chunk: Chunk) -> bool:
        return not self.invalidations.covers(chunk.key, chunk.created_ns)

    def suspects(self, keys: Iterable[bytes]) -> Iterable[bytes]:
        return (key for key in keys if key in self.invalidations)

    def creation_time(self, key: bytes, proposed_ns: int) -> int:
        # A new copy must be dated after the invalidation, even if a clock has been wrong.
        return max(proposed_ns, self.invalidations.time_of(key) + 1)

    def _handle(self, call: IncomingCall, message: messages.Invalidate) -> None:
        self.invalidate(message.keys)
        call.reply(None)

    def _follow_other_stores(self) -> None:
        listen = any(tier.shared for tier in self._cache.lower.values())
        for key in self.invalidations.tick(listen):
            self._drop_if_covered(key)

    def _drop_if_covered(self, key: bytes) -> None:
        """Drop what another store has invalidated. A copy below memory is judged when read."""
        chunk = self._cache.memory.chunks.get(key)
        if chunk and not chunk.filling and self.invalidations.covers(key, chunk.created_ns):
            self._remove_everywhere([key])

    def _remove_everywhere(self, keys: list[bytes]) -> None:
        memory = self._cache.memory
        for chunk in map(memory.chunks.get, keys):
            if chunk:
                memory.drop(chunk)
        for tier in self._cache.lower.values():
            tier.invalidate(keys)


class Invalidations:
    """The invalidations that this store knows, and the folders through which it exchanges them.

    The `spare_folders` lie on this host, for the case that the disk takes no writes. They are read
    at once, before the store serves anything.
    """

    def __init__(self, disk_path: Sequence[str] = (), spare_folders: Sequence[str] = ()) -> None:
        self._times: FIFOCache[bytes, int] = FIFOCache(MAX_INVALIDATIONS)  # Each time is in ns.
        self._folders = [_InvalidationFolder(path, must_own=True) for path in spare_folders]
        for folder in self._folders:
            self._learn(folder.list_new())
        if disk_path:
            path = os.path.join(disk_path[0], FOLDER)
            self._folders.append(_InvalidationFolder(path, must_own=False))

    @classmethod
    def read(cls, folders: Iterable[str]) -> "Invalidations":
        """Return the invalidations in these folders, for a command. Blocks."""
        invalidations = cls()
        for path in folders:
            invalidations._learn(_InvalidationFolder(path, must_own=False).list_new())
        return invalidations

    def __contains__(self, key: bytes) -> bool:
        return key in self._times

    def as_dict(self) -> dict[bytes, int]:
        """Return each invalidated key's time."""
        return dict(self._times)

    def time_of(self, key: bytes) -> int:
        """Return the time up to which the key's copies are invalid, or -1 if none are."""
        return self._times.get(key, -1)

    def covers(self, key: bytes, created_ns: int) -> bool:
        """Whether the copy that was saved at that time must not be served."""
        return created_ns <= self.time_of(key)

    def add(self, key: bytes, time_ns: int) -> None:
        self._note(key, time_ns)
        for folder in self._folders:
            folder.unwritten.append(f"{key.hex()}.{time_ns}")

    def tick(self, listen: bool) -> list[bytes]:
        """Write new invalidations, and return the keys of other stores' new ones.

        Without `listen`, it looks at a folder only when it has something to write there.
        """
        return [key for folder in self._folders for key in self._learn(folder.tick(listen))]

    def writers(self) -> list[Callable[[], None]]:
        """Return a blocking function for each folder, which writes what that folder still lacks."""
        return [folder.write for folder in self._folders]

    def _learn(self, names: Iterable[str]) -> list[bytes]:
        learned = []
        for name in names:
            key = bytes.fromhex(name.partition(".")[0])
            if not self.covers(key, _time_in(name)):
                self._note(key, _time_in(name))
                learned.append(key)
        return learned

    def _note(self, key: bytes, time_ns: int) -> None:
        self._times[key] = max(time_ns, self._times.pop(key, 0))


class _InvalidationFolder:
    """A folder of invalidations. Only `tick` may be called on the server's loop: the rest blocks.

    `must_own` is for a place such as /tmp, where another user could have made the folder.
    """

    def __init__(self, path: str, must_own: bool) -> None:
        self.unwritten: deque[str] = deque(maxlen=MAX_INVALIDATIONS)  # These are names of files.
        self._path = path
        self._must_own = must_own
        self._listed: set[str] = set()
        self._exchange: Future[list[str]] | None = None
        self._due_at = 0.0

    def tick(self, listen: bool) -> list[str]:
        """Return the names that have turned up in the folder, the oldest first."""
        if self._exchange and self._exchange.done():
            exchange = self._exchange
            self._exchange = None
            return exchange.result()
        if (listen or self.unwritten) and not self._exchange and runtime.now() >= self._due_at:
            self._due_at = runtime.now() + EXCHANGE_SECONDS
            self._exchange = io_threads.start(self._write_and_list)
        return []

    def write(self) -> None:
        if not self.unwritten:
            return
        with suppress(OSError):  # What is left is tried again later.
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            os.makedirs(self._path, 0o700, exist_ok=True)
            self._check_owner()
            for name in self.unwritten.copy():
                path = os.path.join(self._path, name)
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600))
                with suppress(ValueError):  # Another thread may have written this name first.
                    self.unwritten.remove(name)

    def list_new(self) -> list[str]:
        """Return the names that are new since the last call, and delete those past the limit."""
        try:
            self._check_owner()
            names = set(os.listdir(self._path))
        except OSError:
            return []
        new = sorted(filter(_NAME.fullmatch, names - self._listed), key=_time_in)
        self._listed = names
        if new and len(names) > MAX_INVALIDATIONS:
            for name in sorted(filter(_NAME.fullmatch, names), key=_time_in)[:-MAX_INVALIDATIONS]:
                with suppress(OSError):
                    os.unlink(os.path.join(self._path, name))
        return new[-MAX_INVALIDATIONS:]

    def _write_and_list(self) -> list[str]:
        self.write()
        return self.list_new()

    def _check_owner(self) -> None:
        status = os.lstat(self._path)
        if self._must_own and not (stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()):
            raise PermissionError(f"{self._path} is not a folder of this user")


def _time_in(name: str) -> int:
    return int(name.partition(".")[2])
