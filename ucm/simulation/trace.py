"""Reads what `ucm simulate` is given: a list of requests, a recording, or a folder of those."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ucm.output import progress
from ucm.simulation.jsonl import read_lines
from ucm.simulation.recordings import Recordings, is_recording
from ucm.simulation.requests import Trace, TraceError
from ucm.simulation.trace_file import open_twice
from ucm.simulation.trace_size import BATCH_CHARACTERS

__all__ = ["TraceError", "read"]


def read(path: Path, block_tokens: int | None = None) -> Trace:
    """`path` may be a pipe, and `-` is the standard input. Raises TraceError for a bad trace."""
    if str(path) != "-" and path.is_dir():
        return _read_folder(path, block_tokens)
    with _errors_of(path), open_twice(path) as passes:
        text = next(passes)
        start = text.read(BATCH_CHARACTERS)
        if not is_recording(start):
            return read_lines(passes, text, start, block_tokens)
        recordings = Recordings(block_tokens)
        recordings.add(text, start)
        return recordings.trace()


def _read_folder(folder: Path, block_tokens: int | None) -> Trace:
    """Hidden files are left out, since archives made on macOS hold one beside each file."""
    paths = [
        path
        for path in sorted(folder.iterdir())
        if path.name.lower().endswith((".json", ".json.gz")) and not path.name.startswith(".")
    ]
    recordings = Recordings(block_tokens)
    for path in progress(paths, "Reading"):
        with _errors_of(path), open_twice(path) as passes:
            recordings.add(next(passes))
    with _errors_of(folder):
        if not paths:
            raise ValueError("holds no recording: no file's name ends in .json or .json.gz")
        return recordings.trace()


@contextmanager
def _errors_of(path: Path) -> Iterator[None]:
    """Turn an error into a TraceError that names the file."""
    name = "the standard input" if str(path) == "-" else str(path)
    if not name.isprintable():  # A terminal would obey its control characters.
        name = repr(name)
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"{name} cannot be unpacked: {error}") from None
    except ValueError as error:
        raise TraceError(f"{name}, {error}") from None
