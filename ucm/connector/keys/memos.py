"""Keeps digests in small files (*memos*), so that only one process has to read a large file.

A memo's file is also its lock. The process that holds the lock writes its progress there, and then
the digest. The others wait for as long as they see progress. If the holder dies, the lock is free
at once. If it freezes, the others stop waiting and read the large file themselves.
"""

import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from ucm import files, runtime
from ucm.connector.keys.hashing import field
from ucm.settings import Settings, cache_home

T = TypeVar("T")

MAX_MEMOS = 10_000  # One folder holds at most this many.
ANSWER_SECONDS = 5.0  # A mount that takes longer for one operation is not asked again.
STALL_SECONDS = 15.0  # A lock's holder that shows no progress for this long counts as frozen.
POLL_SECONDS = 0.05
DIGEST_CHARS = 64

Progress = Callable[[int], None]  # It is called with the number of bytes read so far.


class MemoFolder:
    """A folder of memos. No failure in it is an error: without a memo, a file is read again."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def attempt(self, operation: Callable[[], T]) -> T | None:
        """Run a file operation on this folder. Returns None if it fails."""
        try:
            return operation()
        except OSError:
            return None

    def create(self) -> None:
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)


class _OnVolume(MemoFolder):
    """A folder on a mount that may hang, where every operation has a deadline."""

    _hangs = False

    def attempt(self, operation: Callable[[], T]) -> T | None:
        if self._hangs:
            return None
        attempt = super().attempt
        try:
            return runtime.spawn(lambda: attempt(operation)).result(ANSWER_SECONDS)
        except FutureTimeout:
            self._hangs = True
            return None


class _BesideSocket(MemoFolder):
    """A folder beside a shared store's socket, which is used only if this user owns it.

    It may be in /tmp, where another user could have made it in order to plant false digests.
    """

    def attempt(self, operation: Callable[[], T]) -> T | None:
        def if_ours() -> T | None:
            self.path.mkdir(0o700, exist_ok=True)
            return operation() if self.path.lstat().st_uid == os.geteuid() else None

        return super().attempt(if_ours)


class _Nowhere(MemoFolder):
    """Stands in for the user's cache folder where there is none, and keeps nothing."""

    def attempt(self, operation: Callable[[], T]) -> T | None:
        return None


def home_folder() -> MemoFolder:
    """Return the folder of memos in the user's cache folder, beside the default disk tier."""
    try:
        return MemoFolder(cache_home() / "digests")
    except OSError:
        return _Nowhere(Path(os.devnull))


def shared_folder(settings: Settings) -> MemoFolder | None:
    """Return a folder that the next container will probably see too, if the settings name one."""
    if settings.server:  # The disk is then the server's, and need not be mounted here.
        return _BesideSocket(Path(f"{settings.server}.digests"))
    # A key_file says that the volume is not trusted, and a false digest would give wrong hits.
    if settings.disk_path and settings.disk_size != 0 and not settings.key_file:
        return _OnVolume(Path(settings.disk_path[0], "digests"))
    return None


def recall_or_compute(
    folders: Sequence[MemoFolder], identity: str, compute: Callable[[Progress], str], wait: bool
) -> str | None:
    """Return the digest of the file that `identity` names, and have all `folders` remember it.

    `compute` is called if no folder has the digest. If another process is computing it already,
    this waits for that process, or returns None when `wait` is false.
    """
    with ExitStack() as stack:
        memos = [stack.enter_context(_Memo(folder, identity)) for folder in folders]
        known = [memo.digest() for memo in memos]
        lacking = [m for m, digest in zip(memos, known, strict=True) if not digest and m.open()]
        digest = next(filter(None, known), None)
        if not digest and not lacking:
            return compute(lambda _: None)
        if not digest:
            lock = lacking[0]
            if lock.is_taken():
                if not wait:
                    return None
                lock.wait()
            digest = lock.digest() or compute(lock.show_progress)
        for memo in lacking:
            memo.keep(digest)
        return digest


class _Memo:
    """One file's memo in one folder."""

    def __init__(self, folder: MemoFolder, identity: str) -> None:
        self._folder = folder
        self._path = folder.path / hashlib.sha256(field("identity", identity)).hexdigest()
        self._fd: int | None = None

    def __enter__(self) -> "_Memo":
        return self

    def __exit__(self, *_: object) -> None:
        self._on_file(os.close)

    def digest(self) -> str | None:
        """Return the digest in the memo, or None if it holds no valid one."""
        text = self._read()
        digest = text[:DIGEST_CHARS]
        return digest if text == self._with_checksum(digest) else None

    def open(self) -> bool:
        """Open the memo for writing. Returns False if the folder does not allow that."""
        self._fd = self._folder.attempt(self._create)
        return self._fd is not None

    def is_taken(self) -> bool:
        """Try to take the lock, and return True if another process holds it.

        On a mount without locks, nobody is taken to hold it.
        """
        return bool(self._on_file(lambda fd: not files.lock(fd)))

    def wait(self) -> None:
        """Wait until the lock is ours, the digest is there, or the lock's holder has stalled."""
        progress = self._read()
        deadline = runtime.now() + STALL_SECONDS
        while self.is_taken() and not self.digest() and runtime.now() < deadline:
            runtime.sleep(POLL_SECONDS)
            latest = self._read()
            if latest != progress:
                progress = latest
                deadline = runtime.now() + STALL_SECONDS

    def show_progress(self, size: int) -> None:
        self._write(f"{size:20}")

    def keep(self, digest: str) -> None:
        self._write(self._with_checksum(digest))

    def _with_checksum(self, digest: str) -> str:
        """Append a checksum, which exposes a memo that was half written or renamed."""
        fields = field("digest", digest) + field("name", self._path.name)
        return digest + hashlib.sha256(fields).hexdigest()

    def _create(self) -> int:
        self._folder.create()
        memos = list(self._folder.path.glob("[0-9a-f]" * 64))
        if len(memos) >= MAX_MEMOS:
            secrets.choice(memos).unlink()
        return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def _read(self) -> str:
        def read() -> str:
            with self._path.open("rb") as file:  # NFS asks its server again on every open.
                return file.read(2 * DIGEST_CHARS).decode("latin-1")

        return self._folder.attempt(read) or ""

    def _write(self, text: str) -> None:
        def write(fd: int) -> None:
            os.pwrite(fd, text.encode(), 0)
            os.close(os.dup(fd))  # Any close makes NFS send the bytes. The lock is kept.

        self._on_file(write)

    def _on_file(self, operation: Callable[[int], T]) -> T | None:
        fd = self._fd
        return None if fd is None else self._folder.attempt(lambda: operation(fd))
