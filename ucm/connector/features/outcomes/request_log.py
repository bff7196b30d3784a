"""Writes each request's outcome to the file that `request_log` names."""

import os
import stat
from collections.abc import Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import contextmanager, suppress
from functools import partial

import msgspec

from ucm import files, runtime
from ucm.connector.features.outcomes.reporter import Outcome, Publisher
from ucm.connector.scheduler.state import RequestState
from ucm.monitor import Monitor
from ucm.settings import SettingError, Settings

MAX_WAITING = 16_384  # With this many lines waiting for the disk, further ones are dropped.
PAUSE_SECONDS = 0.25  # While requests run, their lines are written together this often.
WAIT_SECONDS = 1.0  # An engine that is idle, or shuts down, waits this long for a write.


class LogFile:
    """A file of lines, to which several engines may append.

    At half of `request_log_size` it is renamed, with `.1` at its end, and so replaces the half
    before. It is opened anew for each write, so an operator may move or delete it at any time.
    """

    def __init__(self, settings: Settings) -> None:
        """Raises SettingError if the file cannot be used."""
        if not settings.request_log_size:
            raise SettingError("UCM setting request_log_size: cannot be 0; leave request_log out")
        self._path = os.path.realpath(settings.request_log)  # A link is to stay a link.
        self._max_bytes = settings.request_log_size // 2
        if settings.trace_path and self._path == os.path.realpath(settings.trace_path):
            raise SettingError("UCM setting request_log: trace_path names the same file")
        try:
            with self._open() as fd:
                files.lock(fd)  # This raises on a mount without locks.
        except OSError as error:
            raise SettingError(f"UCM setting request_log: {error}") from None

    def append(self, lines: list[bytes]) -> None:
        """Write whole lines. This blocks."""
        while lines:
            with self._open() as fd:
                files.lock(fd, wait=True)
                if self._is_current(fd):
                    lines = self._write_or_rotate(fd, lines)

    @contextmanager
    def _open(self) -> Iterator[int]:
        # O_NONBLOCK keeps this from waiting for the other end of a named pipe.
        fd = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(f"{self._path} is no regular file, so its size cannot be bounded")
            yield fd
        finally:
            os.close(fd)

    def _is_current(self, fd: int) -> bool:
        """Another engine may have renamed the file while this one waited for its lock."""
        try:
            return os.path.samestat(os.fstat(fd), os.stat(self._path))
        except FileNotFoundError:
            return False

    def _write_or_rotate(self, fd: int, lines: list[bytes]) -> list[bytes]:
        """Write the first lines as far as they fit, and return the others."""
        size = os.fstat(fd).st_size
        data = bytearray()
        if size and os.pread(fd, 1, size - 1) != b"\n":
            data += b"\n"  # A writer was killed within a line, which must not spoil the next.
        written = 0
        for line in lines:
            if size + len(data) + len(line) > self._max_bytes and (size or written):
                break
            data += line
            written += 1
        if not written:
            os.replace(self._path, f"{self._path}.1")
        elif os.write(fd, data) < len(data):
            os.ftruncate(fd, size)
            raise OSError("the disk is full")
        return lines[written:]


class RequestLog(Publisher):
    """Collects outcomes, and has one thread at a time write them."""

    def __init__(self, file: LogFile, monitor: Monitor) -> None:
        self._file = file
        self._monitor = monitor
        self._waiting: list[Outcome] = []
        self._write: Future[None] | None = None
        self._began_at = runtime.now()  # When the latest write began.

    def publish(self, state: RequestState, outcome: Outcome) -> None:
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(outcome)
        else:
            self._note_loss("its disk is too slow")

    def step(self, ready: bool, idle: bool) -> None:
        self._collect()
        if idle or runtime.now() - self._began_at >= PAUSE_SECONDS:
            self._begin_write()

    def owes_work(self) -> bool:
        if self._write and not self._write.done():
            return runtime.now() - self._began_at < WAIT_SECONDS
        return bool(self._waiting)

    def settling(self) -> None:
        self.step(ready=False, idle=True)

    def recover(self) -> None:
        self._waiting = []

    def close(self) -> None:
        self._await_write()
        self._begin_write()
        self._await_write()

    def _begin_write(self) -> None:
        if self._waiting and not self._write:
            # A thread of `spawn` may hang with its disk, and the process can still exit.
            self._write = runtime.spawn(partial(self._append, self._waiting))
            self._waiting = []
            self._began_at = runtime.now()

    def _append(self, outcomes: list[Outcome]) -> None:
        self._file.append([msgspec.json.encode(outcome) + b"\n" for outcome in outcomes])

    def _collect(self) -> None:
        if self._write and self._write.done():
            error = self._write.exception()
            self._write = None
            if error:
                self._note_loss(str(error))

    def _await_write(self) -> None:
        if self._write:
            with suppress(OSError, FutureTimeout):
                self._write.result(max(self._began_at + WAIT_SECONDS - runtime.now(), 0))
            self._collect()

    def _note_loss(self, cause: str) -> None:
        self._monitor.note("unlogged_requests", f"drops lines of its request_log: {cause}")
