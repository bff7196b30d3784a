"""Opens a trace as text, for two passes. It may be a file or a pipe, and plain or gzipped."""

import gzip
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO


class _CopyingReader(io.RawIOBase):
    """Reads a pipe, and writes all that it has read to a file."""

    def __init__(self, pipe: io.BufferedReader, copy: BinaryIO) -> None:
        self._pipe = pipe
        self._copy = copy

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._pipe.readinto(buffer)
        self._copy.write(buffer[:size])
        return size


@contextmanager
def open_twice(path: Path) -> Iterator[Iterator[TextIO]]:
    """Gives the text for a first pass, and then for a second. `-` is the standard input."""
    with ExitStack() as stack:
        file: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        yield _passes(file, stack)


def _passes(file: io.BufferedReader, stack: ExitStack) -> Iterator[TextIO]:
    if file.seekable():
        start = file.tell()
        yield _as_text(file, stack)
        file.seek(start)
        yield _as_text(file, stack)
    else:
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - The stack closes it.
        yield _as_text(io.BufferedReader(_CopyingReader(file, copy)), stack)
        copy.seek(0)
        yield _as_text(copy, stack)


def _as_text(file: Any, stack: ExitStack) -> TextIO:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file, mode="rb")
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")
    stack.callback(text.detach)  # Otherwise it would close the file when it is discarded.
    return text
