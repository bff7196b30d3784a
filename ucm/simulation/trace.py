"""Reads a trace of requests, in Mooncake's JSONL format. docs/sizing.md describes it."""

import gzip
import json
import sys
import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from xxhash import xxh3_64_intdigest

from ucm.simulation.block_size import MAX_BLOCK_TOKENS, fits, infer
from ucm.simulation.trace_file import open_twice
from ucm.simulation.trace_size import Counts, check_size

MAX_TOKENS = 1 << 40

_NO_OBJECT = "each line must be one request, as a JSON object"


class TraceError(ValueError):
    pass


class Tail(NamedTuple):
    """Less than a block, at the end of a prompt or a reply."""

    stop: int  # The token before which it ends.
    key: int


class Request(NamedTuple):
    blocks: list[int]  # The whole ones that it leaves in the cache, perhaps with its reply's.
    tokens: int  # Of its prompt.
    reply: int
    # Only a trace that UCM has recorded knows these.
    asked: range | None = None  # The tokens that the engine asked for, if not the whole prompt.
    tails: Sequence[Tail] = ()  # Those that it leaves in the cache.
    passed: Sequence[Tail] = ()  # Those of earlier requests that its prompt holds.
    session: int | None = None  # Only synthetic agents name theirs.

    @property
    def wanted(self) -> range:
        return range(self.tokens) if self.asked is None else self.asked


class Trace(NamedTuple):
    requests: Sequence[Request]
    block_tokens: int
    block_bytes: int = 0  # If it is known.


class _Line(NamedTuple):
    """A request whose `blocks` are all its `hash_ids`, since their size may not be known yet."""

    number: int
    request: Request
    reply_ids: list[int]
    block_tokens: int  # 0 unless it says so, as those do that UCM has recorded.
    block_bytes: int
    timestamp: int


def read(path: Path, block_tokens: int | None = None) -> Trace:
    """`path` may be a pipe, and `-` is the standard input.

    A first pass only counts, so that a trace past the limits is refused before it takes memory.
    """
    name = "the standard input" if str(path) == "-" else str(path)
    if not name.isprintable():  # A terminal would obey its control characters.
        name = repr(name)
    try:
        with open_twice(path) as passes:
            line_count = check_size(next(passes), _count_lists)
            lines = list(_lines(next(passes), line_count))
        return _assemble(lines, block_tokens)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"{name} cannot be unpacked: {error}") from None
    except ValueError as error:
        raise TraceError(f"{name}, {error}") from None


def _lines(file: TextIO, line_count: int) -> Iterator[_Line]:
    """Reads only the lines that were counted, because an engine may still be adding others."""
    for number, text in enumerate(islice(file, line_count), 1):
        if text.strip():
            yield _read_line(number, text)


def _count_lists(number: int, text: str) -> Counts:
    line = _read_line(number, text)
    request = line.request
    ids = len(request.blocks) + len(line.reply_ids)
    return Counts(ids, tails=len(request.tails) + len(request.passed))


def _read_line(number: int, text: str) -> _Line:
    try:
        return _parse(number, json.loads(text))
    except json.JSONDecodeError:
        raise ValueError(f"line {number}: {_NO_OBJECT}") from None
    except RecursionError:
        raise ValueError(f"line {number}: its lists and objects are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"line {number}: {error}") from None


def _parse(number: int, fields: Any) -> _Line:
    if not isinstance(fields, dict):
        raise ValueError(_NO_OBJECT)

    def optional(name: str, most: int = MAX_TOKENS) -> int:
        return _count(name, fields.get(name) or 0, most)

    ids = _ids("hash_ids", fields.get("hash_ids"))
    tokens = _count("input_length", fields.get("input_length"))
    request = Request(ids, tokens, optional("output_length"))
    if not (size := optional("block_tokens", MAX_BLOCK_TOKENS)):
        return _Line(number, request, [], 0, 0, 0)
    if "device_tokens" in fields:  # vLLM computes a prompt's last token in any case.
        request = request._replace(asked=range(optional("device_tokens"), tokens - 1))
    tails, passed = (_tails(name, fields.get(name, [])) for name in ("tails", "passed"))
    reply_ids = _ids("reply_ids", fields.get("reply_ids", []))
    request = request._replace(tails=tails, passed=passed)
    time = optional("timestamp", sys.maxsize)
    return _Line(number, request, reply_ids, size, optional("block_bytes"), time)


def _ids(name: str, values: Any) -> list[int]:
    if not isinstance(values, list):
        raise ValueError(f"{name} must be a list")
    return [each if type(each) is int else _whole(f"each of {name}", each) for each in values]


def _tails(name: str, values: Any) -> list[Tail]:
    if not isinstance(values, list) or any(len(_ids(f"each of {name}", v)) != 2 for v in values):
        raise ValueError(f"{name} must be a list of pairs, each a token and an id")
    return [Tail(_count(name, stop), _whole(name, key)) for stop, key in values]


def _whole(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not (text := str(value).strip()).removeprefix("-").isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r:.40}")
    return int(text)


def _count(name: str, value: Any, most: int = MAX_TOKENS) -> int:
    if not 0 <= (count := _whole(name, value)) <= most:
        raise ValueError(f"{name} must be a whole number from 0 to {most:,}, not {value!r:.40}")
    return count


def _assemble(lines: list[_Line], given: int | None) -> Trace:
    if not any(line.request.wanted for line in lines):
        raise ValueError("from its first line to its last, holds no request with a prompt")
    size = given or max(line.block_tokens for line in lines)
    size = size or infer([(e.number, e.request.tokens, len(e.request.blocks)) for e in lines])
    for number, request, _, own, *_ in lines:
        if own not in (0, size):
            raise ValueError(f"line {number}: its block_tokens is {own}, and not {size}")
        if not fits(size, request.tokens, len(request.blocks)):
            cause = f"hash_ids must have one id for each {size} of input_length"
            raise ValueError(f"line {number}: {cause}")
    # UCM records a request when it ends. What it can hit is settled when it comes.
    lines.sort(key=lambda line: line.timestamp)
    for line in lines:
        blocks = line.request.blocks
        blocks[:] = _chained([*blocks[: line.request.tokens // size], *line.reply_ids])
    return Trace([line.request for line in lines], size, max(line.block_bytes for line in lines))


def _chained(ids: list[int]) -> list[int]:
    """Some traces hash each block alone, but its KV cache depends on all before it."""
    keys = accumulate(ids, lambda last, each: xxh3_64_intdigest(b"%d" % each, last), initial=0)
    return list(keys)[1:]
