"""Digests kept in small files, so that a large file is read once however many processes need it.

A memo's file is also its lock. The process that holds it writes its progress there, and then the
digest. The others wait for as long as they see progress: the lock of a process that dies is free at
once, and one that freezes is left behind.
"""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from ucm import runtime
from ucm.connector.keys.hashing import field
from ucm.settings import Settings, cache_home

T = TypeVar("T")

MAX_MEMOS = 10_000  # In one folder.
ANSWER_SECONDS = 5.0  # A mount that takes longer for one operation is not asked again.
STALL_SECONDS = 15.0  # A lock's holder that shows no progress for this long counts as frozen.
POLL_SECONDS = 0.05
DIGEST_CHARS = 64

Progress = Callable[[int], None]  # Takes the bytes that have been read so far.


class MemoFolder:
    """Nothing that goes wrong in it is an error: without a memo, a file is read again."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def attempt(self, operation: Callable[[], T]) -> T | None:
        try:
            return operation()
        except OSError:
            return None

    def create(self) -> None:
        for folder in (self.path.parent, self.path):
            folder.mkdir(0o700, parents=True, exist_ok=True)


class _OnVolume(MemoFolder):
    """On a mount that may hang."""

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
    """Perhaps in /tmp, where another user could have made the folder, to give false digests."""

    def attempt(self, operation: Callable[[], T]) -> T | None:
        def if_ours() -> T | None:
            self.path.mkdir(0o700, exist_ok=True)
            return operation() if self.path.lstat().st_uid == os.geteuid() else None

        return super().attempt(if_ours)


class _Nowhere(MemoFolder):
    """Keeps nothing."""

    def attempt(self, operation: Callable[[], T]) -> T | None:
        return None


def home_folder() -> MemoFolder:
    """Beside the default disk tier."""
    try:
        return MemoFolder(cache_home() / "digests")
    except OSError:
        return _Nowhere(Path(os.devnull))


def shared_folder(settings: Settings) -> MemoFolder | None:
    """A place that the next container will probably have too, if the settings name one."""
    if settings.server:  # The disk is then the server's, and need not be mounted here.
        return _BesideSocket(Path(f"{settings.server}.digests"))
    # A key_file says that the volume is not trusted, and a false digest would give wrong hits.
    if settings.disk_path and settings.disk_size != 0 and not settings.key_file:
        return _OnVolume(Path(settings.disk_path[0], "digests"))
    return None


def recall_or_compute(
    folders: Sequence[MemoFolder], identity: str, compute: Callable[[Progress], str], wait: bool
) -> str | None:
    """The digest that some folder keeps for `identity`, or else a new one, which all then keep.
    Unless it may `wait`, it returns None if another process is computing that digest."""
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
    def __init__(self, folder: MemoFolder, identity: str) -> None:
        self._folder = folder
        self._path = folder.path / hashlib.sha256(field("identity", identity)).hexdigest()
        self._fd: int | None = None

    def __enter__(self) -> "_Memo":
        return self

    def __exit__(self, *_: object) -> None:
        self._on_file(os.close)

    def digest(self) -> str | None:
        text = self._read()
        digest = text[:DIGEST_CHARS]
        return digest if text == self._with_checksum(digest) else None

    def open(self) -> bool:
        """For writing. False if the folder does not allow that."""
        self._fd = self._folder.attempt(self._create)
        return self._fd is not None

    def is_taken(self) -> bool:
        """Takes the lock, unless another process has it. Where a mount has no locks, none does."""
        return bool(self._on_file(_is_locked))

    def wait(self) -> None:
        """Until the lock is ours, the digest is there, or the lock's holder has stalled."""
        progress, deadline = self._read(), runtime.now() + STALL_SECONDS
        while self.is_taken() and not self.digest() and runtime.now() < deadline:
            runtime.sleep(POLL_SECONDS)
            if progress != (progress := self._read()):
                deadline = runtime.now() + STALL_SECONDS

    def show_progress(self, size: int) -> None:
        self._write(f"{size:20}")

    def keep(self, digest: str) -> None:
        self._write(self._with_checksum(digest))

    def _with_checksum(self, digest: str) -> str:
        """A memo that is torn, or that was renamed, fails it."""
        fields = field("digest", digest) + field("name", self._path.name)
        return digest + hashlib.sha256(fields).hexdigest()

    def _create(self) -> int:
        self._folder.create()
        if len(memos := list(self._folder.path.glob("[0-9a-f]" * 64))) >= MAX_MEMOS:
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
            os.close(os.dup(fd))  # NFS sends the bytes on any close, and the lock stays.

        self._on_file(write)

    def _on_file(self, operation: Callable[[int], T]) -> T | None:
        fd = self._fd
        return None if fd is None else self._folder.attempt(lambda: operation(fd))


def _is_locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
